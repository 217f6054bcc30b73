"""Listing, searching and purging conversations, and finding a pending call among them."""

import asyncio
import math
import sys
import time
from datetime import datetime, timedelta
from typing import Literal, get_args

from pydantic import ValidationError

from callboard.messages import bounds
from callboard.messages import requests as q
from callboard.messages.errors import Busy, Conflict, FailureCode, InvalidInput, NotFound
from callboard.messages.events import Summary
from callboard.messages.ownership import Ownership
from callboard.messages.requests import FindPending, ListDeferring, PendingPlace
from callboard.messages.values import well_formed
from callboard.runtime.asking import Asker

Standing = Literal["idle", "running", "waiting", "closed"]

Moment = datetime | timedelta | float
"""A time, how long ago it was, or seconds since 1970."""
_PURGED_AT_ONCE = 100
_SHORT_LISTS = 100
"""A list that is not full had all there was. After so many, a purge only chases new conversations."""
_PAGE = 250

_FIRST_PAUSE = 0.02
_LONGEST_PAUSE = 0.5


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


def narrowed(wanted: q.Browse, failed: bool, error: str | None, since: Moment | None) -> q.Browse:
    if not isinstance(failed, bool):
        raise InvalidInput(f"failed must be True or False, not {failed!r:.80}.")
    if error is not None and error not in get_args(FailureCode):
        raise InvalidInput(f"error is one of {', '.join(get_args(FailureCode))}, not {error!r:.80}.")
    since = None if since is None else seconds_of("since", since)
    return wanted.model_copy(update={"failed": failed or bool(error) or None, "error": error, "since": since})


def seconds_of(what: str, moment: Moment) -> float:
    """Since 1970."""
    if isinstance(moment, timedelta):
        return time.time() - moment.total_seconds()
    if isinstance(moment, datetime):
        return moment.timestamp()
    if type(moment) not in (int, float) or not abs(moment) <= sys.float_info.max:
        raise InvalidInput(
            f"{what} is a datetime, a timedelta before now, or seconds since 1970, not {moment!r:.80}."
        )
    return float(moment)


async def browse(caller: Asker, wanted: q.Browse) -> list[Summary]:
    if wanted.search:
        await caller.ask_every_shard(q.UpdateSearch())
    if wanted.limit is not None and wanted.limit <= _PAGE:
        return await caller.ask("", wanted)
    return await _in_pages(caller, wanted)


async def _in_pages(caller: Asker, wanted: q.Browse) -> list[Summary]:
    """One long answer would hold up the shard. The pages overlap, as several may have the same time."""
    found: dict[str, Summary] = {}
    before, size = wanted.before, _PAGE
    while True:
        page = await caller.ask("", wanted.model_copy(update={"before": before, "limit": size}))
        found |= {one.id: one for one in page}
        if len(page) < size or len(found) >= (wanted.limit or math.inf):
            return list(found.values())[: wanted.limit]
        size = 2 * size if page[0].updated_at == page[-1].updated_at else _PAGE
        before = math.nextafter(page[-1].updated_at, math.inf)


def inbox_page(after: Summary | None, limit: int) -> q.ListWaiting:
    if not (isinstance(limit, int) and 0 < limit < 2**31):
        raise InvalidInput(f"limit is a whole number above 0, not {limit!r}.")
    if not isinstance(after, Summary | None):
        raise InvalidInput(f"after is the last Summary of the page before, not {after!r:.80}.")
    return q.ListWaiting(
        waits_for="staff", after=(after.updated_at, after.id) if after else (-1, ""), limit=limit
    )


async def all_waiting(caller: Asker, waits_for: Literal["approval", "answer"]) -> list[Summary]:
    """One that changes meanwhile comes again on a later page, where it replaces itself."""
    found: dict[str, Summary] = {}
    wanted = q.ListWaiting(waits_for=waits_for, limit=_PAGE)
    while True:
        for summary in (page := await caller.ask("", wanted)):
            found.pop(summary.id, None)
            found[summary.id] = summary
        if len(page) < _PAGE:
            return list(found.values())
        wanted = wanted.model_copy(update={"after": (page[-1].updated_at, page[-1].id)})


def purgeable(owner: str | None, older_than: float | None, *, has_tenant: bool) -> q.Browse:
    if owner is None and older_than is None and not has_tenant:
        raise InvalidInput("Say what to purge: an owner, a tenant, older_than, or several.")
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
    spared, short_lists = set[str](), 0

    async def delete(id: str) -> bool:
        try:
            await caller.ask(
                id, q.Delete(in_purge=True, idle_before=wanted.before), whose=Ownership(wanted.owner)
            )
        except (Conflict, NotFound):  # It has changed since it was listed.
            spared.add(id)
        return id not in spared

    async def delete_all(which: q.Browse) -> int:
        nonlocal short_lists
        deleted = 0
        while short_lists < _SHORT_LISTS:
            found = await browse(caller, which)
            if not (ids := [summary.id for summary in found if summary.id not in spared]):
                break
            deleted += sum(await asyncio.gather(*map(delete, ids)))
            short_lists += len(found) < _PURGED_AT_ONCE
        return deleted

    count = await delete_all(wanted)
    while True:  # A fork may have read its source before that went, and may itself be forked before it goes.
        await caller.ask_every_shard(q.SettleForks())
        if not (late := await delete_all(wanted)):
            break
        count += late
    await caller.ask_every_shard(q.EraseStrays(owner=wanted.owner, spares_uploads=wanted.without_open_work))
    await delete_all(wanted.model_copy(update={"unused_memory": True}))
    await caller.ask("", q.EndPurge(owner=None if wanted.without_open_work else wanted.owner))
    if short_lists >= _SHORT_LISTS:
        raise Busy(
            f"The purge has deleted {count:,} conversations, but new ones keep coming. "
            "Stop what begins them, and purge again."
        )
    return count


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
