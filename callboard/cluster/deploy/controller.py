"""The detached actor that houses a deployment's keeper. Its wards outlive it, and its next life adopts them.

It retires the earlier releases by itself, so a deployment goes on if its launcher dies halfway.
"""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial

from callboard.cluster.deploy.registry import Registry, Sign
from callboard.cluster.deploy.watchdog import keep_watched
from callboard.cluster.hosts import Gone, Unreachable
from callboard.cluster.lifecycle.heartbeats import BEAT_SECONDS
from callboard.cluster.lifecycle.manager import Keeper
from callboard.cluster.lifecycle.status import Status
from callboard.cluster.on_ray.host import RayHost
from callboard.messages.codec import Codec
from callboard.messages.errors import CallboardError, ClusterError, Problem, StoreError
from callboard.messages.values import Value
from callboard.supervisor.journal.store import Store

log = logging.getLogger("callboard")

NAME = "keeper"
RETIRE_SECONDS = 120.0
"""For the jobs under way. Well below the time for which a job may wait for a replica."""
_STOP_SECONDS = 30.0
_LOCK_TRIES = 20


class Answer(Value):
    problem: Problem | None = None
    status: Status | None = None


ANSWER: Codec[Answer] = Codec(Answer)


class Steward:
    def __init__(self, team: str, release: str, earlier: Iterable[str]) -> None:
        self._registry = Registry(team)
        self._release = release
        # Named by the launcher: by the time that this runs, a later release may be there too.
        self._earlier = earlier
        self._exits = ExitStack()
        self._keeper: Keeper | None = None
        self._opening = asyncio.create_task(self._open())

    async def _open(self) -> Keeper:
        registry, id = self._registry, self._release
        release, notes = registry.release(id), registry.notes(id)
        assert release
        plan = release.plan()
        self._watched = asyncio.create_task(keep_watched(BEAT_SECONDS + plan.supervision.frozen_after))
        if not notes:
            await retire(registry, self._earlier)
        await self._own(plan.store)
        host = RayHost(None, quarters=registry.quarters(id), code=release.code)
        keeper = self._keeper = Keeper(host, plan, partial(registry.note, id))
        if notes:
            keeper.resume(notes)
        else:
            keeper.on_trial = True
            await keeper.start()
        if keeper.on_trial:
            keeper.spawn(self._end_trial(keeper))
        registry.put_up(Sign(release=id, chart=plan.chart, shards=plan.shards))
        return keeper

    async def _own(self, store: Store) -> None:
        for _ in range(_LOCK_TRIES):  # The last owner may have been killed only a moment ago.
            with suppress(StoreError):
                return self._exits.enter_context(store.owned())
            await asyncio.sleep(0.25)
        return self._exits.enter_context(store.owned())

    async def _end_trial(self, keeper: Keeper) -> None:
        with suppress(CallboardError):
            await keeper.ready(hurry=False)
            keeper.on_trial = False
            keeper.publish()

    async def _answer(self, work: Callable[[Keeper], Awaitable[Status | None]]) -> bytes:
        await asyncio.wait([self._opening])
        if self._opening.cancelled():
            raise Unreachable
        try:
            return ANSWER.pack(Answer(status=await work(self._opening.result())))
        except CallboardError as error:
            return ANSWER.pack(Answer(problem=Problem.of(error)))
        except Exception as bug:  # If raised, it would pass for a restart, and the caller would keep asking.
            log.exception("The keeper met an unexpected error")
            return ANSWER.pack(
                Answer(problem=Problem.of(ClusterError(f"The team's keeper failed: {bug!r}.")))
            )

    async def ready(self) -> bytes:
        return await self._answer(lambda keeper: keeper.ready(hurry=False))

    async def scale(self, agent: str, replicas: int) -> bytes:
        return await self._answer(lambda keeper: keeper.scale(agent, replicas))

    async def status(self) -> bytes:
        async def with_pid(keeper: Keeper) -> Status:
            return (await keeper.status()).model_copy(update={"keeper_pid": os.getpid()})

        return await self._answer(with_pid)

    async def check_shard(self, number: int) -> bytes:
        async def check(keeper: Keeper) -> None:
            if number < len(keeper.shards):  # The caller may still be counting an earlier release's.
                await keeper.check_shard(number)

        return await self._answer(check)

    async def retire(self) -> None:
        # A release that has just come back from a crash may have jobs to finish.
        await asyncio.wait([self._opening], timeout=1)
        self._opening.cancel()
        with self._exits:
            if self._keeper:
                await self._keeper.retire(RETIRE_SECONDS)


async def retire(registry: Registry, releases: Iterable[str]) -> None:
    """Drain and remove them. One whose keeper does not answer is removed all the same."""
    for release in releases:
        quarters = registry.quarters(release)
        steward = quarters.handle(NAME)
        with suppress(TimeoutError, Gone):
            async with asyncio.timeout(RETIRE_SECONDS + _STOP_SECONDS):
                await call_through_restarts(partial(steward.call, "retire"))
        steward.kill()  # First, or it would bring the others back.
        for name in registry.actors().get(release, ()):
            quarters.handle(name).kill()
        registry.forget(release)


async def call_through_restarts(call: Callable[[], Awaitable[bytes]]) -> bytes:
    """Repeats until the steward answers, or is `Gone`. The caller bounds the wait."""
    while True:
        try:
            return await call()
        except Gone:
            raise
        except Unreachable:
            await asyncio.sleep(0.25)
