"""A server over HTTP. No two tenants share a connection, and nor do two sets of headers."""

import asyncio
import copy
import re
from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

from mcp import types

from callboard.actors import user_code
from callboard.actors.tools.mcp.client import CONTEXT, MCPToolError
from callboard.actors.tools.mcp.sessions import MCPSessions
from callboard.messages.errors import TurnFailed
from callboard.team.context import Context
from callboard.team.mcp import MCPServer
from callboard.team.mcp_places import Endpoint
from callboard.team.tools import Tool

IDLE_CALLERS = 100
_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.A)

Headers = tuple[tuple[str, str], ...]
Caller = tuple[str | None, Headers]


def connections_to(server: MCPServer) -> "MCPPool | MCPSessions":
    return MCPPool(server) if isinstance(server.place, Endpoint) else MCPSessions(server)


class MCPPool:
    def __init__(self, server: MCPServer) -> None:
        self._server = server
        self._callers: dict[Caller, MCPSessions] = {}
        """The one that has been idle longest comes first."""
        self._uses: Counter[Caller] = Counter()
        self._closing: set[asyncio.Task[None]] = set()

    async def tools(self, ctx: Context) -> Sequence[Tool[..., Any]]:
        async with self._using(ctx.tenant, await self._headers(ctx)) as sessions:
            return await sessions.tools(ctx)

    async def close(self) -> None:
        await asyncio.gather(*self._closing, *(sessions.close() for sessions in self._callers.values()))

    async def _call(self, tool: types.Tool, /, **arguments: Any) -> object:
        ctx = arguments[CONTEXT]
        try:  # Again, since a token may have run out while the call waited.
            headers = await self._headers(ctx)
        except TurnFailed as error:
            raise MCPToolError(f"Nothing ran. {error}") from None
        async with self._using(ctx.tenant, headers) as sessions:
            return await sessions.call(tool, **arguments)

    @asynccontextmanager
    async def _using(self, tenant: str | None, headers: Headers) -> AsyncIterator[MCPSessions]:
        if (caller := (tenant, headers)) not in self._callers:
            server = copy.copy(self._server)
            assert isinstance(server.place, Endpoint)
            server.place = replace(server.place, given=headers)
            self._callers[caller] = MCPSessions(server, self._call)
        self._uses[caller] += 1
        try:
            yield self._callers[caller]
        finally:
            self._uses -= Counter([caller])
            self._callers[caller] = self._callers.pop(caller)
            for idle in [one for one in self._callers if one not in self._uses][:-IDLE_CALLERS]:
                self._closing.add(task := asyncio.create_task(self._callers.pop(idle).close()))
                task.add_done_callback(self._closing.discard)

    async def _headers(self, ctx: Context) -> Headers:
        """What the function gave or raised may quote a secret, so none of it is repeated or logged."""
        if not self._server.headers:
            return ()
        whose = f"The function that gives the headers of {self._server}"
        try:
            given = await user_code.call(self._server.headers, ctx)
        except Exception as error:
            problem = f"{whose} raised {type(error).__name__}."
        else:
            if isinstance(given, Mapping) and all(_is_header(*pair) for pair in given.items()):
                return tuple(sorted((name.lower(), value.strip()) for name, value in given.items()))
            problem = f"{whose} must give a dict from headers' names to printable ASCII text."
        raise TurnFailed(problem)


def _is_header(name: object, value: object) -> bool:
    is_name = isinstance(name, str) and bool(_NAME.fullmatch(name))
    return is_name and isinstance(value, str) and value.isascii() and value.isprintable()
