"""The detached actor that runs a deployment's actor manager. After a restart it adopts the same actors.

A controller and its shards are a generation, in which any number of releases come and go. A new generation
retires the earlier ones by itself, so a deployment goes on if its launcher dies halfway. If it then cannot
start, it also brings the last good release back.
"""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from callboard.cluster.deploy.registry import CurrentRelease, Probation, Registry, Release
from callboard.cluster.deploy.watchdog import keep_watched
from callboard.cluster.hosts import Gone, Handle, Unreachable
from callboard.cluster.lifecycle.heartbeats import HEARTBEAT_SECONDS
from callboard.cluster.lifecycle.manager import ActorManager
from callboard.cluster.lifecycle.plan import Checkpoint, Rollout
from callboard.cluster.lifecycle.status import Status
from callboard.cluster.on_ray.cluster_state import on_node
from callboard.cluster.on_ray.host import RayHost
from callboard.journal.store import Store
from callboard.messages.codec import Codec
from callboard.messages.errors import Busy, CallboardError, ClusterError, Conflict, Problem, StoreError
from callboard.messages.releases import name_of_release, new_release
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
    awaited: str | None = None
    """The release that has yet to take over."""
    notices: tuple[str, ...] = ()


REPLY: Codec[ControllerReply] = Codec(ControllerReply)
RELEASE: Codec[Release] = Codec(Release)


class DeploymentController:
    def __init__(self, team: str, generation: str, earlier: Iterable[str]) -> None:
        self._registry = Registry(team)
        self._id = generation
        # The launcher lists these. Listing them here could include one that was launched after this.
        self._earlier = earlier
        self._exits = ExitStack()
        self._manager: ActorManager | None = None
        self._announced: Rollout | None = None
        self._watchdog: tuple[float, asyncio.Task[None]] | None = None
        self._opening = asyncio.create_task(self._open())
        self._probation = asyncio.create_task(self._run_probation())

    async def _open(self) -> ActorManager:
        registry, id = self._registry, self._id
        release, checkpoint = registry.release(id), registry.checkpoint(id)
        assert release
        self._watch(release)
        if checkpoint:
            release = registry.kept(id, checkpoint.rollout.current)
        else:
            await retire(registry, self._earlier)
            registry.keep(id, release)
        await self._own(release.store)
        shard_host = RayHost(None, namespace=registry.namespace(id))
        manager = self._manager = ActorManager(self._host(release), release.plan(), self._save, shard_host)
        pool = manager.pool
        if checkpoint:
            for other in (registry.kept(id, one) for one in checkpoint.rollout.running[1:]):
                pool.plans[other.release], pool.hosts[other.release] = other.plan(), self._host(other)
            manager.resume(checkpoint)
        else:
            probation = registry.probation(id)
            if probation and (before := probation.fallback) and before.callboard == release.callboard:
                registry.keep(id, before)
                pool.rollout = Rollout(current=release.release, earlier=(before.release,))
            pool.on_probation = True
            await manager.start()
        self._announce(pool.rollout)
        return manager

    def _host(self, release: Release) -> RayHost:
        namespace = self._registry.namespace(self._id, release.release)
        return RayHost(None, namespace=namespace, bundle_uri=release.bundle_uri)

    def _watch(self, release: Release) -> None:
        patience = HEARTBEAT_SECONDS + release.supervision.frozen_after
        if not self._watchdog or self._watchdog[0] != patience:
            if self._watchdog:
                self._watchdog[1].cancel()
            self._watchdog = (patience, asyncio.create_task(keep_watched(patience)))

    def _save(self, checkpoint: Checkpoint) -> None:
        self._registry.save_checkpoint(self._id, checkpoint)
        if self._announced and checkpoint.rollout != self._announced:
            self._announce(checkpoint.rollout)

    def _announce(self, rollout: Rollout) -> None:
        """To clients and launchers. All of it follows from the checkpoint, so a restart does it again."""
        registry, id = self._registry, self._id
        if not self._announced or self._announced.current != rollout.current:
            registry.set_release(id, release := registry.kept(id, rollout.current))
            registry.set_current(
                CurrentRelease(
                    generation=id, chart=release.chart, shards=release.shards, digest=release.digest
                )
            )
            self._watch(release)
        registry.keep_only(id, (*rollout.running, *rollout.earlier))
        self._announced = rollout

    async def _own(self, store: Store) -> None:
        for _ in range(_LOCK_TRIES):  # The last owner may have been killed only a moment ago.
            with suppress(StoreError):
                return self._exits.enter_context(store.owned())
            await asyncio.sleep(0.25)
        return self._exits.enter_context(store.owned())

    async def _run_probation(self) -> None:
        try:
            manager = await asyncio.shield(self._opening)
            await manager.ready(hurry=False)
            self._end_probation(manager)
        except Exception as failure:
            while self._registry.probation(self._id):
                # A launcher that is still there holds the lock, and will retire this release itself.
                await asyncio.sleep(1)
                with suppress(Busy), self._registry.lock():
                    log.error("The release cannot start, and its launcher is gone. %s", failure)
                    return await self._roll_back()

    def _end_probation(self, manager: ActorManager) -> None:
        if not self._probation.cancelling():  # Stopping the actors also ends the wait for them.
            self._registry.end_probation(self._id)
            if manager.pool.on_probation:
                manager.pool.on_probation = False
                manager.pool.publish()

    async def _roll_back(self) -> None:
        registry, id = self._registry, self._id
        if not (probation := registry.probation(id)) or registry.actors().keys() - {id, *self._earlier}:
            return  # A later one is taking this one's place.
        if probation.fallback:
            launch(registry, probation.fallback, Probation(is_restored=True))
            return
        if self._manager:
            await self._manager.retire(RETIRE_SECONDS)
        registry.clear_current()
        registry.forget(id)
        registry.namespace(id).handle(NAME).kill()

    async def _answer(self, work: Callable[[ActorManager], Awaitable[ControllerReply | None]]) -> bytes:
        await asyncio.wait([self._opening])
        if self._opening.cancelled():
            raise Unreachable
        try:
            return REPLY.pack(await work(self._opening.result()) or ControllerReply())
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
            self._end_probation(manager)  # Before answering, since the launcher may deploy again at once.

        return await self._answer(proven)

    # A caller repeats each of these until it has an answer, and then asks for the `outcome`.

    async def add(self, packed: bytes, traffic: float | None) -> bytes:
        async def add(manager: ActorManager) -> ControllerReply:
            release, rollout = RELEASE.unpack(packed), manager.pool.rollout
            if release.release not in (*rollout.running, rollout.failure and rollout.failure[0]):
                self._add(manager, release, traffic)
            return ControllerReply(awaited=release.release)

        return await self._answer(add)

    def _add(self, manager: ActorManager, release: Release, traffic: float | None, **how: Any) -> None:
        self._registry.keep(self._id, release)
        manager.releases.add(release.plan(), self._host(release), traffic, **how)

    async def promote(self, request: str) -> bytes:
        async def promote(manager: ActorManager) -> ControllerReply:
            if manager.pool.rollout.request != request:
                manager.releases.promote(request)
            return ControllerReply(awaited=manager.pool.rollout.current)

        return await self._answer(promote)

    async def rollback(self, request: str) -> bytes:
        async def roll_back(manager: ActorManager) -> ControllerReply:
            rollout, plan = manager.pool.rollout, manager.plan
            if rollout.request != request and not manager.releases.withdraw(request):
                if not rollout.earlier:
                    raise Conflict("There is no earlier release to return to.")
                earlier = self._registry.kept(self._id, rollout.earlier[0])
                id, node = (
                    new_release(name_of_release(earlier.release)),
                    self._registry.kept(self._id, rollout.current).node,
                )
                again = earlier.model_copy(
                    update={"release": id, "store": plan.store, "shards": plan.shards, "node": node}
                )
                self._add(manager, again, None, rollback=request)
            return ControllerReply(awaited=manager.pool.rollout.starting or manager.pool.rollout.current)

        return await self._answer(roll_back)

    async def outcome(self, release: str) -> bytes:
        async def outcome(manager: ActorManager) -> ControllerReply:
            awaited = None if manager.releases.has_outcome(release) else release
            return ControllerReply(awaited=awaited, notices=tuple(manager.releases.notices))

        return await self._answer(outcome)

    async def scale(self, agent: str, replicas: int) -> bytes:
        return await self._answer(lambda manager: manager.scale(agent, replicas))

    async def status(self) -> bytes:
        async def with_pid(manager: ActorManager) -> ControllerReply:
            return ControllerReply(
                status=(await manager.status()).model_copy(update={"keeper_pid": os.getpid()})
            )

        return await self._answer(with_pid)

    async def check_shard(self, number: int) -> bytes:
        async def check(manager: ActorManager) -> None:
            if number < len(manager.shards):  # The caller may still be counting an earlier generation's.
                await manager.check_shard(number)

        return await self._answer(check)

    async def retire(self) -> None:
        self._probation.cancel()
        # One that has just come back from a crash may have jobs to finish.
        await asyncio.wait([self._opening], timeout=1)
        self._opening.cancel()
        with self._exits:
            if self._manager:
                await self._manager.retire(RETIRE_SECONDS)


def launch(registry: Registry, release: Release, probation: Probation) -> Handle:
    """Start a controller, which takes the place of all others. Call with the registry's lock."""
    earlier = registry.generations()
    id = registry.add(release)
    registry.begin_probation(id, probation)
    where: dict[str, Any] = (
        {"scheduling_strategy": on_node(release.node)} if release.node else {"resources": _ON_THE_HEAD}
    )
    return registry.namespace(id).create(
        NAME, DeploymentController, registry.team, id, earlier, num_cpus=0, **where
    )


async def retire(registry: Registry, generations: Iterable[str]) -> None:
    """Drain and remove them. One whose manager does not answer is removed all the same."""
    for id in generations:
        namespace = registry.namespace(id)
        controller = namespace.handle(NAME)
        with suppress(TimeoutError, Gone):
            async with asyncio.timeout(RETIRE_SECONDS + _STOP_SECONDS):
                await call_through_restarts(partial(controller.call, "retire"))
        controller.kill()  # First, or it would restart the actors that are killed next.
        for name in registry.actors().get(id, ()):
            namespace.handle(name).kill()
        registry.forget(id)


async def call_through_restarts(call: Callable[[], Awaitable[bytes]]) -> bytes:
    """Repeats until the controller answers, or is `Gone`. The caller bounds the wait."""
    while True:
        try:
            return await call()
        except Gone:
            raise
        except Unreachable:
            await asyncio.sleep(0.25)
