"""The classes that a host runs as actors. Each starts blank, and serves once the keeper has started it.

Every method is a coroutine on the actor's one event loop, so an answered heartbeat shows that it turns.
"""

import asyncio
import gc
import logging
import os
import socket
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Literal, TypeVar

from callboard.actors.agent import AgentActor
from callboard.actors.drivers.rate_limit_client import Slots
from callboard.actors.replica import Equipment
from callboard.cluster.hosts import Cargo, Handle
from callboard.cluster.lifecycle.environment import SURROUNDINGS, Relay
from callboard.cluster.lifecycle.heartbeats import BEAT_SECONDS, PULSE, ROSTER, SHARD_ORDERS, Pulse
from callboard.cluster.links.batches import Party
from callboard.cluster.links.link import Link
from callboard.cluster.links.server import Hub
from callboard.cluster.links.sockets import Door
from callboard.messages.errors import CallboardError, Problem, StoreError
from callboard.models.view import Completer, Gate
from callboard.supervisor.journal.base import Fenced, Journal
from callboard.supervisor.supervisor import Supervisor

T = TypeVar("T")
log = logging.getLogger("callboard")

_CLAIM_TRIES = 60


class Shell:
    def __init__(self) -> None:
        self._life: str | None = None
        self._wake = asyncio.Event()
        self._relay: Relay | None = None

    def node(self) -> str:
        return socket.gethostname()

    async def start(self, life: str, surroundings: bytes | None, *orders: Any) -> bytes:
        if self._life:
            return self._pulse()
        self._life = life
        if surroundings:
            SURROUNDINGS.unpack(surroundings).enter()
            self._relay = Relay(self._wake)
            self._relay.install()
        try:
            await self._start(life, *orders)
        except CallboardError as error:
            return self._pulse(problem=Problem.of(error))
        if surroundings:
            _calm_the_collector()
        return self._pulse(**self._vitals())

    async def beat(self, wait: bool) -> bytes:
        """With `wait`, answers after a while or when there is news. A death in between is noticed at once."""
        if wait:
            with suppress(TimeoutError):
                async with asyncio.timeout(BEAT_SECONDS):
                    await self._wake.wait()
            self._wake.clear()
        return self._pulse(**self._vitals())

    async def stop(self, grace: float) -> bytes:
        await self._stop(grace)
        return self._pulse()

    def _pulse(self, **details: Any) -> bytes:
        lines = self._relay.take() if self._relay else ()
        return PULSE.pack(Pulse(pid=os.getpid(), node=self.node(), life=self._life, lines=lines, **details))

    async def _start(self, life: str, *orders: Any) -> None: ...

    async def _stop(self, grace: float) -> None: ...

    def _vitals(self) -> dict[str, Any]:
        return {}


def _calm_the_collector() -> None:
    """For a process that is ours alone. By default Python would keep scanning all that it has imported."""
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)


def _broken(bug: BaseException) -> dict[str, Any]:
    """Vitals that make the keeper replace the actor."""
    log.error("An actor met an unexpected error and will be replaced", exc_info=bug)
    return {"problem": Problem(kind="ClusterError", message=repr(bug))}


class AgentShell(Shell):
    _actor: AgentActor | None = None
    _links: Sequence[Link] = ()

    def models(self, gate: Gate) -> Completer:
        from callboard.models.client import ModelClient  # Only agents pay for importing openai.

        return ModelClient(gate)

    async def warm_up(self) -> None:
        """Do the imports of `start` ahead of it."""
        await self.models(Slots()).close()

    async def _start(self, life: str, *orders: Any) -> None:
        cargo: Cargo = orders[0]
        shards: Sequence[Handle] = orders[1]
        slots = Slots()
        equipment = Equipment(cargo.unload(), self.models(slots))
        await equipment.open()
        actor = self._actor = AgentActor(equipment, slots)
        links = [
            Link(shard, life, "agent", on_connect=actor.connected, on_frame=actor.receive) for shard in shards
        ]
        self._links = slots.uplinks = links

    def _vitals(self) -> dict[str, Any]:
        for link in self._links:
            if link.task.done() and not link.task.cancelled() and (bug := link.task.exception()):
                return _broken(bug)
        return {"sessions": self._actor.sessions if self._actor else 0}

    async def _stop(self, grace: float) -> None:
        if self._actor:
            await self._actor.stop(grace)
        for link in self._links:
            await link.close()


class SupervisorShell(Shell):
    _supervisor: Supervisor | None = None
    _hub: Hub | None = None
    door: Door | None = None

    def thread(self) -> Executor:
        return ThreadPoolExecutor(1, thread_name_prefix="callboard-journal")

    def clock(self) -> float:
        return time.time()

    async def _start(self, life: str, *packed: Any) -> None:
        orders, thread = SHARD_ORDERS.unpack(packed[0]), self.thread()

        def claim() -> Journal:
            journal = orders.store.open()
            try:
                journal.claim(orders.owner, take_over=orders.first_life)
            except CallboardError:
                journal.close()
                raise
            return journal

        # A shard that restarts while its database does must not give up before its peers would.
        for tries_left in reversed(range(1 if orders.first_life or orders.store.is_file else _CLAIM_TRIES)):
            try:
                journal = await asyncio.get_running_loop().run_in_executor(thread, claim)
                break
            except StoreError as error:
                if isinstance(error, Fenced) or not tries_left:
                    raise
                await asyncio.sleep(1)
        supervisor = self._supervisor = Supervisor(
            journal,
            thread,
            orders.roster,
            shard=orders.owner.shard,
            shards=orders.shards,
            restarted=not orders.first_life,
            clock=self.clock,
            on_want=self._wake.set,
        )
        await supervisor.start()
        if self._relay:  # In a process of its own.
            self.door = Door(self._take, self.pull)
            await self.door.open()
        self._hub = Hub(supervisor)
        supervisor.ledger.spawn(self._hub.drop_the_silent())

    def _vitals(self) -> dict[str, Any]:
        if not self._supervisor:
            return {}
        if bug := self._supervisor.ledger.bug:
            return _broken(bug)
        return {
            "load": self._supervisor.load(),
            "sessions": len(self._supervisor.ledger.live),
            "ailment": str(self._supervisor.fenced) if self._supervisor.fenced else None,
        }

    async def _stop(self, grace: float) -> None:
        self._hub = None
        if self._supervisor:
            await self._supervisor.stop()

    def _serve(self, work: Callable[[Hub, Supervisor], T]) -> T | None:
        if not self._hub or not self._supervisor or self._supervisor.ledger.bug:
            return None
        try:
            return work(self._hub, self._supervisor)
        except Exception as bug:
            self._supervisor.ledger.bug = bug
            self._wake.set()
            return None

    async def set_roster(self, roster: bytes) -> None:
        self._serve(lambda _, supervisor: supervisor.set_roster(ROSTER.unpack(roster)))

    async def connect(self, id: str, attempt: int, party: Party) -> Literal[True] | None:
        return self._serve(lambda hub, _: hub.connect(id, attempt, party))

    async def push(self, id: str, attempt: int, number: int, batch: bytes) -> Literal[True] | None:
        return self._take(id, attempt, number, batch)

    def _take(self, id: str, attempt: int, number: int, batch: bytes) -> Literal[True] | None:
        return self._serve(lambda hub, _: hub.push(id, attempt, number, batch))

    async def pull(self, id: str, attempt: int, number: int) -> bytes | None:
        return await self._hub.pull(id, attempt, number) if self._hub else None
