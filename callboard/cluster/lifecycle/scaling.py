"""Adding replicas and draining them, on request or with the load. No job is taken from a replica."""

import asyncio
import logging
import math
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from callboard.cluster.lifecycle.heartbeats import HEARTBEAT_SECONDS
from callboard.cluster.lifecycle.managed_actor import ManagedActor, serving
from callboard.cluster.lifecycle.plan import Supervision
from callboard.cluster.lifecycle.pool import ActorPool
from callboard.messages.errors import CallboardError, ClusterError, InvalidInput, NotFound
from callboard.messages.releases import member_in
from callboard.team.names import suggestion

_BURST_SECONDS = 2.0
"""Load that passes sooner is gone before a new replica would serve."""

log = logging.getLogger("callboard")

STOP_GRACE_SECONDS = 5.0
DRAIN_SECONDS = 600.0
_PAUSE_AFTER_FAILURE = 30.0


class Demand:
    def __init__(self, policy: Supervision, least: int, most: int) -> None:
        self.gives_way = False
        """Its replicas are making room for another release's, so none is added."""
        self.least = least
        self.most = most
        self.is_elastic = least < most
        self._policy = policy
        self._needs: deque[tuple[float, int]] = deque()

    def set(self, replicas: int) -> None:
        """What `scale` asked for. For an agent that follows the load, it is only the minimum."""
        self.least = replicas
        self._needs.clear()

    def note(self, now: float, jobs: int) -> None:
        need = max(self.least, min(math.ceil(jobs / self._policy.jobs_per_replica), self.most))
        self._needs.append((now, need))

    def replicas(self, now: float, jobs: int, present: int) -> int:
        """Grows once the load has lasted a moment, and shrinks once it has been lower for a long while."""
        self.note(now, jobs)
        longest = max(_BURST_SECONDS, self._policy.shrink_after)
        while len(self._needs) > 1 and self._needs[1][0] <= now - longest:
            self._needs.popleft()
        if lately := self._since(now - _BURST_SECONDS):
            present = max(present, min(lately))
        if for_long := self._since(now - self._policy.shrink_after):
            present = min(present, max(for_long))
        return present

    def _since(self, start: float) -> list[int]:
        """Empty unless the record goes back that far."""
        return [need for time, need in self._needs if time >= start] if self._needs[0][0] <= start else []


class Scaler:
    def __init__(self, pool: ActorPool) -> None:
        self.demands: dict[str, Demand] = {}
        """For each agent of each release, as `member_in` names it."""
        self._members: dict[str, tuple[str, str]] = {}
        self._pool = pool
        self.is_halted = False

    @property
    def least(self) -> dict[str, int]:
        return {member: demand.least for member, demand in self.demands.items()}

    def add(self, release: str) -> None:
        """Its replicas follow the load from now on."""
        plan = self._pool.plans[release]
        for name, agent in plan.agents.items():
            member = member_in(release, name)
            self._members[member] = (release, name)
            self.demands[member] = demand = Demand(plan.supervision, *agent.replicas)
            demand.set(plan.least(name))
            if demand.is_elastic:
                self._pool.spawn(self._follow(member, demand))

    def remove(self, release: str) -> None:
        for member in self.members_of(release):
            del self.demands[member], self._members[member]

    def members_of(self, release: str) -> list[str]:
        return [member for member, (its, _) in self._members.items() if its == release]

    def fill(self, member: str, replicas: int) -> None:
        """Start those that it lacks of so many."""
        for _ in range(replicas - len(self.staying(member))):
            self._pool.add_replica(*self._members[member]).start()

    def halt(self) -> None:
        self.is_halted = True

    def staying(self, agent: str) -> list[ManagedActor]:
        return [actor for actor in self._pool.replicas if actor.member == agent and not actor.draining]

    async def scale(self, agent: str, replicas: int) -> None:
        """In the current release, in one on trial, and in those that follow with the same declaration."""
        pool = self._pool
        serving = [pool.plans[one] for one in (pool.rollout.current, pool.rollout.trial) if one is not None]
        if not (plans := [plan for plan in serving if agent in plan.agents]):
            raise NotFound(f"The team has no agent {agent!r}. {suggestion(agent, pool.plan.agents)}")
        if not replicas and any(plan.agents[agent].replicas[0] for plan in plans):
            raise InvalidInput(
                f"Agent {agent!r} needs at least 1 replica. To let it have none, declare replicas=(0, n)."
            )
        for plan in plans:
            await self._scale(member_in(plan.release, agent), agent, replicas)

    async def _scale(self, member: str, agent: str, replicas: int) -> None:
        # In a task of the pool's, so that a caller who leaves does not leave it half done.
        scaling = self._pool.spawn(self._set(member, replicas))
        await asyncio.wait([scaling])
        if scaling.cancelled():
            raise ClusterError(f"The team was stopped while agent {agent!r} was being scaled.")
        scaling.result()

    async def _set(self, agent: str, replicas: int) -> None:
        if not (demand := self.demands.get(agent)):  # Its release has ended meanwhile.
            return
        before = demand.least
        self._demand(agent, replicas)
        try:
            await self._resize(agent, replicas)
        except CallboardError:
            self._demand(agent, min(before, replicas))
            self._pool.publish()  # The next deploy may read the number from the checkpoint.
            raise

    def _demand(self, member: str, replicas: int) -> None:
        """A release that is starting has already taken the earlier number, so it is told too."""
        if member not in self.demands:
            return
        self.demands[member].set(replicas)
        pool, (release, agent) = self._pool, self._members[member]
        starting = pool.rollout.starting
        if (
            starting
            and release == pool.rollout.current
            and pool.plans[starting].keeps_replicas(agent, pool.plan)
        ):
            self.demands[successor := member_in(starting, agent)].set(replicas)
            pool.spawn(self.drain(self.staying(successor)[replicas:]))

    async def _resize(self, agent: str, replicas: int, *, partly: bool = False) -> None:
        """If a new replica cannot start, the other new ones go as well, unless `partly`."""
        if self.is_halted or agent not in self._members:
            raise ClusterError("The team is being stopped or deployed again. Scale it afterwards.")
        present = sorted(self.staying(agent), key=lambda actor: (bool(actor.problem), actor.replica))
        added = [self._pool.add_replica(*self._members[agent]) for _ in range(replicas - len(present))]
        staying = present[:replicas] + added
        for actor in staying:
            actor.start()
        self._pool.publish()
        await self.drain(present[replicas:])
        try:
            await serving(staying)
        except CallboardError:
            for actor in added if partly else ():
                await actor.settled.wait()
            await self.drain([actor for actor in added if actor.problem or not partly])
            raise

    async def drain(self, actors: Sequence[ManagedActor], seconds: float = DRAIN_SECONDS) -> None:
        """Let replicas finish the jobs that they hold. Their sessions are reloaded elsewhere when needed."""
        if not actors:
            return
        pool = self._pool
        for actor in actors:
            actor.draining = True
        pool.publish()
        version = pool.membership.version

        def drained() -> bool:
            return pool.is_known_everywhere(version) and not any(
                pool.held()[one.incarnation or ""] for one in actors
            )

        clock = asyncio.get_running_loop().time
        deadline = clock() + seconds
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                while any(actor.incarnation for actor in actors) and not drained():
                    await asyncio.sleep(0.1)
                    await pool.hear_from_shards()
        # A shard that is down reports no jobs, so a replica may still be running tools.
        grace = max(STOP_GRACE_SECONDS, deadline - clock())
        await asyncio.gather(*(pool.remove_replica(actor, grace) for actor in actors))

    def start_for_work(self, agent: str) -> None:
        """A job waits for the agent, so its replicas start at once, and it gets one if it has none."""
        if agent in self.demands and not self.staying(agent) and not self.is_halted:
            log.info("Agent %r has work, and gets a replica.", agent)
            self.demands[agent].note(asyncio.get_running_loop().time(), jobs=1)
            self._pool.add_replica(*self._members[agent])
        for actor in self.staying(agent):
            actor.start()

    async def _follow(self, agent: str, demand: Demand) -> None:
        while not self.is_halted and agent in self.demands:
            if self._members[agent][0] == self._pool.rollout.starting:  # Its load is yet to come.
                await asyncio.sleep(HEARTBEAT_SECONDS)
                continue
            present = len(self.staying(agent))
            wanted = demand.replicas(asyncio.get_running_loop().time(), self._jobs(agent), present)
            if wanted != present and not demand.gives_way:
                log.info("Agent %r goes from %d to %d replicas.", agent, present, wanted)
                adjusting = self._pool.spawn(self._adjust(agent, wanted))
                if wanted > present:  # A drain may take long, and the load may come back meanwhile.
                    await adjusting
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _adjust(self, agent: str, replicas: int) -> None:
        try:
            await self._resize(agent, replicas, partly=True)
        except CallboardError as error:
            log.warning("Agent %r cannot have %d replicas. %s", agent, replicas, error)
            await asyncio.sleep(_PAUSE_AFTER_FAILURE)

    def _jobs(self, agent: str) -> int:
        held = self._pool.held()
        at_work = sum(
            held[actor.incarnation or ""] or actor.is_working
            for actor in self._pool.replicas
            if actor.member == agent
        )
        return at_work + sum(load.waiting.get(agent, 0) for load in self._pool.loads())
