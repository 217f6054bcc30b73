"""The manager starts a team's actors, watches them, and tells the supervisors which replicas are alive.

It routes nothing and is not in the journal, so no turn waits on it while the actors are well.
"""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

from callboard.cluster.hosts import Handle, Host, Unreachable
from callboard.cluster.lifecycle.heartbeats import MEMBERSHIP, SHARD_CONFIG, Heartbeat, ShardConfig
from callboard.cluster.lifecycle.managed_actor import ManagedActor, serving
from callboard.cluster.lifecycle.plan import Checkpoint, Cluster, Plan, shard_name
from callboard.cluster.lifecycle.processes import AgentProcess, SupervisorProcess
from callboard.cluster.lifecycle.scaling import STOP_GRACE_SECONDS, Scaler
from callboard.cluster.lifecycle.status import Status
from callboard.journal.base import Claimant
from callboard.messages.values import new_id
from callboard.supervisor.membership import Load, Membership
from callboard.team.agent import Placement


class ActorManager:
    def __init__(self, host: Host, plan: Plan, save: Callable[[Checkpoint], None] | None = None) -> None:
        self.plan = plan
        self.membership = Membership(version=0, chart=plan.chart)
        self.shards = [self._shard(host, number) for number in range(plan.shards)]
        self.replicas: list[ManagedActor] = []
        self.on_trial = False
        """While set, turns wait for an agent that cannot start, since other code may yet take them."""
        self._host = host
        self._save = save
        self._run, self._began = new_id("run"), time.time()
        self._attempts = 0
        self._crashed: deque[str] = deque(maxlen=256)
        self._scaler = Scaler(self)
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self) -> Sequence[Handle]:
        """Returns the shards once they serve, and the first agent if it has a replica. The others follow."""
        for name, agent in self.plan.agents.items():
            for _ in range(agent.replicas[0]):
                self.add_replica(name)
        first = next(iter(self.plan.agents))
        needed = [*self.shards, *(actor for actor in self.replicas[:1] if actor.name == first)]
        for actor in needed:
            actor.start()
        await serving(needed)
        self._run_background_tasks()
        return [shard.handle for shard in self.shards]

    def resume(self, checkpoint: Checkpoint) -> None:
        """In place of `start`: take over the actors of a manager that has died."""
        self._run, self._attempts, self.on_trial = checkpoint.run, checkpoint.attempts, checkpoint.on_trial
        self._began = checkpoint.began
        self._crashed.extend(checkpoint.crashed)
        self.membership = Membership(version=checkpoint.version, chart=self.plan.chart)
        for shard, saved in zip(self.shards, checkpoint.shards, strict=True):
            shard.adopt(saved)
        for saved in checkpoint.replicas:
            self.add_replica(saved.name, saved.replica).adopt(saved)
        for name, least in checkpoint.least.items():
            self._scaler.demands[name].set(least)
        self.publish()
        self.spawn(self._scaler.drain([actor for actor in self.replicas if actor.draining]))
        self._run_background_tasks()

    def _run_background_tasks(self) -> None:
        for _ in range(min(self._host.parallel_starts, len(self.replicas))):
            self.spawn(self._start_the_rest())
        self._scaler.follow_the_load()
        if isinstance(self._host, Cluster):
            self.spawn(self._host.keep_a_spare(self._is_busy, self.plan.supervision.shrink_after))

    def _is_busy(self) -> bool:
        return any(load.held for load in self.loads()) or any(actor.is_working for actor in self.replicas)

    async def _start_the_rest(self) -> None:
        while pending := [
            actor for actor in self.replicas if actor.state == "pending" and not actor.draining
        ]:
            actor = min(pending, key=lambda actor: actor.replica)
            actor.start()
            await actor.settled.wait()

    async def ready(self, *, hurry: bool = True) -> None:
        """Without `hurry`, agents still start a few at a time, and those that turns wait for come first."""
        staying = [actor for actor in self.replicas if not actor.draining]
        for actor in staying if hurry else ():
            actor.start()
        await serving([*self.shards, *staying])

    async def scale(self, agent: str, replicas: int) -> None:
        await self._scaler.scale(agent, replicas)

    async def retire(self, seconds: float) -> None:
        """Give the jobs that are under way so long to finish, start no others, and stop."""
        self._scaler.halt()
        try:
            await self._scaler.drain(list(self.replicas), seconds)
        finally:
            await self.stop()

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        try:
            await asyncio.gather(*(actor.stop(STOP_GRACE_SECONDS) for actor in self.replicas))
        finally:
            await asyncio.gather(*(actor.stop(0) for actor in self.shards))

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    # Actors

    def _shard(self, host: Host, number: int) -> ManagedActor:
        beside_store = self.plan.store.is_file
        return ManagedActor(
            "supervisor",
            "supervisor",
            number,
            self.plan.supervision,
            spawn=partial(
                host.spawn, shard_name(number), SupervisorProcess, Placement(), beside_store=beside_store
            ),
            config=self._shard_config,
            on_change=self._shard_changed,
            on_heartbeat=self._on_shard_heartbeat,
        )

    def _shard_config(self, shard: ManagedActor) -> Sequence[Any]:
        self._attempts += 1
        self._save_checkpoint()
        config = ShardConfig(
            store=self.plan.store,
            claimant=Claimant(shard=shard.replica, run=self._run, attempt=self._attempts, began=self._began),
            shards=self.plan.shards,
            first_incarnation=not shard.has_served,
            predecessor=shard.predecessor or "",
            membership=self.membership,
        )
        return self.plan.environment, SHARD_CONFIG.pack(config)

    def add_replica(self, name: str, number: int | None = None) -> ManagedActor:
        if number is None:
            taken = {actor.replica for actor in self.replicas if actor.name == name}
            number = next(free for free in count() if free not in taken)
        host, agent = self._host, self.plan.agents[name]

        def spawn() -> Handle:
            if isinstance(host, Cluster) and (spare := host.take_spare(agent.placement)):
                return spare
            # Those that are draining will give their room up.
            before = self.replicas[: self.replicas.index(actor)]
            ahead = sum(other.name == name and not other.draining for other in before)
            return host.spawn(f"agent-{name}-{number}", AgentProcess, agent.placement, replicas=ahead + 1)

        actor = ManagedActor(
            "agent",
            name,
            number,
            self.plan.supervision,
            spawn=spawn,
            config=lambda _: (self.plan.environment, agent.code, [shard.handle for shard in self.shards]),
            on_change=self.publish,
            on_heartbeat=lambda *_: None,
            shortage=partial(host.shortage, agent.placement) if isinstance(host, Cluster) else None,
            spare=partial(host.take_spare, agent.placement) if isinstance(host, Cluster) else None,
        )
        self.replicas.append(actor)
        return actor

    def _save_checkpoint(self) -> None:
        if self._save:
            checkpoint = Checkpoint(
                run=self._run,
                began=self._began,
                attempts=self._attempts,
                version=self.membership.version,
                crashed=tuple(self._crashed),
                shards=tuple(actor.checkpoint() for actor in self.shards),
                replicas=tuple(actor.checkpoint() for actor in self.replicas),
                least={name: demand.least for name, demand in self._scaler.demands.items()},
                on_trial=self.on_trial,
            )
            self._save(checkpoint)

    # The membership

    def publish(self, changed: ManagedActor | None = None) -> None:
        if changed and changed.crashed:
            self._crashed.append(changed.crashed)
        staying = [actor for actor in self.replicas if not actor.draining]
        able = {actor.name for actor in staying if not actor.problem or self.on_trial}
        self.membership = Membership(
            version=self.membership.version + 1,
            chart=self.plan.chart,
            replicas={actor.incarnation: actor.name for actor in self.replicas if actor.incarnation},
            draining=tuple(
                actor.incarnation for actor in self.replicas if actor.incarnation and actor.draining
            ),
            crashed=tuple(self._crashed),
            down={actor.name: actor.problem for actor in staying if actor.problem and actor.name not in able},
        )
        self._save_checkpoint()
        for shard in self.shards:
            self._inform(shard)

    def _shard_changed(self, shard: ManagedActor) -> None:
        self._save_checkpoint()
        self._inform(shard)

    def _inform(self, shard: ManagedActor) -> None:
        async def send() -> None:
            # If this is lost, the shard's next heartbeat shows an old version, and it is sent again.
            with suppress(Unreachable, TimeoutError):
                async with asyncio.timeout(self.plan.supervision.frozen_after):
                    await shard.handle.call("set_membership", MEMBERSHIP.pack(self.membership))

        if shard.state == "serving":
            self.spawn(send())

    def _on_shard_heartbeat(self, shard: ManagedActor, heartbeat: Heartbeat) -> None:
        if heartbeat.load:
            if heartbeat.load.membership < self.membership.version:
                self._inform(shard)
            for agent in heartbeat.load.waiting:
                self._scaler.start_for_work(agent)

    def loads(self) -> list[Load]:
        return [shard.heartbeat.load for shard in self.shards if shard.heartbeat and shard.heartbeat.load]

    def held(self) -> Counter[str]:
        """Jobs, by the incarnation of the replica that has them."""
        return sum((Counter(load.held) for load in self.loads()), Counter())

    async def status(self) -> Status:
        await asyncio.gather(*(actor.refresh() for actor in (*self.shards, *self.replicas)))
        actors = [*self.shards, *self.replicas]
        held, loads, present = self.held(), self.loads(), {actor.name for actor in self.replicas}
        return Status(
            team=self.plan.chart.name,
            actors=tuple(actor.status(jobs=held[actor.incarnation or ""]) for actor in actors),
            running=sum(load.running for load in loads),
            queued=sum(load.queued + sum(load.waiting.values()) for load in loads),
            scaled_to_zero=tuple(name for name in self.plan.agents if name not in present),
        )

    async def check_shard(self, number: int) -> None:
        """Raises if the shard is down for a reason that waiting will not mend."""
        if problem := self.shards[number].problem:
            raise problem.error()
