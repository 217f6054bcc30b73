"""The manager starts a team's actors, keeps them running, and stops them.

It routes nothing and is not in the journal, so no turn waits on it while the actors are well.
"""

import asyncio
from collections.abc import Callable, Sequence

from callboard.cluster.hosts import Handle, Host
from callboard.cluster.lifecycle.managed_actor import serving
from callboard.cluster.lifecycle.plan import Checkpoint, Cluster, Plan
from callboard.cluster.lifecycle.pool import ActorPool
from callboard.cluster.lifecycle.releases import ReleaseManager
from callboard.cluster.lifecycle.scaling import STOP_GRACE_SECONDS, Scaler
from callboard.cluster.lifecycle.status import Status


class ActorManager:
    def __init__(
        self,
        host: Host,
        plan: Plan,
        save: Callable[[Checkpoint], None] | None = None,
        shard_host: Host | None = None,
    ) -> None:
        self.pool: ActorPool = ActorPool(
            host,
            plan,
            shard_host or host,
            save_checkpoint=self._save_checkpoint,
            on_waiting=lambda agent: self._scaler.start_for_work(agent),
        )
        self.shards = self.pool.shards
        self._host = host
        self._save = save
        self._scaler: Scaler = Scaler(self.pool)
        self.releases = ReleaseManager(self.pool, self._scaler)

    @property
    def plan(self) -> Plan:
        """That of the current release."""
        return self.pool.plan

    async def start(self) -> Sequence[Handle]:
        """Returns the shards once they serve, and the first agent if it has a replica. The others follow."""
        for name in self.plan.agents:
            for _ in range(self.plan.least(name)):
                self.pool.add_replica(self.plan.release, name)
        first = next(iter(self.plan.agents))
        needed = [*self.shards, *(actor for actor in self.pool.replicas[:1] if actor.name == first)]
        for actor in needed:
            actor.start()
        await serving(needed)
        self._scaler.add(self.plan.release)
        self._run_background_tasks()
        return [shard.handle for shard in self.shards]

    def resume(self, checkpoint: Checkpoint) -> None:
        """In place of `start`: take over the actors of a manager that has died.

        The pool must have the plan and the host of each release that runs.
        """
        self.pool.adopt(checkpoint)
        for release in checkpoint.rollout.running:
            self._scaler.add(release)
        for member, demand in self._scaler.demands.items():
            demand.set(checkpoint.least.get(member, demand.least))
            demand.gives_way = member in checkpoint.giving_way
        self.releases.resume()
        self.pool.spawn(self._scaler.drain([actor for actor in self.pool.replicas if actor.draining]))
        self._run_background_tasks()

    def _run_background_tasks(self) -> None:
        for _ in range(min(self._host.parallel_starts, len(self.pool.replicas))):
            self.pool.spawn(self._start_the_rest())
        if isinstance(self._host, Cluster):
            self.pool.spawn(self._host.keep_a_spare(self._is_busy, self.plan.supervision.shrink_after))

    def _is_busy(self) -> bool:
        return any(load.held for load in self.pool.loads()) or any(
            actor.is_working for actor in self.pool.replicas
        )

    async def _start_the_rest(self) -> None:
        while pending := [
            actor for actor in self.pool.replicas if actor.state == "pending" and not actor.draining
        ]:
            actor = min(pending, key=lambda actor: actor.replica)
            actor.start()
            await actor.settled.wait()

    async def ready(self, *, hurry: bool = True) -> None:
        """Without `hurry`, agents still start a few at a time, and those that turns wait for come first."""
        releases = (self.pool.rollout.current, self.pool.rollout.trial)
        staying = [actor for actor in self.pool.replicas if actor.release in releases and not actor.draining]
        for actor in staying if hurry else ():
            actor.start()
        await serving([*self.shards, *staying])

    async def scale(self, agent: str, replicas: int) -> None:
        await self._scaler.scale(agent, replicas)

    async def retire(self, seconds: float) -> None:
        """Give the jobs that are under way so long to finish, start no others, and stop."""
        self._scaler.halt()
        try:
            await self._scaler.drain(list(self.pool.replicas), seconds)
        finally:
            await self.stop()

    async def stop(self) -> None:
        await self.pool.stop(STOP_GRACE_SECONDS)

    async def status(self) -> Status:
        await asyncio.gather(*(actor.refresh() for actor in (*self.shards, *self.pool.replicas)))
        actors = [*self.shards, *self.pool.replicas]
        held, loads, present = (
            self.pool.held(),
            self.pool.loads(),
            {actor.name for actor in self.pool.replicas if actor.release == self.plan.release},
        )
        return Status(
            team=self.plan.chart.name,
            actors=tuple(actor.status(jobs=held[actor.incarnation or ""]) for actor in actors),
            running=sum(load.running for load in loads),
            queued=sum(load.queued + sum(load.waiting.values()) for load in loads),
            scaled_to_zero=tuple(name for name in self.plan.agents if name not in present),
            releases=self.releases.status(),
        )

    async def check_shard(self, number: int) -> None:
        """Raises if the shard is down for a reason that waiting will not fix."""
        if problem := self.shards[number].problem:
            raise problem.error()

    def _save_checkpoint(self) -> None:
        if self._save:
            giving_way = tuple(member for member, demand in self._scaler.demands.items() if demand.gives_way)
            self._save(self.pool.checkpoint(self._scaler.least, giving_way))
