"""The requests that say how long work takes, and what it waits for."""

from collections.abc import Container, Iterator

from callboard.journal.base import Journal
from callboard.messages import requests as q
from callboard.messages.timings import Queue, Timing, WaitsFor, group_of, merged
from callboard.supervisor.requests.table import Call, handles
from callboard.supervisor.routing.state import State


@handles(q.StoreTimings, whole_store=True)
async def store_timings(call: Call, _: object) -> None:
    if call.store.supervisor and not call.cache.failure:
        call.supervisor.monitor.store()
        await call.cache.settled()


@handles(q.GetTimings, whole_store=True)
async def timings(call: Call, wanted: q.GetTimings) -> list[Timing]:
    return await call.cache.read(Journal.timings, wanted)


@handles(q.ListQueues, "team", whole_store=True)
def queues(call: Call, _: object) -> list[Queue]:
    supervisor = call.supervisor
    found = list(supervisor.rate_limiter.queues())
    for cached in supervisor.running.values():
        found += _waits_in(cached.state, supervisor.dispatcher.calling(cached.state), supervisor.clock())
    for rank in ("timer", "batch"):
        if count := supervisor.scheduler.queue.count(rank):
            found.append(Queue(waits_for="scheduler", what=rank, whom="", count=count))
    return merged(found)


def _waits_in(state: State, calling: Container[str], now: float) -> Iterator[Queue]:
    def wait(waits_for: WaitsFor, what: str, since: float | None, count: int = 1) -> Queue:
        whom = group_of(state.tenant, state.owner, state.id)
        return Queue(waits_for=waits_for, what=what, whom=whom, count=count, seconds=since and now - since)

    if state.queue:
        yield wait("turn", state.control or "", None, len(state.queue))
    for tree in state.trees:
        yield from (wait("replica", agent, state.now, len(ids)) for agent, ids in tree.ready.items())
        for job in (job for job in tree.jobs.values() if job.holder and not job.is_stalled):
            if job.id in calling:
                yield wait("model", job.agent, job.moved_at)
            yield from (wait("tool", one.tool, one.started_at) for one in job.calls.values() if one.started)
