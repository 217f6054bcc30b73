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
from callboard.cluster.lifecycle.plan import Checkpoint, Cluster, Plan, Rollout, shard_name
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
        shard_host: Host,
        *,
        save_checkpoint: Callable[[], None],
        on_waiting: Callable[[str], None],
    ) -> None:
        """`on_waiting` is given the name of an agent that has a job and no replica to take it."""
        self.plans = {plan.release: plan}
        self.hosts = {plan.release: host}
        """Each release's has its code."""
        self.ending: set[str] = set()
        self.rollout = Rollout(current=plan.release)
        self.membership = Membership(version=0, chart=plan.chart, release=plan.release)
        self.shards = [self._shard(shard_host, number) for number in range(plan.shards)]
        self.replicas: list[ManagedActor] = []
        self.on_probation = False
        """While set, turns wait for an agent that cannot start, since a rollback may still serve them."""
        # Apart, so that no turn waits behind a deploy.
        self._starts_from_zero = asyncio.Semaphore(host.parallel_starts + 1)
        self._starts_beside = asyncio.Semaphore(host.parallel_starts)
        self._save_checkpoint = save_checkpoint
        self._on_waiting = on_waiting
        self._run, self._began = new_id("run"), time.time()
        self._attempts = 0
        self._crashed: deque[str] = deque(maxlen=256)
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def plan(self) -> Plan:
        return self.plans[self.rollout.current]

    def checkpoint(self, least: dict[str, int], giving_way: tuple[str, ...]) -> Checkpoint:
        return Checkpoint(
            run=self._run,
            began=self._began,
            attempts=self._attempts,
            version=self.membership.version,
            crashed=tuple(self._crashed),
            shards=tuple(actor.checkpoint() for actor in self.shards),
            replicas=tuple(actor.checkpoint() for actor in self.replicas),
            least=least,
            giving_way=giving_way,
            rollout=self.rollout,
            on_probation=self.on_probation,
        )

    def adopt(self, checkpoint: Checkpoint) -> None:
        self._run, self._attempts, self.on_probation = (
            checkpoint.run,
            checkpoint.attempts,
            checkpoint.on_probation,
        )
        self._began, self.rollout = checkpoint.began, checkpoint.rollout
        self._crashed.extend(checkpoint.crashed)
        self.membership = self._membership(checkpoint.version)
        for shard, saved in zip(self.shards, checkpoint.shards, strict=True):
            shard.adopt(saved)
        for saved in checkpoint.replicas:
            self.add_replica(saved.release, saved.name, saved.replica).adopt(saved)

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
        started = [one.incarnation for one in self.replicas if one.incarnation and one.state != "starting"]
        config = ShardConfig(
            store=self.plan.store,
            claimant=Claimant(shard=shard.replica, run=self._run, attempt=self._attempts, began=self._began),
            shards=self.plan.shards,
            first_incarnation=not shard.has_served,
            predecessor=shard.predecessor or "",
            membership=self.membership,
            earlier_replicas=tuple(started) if shard.has_served else (),
        )
        return self.plan.environment, SHARD_CONFIG.pack(config)

    def add_replica(self, release: str, name: str, number: int | None = None) -> ManagedActor:
        if number is None:
            taken = {
                actor.replica for actor in self.replicas if (actor.release, actor.name) == (release, name)
            }
            number = next(free for free in count() if free not in taken)
        host, plan = self.hosts[release], self.plans[release]
        agent = plan.agents[name]

        is_beside = release == self.rollout.starting

        def spawn() -> Handle:
            if isinstance(host, Cluster) and (spare := host.take_spare(agent.placement)):
                return spare
            # Draining replicas are not counted, since their resources will be freed.
            before = self.replicas[: self.replicas.index(actor)]
            ahead = sum(other.member == actor.member and not other.draining for other in before)
            return host.spawn(f"agent-{name}-{number}", AgentProcess, agent.placement, replicas=ahead + 1)

        actor = ManagedActor(
            "agent",
            name,
            number,
            plan.supervision,
            release=release,
            spawn=spawn,
            config=lambda _: (
                plan.environment,
                agent.code,
                [shard.handle for shard in self.shards],
                is_beside,
            ),
            on_change=self.publish,
            on_heartbeat=lambda *_: None,
            shortage=partial(host.shortage, agent.placement) if isinstance(host, Cluster) else None,
            spare=partial(host.take_spare, agent.placement) if isinstance(host, Cluster) else None,
            starts=self._starts_beside
            if is_beside
            else None
            if agent.replicas[0]
            else self._starts_from_zero,
        )
        self.replicas.append(actor)
        return actor

    async def remove_replica(self, actor: ManagedActor, grace: float) -> None:
        await actor.stop(grace)
        self.replicas = [one for one in self.replicas if one is not actor]
        self.publish()

    # The membership

    def publish(self, changed: ManagedActor | None = None) -> None:
        if changed and changed.crashed:
            self._crashed.append(changed.crashed)
        self.membership = self._membership(self.membership.version + 1)
        self._save_checkpoint()
        for shard in self.shards:
            self._inform(shard)

    def _membership(self, version: int) -> Membership:
        rollout = self.rollout
        newest = rollout.starting if rollout.starting and rollout.is_awaited else rollout.current
        others = {rollout.current, *filter(None, [rollout.trial]), *rollout.retiring} - {newest}
        unproven = {rollout.starting, *rollout.dropped}
        staying = [actor for actor in self.replicas if not (actor.draining or actor.release in unproven)]
        able = {actor.member for actor in staying if not actor.problem or self.on_probation}
        alive = {actor.incarnation: actor for actor in self.replicas if actor.incarnation}
        return Membership(
            version=version,
            chart=self.plans[newest].chart,
            release=newest,
            others={release: self.plans[release].chart for release in others},
            trial=rollout.trial,
            traffic=rollout.traffic,
            ending=tuple(self.ending & others),
            replicas={id: actor.member for id, actor in alive.items()},
            draining=tuple(id for id, actor in alive.items() if actor.draining or actor.release in unproven),
            crashed=tuple(self._crashed),
            down={one.member: one.problem for one in staying if one.problem and one.member not in able},
        )

    def is_known_everywhere(self, version: int) -> bool:
        """A shard that is down holds no job, and its next incarnation starts with the newest membership."""
        able = sum(not shard.problem for shard in self.shards)
        return sum(load.membership >= version for load in self.loads()) >= able

    async def hear_from_shards(self) -> None:
        await asyncio.gather(*(shard.refresh() for shard in self.shards))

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
