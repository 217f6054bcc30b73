"""The requests that change nothing."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from itertools import chain

from callboard.journal.base import Journal
from callboard.journal.search_excerpts import excerpt
from callboard.messages import requests as q
from callboard.messages.errors import NotFound
from callboard.messages.events import Assignment, Delivery, Event, Summary, Waiting
from callboard.messages.schedules import Timer
from callboard.messages.transcript import Entry
from callboard.messages.usage import Spending, Usage
from callboard.messages.values import Data
from callboard.supervisor.requests.table import Call, handles
from callboard.supervisor.routing import outlines, queries, retries, timers, waits
from callboard.supervisor.routing.deliveries import delivery
from callboard.supervisor.storage.search_updates import search_texts

_ROWS_A_PAGE = 200
_FEED_SECONDS = 15
_POLL_SECONDS = 0.2

# About one conversation


def _check_exists(call: Call) -> None:
    if not call.state.exists:
        raise NotFound(f"There is no conversation {call.conversation!r}.")


@handles(q.GetSummary)
def summary(call: Call, _: object) -> Summary:
    _check_exists(call)
    return call.state.summary()


@handles(q.CheckRetry)
def check_retry(call: Call, wanted: q.CheckRetry) -> None:
    retries.check(call.state, wanted.retry)


@handles(q.GetResult)
def result(call: Call, wanted: q.GetResult) -> Entry:
    return queries.result(call.state, wanted.call)


@handles(q.GetTranscript)
def transcript(call: Call, wanted: q.GetTranscript) -> tuple[Entry, ...]:
    return (
        queries.shown_to_person(call.state, wanted.pending) if wanted.pending else (*call.state.transcript,)
    )


@handles(q.ListTimers)
def list_timers(call: Call, _: object) -> tuple[Timer, ...]:
    return timers.listed(call.state)


@handles(q.GetUsageByAgent)
def usage_by_agent(call: Call, _: object) -> dict[str, Usage]:
    _check_exists(call)
    return call.state.usage_by_agent


@handles(q.GetExcerpt)
def matching_text(call: Call, wanted: q.GetExcerpt) -> Awaitable[tuple[str, ...]]:
    _check_exists(call)
    texts = [*search_texts(call.state), call.state.owner or "", call.conversation]
    return asyncio.to_thread(excerpt, texts, wanted.search)


@handles(q.GetData)
def data(call: Call, _: object) -> Data:
    return call.state.data


@handles(q.ListAssignments)
def assignments(call: Call, _: object) -> tuple[Assignment, ...]:
    return queries.assignments(call.state)


@handles(q.ListTurns)
def turns(call: Call, _: object) -> tuple[q.TurnOutline, ...]:
    return outlines.outlines(call.state)


@handles(q.ListEvents)
def events(call: Call, wanted: q.ListEvents) -> tuple[Event, ...]:
    log = call.state.events
    if wanted.turns is not None:
        return tuple(outlines.events_of_turns(call.state, set(wanted.turns)))
    if wanted.seqs is not None:
        return tuple(log.at(seq) for seq in wanted.seqs if 0 < seq <= len(log))
    if wanted.about:
        return tuple(e for e in log if (one := e.approval or e.pending) and one.id == wanted.about)
    return tuple(log.after(wanted.after))


@handles(q.ListMissed)
def missed(call: Call, wanted: q.ListMissed) -> tuple[Event, ...]:
    return tuple(outlines.missed_before(call.state, wanted.turn))


@handles(q.GetCallContext)
def call_context(call: Call, wanted: q.GetCallContext) -> tuple[tuple[Entry, ...], tuple[Event, ...]]:
    return queries.around_call(call.state, wanted.awaited)


@handles(q.Export)
def export(call: Call, _: object) -> q.Exported:
    state = call.state
    return q.Exported(
        summary=summary(call, None),
        transcript=tuple(state.transcript),
        data=state.data,
        events=tuple(state.events),
        assignments=queries.assignments(state),
    )


# The owner was checked against memory. Where that has no conversation, the store may still have another's.


@handles(q.GetRecords)
def records(call: Call, wanted: q.GetRecords) -> Awaitable[list[bytes]] | list[bytes]:
    if not call.state.exists:
        return []
    return call.cache.read(Journal.rows, call.conversation, wanted.start, _ROWS_A_PAGE)


@handles(q.GetTexts)
def texts(call: Call, wanted: q.GetTexts) -> Awaitable[dict[str, str]]:
    _check_exists(call)
    return call.cache.read(Journal.texts, call.conversation, wanted.references)


@handles(q.GetDelivery)
def inspect(call: Call, wanted: q.GetDelivery) -> Awaitable[Delivery]:
    _check_exists(call)
    id = call.conversation
    return call.cache.read(lambda journal: delivery(id, chain(*journal.read(id)), wanted.envelope))


# About the store


@handles(q.GetBlob, whole_store=True, for_any_tenant=True)
async def blob(call: Call, wanted: q.GetBlob) -> str:
    return await call.store.blobs.get(call.conversation, wanted.reference, wanted.part)


@handles(q.Browse, whole_store=True)
async def browse(call: Call, wanted: q.Browse) -> list[Summary]:
    return await call.cache.read(Journal.browse, wanted)


@handles(q.ListWaiting, whole_store=True)
async def list_waiting(call: Call, wanted: q.ListWaiting) -> list[Summary]:
    return await call.cache.read(Journal.list_waiting, wanted)


@handles(q.CountWaiting, whole_store=True)
async def count_waiting(call: Call, wanted: q.CountWaiting) -> Waiting:
    return await call.cache.read(Journal.waiting, wanted.tenant)


@handles(q.FindPending, whole_store=True)
async def find_pending(call: Call, wanted: q.FindPending) -> list[q.PendingPlace]:
    return await call.cache.read(Journal.find_pending, wanted.name, wanted.tenant, is_quick=True)


@handles(q.ListDeferring, "team", whole_store=True, for_any_tenant=True)
def deferring(call: Call, _: object) -> list[str]:
    states = (cached.state for cached in call.supervisor.running.values())
    return [id for one in states if call.whose.tenant in (None, one.tenant) for id in waits.deferring(one)]


@handles(q.ReadFeed, whole_store=True)
async def feed(call: Call, wanted: q.ReadFeed) -> list[q.FeedItem]:
    return await call.cache.read(Journal.feed, wanted.after, wanted.tenant)


@handles(q.WaitForFeed, whole_store=True, for_any_tenant=True)
async def wait_for_feed(call: Call, wanted: q.WaitForFeed) -> tuple[int, int]:
    supervisor = call.store.supervisor
    shard = supervisor.shard if supervisor else 0
    if (shard, call.cache.feed_mark) in wanted.seen:
        with suppress(TimeoutError):  # Only a team that runs knows of its commits.
            await asyncio.wait_for(call.cache.fed.wait(), _FEED_SECONDS if supervisor else _POLL_SECONDS)
    return shard, call.cache.feed_mark


@handles(q.WaitForInbox, "team", whole_store=True)
async def wait_for_inbox(call: Call, wanted: q.WaitForInbox) -> tuple[int, int]:
    shard, changes = call.supervisor.shard, call.cache.inbox_changes
    if (shard, changes.mark(wanted.tenant)) in wanted.seen:
        await changes.wait(wanted.tenant, _FEED_SECONDS)
    return shard, changes.mark(wanted.tenant)


@handles(q.GetSpending, whole_store=True)
async def spending(call: Call, wanted: q.GetSpending) -> list[Spending]:
    return await call.cache.read(Journal.spending, wanted)


@handles(q.GetSetups, whole_store=True, for_any_tenant=True)
async def setups(call: Call, wanted: q.GetSetups) -> dict[str, bytes]:
    return await call.cache.read(Journal.setups, wanted.digests)


@handles(q.GetBookmark, whole_store=True, for_any_tenant=True)
async def bookmark(call: Call, wanted: q.GetBookmark) -> q.Place | None:
    return await call.cache.read(Journal.bookmark, wanted.digest, is_quick=True)
