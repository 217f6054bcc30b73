"""One managed actor: started, watched by heartbeat, and restarted when it fails."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal

from callboard.cluster.hosts import Gone, Handle, Unreachable
from callboard.cluster.lifecycle import environment
from callboard.cluster.lifecycle.heartbeats import HEARTBEAT, HEARTBEAT_SECONDS, Heartbeat
from callboard.cluster.lifecycle.plan import ActorCheckpoint
from callboard.cluster.lifecycle.status import ActorState, ActorStatus
from callboard.cluster.lifecycle.supervision import Restarts, Supervision
from callboard.messages.errors import CallboardError, ClusterError, Problem
from callboard.messages.values import new_id

log = logging.getLogger("callboard")

_START_SECONDS = 180.0
_RETRY_AFTER_REFUSAL = 10.0
_TICK = 0.25
_SPAWNS = 3
_FALSE_STARTS = 5
"""In a row. Slow ones would never reach the bound on restarts, and would be waited for without end."""


class Frozen(Unreachable):
    """The actor does not answer."""


class ManagedActor:
    def __init__(
        self,
        role: Literal["agent", "supervisor"],
        name: str,
        replica: int,
        policy: Supervision,
        *,
        spawn: Callable[[], Handle],
        config: Callable[["ManagedActor"], Sequence[Any]],
        on_change: Callable[["ManagedActor"], None],
        on_heartbeat: Callable[["ManagedActor", Heartbeat], None],
        spare: Callable[[], Handle | None] | None = None,
    ) -> None:
        self.role, self.name, self.replica = role, name, replica
        self.state: ActorState = "pending"
        self.incarnation: str | None = None
        self.crashed: str | None = None
        """The incarnation that has just ended, while `on_change` is being told so."""
        self.has_served = False
        self.draining = False
        self.problem: Problem | None = None
        self.heartbeat: Heartbeat | None = None
        self.restarts = Restarts(policy)
        self.settled = asyncio.Event()
        """Set while the actor is serving or is down."""
        self._policy = policy
        self._spawn, self._config, self._on_change, self._on_heartbeat = (
            spawn,
            config,
            on_change,
            on_heartbeat,
        )
        self._spare = spare
        self._false_starts = 0
        self._handle: Handle | None = None
        self._task: asyncio.Task[None] | None = None

    def __str__(self) -> str:
        return f"Agent {self.name!r}" if self.role == "agent" else f"Supervisor shard {self.replica}"

    @property
    def handle(self) -> Handle:
        self._handle = self._handle or self._spawn()
        return self._handle

    def start(self) -> None:
        if not self._task:
            self.state = "serving" if self.incarnation else "starting"
            self._task = asyncio.create_task(self._keep())

    def checkpoint(self) -> ActorCheckpoint:
        return ActorCheckpoint(
            name=self.name,
            replica=self.replica,
            incarnation=self.incarnation if self.state == "serving" else None,
            has_served=self.has_served,
            draining=self.draining,
            restarts=self.restarts.count,
        )

    def adopt(self, saved: ActorCheckpoint) -> None:
        """Go on watching an earlier manager's actor. A heartbeat will show whether it has restarted since."""
        self.incarnation, self.has_served, self.draining = saved.incarnation, saved.has_served, saved.draining
        self.restarts.count = saved.restarts
        if self.incarnation:
            self.settled.set()
        self.start()

    async def _keep(self) -> None:
        clock = asyncio.get_running_loop().time
        while True:
            born = None
            try:
                if self.state != "serving":
                    await self._bring_up()
                born = clock()
                await self._watch()
            except CallboardError as refusal:
                self._become("down", problem=Problem.of(refusal))
                await asyncio.sleep(_RETRY_AFTER_REFUSAL)
            except Unreachable as failure:
                self._false_starts += born is None
                await self._handle_failure(failure, lived=0 if born is None else clock() - born)
            except Exception as bug:  # If this task ended, so would the watch, and no waiter would be told.
                log.exception("%s met an unexpected error", self)
                self._become("down", problem=Problem.of(ClusterError(f"{self} cannot be run: {bug!r}.")))
                await asyncio.sleep(_RETRY_AFTER_REFUSAL)

    async def _bring_up(self) -> None:
        await self._await_blank()
        self._become("starting", incarnation=new_id(self.role), problem=self.problem)
        heartbeat = await self._ask("start", self.incarnation, *self._config(self), patience=_START_SECONDS)
        if heartbeat.problem:
            raise heartbeat.problem.error()
        self.has_served, self._false_starts = True, 0
        self._become("serving", incarnation=self.incarnation)

    async def _await_blank(self) -> None:
        """Wait for a process that has not been started."""
        spawns = 1
        with suppress(TimeoutError):
            async with asyncio.timeout(_START_SECONDS):
                while True:
                    try:
                        if not HEARTBEAT.unpack(await self.handle.call("heartbeat", False)).incarnation:
                            return
                        self.handle.restart()
                        await asyncio.sleep(_TICK)
                    except Gone as cause:
                        self._handle = None
                        if (spawns := spawns + 1) > _SPAWNS:
                            raise ClusterError(f"{self} cannot be started by Ray: {cause}") from None
                        await asyncio.sleep(_TICK)
                    except Unreachable:
                        await asyncio.sleep(0.05)
        self.handle.restart()
        raise ClusterError(
            f"{self} got no process from Ray within {_START_SECONDS:g} seconds. "
            "Other work may be holding the resources that it needs."
        )

    async def _watch(self) -> None:
        while True:
            heartbeat = await self._ask(
                "heartbeat", True, patience=HEARTBEAT_SECONDS + self._policy.frozen_after
            )
            if heartbeat.incarnation != self.incarnation or heartbeat.problem:
                raise Unreachable

    async def _ask(self, method: str, *args: Any, patience: float) -> Heartbeat:
        # Patience is counted in ticks, so a pause of this process, or of the whole machine, is not held
        # against the actor.
        call = asyncio.ensure_future(self.handle.call(method, *args))
        try:
            while not (await asyncio.wait([call], timeout=_TICK))[0]:
                if (patience := patience - _TICK) <= 0:
                    raise Frozen
        finally:
            call.cancel()
        heartbeat = HEARTBEAT.unpack(call.result())
        environment.replay(heartbeat.lines, self.name)
        if heartbeat.incarnation == self.incarnation:
            self.heartbeat = heartbeat
            self._on_heartbeat(self, heartbeat)
        return heartbeat

    async def _handle_failure(self, failure: Unreachable, lived: float) -> None:
        pause, exhausted = self.restarts.after_death(asyncio.get_running_loop().time(), lived)
        fate = "froze" if isinstance(failure, Frozen) else "died"
        log.warning("%s %s. It will be restarted.", self, fate)
        log.debug("%s: %r", self, failure)
        self.crashed = self.incarnation
        if exhausted or self._false_starts >= _FALSE_STARTS:
            cause = (
                f"failed more than {self._policy.restarts} times in {self._policy.within:g} seconds"
                if exhausted
                else f"{fate} while starting, {self._false_starts} times in a row"
            )
            error = ClusterError(f"{self} {cause}. It will be tried again later.")
            self._become("down", problem=Problem.of(error))
        else:
            self._become("starting", problem=self.problem)
        self.crashed = None
        if self._spare and (spare := self._spare()):
            self.handle.kill()
            self._handle = spare
        elif isinstance(failure, Frozen):
            self.handle.restart()
        await asyncio.sleep(pause)

    def _become(
        self, state: ActorState, incarnation: str | None = None, problem: Problem | None = None
    ) -> None:
        self.state, self.incarnation, self.problem = state, incarnation, problem
        if not incarnation:
            self.heartbeat = None
        if state == "starting":
            self.settled.clear()
        else:
            self.settled.set()
        self._on_change(self)

    async def refresh(self) -> None:
        if self.state == "serving":
            with suppress(Unreachable):
                await self._ask("heartbeat", False, patience=HEARTBEAT_SECONDS)

    async def stop(self, grace: float) -> None:
        """The watch goes on meanwhile, so that a long grace is not spent on a frozen actor."""
        try:
            if self._handle and self.state == "serving":
                with suppress(Unreachable):
                    await self._ask("stop", grace, patience=grace + 5)
        finally:
            if self._task:
                self._task.cancel()
            if self._handle:
                self._handle.kill()
            self.settled.set()
        if self._task:
            await asyncio.wait([self._task])

    def status(self, jobs: int) -> ActorStatus:
        return ActorStatus(
            role=self.role,
            name=self.name,
            replica=self.replica,
            state="draining" if self.draining else self.state,
            pid=self.heartbeat.pid if self.heartbeat else None,
            node=self.heartbeat.node if self.heartbeat else None,
            restarts=self.restarts.count,
            sessions=self.heartbeat.sessions if self.heartbeat else 0,
            jobs=jobs,
            problem=self.problem.message
            if self.problem
            else self.heartbeat.warning
            if self.heartbeat
            else None,
        )


async def serving(actors: Sequence[ManagedActor]) -> None:
    """Raises the problem of the first that is down."""
    for actor in actors:
        await actor.settled.wait()
        if actor.problem:
            raise actor.problem.error()
