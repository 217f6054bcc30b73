"""The classes that a host runs as actors. Each starts blank, and serves once the manager has started it.

Every method is a coroutine on the actor's one event loop, so an answered heartbeat shows that it turns.
"""

import asyncio
import importlib
import logging
import os
import socket
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Literal, TypeVar

from callboard.actors.agent import AgentActor
from callboard.actors.drivers.driver import Driver
from callboard.actors.drivers.model import ModelDriver
from callboard.actors.drivers.person import PersonDriver
from callboard.actors.drivers.rate_limit_client import RateLimitClient
from callboard.actors.drivers.workflow import WorkflowDriver
from callboard.actors.replica import ReplicaContext
from callboard.cluster.hosts import LOOPBACK, AgentCode, Handle
from callboard.cluster.interpreter import tune_interpreter
from callboard.cluster.lifecycle.environment import ENVIRONMENT, LogForwarder
from callboard.cluster.lifecycle.heartbeats import (
    HEARTBEAT,
    HEARTBEAT_SECONDS,
    MEMBERSHIP,
    SHARD_CONFIG,
    Heartbeat,
)
from callboard.cluster.links.batches import Party, Welcome
from callboard.cluster.links.link import Link
from callboard.cluster.links.server import LinkServer
from callboard.cluster.links.sockets import SocketServer
from callboard.journal.base import Fenced, HeldBy, Journal
from callboard.messages.errors import CallboardError, Problem, StoreError
from callboard.models.view import Completer, Limiter
from callboard.supervisor.supervisor import Supervisor
from callboard.team.model import Model
from callboard.team.person import Person
from callboard.team.prices import listing_of
from callboard.team.remote import Remote
from callboard.team.team import Role
from callboard.team.workflow import Workflow

T = TypeVar("T")
log = logging.getLogger("callboard")

_CLAIM_TRIES = 60


class ActorProcess:
    def __init__(self) -> None:
        self._incarnation: str | None = None
        self._wake = asyncio.Event()
        self._told: dict[str, Any] = {}
        self._logs: LogForwarder | None = None

    def node(self) -> str:
        return socket.gethostname()

    def interface(self) -> str:
        """The address at which other actors can reach this one's socket."""
        return LOOPBACK

    async def start(self, incarnation: str, environment: bytes | None, *config: Any) -> bytes:
        if self._incarnation:
            return self._heartbeat()
        self._incarnation = incarnation
        if environment and not self._logs:
            ENVIRONMENT.unpack(environment).enter()
            self._logs = LogForwarder(self._wake)
            self._logs.install()
        try:
            await self._start(incarnation, *config)
        except HeldBy as held:
            self._incarnation = None
            return self._heartbeat(predecessor=held.run)
        except CallboardError as error:
            return self._heartbeat(problem=Problem.of(error))
        if environment:
            tune_interpreter()
        return self._heartbeat(**self._health())

    async def heartbeat(self, periods: int) -> bytes:
        """Answers after so many periods, or sooner with news. A death in between is noticed at once."""
        for _ in range(periods):
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    await self._wake.wait()
            if (health := self._health()) != self._told or self._wake.is_set():
                self._wake.clear()
                self._told = health
                return self._heartbeat(**health)
        return self._heartbeat(**self._health())

    async def stop(self, grace: float) -> bytes:
        await self._stop(grace)
        return self._heartbeat()

    def _heartbeat(self, **details: Any) -> bytes:
        lines = self._logs.take() if self._logs else ()
        return HEARTBEAT.pack(
            Heartbeat(
                pid=os.getpid(), node=self.node(), incarnation=self._incarnation, lines=lines, **details
            )
        )

    async def _start(self, incarnation: str, *config: Any) -> None: ...

    async def _stop(self, grace: float) -> None: ...

    def _health(self) -> dict[str, Any]:
        return {}


def _broken(bug: BaseException) -> dict[str, Any]:
    """Health that makes the manager replace the actor."""
    log.error("An actor met an unexpected error and will be replaced", exc_info=bug)
    return {"problem": Problem(kind="ClusterError", message=repr(bug))}


def _remote_driver(member: Remote, limits: RateLimitClient) -> Driver:
    from callboard.actors.drivers.remote import RemoteDriver  # It needs an extra, and takes a second.

    return RemoteDriver(member, limits)


def _load_libraries(role: Role) -> None:
    """Those that a first call would, which takes seconds."""
    from callboard.models.apis import APIS

    sdk = APIS[role.model.api if role.model else "responses"].sdk.name
    for module in (sdk, *(["callboard.actors.tools.mcp.sessions"] if role.agent.tool_sources else [])):
        with suppress(ImportError):  # The call says what to install.
            importlib.import_module(module)
    listing_of(role.model or Model("any"))


class AgentProcess(ActorProcess):
    _actor: AgentActor | None = None
    _links: Sequence[Link] = ()

    def models(self, limiter: Limiter) -> Completer:
        from callboard.models.client import ModelClient  # Only agents pay for importing openai.

        return ModelClient(limiter)

    async def warm_up(self) -> None:
        """Do the imports of `start` ahead of it."""
        await self.models(RateLimitClient()).close()

    async def _start(self, incarnation: str, *config: Any) -> None:
        code: AgentCode = config[0]
        shards: Sequence[Handle] = config[1]
        rate_limits = RateLimitClient()
        replica = ReplicaContext(code.load())
        member = replica.role.agent
        driver: Driver = (
            WorkflowDriver(member)
            if isinstance(member, Workflow)
            else PersonDriver(member)
            if isinstance(member, Person)
            else await asyncio.to_thread(_remote_driver, member, rate_limits)
            if isinstance(member, Remote)
            else ModelDriver(replica.role, self.models(rate_limits), rate_limits)
        )
        await replica.open()
        if config[2] and replica.role.has_model:  # Others serve meanwhile, so no turn need wait for this.
            await asyncio.to_thread(_load_libraries, replica.role)
        actor = self._actor = AgentActor(replica, driver, rate_limits)
        links = [
            Link(
                shard,
                incarnation,
                "agent",
                on_connect=actor.connected,
                on_frame=actor.receive,
                on_loss=actor.drop_jobs,
            )
            for shard in shards
        ]
        self._links = rate_limits.uplinks = replica.requests.uplinks = links

    def _health(self) -> dict[str, Any]:
        for link in self._links:
            if bug := link.bug:
                return _broken(bug)
        return {"sessions": self._actor.sessions, "jobs_taken": self._actor.jobs_taken} if self._actor else {}

    async def _stop(self, grace: float) -> None:
        if self._actor:
            await self._actor.stop(grace)
        for link in self._links:
            await link.close()


class SupervisorProcess(ActorProcess):
    _supervisor: Supervisor | None = None
    _links: LinkServer | None = None
    socket_server: SocketServer | None = None

    def thread(self) -> Executor:
        return ThreadPoolExecutor(1, thread_name_prefix="callboard-journal")

    def clock(self) -> float:
        return time.time()

    async def _start(self, incarnation: str, *packed: Any) -> None:
        config, thread = SHARD_CONFIG.unpack(packed[0]), self.thread()

        def claim() -> Journal:
            journal = config.store.open()
            try:
                journal.claim(
                    config.claimant, take_over=config.first_incarnation, only_from=config.predecessor
                )
            except (CallboardError, HeldBy):
                journal.close()
                raise
            return journal

        # A shard that restarts while its database does must not give up before its peers would.
        for tries_left in reversed(
            range(1 if config.first_incarnation or config.store.is_file else _CLAIM_TRIES)
        ):
            try:
                journal = await asyncio.get_running_loop().run_in_executor(thread, claim)
                break
            except HeldBy:
                thread.shutdown(wait=False)
                raise
            except StoreError as error:
                if isinstance(error, Fenced) or not tries_left:
                    raise
                await asyncio.sleep(1)
        supervisor = self._supervisor = Supervisor(
            journal,
            thread,
            self.thread,
            config.membership,
            shard=config.claimant.shard,
            shards=config.shards,
            earlier_replicas=config.earlier_replicas,
            clock=self.clock,
            on_demand=self._wake.set,
        )
        await supervisor.start()
        if self._logs:  # In a process of its own.
            self.socket_server = SocketServer(self._take, self.pull)
            await self.socket_server.open(self.interface())
        self._links = LinkServer(supervisor)
        supervisor.cache.spawn(self._links.watch_peers())

    def _health(self) -> dict[str, Any]:
        if not self._supervisor:
            return {}
        if bug := self._supervisor.cache.bug:
            return _broken(bug)
        return {
            "load": self._supervisor.load(),
            "sessions": len(self._supervisor.cache.conversations),
            "warning": str(failure) if (failure := self._supervisor.cache.failure) else None,
        }

    async def _stop(self, grace: float) -> None:
        self._links = None
        if self._supervisor:
            await self._supervisor.stop()

    def _serve(self, work: Callable[[LinkServer, Supervisor], T]) -> T | None:
        if not self._links or not self._supervisor or self._supervisor.cache.bug:
            return None
        try:
            return work(self._links, self._supervisor)
        except Exception as bug:
            self._supervisor.cache.bug = bug
            self._wake.set()
            return None

    async def set_membership(self, membership: bytes) -> None:
        self._serve(lambda _, supervisor: supervisor.set_membership(MEMBERSHIP.unpack(membership)))

    async def connect(self, id: str, attempt: int, party: Party, seen: int | None = None) -> Welcome | None:
        return self._serve(lambda links, _: links.connect(id, attempt, party, seen))

    async def push(self, id: str, attempt: int, number: int, batch: bytes) -> Literal[True] | None:
        return self._take(id, attempt, number, batch)

    def _take(self, id: str, attempt: int, number: int, batch: bytes) -> Literal[True] | None:
        return self._serve(lambda links, _: links.push(id, attempt, number, batch))

    async def pull(self, id: str, attempt: int, number: int) -> bytes | None:
        return await self._links.pull(id, attempt, number) if self._links else None
