"""The detached actor that runs a deployment's actor manager. After a restart it adopts the same actors.

It retires the earlier releases by itself, so a deployment goes on if its launcher dies halfway. If its own
release then cannot start, it also brings the last good one back.
"""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from callboard.cluster.deploy.registry import CurrentRelease, Registry, Release, Trial
from callboard.cluster.deploy.watchdog import keep_watched
from callboard.cluster.hosts import Gone, Handle, Unreachable
from callboard.cluster.lifecycle.heartbeats import HEARTBEAT_SECONDS
from callboard.cluster.lifecycle.manager import ActorManager
from callboard.cluster.lifecycle.status import Status
from callboard.cluster.on_ray.cluster_state import on_node
from callboard.cluster.on_ray.host import RayHost
from callboard.journal.store import Store
from callboard.messages.codec import Codec
from callboard.messages.errors import Busy, CallboardError, ClusterError, Problem, StoreError
from callboard.messages.values import Value

log = logging.getLogger("callboard")

NAME = "controller"
RETIRE_SECONDS = 120.0
"""For the jobs under way. Well below the time for which a job may wait for a replica."""
_STOP_SECONDS = 30.0
_LOCK_TRIES = 20
_ON_THE_HEAD = {"node:__internal_head__": 0.001}
"""A cluster does not outlive its head node, so the manager is safest there."""


class ControllerReply(Value):
    problem: Problem | None = None
    status: Status | None = None


REPLY: Codec[ControllerReply] = Codec(ControllerReply)


class DeploymentController:
    def __init__(self, team: str, release: str, earlier: Iterable[str]) -> None:
        self._registry = Registry(team)
        self._release = release
        # The launcher lists these. Listing them here could include a release that was launched after this.
        self._earlier = earlier
        self._exits = ExitStack()
        self._manager: ActorManager | None = None
        self._opening = asyncio.create_task(self._open())
        self._trial = asyncio.create_task(self._run_trial())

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
            manager.pool.on_trial = True
            await manager.start()
        registry.set_current(
            CurrentRelease(release=id, chart=plan.chart, shards=plan.shards, digest=release.digest)
        )
        return manager

    async def _own(self, store: Store) -> None:
        for _ in range(_LOCK_TRIES):  # The last owner may have been killed only a moment ago.
            with suppress(StoreError):
                return self._exits.enter_context(store.owned())
            await asyncio.sleep(0.25)
        return self._exits.enter_context(store.owned())

    async def _run_trial(self) -> None:
        try:
            manager = await asyncio.shield(self._opening)
            await manager.ready(hurry=False)
            self._end_trial(manager)
        except Exception as failure:
            while self._registry.trial(self._release):
                # A launcher that is still there holds the lock, and will retire this release itself.
                await asyncio.sleep(1)
                with suppress(Busy), self._registry.lock():
                    log.error("The release cannot start, and its launcher is gone. %s", failure)
                    return await self._roll_back()

    def _end_trial(self, manager: ActorManager) -> None:
        if not self._trial.cancelling():  # Stopping the actors also ends the wait for them.
            self._registry.end_trial(self._release)
            if manager.pool.on_trial:
                manager.pool.on_trial = False
                manager.pool.publish()

    async def _roll_back(self) -> None:
        registry, id = self._registry, self._release
        if not (trial := registry.trial(id)) or registry.actors().keys() - {id, *self._earlier}:
            return  # A later release is taking this one's place.
        if trial.fallback:
            launch(registry, trial.fallback, Trial(is_restored=True))
            return
        if self._manager:
            await self._manager.retire(RETIRE_SECONDS)
        registry.clear_current()
        registry.forget(id)
        registry.namespace(id).handle(NAME).kill()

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
        async def proven(manager: ActorManager) -> None:
            await manager.ready(hurry=False)
            self._end_trial(manager)  # Before answering, since the launcher may deploy again at once.

        return await self._answer(proven)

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
        self._trial.cancel()
        # A release that has just come back from a crash may have jobs to finish.
        await asyncio.wait([self._opening], timeout=1)
        self._opening.cancel()
        with self._exits:
            if self._manager:
                await self._manager.retire(RETIRE_SECONDS)


def launch(registry: Registry, release: Release, trial: Trial) -> Handle:
    """Start a controller, which takes the place of all others. Call with the registry's lock."""
    earlier = registry.releases()
    id = registry.add(release)
    registry.begin_trial(id, trial)
    where: dict[str, Any] = (
        {"scheduling_strategy": on_node(release.node)} if release.node else {"resources": _ON_THE_HEAD}
    )
    return registry.namespace(id).create(
        NAME, DeploymentController, registry.team, id, earlier, num_cpus=0, **where
    )


async def retire(registry: Registry, releases: Iterable[str]) -> None:
    """Drain and remove them. One whose manager does not answer is removed all the same."""
    for release in releases:
        namespace = registry.namespace(release)
        controller = namespace.handle(NAME)
        with suppress(TimeoutError, Gone):
            async with asyncio.timeout(RETIRE_SECONDS + _STOP_SECONDS):
                await call_through_restarts(partial(controller.call, "retire"))
        controller.kill()  # First, or it would restart the actors that are killed next.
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
