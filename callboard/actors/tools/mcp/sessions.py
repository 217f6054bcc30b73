"""One replica's use of one MCP server, in which no two conversations share a session.

A server that gives out sessions may keep a sign-in, a cart or a browser's page in each.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from callboard.actors.tools.mcp.client import CONTEXT, MCPClient
from callboard.messages.errors import TurnFailed
from callboard.team.tools import Tool

if TYPE_CHECKING:
    from callboard.team.mcp import MCPServer

IDLE_SESSIONS = 100
"""Each holds a socket or two."""

User = tuple[str, str | None]
"""A conversation and its owner, since a deleted conversation's id can be used again."""


class MCPSessions:
    def __init__(self, server: "MCPServer") -> None:
        self._spare = MCPClient(server, self._call)
        """Lists the tools for those without a session. If the server has none, it takes every call."""
        self._own: dict[User, MCPClient] = {}
        """The one that has been idle longest comes first."""
        self._calls: Counter[User] = Counter()

    async def tools(self, user: User) -> Sequence[Tool[..., Any]]:
        client = self._own.get(user, self._spare)
        if client.has_yet_to_connect:
            with suppress(TurnFailed):  # The known tools stay on offer, and a call will say what is wrong.
                await client.connected()
        return await client.tools()

    async def close(self) -> None:
        await self._spare.close()

    async def _call(self, name: str, /, **arguments: Any) -> object:
        ctx = arguments.pop(CONTEXT)
        user = (ctx.conversation_id, ctx.owner)
        if user not in self._own:
            if not self._spare.has_session:
                return await self._spare.call(name, arguments, ctx.key)
            self._own[user], self._spare = self._spare, self._spare.successor()
        self._calls[user] += 1
        try:
            return await self._own[user].call(name, arguments, ctx.key)
        finally:
            self._calls -= Counter([user])
            self._own[user] = self._own.pop(user)
            for idle in [one for one in self._own if one not in self._calls][:-IDLE_SESSIONS]:
                self._own.pop(idle).retire()
