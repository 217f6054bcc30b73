"""What a replica sets up once and shares among its jobs: resources, MCP clients and the tracer."""

import asyncio
import contextlib
import importlib
import inspect
import logging
from collections.abc import Callable, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any

from callboard.actors import user_code
from callboard.messages.blobs import BlobClient
from callboard.messages.caller_frames import CallerRequest, CallerResponse
from callboard.messages.errors import TeamError
from callboard.messages.files.temporary import remove_abandoned
from callboard.messages.peers import Uplink, shard_of
from callboard.messages.requests import R, Request
from callboard.team.context import Context
from callboard.team.mcp import MCPServer
from callboard.team.team import Role
from callboard.team.toolkit import check_toolkits
from callboard.team.tools import Tool
from callboard.telemetry.switch import open_tracer

if TYPE_CHECKING:
    from callboard.actors.tools.mcp.pool import MCPPool
    from callboard.actors.tools.mcp.sessions import MCPSessions

log = logging.getLogger("callboard")


class Requests:
    def __init__(self) -> None:
        self.uplinks: Sequence[Uplink] = ()
        self._pending: dict[int, tuple[Uplink, CallerRequest, asyncio.Future[CallerResponse]]] = {}
        self._ids = count()

    async def ask(
        self, conversation: str, request: Request[R], owner: str | None = None, tenant: str | None = None
    ) -> R:
        uplink = self.uplinks[shard_of(conversation, len(self.uplinks))]
        frame = CallerRequest.of(next(self._ids), conversation, request, owner=owner, tenant=tenant)
        answered: asyncio.Future[CallerResponse] = asyncio.get_running_loop().create_future()
        self._pending[frame.id] = (uplink, frame, answered)
        uplink.send(frame)
        try:
            return (await answered).result_of(request)
        finally:
            del self._pending[frame.id]

    def receive(self, response: CallerResponse) -> None:
        if (pending := self._pending.get(response.id)) and not pending[2].done():
            pending[2].set_result(response)

    def repeat(self, uplink: Uplink) -> None:
        for way, request, _ in self._pending.values():
            if way is uplink:
                uplink.send(request)


class ReplicaContext:
    def __init__(self, role: Role) -> None:
        self.role = role
        self.resources: dict[str, Any] = {}
        self.quarantine = asyncio.Lock()
        """Held by the one suspect job that may run."""
        self.stopping = False
        self.requests = Requests()
        self.blobs = BlobClient(self.requests.ask)
        self.tracer = open_tracer()
        self._mcp_clients: dict[MCPServer, MCPPool | MCPSessions] = {}
        self._exits = contextlib.AsyncExitStack()

    async def mcp_tools(self, server: MCPServer, ctx: Context) -> Sequence[Tool[..., Any]]:
        if server not in self._mcp_clients:
            # The import takes a second, in which the replica must go on answering its heartbeat.
            module = await asyncio.to_thread(importlib.import_module, "callboard.actors.tools.mcp.pool")
            if server not in self._mcp_clients:
                client = self._mcp_clients[server] = module.connections_to(server)
                self._exits.push_async_callback(client.close)
        return await self._mcp_clients[server].tools(ctx)

    async def open(self) -> None:
        if self.tracer:
            self._exits.push_async_callback(asyncio.to_thread, self.tracer.close)
        agent = self.role.agent
        if agent.toolkits and self.role.playback is None:  # A replay runs no command.
            await asyncio.to_thread(remove_abandoned)
            await asyncio.to_thread(check_toolkits, agent.toolkits)
        own = {name: factory for kit in agent.toolkits for name, factory in kit.resources().items()}
        for name, factory in (own | agent.resources).items():
            try:
                self.resources[name] = await self._make(factory)
            except Exception as error:
                log.exception("The resource %r of agent %r could not be made", name, self.role.agent.name)
                await self.close()
                raise TeamError(
                    f"The resource {name!r} of agent {self.role.agent.name!r} could not be made: "
                    + user_code.describe(error)
                ) from None

    async def _make(self, factory: Callable[[], Any]) -> Any:
        if inspect.isasyncgenfunction(factory):
            factory = contextlib.asynccontextmanager(factory)
        elif inspect.isgeneratorfunction(factory):
            factory = contextlib.contextmanager(factory)
        # On the event loop, to which most async clients bind themselves.
        made = factory()
        if inspect.iscoroutine(made) and not hasattr(made, "__aenter__"):
            made = await made
        if hasattr(made, "__aenter__"):
            return await self._exits.enter_async_context(made)
        if hasattr(made, "__enter__"):
            return self._exits.enter_context(made)
        if close := getattr(made, "aclose", None) or getattr(made, "close", None):
            self._exits.push_async_callback(user_code.call, close)
        return made

    async def close(self) -> None:
        self.blobs.close()
        try:
            await self._exits.aclose()
        except Exception:
            log.exception("A resource of agent %r could not be closed", self.role.agent.name)
