"""The keeper starts a team's actors, watches them, and tells the supervisors which replicas are alive.

It routes nothing and is not in the journal, so no turn waits on it while the actors are well.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

from callboard.cluster.hosts import Handle, Host, Unreachable
from callboard.cluster.lifecycle.heartbeats import ROSTER, SHARD_ORDERS, Pulse, ShardOrders
from callboard.cluster.lifecycle.managed_actor import Ward, serving
from callboard.cluster.lifecycle.plan import Cluster, Notes, Plan, Post, shard_name
from callboard.cluster.lifecycle.processes import AgentShell, SupervisorShell
from callboard.cluster.lifecycle.scaling import STOP_GRACE_SECONDS, Scaler
from callboard.cluster.lifecycle.status import Status
from callboard.messages.values import new_id
from callboard.supervisor.journal.base import Owner
from callboard.supervisor.membership import Load, Roster
from callboard.team.agent import Placement

__all__ = ["Keeper", "Plan", "Post"]


class Keeper:
    def __init__(self, host: Host, plan: Plan, save: Callable[[Notes], None] | None = None) -> None:
        self.plan = plan
        self.roster = Roster(version=0, chart=plan.chart)
        self.shards = [self._shard(host, number) for number in range(plan.shards)]
        self.replicas: list[Ward] = []
        self.on_trial = False
        """While set, turns wait for an agent that cannot start, since other code may yet take them."""
        self._host = host
        self._save = save
        self._run = new_id("run")
        self._attempts = 0
        self._crashed: deque[str] = deque(maxlen=256)
        self._scaler = Scaler(self)
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self) -> Sequence[Handle]:
        """Returns the shards once they and the first agent serve. The other agents follow."""
        for name, post in self.plan.posts.items():
            for _ in range(post.replicas[0]):
                self.add_replica(name)
        needed = [*self.shards, self.replicas[0]]
        for ward in needed:
            ward.start()
        await serving(needed)
        self._carry_on()
        return [shard.handle for shard in self.shards]

    def resume(self, notes: Notes) -> None:
        """In place of `start`: take over the actors of a keeper that has died."""
        self._run, self._attempts, self.on_trial = notes.run, notes.attempts, notes.on_trial
        self._crashed.extend(notes.crashed)
        self.roster = Roster(version=notes.version, chart=self.plan.chart)
        for shard, note in zip(self.shards, notes.shards, strict=True):
            shard.adopt(note)
        for note in notes.replicas:
            self.add_replica(note.name, note.replica).adopt(note)
        for name, least in notes.least.items():
            self._scaler.demands[name].set(least)
        self.publish()
        self.spawn(self._scaler.drain([ward for ward in self.replicas if ward.draining]))
        self._carry_on()

    def _carry_on(self) -> None:
        for _ in range(min(self._host.parallel_starts, len(self.replicas))):
            self.spawn(self._start_the_rest())
        self._scaler.follow_the_load()
        if isinstance(self._host, Cluster):
            self.spawn(self._host.keep_a_spare())

    async def _start_the_rest(self) -> None:
        while pending := [ward for ward in self.replicas if ward.state == "pending" and not ward.draining]:
            ward = min(pending, key=lambda ward: ward.replica)
            ward.start()
            await ward.settled.wait()

    async def ready(self, *, hurry: bool = True) -> None:
        """Without `hurry`, agents still start a few at a time, and those that turns wait for come first."""
        staying = [ward for ward in self.replicas if not ward.draining]
        for ward in staying if hurry else ():
            ward.start()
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
            await asyncio.gather(*(ward.stop(STOP_GRACE_SECONDS) for ward in self.replicas))
        finally:
            await asyncio.gather(*(ward.stop(0) for ward in self.shards))

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    # Wards

    def _shard(self, host: Host, number: int) -> Ward:
        beside_store = self.plan.store.is_file
        return Ward(
            "supervisor",
            "supervisor",
            number,
            self.plan.supervision,
            spawn=partial(
                host.spawn, shard_name(number), SupervisorShell, Placement(), beside_store=beside_store
            ),
            orders=self._shard_orders,
            on_change=self._shard_changed,
            on_pulse=self._hear_shard,
        )

    def _shard_orders(self, shard: Ward) -> Sequence[Any]:
        self._attempts += 1
        self._note()
        orders = ShardOrders(
            store=self.plan.store,
            owner=Owner(shard=shard.replica, run=self._run, attempt=self._attempts),
            shards=self.plan.shards,
            first_life=not shard.has_served,
            roster=self.roster,
        )
        return self.plan.surroundings, SHARD_ORDERS.pack(orders)

    def add_replica(self, name: str, number: int | None = None) -> Ward:
        if number is None:
            taken = {ward.replica for ward in self.replicas if ward.name == name}
            number = next(free for free in count() if free not in taken)
        host, post = self._host, self.plan.posts[name]

        def spawn() -> Handle:
            # Those that are draining will give their room up.
            before = self.replicas[: self.replicas.index(ward)]
            ahead = sum(other.name == name and not other.draining for other in before)
            return host.spawn(f"agent-{name}-{number}", AgentShell, post.placement, replicas=ahead + 1)

        ward = Ward(
            "agent",
            name,
            number,
            self.plan.supervision,
            spawn=spawn,
            orders=lambda _: (self.plan.surroundings, post.cargo, [shard.handle for shard in self.shards]),
            on_change=self.publish,
            on_pulse=lambda *_: None,
            spare=partial(host.take_spare, post.placement) if isinstance(host, Cluster) else None,
        )
        self.replicas.append(ward)
        return ward

    def _note(self) -> None:
        if self._save:
            notes = Notes(
                run=self._run,
                attempts=self._attempts,
                version=self.roster.version,
                crashed=tuple(self._crashed),
                shards=tuple(ward.note() for ward in self.shards),
                replicas=tuple(ward.note() for ward in self.replicas),
                least={name: demand.least for name, demand in self._scaler.demands.items()},
                on_trial=self.on_trial,
            )
            self._save(notes)

    # The roster

    def publish(self, changed: Ward | None = None) -> None:
        if changed and changed.crashed:
            self._crashed.append(changed.crashed)
        staying = [ward for ward in self.replicas if not ward.draining]
        able = {ward.name for ward in staying if not ward.problem or self.on_trial}
        self.roster = Roster(
            version=self.roster.version + 1,
            chart=self.plan.chart,
            replicas={ward.life: ward.name for ward in self.replicas if ward.life},
            draining=tuple(ward.life for ward in self.replicas if ward.life and ward.draining),
            crashed=tuple(self._crashed),
            down={ward.name: ward.problem for ward in staying if ward.problem and ward.name not in able},
        )
        self._note()
        for shard in self.shards:
            self._inform(shard)

    def _shard_changed(self, shard: Ward) -> None:
        self._note()
        self._inform(shard)

    def _inform(self, shard: Ward) -> None:
        async def send() -> None:
            # If this is lost, the shard's next pulse shows an old version, and it is sent again.
            with suppress(Unreachable, TimeoutError):
                async with asyncio.timeout(self.plan.supervision.frozen_after):
                    await shard.handle.call("set_roster", ROSTER.pack(self.roster))

        if shard.state == "serving":
            self.spawn(send())

    def _hear_shard(self, shard: Ward, pulse: Pulse) -> None:
        if pulse.load:
            if pulse.load.roster < self.roster.version:
                self._inform(shard)
            for ward in self.replicas:
                if ward.name in pulse.load.waiting and not ward.draining:
                    ward.start()

    def loads(self) -> list[Load]:
        return [shard.pulse.load for shard in self.shards if shard.pulse and shard.pulse.load]

    def held(self) -> Counter[str]:
        """Jobs, by the life of the replica that has them."""
        return sum((Counter(load.held) for load in self.loads()), Counter())

    async def status(self) -> Status:
        wards = [*self.shards, *self.replicas]
        await asyncio.gather(*(ward.refresh() for ward in wards))
        held, loads = self.held(), self.loads()
        return Status(
            team=self.plan.chart.name,
            actors=tuple(ward.status(jobs=held[ward.life or ""]) for ward in wards),
            running=sum(load.running for load in loads),
            queued=sum(load.queued + sum(load.waiting.values()) for load in loads),
        )

    async def check_shard(self, number: int) -> None:
        """Raises if the shard is down for a reason that waiting will not mend."""
        if problem := self.shards[number].problem:
            raise problem.error()
