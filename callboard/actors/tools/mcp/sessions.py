"""One replica's use of one MCP server, which may keep a sign-in, a cart or a browser's page.

Over HTTP, no two conversations share a session. A command has no sessions, so no two owners share a process.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from mcp import types

from callboard.actors.tools.mcp.client import CONTEXT, MCPClient
from callboard.messages.errors import TurnFailed
from callboard.team.context import Context
from callboard.team.mcp_places import Command
from callboard.team.tools import Tool

if TYPE_CHECKING:
    from callboard.team.mcp import MCPServer

IDLE_SESSIONS = 100
"""Each holds a socket or two."""
PROCESSES = 16
"""Besides the spare. When all have a call under way, another owner's call waits."""

User = tuple[str, str | None, str | None]
"""A conversation with its owner and tenant, since a deleted conversation's id can be used again."""
_NO_OWNER: User = ("", None, None)


class MCPSessions:
    def __init__(self, server: "MCPServer", route: Callable[..., Awaitable[object]] | None = None) -> None:
        self._spare = MCPClient(server, route or self.call)
        """Lists the tools for those without a session. If the server has none, it takes every call."""
        self._own: dict[User, MCPClient] = {}
        """The one that has been idle longest comes first."""
        self._calls: Counter[User] = Counter()
        self._call_ended = asyncio.Event()
        self._by_owner = isinstance(server.place, Command) and not server.shared

    async def tools(self, ctx: Context) -> Sequence[Tool[..., Any]]:
        client = self._own.get(self._holder(ctx), self._spare)
        if client.has_yet_to_connect:
            with suppress(TurnFailed):  # The known tools stay on offer, and a call will say what is wrong.
                await client.connected()
        return await client.tools()

    async def close(self) -> None:
        await self._spare.close()

    def _holder(self, ctx: Context) -> User:
        return "" if self._by_owner else ctx.conversation_id, ctx.owner, ctx.tenant

    async def call(self, tool: types.Tool, /, **arguments: Any) -> object:
        ctx = arguments.pop(CONTEXT)
        holder = self._holder(ctx)
        if not (self._by_owner or self._spare.has_session or holder in self._own):
            return await self._spare.call(tool, arguments, ctx)
        while self._by_owner and holder not in self._own and len(self._own) >= PROCESSES:
            if idle := self._idle():
                self._own.pop(idle[0]).retire()
            else:
                await self._call_ended.wait()
        if holder not in self._own:
            self._own[holder], self._spare = self._spare, self._spare.successor()
        self._calls[holder] += 1
        try:
            return await self._own[holder].call(tool, arguments, ctx)
        finally:
            self._calls -= Counter([holder])
            self._own[holder] = self._own.pop(holder)
            for one in self._idle()[:-IDLE_SESSIONS]:
                self._own.pop(one).retire()
            self._call_ended.set()
            self._call_ended.clear()

    def _idle(self) -> list[User]:
        return [one for one in self._own if one not in self._calls and one != _NO_OWNER]
