"""Finding a pending call without knowing its conversation."""

import asyncio

from callboard.messages.errors import Conflict, NotFound
from callboard.messages.requests import FindPending, ListDeferring, PendingPlace
from callboard.runtime.asking import Asker

_FIRST_PAUSE = 0.02
_LONGEST_PAUSE = 0.5


async def find_pending(caller: Asker, name: str) -> PendingPlace:
    """The open call with this id or reference, or else the newest that had it.

    A webhook may come before its tool has returned the reference, so it waits for the tools that run now.
    """
    found = await _find(caller, name)
    awaited: set[str] | None = None
    pause = _FIRST_PAUSE
    while awaited != set() and not (found and (found[0].is_open or found[0].id == name)):
        if awaited:
            await asyncio.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
        running = {call for one in await caller.ask_every_shard(ListDeferring()) for call in one}
        awaited = running if awaited is None else awaited & running
        found = await _find(caller, name)
    if not found:
        raise NotFound(f"No pending call has the id or reference {name!r:.80}.")
    if len(found) > 1 and found[1].is_open:
        raise Conflict(f"Several pending calls have the reference {name!r:.80}. Name one by its id.")
    return found[0]


async def _find(caller: Asker, name: str) -> list[PendingPlace]:
    return await caller.ask("", FindPending(name=name))
