"""A team's actors, and the membership: what the shards are told about which replicas are alive."""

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
from callboard.cluster.lifecycle.managed_actor import ManagedActor
from callboard.cluster.lifecycle.plan import Checkpoint, Cluster, Plan, shard_name
from callboard.cluster.lifecycle.processes import AgentProcess, SupervisorProcess
from callboard.journal.base import Claimant
from callboard.messages.values import new_id
from callboard.supervisor.membership import Load, Membership
from callboard.team.agent import Placement


class ActorPool:
    def __init__(
        self,
        host: Host,
        plan: Plan,
        *,
        save_checkpoint: Callable[[], None],
        on_waiting: Callable[[str], None],
    ) -> None:
        """`on_waiting` is given the name of an agent that has a job and no replica to take it."""
        self.plan = plan
        self.membership = Membership(version=0, chart=plan.chart)
        self.shards = [self._shard(host, number) for number in range(plan.shards)]
        self.replicas: list[ManagedActor] = []
        self.on_trial = False
        """While set, turns wait for an agent that cannot start, since a rollback may still serve them."""
        self._host = host
        self._starts_from_zero = asyncio.Semaphore(host.parallel_starts + 1)
        self._save_checkpoint = save_checkpoint
        self._on_waiting = on_waiting
        self._run, self._began = new_id("run"), time.time()
        self._attempts = 0
        self._crashed: deque[str] = deque(maxlen=256)
        self._tasks: set[asyncio.Task[None]] = set()

    def checkpoint(self, least: dict[str, int]) -> Checkpoint:
        return Checkpoint(
            run=self._run,
            began=self._began,
            attempts=self._attempts,
            version=self.membership.version,
            crashed=tuple(self._crashed),
            shards=tuple(actor.checkpoint() for actor in self.shards),
            replicas=tuple(actor.checkpoint() for actor in self.replicas),
            least=least,
            on_trial=self.on_trial,
        )

    def adopt(self, checkpoint: Checkpoint) -> None:
        self._run, self._attempts, self.on_trial = checkpoint.run, checkpoint.attempts, checkpoint.on_trial
        self._began = checkpoint.began
        self._crashed.extend(checkpoint.crashed)
        self.membership = Membership(version=checkpoint.version, chart=self.plan.chart)
        for shard, saved in zip(self.shards, checkpoint.shards, strict=True):
            shard.adopt(saved)
        for saved in checkpoint.replicas:
            self.add_replica(saved.name, saved.replica).adopt(saved)

    async def stop(self, grace: float) -> None:
        for task in self._tasks:
            task.cancel()
        try:
            await asyncio.gather(*(actor.stop(grace) for actor in self.replicas))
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
            # Draining replicas are not counted, since their resources will be freed.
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
            starts=None if agent.replicas[0] else self._starts_from_zero,
        )
        self.replicas.append(actor)
        return actor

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
                self._on_waiting(agent)

    def loads(self) -> list[Load]:
        return [shard.heartbeat.load for shard in self.shards if shard.heartbeat and shard.heartbeat.load]

    def held(self) -> Counter[str]:
        """Jobs, by the incarnation of the replica that has them."""
        return sum((Counter(load.held) for load in self.loads()), Counter())
