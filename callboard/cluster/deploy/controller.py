"""The detached actor that runs a deployment's actor manager. After a restart it adopts the same actors.

It retires the earlier releases by itself, so a deployment goes on if its launcher dies halfway.
"""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial

from callboard.cluster.deploy.registry import CurrentRelease, Registry
from callboard.cluster.deploy.watchdog import keep_watched
from callboard.cluster.hosts import Gone, Unreachable
from callboard.cluster.lifecycle.heartbeats import HEARTBEAT_SECONDS
from callboard.cluster.lifecycle.manager import ActorManager
from callboard.cluster.lifecycle.status import Status
from callboard.cluster.on_ray.host import RayHost
from callboard.messages.codec import Codec
from callboard.messages.errors import CallboardError, ClusterError, Problem, StoreError
from callboard.messages.requests import PROTOCOL
from callboard.messages.values import Value
from callboard.supervisor.journal.store import Store

log = logging.getLogger("callboard")

NAME = "keeper"
"""Deployments of earlier versions run under this name, and must still be found."""
RETIRE_SECONDS = 120.0
"""For the jobs under way. Well below the time for which a job may wait for a replica."""
_STOP_SECONDS = 30.0
_LOCK_TRIES = 20


class ControllerReply(Value):
    problem: Problem | None = None
    status: Status | None = None


REPLY: Codec[ControllerReply] = Codec(ControllerReply)


class DeploymentController:
    def __init__(self, team: str, release: str, earlier: Iterable[str]) -> None:
        self._registry = Registry(team)
        self._release = release
        # Named by the launcher: by the time that this runs, a later release may be there too.
        self._earlier = earlier
        self._exits = ExitStack()
        self._manager: ActorManager | None = None
        self._opening = asyncio.create_task(self._open())

    async def _open(self) -> ActorManager:
        registry, id = self._registry, self._release
        release, checkpoint = registry.release(id), registry.checkpoint(id)
        assert release
        plan = release.plan()
        self._watched = asyncio.create_task(keep_watched(HEARTBEAT_SECONDS + plan.supervision.frozen_after))
        if not checkpoint:
            await retire(registry, self._earlier)
        await self._own(plan.store)
        host = RayHost(None, namespace=registry.namespace(id), bundle_uri=release.bundle_uri)
        manager = self._manager = ActorManager(host, plan, partial(registry.save_checkpoint, id))
        if checkpoint:
            manager.resume(checkpoint)
        else:
            manager.on_trial = True
            await manager.start()
        if manager.on_trial:
            manager.spawn(self._end_trial(manager))
        registry.set_current(
            CurrentRelease(release=id, chart=plan.chart, shards=plan.shards, protocol=PROTOCOL)
        )
        return manager

    async def _own(self, store: Store) -> None:
        for _ in range(_LOCK_TRIES):  # The last owner may have been killed only a moment ago.
            with suppress(StoreError):
                return self._exits.enter_context(store.owned())
            await asyncio.sleep(0.25)
        return self._exits.enter_context(store.owned())

    async def _end_trial(self, manager: ActorManager) -> None:
        with suppress(CallboardError):
            await manager.ready(hurry=False)
            manager.on_trial = False
            manager.publish()

    async def _answer(self, work: Callable[[ActorManager], Awaitable[Status | None]]) -> bytes:
        await asyncio.wait([self._opening])
        if self._opening.cancelled():
            raise Unreachable
        try:
            return REPLY.pack(ControllerReply(status=await work(self._opening.result())))
        except CallboardError as error:
            return REPLY.pack(ControllerReply(problem=Problem.of(error)))
        except Exception as bug:  # If raised, it would pass for a restart, and the caller would keep asking.
            log.exception("The actor manager met an unexpected error")
            return REPLY.pack(
                ControllerReply(
                    problem=Problem.of(ClusterError(f"The team's actor manager failed: {bug!r}."))
                )
            )

    async def ready(self) -> bytes:
        return await self._answer(lambda manager: manager.ready(hurry=False))

    async def scale(self, agent: str, replicas: int) -> bytes:
        return await self._answer(lambda manager: manager.scale(agent, replicas))

    async def status(self) -> bytes:
        async def with_pid(manager: ActorManager) -> Status:
            return (await manager.status()).model_copy(update={"keeper_pid": os.getpid()})

        return await self._answer(with_pid)

    async def check_shard(self, number: int) -> bytes:
        async def check(manager: ActorManager) -> None:
            if number < len(manager.shards):  # The caller may still be counting an earlier release's.
                await manager.check_shard(number)

        return await self._answer(check)

    async def retire(self) -> None:
        # A release that has just come back from a crash may have jobs to finish.
        await asyncio.wait([self._opening], timeout=1)
        self._opening.cancel()
        with self._exits:
            if self._manager:
                await self._manager.retire(RETIRE_SECONDS)


async def retire(registry: Registry, releases: Iterable[str]) -> None:
    """Drain and remove them. One whose manager does not answer is removed all the same."""
    for release in releases:
        namespace = registry.namespace(release)
        controller = namespace.handle(NAME)
        with suppress(TimeoutError, Gone):
            async with asyncio.timeout(RETIRE_SECONDS + _STOP_SECONDS):
                await call_through_restarts(partial(controller.call, "retire"))
        controller.kill()  # First, or it would bring the others back.
        for name in registry.actors().get(release, ()):
            namespace.handle(name).kill()
        registry.forget(release)


async def call_through_restarts(call: Callable[[], Awaitable[bytes]]) -> bytes:
    """Repeats until the controller answers, or is `Gone`. The caller bounds the wait."""
    while True:
        try:
            return await call()
        except Gone:
            raise
        except Unreachable:
            await asyncio.sleep(0.25)
