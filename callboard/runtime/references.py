"""Finding a pending call without knowing its conversation."""

from callboard.messages.errors import Conflict, NotFound
from callboard.messages.requests import FindPending, PendingPlace
from callboard.runtime.caller import Caller


async def find_pending(caller: Caller, name: str) -> PendingPlace:
    """The open call with this id or reference, or else the newest that had it."""
    if not (found := (await caller.ask("", FindPending(name=name))).found):
        raise NotFound(f"No pending call has the id or reference {name!r:.80}.")
    if len(found) > 1 and found[1].is_open:
        raise Conflict(f"Several pending calls have the reference {name!r:.80}. Name one by its id.")
    return found[0]
