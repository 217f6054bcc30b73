"""One managed actor: started, watched by heartbeat, and restarted when it fails."""

import asyncio
import functools
import logging
import math
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, Literal

from callboard.cluster.hosts import Gone, Handle, Unreachable
from callboard.cluster.lifecycle import environment
from callboard.cluster.lifecycle.heartbeats import (
    HEARTBEAT,
    HEARTBEAT_SECONDS,
    QUIET_HEARTBEAT_SECONDS,
    Heartbeat,
)
from callboard.cluster.lifecycle.plan import ActorCheckpoint, Shortage, Supervision
from callboard.cluster.lifecycle.status import ActorState, ActorStatus
from callboard.messages.errors import CallboardError, ClusterError, Problem
from callboard.messages.releases import member_in, name_of_release
from callboard.messages.values import new_id

log = logging.getLogger("callboard")

_START_SECONDS = 180.0
_SLOW_START_SECONDS = 15.0
_NEW_NODE_SECONDS = 600.0
_SHORTAGE_CHECK_SECONDS = 3.0
_RETRY_AFTER_REFUSAL = 10.0
_TICK = 0.25
_SPAWNS = 3
_STEADY_SECONDS = 5.0
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 5.0
_FALSE_STARTS = 5
"""Failed starts in a row before giving up. Slow failures would never reach `Supervision.restarts`."""


class Frozen(Unreachable):
    """The actor does not answer."""


class Restarts:
    """One actor's restarts, and the pause before the next."""

    def __init__(self, policy: Supervision) -> None:
        self.count = 0
        self.policy = policy
        self._times: deque[float] = deque()
        self._short_incarnations = 0

    def after_death(self, now: float, lived: float) -> tuple[float, bool]:
        """How long to wait before the next incarnation, and whether that is because the bound is reached."""
        self.count += 1
        while self._times and self._times[0] <= now - self.policy.within:
            self._times.popleft()
        self._times.append(now)
        if len(self._times) > self.policy.restarts:
            return self._times[0] + self.policy.within - now, True
        self._short_incarnations = self._short_incarnations + 1 if lived < _STEADY_SECONDS else 0
        return min(_FIRST_PAUSE * (2**self._short_incarnations - 1), _LONGEST_PAUSE), False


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
        shortage: Callable[[], Shortage | None] | None = None,
        starts: asyncio.Semaphore | None = None,
        release: str = "",
    ) -> None:
        """`starts` is shared by the actors of which only a few may start at once."""
        self._starts = starts
        self._let_next_start: Callable[[], None] = lambda: None
        self.release, self.member = release, member_in(release, name)
        self.lacks_room = False
        """No node has room for it, and none is on its way."""
        self.role, self.name, self.replica = role, name, replica
        self.state: ActorState = "pending"
        self.incarnation: str | None = None
        self.crashed: str | None = None
        """The incarnation that has just ended, while `on_change` is being told so."""
        self.has_served = False
        self.predecessor: str | None = None
        """While a shard starts: the run whose store it has found."""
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
        self._spare, self._find_shortage = spare, shortage
        self._shortage: Shortage | None = None
        """Why it has no process yet."""
        self._took_job_at = -math.inf
        self._false_starts = 0
        self._handle: Handle | None = None
        self._task: asyncio.Task[None] | None = None

    def __str__(self) -> str:
        return f"Agent {self.name!r}" if self.role == "agent" else f"Supervisor shard {self.replica}"

    @property
    def handle(self) -> Handle:
        self._handle = self._handle or self._spawn()
        return self._handle

    @property
    def is_working(self) -> bool:
        """Whether it has just taken a job, which may be over already."""
        return asyncio.get_running_loop().time() < self._took_job_at + 2 * HEARTBEAT_SECONDS

    def start(self) -> None:
        if not self._task:
            self.state = "serving" if self.incarnation else "starting"
            self._task = asyncio.create_task(self._keep())

    def supervise_by(self, policy: Supervision) -> None:
        self._policy = self.restarts.policy = policy

    def checkpoint(self) -> ActorCheckpoint:
        return ActorCheckpoint(
            name=self.name,
            release=self.release,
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
                    async with self._turn_to_start():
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

    @asynccontextmanager
    async def _turn_to_start(self) -> AsyncIterator[None]:
        """One that takes long, as when it waits for a node, lets the next begin. A restart never waits."""
        if not self._starts or self.has_served:
            yield
            return
        await self._starts.acquire()
        release = self._let_next_start = functools.cache(self._starts.release)  # Only once.
        timer = asyncio.get_running_loop().call_later(_SLOW_START_SECONDS, release)
        try:
            yield
        finally:
            timer.cancel()
            release()

    async def _bring_up(self) -> None:
        await self._await_blank()
        self._become("starting", incarnation=new_id(self.role), problem=self.problem)
        while True:
            config = self._config(self)
            heartbeat = await self._ask("start", self.incarnation, *config, patience=_START_SECONDS)
            self.predecessor = heartbeat.predecessor
            if not self.predecessor:
                break
        if heartbeat.problem:
            raise heartbeat.problem.error()
        self.has_served, self._false_starts = True, 0
        self._become("serving", incarnation=self.incarnation)

    async def _await_blank(self) -> None:
        """Wait for a process that has not been started."""
        clock = asyncio.get_running_loop().time
        spawns, began = 1, clock()
        with suppress(TimeoutError):
            async with asyncio.timeout(_START_SECONDS) as limit:
                while True:
                    try:
                        if not (await self._first_heartbeat(limit)).incarnation:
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
        reason = self._shortage.reason if self._shortage else "Other work may be holding what it needs."
        raise ClusterError(f"{self} got no process from Ray within {clock() - began:.0f} seconds. {reason}")

    async def _first_heartbeat(self, limit: asyncio.Timeout) -> Heartbeat:
        """While Ray has no room for the actor, this notes why, and allows for a new node."""
        latest = asyncio.get_running_loop().time() + _NEW_NODE_SECONDS
        call = asyncio.ensure_future(self.handle.call("heartbeat", 0))
        try:
            while not (await asyncio.wait([call], timeout=_SHORTAGE_CHECK_SECONDS))[0]:
                self._shortage = shortage = self._find_shortage() if self._find_shortage else None
                self.lacks_room = bool(shortage and shortage.outlook != "growing")
                if shortage:
                    self._let_next_start()
                if shortage and shortage.outlook == "refused":
                    raise ClusterError(f"{self} cannot be started. {shortage.reason}")
                if shortage and shortage.outlook == "growing":
                    limit.reschedule(latest)
        finally:
            call.cancel()
        self.lacks_room = False
        return HEARTBEAT.unpack(call.result())

    async def _watch(self) -> None:
        periods, earlier = 1, None
        while True:
            policy = self._policy
            quiet = int(min(QUIET_HEARTBEAT_SECONDS, policy.frozen_after / 3, policy.shrink_after / 3)) or 1
            heartbeat = await self._ask(
                "heartbeat", periods, patience=periods * HEARTBEAT_SECONDS + policy.frozen_after
            )
            periods, earlier = quiet if heartbeat == earlier else 1, heartbeat
            if heartbeat.incarnation != self.incarnation or heartbeat.problem:
                raise Unreachable

    async def _ask(self, method: str, *args: Any, patience: float) -> Heartbeat:
        # Patience is counted in ticks, so a pause of this process, or of the whole machine, is not held
        # against the actor.
        call = asyncio.ensure_future(self.handle.call(method, *args))
        tick = min(max(_TICK, patience / 16), HEARTBEAT_SECONDS)
        try:
            while not (await asyncio.wait([call], timeout=tick))[0]:
                if (patience := patience - tick) <= 0:
                    raise Frozen
        finally:
            call.cancel()
        heartbeat = HEARTBEAT.unpack(call.result())
        environment.replay(heartbeat.lines, self.name)
        if heartbeat.incarnation == self.incarnation:
            if self.heartbeat and heartbeat.jobs_taken > self.heartbeat.jobs_taken:
                self._took_job_at = asyncio.get_running_loop().time()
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
            last = str(failure).strip().rpartition("\n")[2][:300]  # The end of a traceback names the error.
            error = ClusterError(f"{self} {cause}{last and f' ({last})'}. It will be tried again later.")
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
        self._shortage = None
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
                await self._ask("heartbeat", 0, patience=HEARTBEAT_SECONDS)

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
        state, problem = self.state, self.heartbeat.warning if self.heartbeat else None
        if self.problem:
            problem = self.problem.message
        elif self._shortage:
            state, problem = "pending", self._shortage.reason
        return ActorStatus(
            role=self.role,
            name=self.name,
            replica=self.replica,
            state="draining" if self.draining else state,
            pid=self.heartbeat.pid if self.heartbeat else None,
            node=self.heartbeat.node if self.heartbeat else None,
            restarts=self.restarts.count,
            sessions=self.heartbeat.sessions if self.heartbeat else 0,
            jobs=jobs,
            problem=problem,
            release=name_of_release(self.release) or None,
        )


async def serving(actors: Sequence[ManagedActor]) -> None:
    """Raises the problem of the first that is down."""
    for actor in actors:
        await actor.settled.wait()
        if actor.problem:
            raise actor.problem.error()
