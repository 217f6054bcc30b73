"""Adding replicas and draining them, on request or with the load. No job is taken from a replica."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from callboard.cluster.lifecycle.demand import Demand
from callboard.cluster.lifecycle.heartbeats import HEARTBEAT_SECONDS
from callboard.cluster.lifecycle.managed_actor import ManagedActor, serving
from callboard.messages.errors import CallboardError, ClusterError, InvalidInput, NotFound
from callboard.team.names import suggestion

if TYPE_CHECKING:
    from callboard.cluster.lifecycle.manager import ActorManager

log = logging.getLogger("callboard")

STOP_GRACE_SECONDS = 5.0
DRAIN_SECONDS = 600.0
_PAUSE_AFTER_FAILURE = 30.0


class Scaler:
    def __init__(self, manager: "ActorManager") -> None:
        plan = manager.plan
        self.demands = {
            name: Demand(plan.supervision, *agent.replicas) for name, agent in plan.agents.items()
        }
        self._manager = manager
        self._halted = False

    def halt(self) -> None:
        self._halted = True

    def _staying(self, agent: str) -> list[ManagedActor]:
        return [actor for actor in self._manager.replicas if actor.name == agent and not actor.draining]

    async def scale(self, agent: str, replicas: int) -> None:
        if agent not in self.demands:
            raise NotFound(f"The team has no agent {agent!r}. {suggestion(agent, self.demands)}")
        if not replicas and self._manager.plan.agents[agent].replicas[0]:
            raise InvalidInput(
                f"Agent {agent!r} needs at least 1 replica. To let it have none, declare replicas=(0, n)."
            )
        # In a task of the manager's, so that a caller who leaves does not leave it half done.
        scaling = self._manager.spawn(self._set(agent, replicas))
        await asyncio.wait([scaling])
        if scaling.cancelled():
            raise ClusterError(f"The team was stopped while agent {agent!r} was being scaled.")
        scaling.result()

    async def _set(self, agent: str, replicas: int) -> None:
        demand = self.demands[agent]
        before = demand.least
        demand.set(replicas)
        try:
            await self._resize(agent, replicas)
        except CallboardError:
            demand.set(min(before, replicas))
            raise

    async def _resize(self, agent: str, replicas: int, *, partly: bool = False) -> None:
        """If a new replica cannot start, the other new ones go as well, unless `partly`."""
        if self._halted:
            raise ClusterError("The team is being stopped or deployed again. Scale it afterwards.")
        present = sorted(self._staying(agent), key=lambda actor: (bool(actor.problem), actor.replica))
        added = [self._manager.add_replica(agent) for _ in range(replicas - len(present))]
        staying = present[:replicas] + added
        for actor in staying:
            actor.start()
        self._manager.publish()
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
        manager = self._manager
        for actor in actors:
            actor.draining = True
        manager.publish()
        version = manager.membership.version

        def drained() -> bool:
            # A shard that is down holds no job, and its next incarnation starts with the newest membership.
            able = sum(not shard.problem for shard in manager.shards)
            informed = sum(load.membership >= version for load in manager.loads()) >= able
            return informed and not any(manager.held()[actor.incarnation or ""] for actor in actors)

        clock = asyncio.get_running_loop().time
        deadline = clock() + seconds
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                while any(actor.incarnation for actor in actors) and not drained():
                    await asyncio.sleep(0.1)
                    await asyncio.gather(*(shard.refresh() for shard in manager.shards))
        # A shard that is down tells of no job, so a replica has the rest of the time for its tools.
        grace = max(STOP_GRACE_SECONDS, deadline - clock())
        await asyncio.gather(*(actor.stop(grace) for actor in actors))
        manager.replicas = [actor for actor in manager.replicas if actor not in actors]
        manager.publish()

    def start_for_work(self, agent: str) -> None:
        """A job waits for the agent, so its replicas start at once, and it gets one if it has none."""
        if agent in self.demands and not self._staying(agent) and not self._halted:
            log.info("Agent %r has work, and gets a replica.", agent)
            self.demands[agent].note(asyncio.get_running_loop().time(), jobs=1)
            self._manager.add_replica(agent)
        for actor in self._staying(agent):
            actor.start()

    def follow_the_load(self) -> None:
        for agent, demand in self.demands.items():
            if demand.is_elastic:
                self._manager.spawn(self._follow(agent, demand))

    async def _follow(self, agent: str, demand: Demand) -> None:
        while not self._halted:
            present = len(self._staying(agent))
            wanted = demand.replicas(asyncio.get_running_loop().time(), self._jobs(agent), present)
            if wanted != present:
                log.info("Agent %r goes from %d to %d replicas.", agent, present, wanted)
                adjusting = self._manager.spawn(self._adjust(agent, wanted))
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
        held = self._manager.held()
        at_work = sum(
            held[actor.incarnation or ""] or actor.is_working
            for actor in self._manager.replicas
            if actor.name == agent
        )
        return at_work + sum(load.waiting.get(agent, 0) for load in self._manager.loads())
