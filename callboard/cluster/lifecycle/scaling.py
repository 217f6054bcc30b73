"""Adding replicas and draining them, on request or with the load. No job is taken from a replica."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from callboard.cluster.lifecycle.demand import Demand
from callboard.cluster.lifecycle.heartbeats import BEAT_SECONDS
from callboard.cluster.lifecycle.managed_actor import Ward, serving
from callboard.messages.errors import CallboardError, ClusterError, NotFound
from callboard.team.names import suggestion

if TYPE_CHECKING:
    from callboard.cluster.lifecycle.manager import Keeper

log = logging.getLogger("callboard")

STOP_GRACE_SECONDS = 5.0
DRAIN_SECONDS = 600.0
_PAUSE_AFTER_FAILURE = 30.0


class Scaler:
    def __init__(self, keeper: "Keeper") -> None:
        plan = keeper.plan
        self.demands = {name: Demand(plan.supervision, *post.replicas) for name, post in plan.posts.items()}
        self._keeper = keeper
        self._halted = False

    def halt(self) -> None:
        self._halted = True

    def _staying(self, agent: str) -> list[Ward]:
        return [ward for ward in self._keeper.replicas if ward.name == agent and not ward.draining]

    async def scale(self, agent: str, replicas: int) -> None:
        if agent not in self.demands:
            raise NotFound(f"The team has no agent {agent!r}. {suggestion(agent, self.demands)}")
        # In a task of the keeper's, so that a caller who leaves does not leave it half done.
        scaling = self._keeper.spawn(self._set(agent, replicas))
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
        present = sorted(self._staying(agent), key=lambda ward: (bool(ward.problem), ward.replica))
        added = [self._keeper.add_replica(agent) for _ in range(replicas - len(present))]
        staying = present[:replicas] + added
        for ward in staying:
            ward.start()
        self._keeper.publish()
        await self.drain(present[replicas:])
        try:
            await serving(staying)
        except CallboardError:
            for ward in added if partly else ():
                await ward.settled.wait()
            await self.drain([ward for ward in added if ward.problem or not partly])
            raise

    async def drain(self, wards: Sequence[Ward], seconds: float = DRAIN_SECONDS) -> None:
        """Let replicas finish the jobs that they hold. Their sessions are reloaded elsewhere when needed."""
        if not wards:
            return
        keeper = self._keeper
        for ward in wards:
            ward.draining = True
        keeper.publish()
        version = keeper.roster.version

        def drained() -> bool:
            # A shard that is down holds no job, and its next life starts with the newest roster.
            able = sum(not shard.problem for shard in keeper.shards)
            informed = sum(load.roster >= version for load in keeper.loads()) >= able
            return informed and not any(keeper.held()[ward.life or ""] for ward in wards)

        clock = asyncio.get_running_loop().time
        deadline = clock() + seconds
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                while any(ward.life for ward in wards) and not drained():
                    await asyncio.sleep(0.1)
                    await asyncio.gather(*(shard.refresh() for shard in keeper.shards))
        # A shard that is down tells of no job, so a replica has the rest of the time for its tools.
        grace = max(STOP_GRACE_SECONDS, deadline - clock())
        await asyncio.gather(*(ward.stop(grace) for ward in wards))
        keeper.replicas = [ward for ward in keeper.replicas if ward not in wards]
        keeper.publish()

    def follow_the_load(self) -> None:
        for agent, demand in self.demands.items():
            if demand.is_elastic:
                self._keeper.spawn(self._follow(agent, demand))

    async def _follow(self, agent: str, demand: Demand) -> None:
        while not self._halted:
            present = len(self._staying(agent))
            wanted = demand.replicas(asyncio.get_running_loop().time(), self._jobs(agent), present)
            if wanted != present:
                log.info("Agent %r goes from %d to %d replicas.", agent, present, wanted)
                adjusting = self._keeper.spawn(self._adjust(agent, wanted))
                if wanted > present:  # A drain may take long, and the load may come back meanwhile.
                    await adjusting
            await asyncio.sleep(BEAT_SECONDS)

    async def _adjust(self, agent: str, replicas: int) -> None:
        try:
            await self._resize(agent, replicas, partly=True)
        except CallboardError as error:
            log.warning("Agent %r cannot have %d replicas. %s", agent, replicas, error)
            await asyncio.sleep(_PAUSE_AFTER_FAILURE)

    def _jobs(self, agent: str) -> int:
        held = self._keeper.held()
        at_work = sum(held[ward.life or ""] for ward in self._keeper.replicas if ward.name == agent)
        return at_work + sum(load.waiting.get(agent, 0) for load in self._keeper.loads())
