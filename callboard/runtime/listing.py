"""Listing, searching and purging conversations."""

import asyncio
import math
import sys
import time
from typing import Literal, get_args

from pydantic import ValidationError

from callboard.messages import bounds
from callboard.messages import requests as q
from callboard.messages.errors import Conflict, InvalidInput, NotFound
from callboard.messages.events import Summary
from callboard.messages.values import well_formed
from callboard.runtime.asking import Asker

Standing = Literal["idle", "running", "waiting", "closed"]

_PURGED_AT_ONCE = 100


def listing(
    status: Standing | None, before: float | None, limit: int | None, owner: str | None, search: str | None
) -> q.Browse:
    if status is not None and status not in get_args(Standing):
        raise InvalidInput(f"status is one of {', '.join(get_args(Standing))}, not {status!r}.")
    if limit is not None and not (isinstance(limit, int) and 0 < limit < 2**31):
        raise InvalidInput(f"limit is a whole number above 0, or None for all, not {limit!r}.")
    if not isinstance(search, str | None):
        raise InvalidInput(f"search must be text, not {type(search).__name__}.")
    bounds.check_size("The search", len(search or ""), bounds.SEARCH_CHARACTERS)
    words = well_formed(search or "").strip() or None
    if isinstance(before, float) and math.isnan(before):
        raise InvalidInput("before must be a time, not NaN.")
    try:
        return q.Browse(status=status, before=before, limit=limit, owner=owner, search=words)
    except ValidationError:
        raise InvalidInput(
            f"before is seconds since 1970, such as a summary's updated_at, not {before!r:.80}."
        ) from None


async def browse(caller: Asker, wanted: q.Browse) -> list[Summary]:
    if wanted.search:
        await caller.ask_every_shard(q.UpdateSearch())
    return await caller.ask("", wanted)


def purgeable(owner: str | None, older_than: float | None) -> q.Browse:
    if owner is None and older_than is None:
        raise InvalidInput("Say what to purge: an owner, older_than, or both.")
    if older_than is None:
        return q.Browse(owner=owner, limit=_PURGED_AT_ONCE)
    if (
        isinstance(older_than, bool)
        or not isinstance(older_than, int | float)
        or not 0 <= older_than <= sys.float_info.max
    ):
        raise InvalidInput(f"older_than must be a number of seconds, 0 or more, not {older_than!r:.80}.")
    return q.Browse(
        owner=owner, before=time.time() - older_than, without_open_work=True, limit=_PURGED_AT_ONCE
    )


async def purge(caller: Asker, wanted: q.Browse) -> int:
    """Lists again until nothing new matches, so a fork that was made meanwhile goes too."""

    async def delete(id: str) -> bool:
        try:
            await caller.ask(id, q.Delete(in_purge=True, idle_before=wanted.before), owner=wanted.owner)
        except (Conflict, NotFound):  # It has changed since it was listed.
            spared.add(id)
        return id not in spared

    spared, count = set[str](), 0
    while ids := [summary.id for summary in await browse(caller, wanted) if summary.id not in spared]:
        count += sum(await asyncio.gather(*map(delete, ids)))
    await caller.ask("", q.EndPurge(owner=None if wanted.without_open_work else wanted.owner))
    return count
