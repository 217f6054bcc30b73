"""The keeper starts a team's actors, watches them, and tells the supervisors which replicas are alive.

It routes nothing and stores nothing, so no turn waits on it while the actors are well.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Coroutine, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

from callboard.cluster.hosts import Cargo, Handle, Host, Unreachable
from callboard.cluster.orders import ROSTER, SHARD_ORDERS, Pulse, ShardOrders
from callboard.cluster.shells import AgentShell, SupervisorShell
from callboard.cluster.status import Status
from callboard.cluster.supervision import Supervision
from callboard.cluster.ward import Ward
from callboard.messages.errors import NotFound
from callboard.messages.values import new_id
from callboard.supervisor.journal.base import Owner
from callboard.supervisor.journal.store import Store
from callboard.supervisor.roster import Load, Roster
from callboard.team.agent import Placement
from callboard.team.chart import Chart
from callboard.team.names import suggestion

STOP_GRACE_SECONDS = 5.0
_DRAIN_SECONDS = 600.0


@dataclass(frozen=True)
class Post:
    """What it takes to run one agent."""

    cargo: Cargo
    placement: Placement
    replicas: tuple[int, int]


@dataclass(frozen=True)
class Plan:
    chart: Chart
    posts: Mapping[str, Post]
    store: Store
    shards: int
    supervision: Supervision
    surroundings: bytes | None


class Keeper:
    def __init__(self, host: Host, plan: Plan) -> None:
        self._host = host
        self._plan = plan
        self._run = new_id("run")
        self._attempts = count()
        self._roster = Roster(version=0, chart=plan.chart)
        self._crashed: deque[str] = deque(maxlen=256)
        self._shards = [self._shard(number) for number in range(plan.shards)]
        self._replicas: list[Ward] = []
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self) -> Sequence[Handle]:
        """Returns the shards once they and the first agent serve. The other agents follow."""
        for name, post in self._plan.posts.items():
            for _ in range(post.replicas[0]):
                self._add_replica(name)
        needed = [*self._shards, self._replicas[0]]
        for ward in needed:
            ward.start()
        await self._serving(needed)
        for _ in range(self._host.parallel_starts):
            self._spawn(self._start_the_rest())
        return [shard.handle for shard in self._shards]

    async def _start_the_rest(self) -> None:
        while pending := [ward for ward in self._replicas if ward.state == "pending"]:
            ward = min(pending, key=lambda ward: ward.replica)
            ward.start()
            await ward.settled.wait()

    async def ready(self) -> None:
        for ward in self._replicas:
            ward.start()
        await self._serving([*self._shards, *self._replicas])

    async def _serving(self, wards: Sequence[Ward]) -> None:
        for ward in wards:
            await ward.settled.wait()
            if ward.problem:
                raise ward.problem.error()

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        try:
            await asyncio.gather(*(ward.stop(STOP_GRACE_SECONDS) for ward in self._replicas))
        finally:
            await asyncio.gather(*(ward.stop(0) for ward in self._shards))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    # Wards

    def _shard(self, number: int) -> Ward:
        spawn = partial(
            self._host.spawn,
            f"supervisor-{number}",
            SupervisorShell,
            Placement(),
            beside_store=self._plan.store.is_file,
        )
        return Ward(
            "supervisor",
            "supervisor",
            number,
            self._plan.supervision,
            spawn=spawn,
            orders=self._shard_orders,
            on_change=self._inform,
            on_pulse=self._hear_shard,
        )

    def _shard_orders(self, shard: Ward) -> Sequence[Any]:
        orders = ShardOrders(
            store=self._plan.store,
            owner=Owner(shard=shard.replica, run=self._run, attempt=next(self._attempts)),
            shards=self._plan.shards,
            first_life=not shard.has_served,
            roster=self._roster,
        )
        return self._plan.surroundings, SHARD_ORDERS.pack(orders)

    def _add_replica(self, name: str) -> Ward:
        taken = {ward.replica for ward in self._replicas if ward.name == name}
        number = next(number for number in count() if number not in taken)
        post = self._plan.posts[name]
        ward = Ward(
            "agent",
            name,
            number,
            self._plan.supervision,
            spawn=partial(self._host.spawn, f"{name}-{number}", AgentShell, post.placement),
            orders=lambda _: (self._plan.surroundings, post.cargo, [shard.handle for shard in self._shards]),
            on_change=self._publish,
            on_pulse=lambda *_: None,
        )
        self._replicas.append(ward)
        return ward

    # The roster

    def _publish(self, changed: Ward | None = None) -> None:
        if changed and changed.crashed:
            self._crashed.append(changed.crashed)
        able = {ward.name for ward in self._replicas if not ward.problem and not ward.draining}
        self._roster = Roster(
            version=self._roster.version + 1,
            chart=self._plan.chart,
            replicas={ward.life: ward.name for ward in self._replicas if ward.life},
            draining=tuple(ward.life for ward in self._replicas if ward.life and ward.draining),
            crashed=tuple(self._crashed),
            down={
                ward.name: ward.problem for ward in self._replicas if ward.problem and ward.name not in able
            },
        )
        for shard in self._shards:
            self._inform(shard)

    def _inform(self, shard: Ward) -> None:
        async def send() -> None:
            # If this is lost, the shard's next pulse shows an old version, and it is sent again.
            with suppress(Unreachable, TimeoutError):
                async with asyncio.timeout(self._plan.supervision.frozen_after):
                    await shard.handle.call("set_roster", ROSTER.pack(self._roster))

        if shard.state == "serving":
            self._spawn(send())

    def _hear_shard(self, shard: Ward, pulse: Pulse) -> None:
        if pulse.load:
            if pulse.load.roster < self._roster.version:
                self._inform(shard)
            for ward in self._replicas:
                if ward.name in pulse.load.waiting:
                    ward.start()

    def _loads(self) -> list[Load]:
        return [shard.pulse.load for shard in self._shards if shard.pulse and shard.pulse.load]

    def _held(self) -> Counter[str]:
        return sum((Counter(load.held) for load in self._loads()), Counter())

    # Scaling

    async def scale(self, agent: str, replicas: int) -> None:
        if agent not in self._plan.posts:
            raise NotFound(f"The team has no agent {agent!r}. {suggestion(agent, self._plan.posts)}")
        serving = [ward for ward in self._replicas if ward.name == agent and not ward.draining]
        serving += [self._add_replica(agent) for _ in range(replicas - len(serving))]
        staying, leaving = serving[:replicas], serving[replicas:]
        for ward in staying:
            ward.start()
        await asyncio.gather(self._serving(staying), self._drain(leaving))

    async def _drain(self, wards: Sequence[Ward]) -> None:
        """Let replicas finish the jobs that they hold. Their sessions are reloaded elsewhere when needed."""
        if not wards:
            return
        for ward in wards:
            ward.draining = True
        self._publish()
        version = self._roster.version

        def drained() -> bool:
            informed = sum(load.roster >= version for load in self._loads()) == len(self._shards)
            return informed and not any(self._held()[ward.life or ""] for ward in wards)

        with suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_SECONDS):
                while not drained():
                    await asyncio.sleep(0.1)
                    await asyncio.gather(*(shard.refresh() for shard in self._shards))
        await asyncio.gather(*(ward.stop(STOP_GRACE_SECONDS) for ward in wards))
        self._replicas = [ward for ward in self._replicas if ward not in wards]
        self._publish()

    async def status(self) -> Status:
        wards = [*self._shards, *self._replicas]
        await asyncio.gather(*(ward.refresh() for ward in wards))
        held, loads = self._held(), self._loads()
        return Status(
            team=self._plan.chart.name,
            actors=tuple(ward.status(jobs=held[ward.life or ""]) for ward in wards),
            running=sum(load.running for load in loads),
            queued=sum(load.queued + sum(load.waiting.values()) for load in loads),
        )

    async def check_shard(self, number: int) -> None:
        """Raises if the shard is down for a reason that waiting will not mend."""
        if problem := self._shards[number].problem:
            raise problem.error()
