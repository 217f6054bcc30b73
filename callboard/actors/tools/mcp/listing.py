"""A server's list of tools, read again whenever the server says that it has changed."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import anyio
from mcp import Client, types
from mcp.client.subscriptions import ListenNotSupportedError
from mcp.shared.exceptions import MCPError

log = logging.getLogger("callboard")

_SHOWN = ("title", "description", "input_schema")
_MOST_PAGES = 100
_PAUSE_SECONDS = 30
"""After a failure, so that a server that is down does not hold up every step."""


class ToolListing:
    def __init__(self, label: str, timeout: float, without_secrets: Callable[[str], str]) -> None:
        self.tools: list[types.Tool] = []
        """Replaced, never changed."""
        self._label = label
        self._timeout = timeout
        self._without_secrets = without_secrets
        self._changes = 0
        self._changes_read = 0
        self._paused_until = 0.0
        self._lock = asyncio.Lock()

    async def hear(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self.expire()

    def expire(self) -> None:
        self._changes += 1
        self._paused_until = 0.0

    async def subscribe(self, client: Client, asked: anyio.Event) -> None:
        """From revision 2026-07-28 on, a server tells only those who ask. Runs as long as the connection."""
        tools, wait = client.server_capabilities.tools, 1
        while tools and tools.list_changed:
            try:
                async with client.listen(tools_list_changed=True) as changes:
                    if asked.is_set():  # What happened in between is not told.
                        self.expire()
                    asked.set()
                    async for _ in changes:
                        self.expire()
                        wait = 1
            except ListenNotSupportedError:
                break
            except Exception as error:
                log.debug("MCP server %r tells of no changes: %s", self._label, type(error).__name__)
            asked.set()
            await anyio.sleep(wait)
            wait = min(2 * wait, _PAUSE_SECONDS)
        asked.set()

    async def refresh(self, client: Client) -> None:
        """If that fails, the old list stays for now."""
        async with self._lock:
            if self._changes == self._changes_read or time.monotonic() < self._paused_until:
                return
            try:
                async with asyncio.timeout(self._timeout):
                    await self.read(client)
            except Exception as error:
                self._paused_until = time.monotonic() + _PAUSE_SECONDS
                log.warning("MCP server %r did not list its tools: %s", self._label, type(error).__name__)

    async def read(self, client: Client) -> None:
        changes = self._changes
        self.tools = [
            one.model_copy(update={name: self._hidden(getattr(one, name)) for name in _SHOWN})
            for one in await _all_pages(client)
        ]
        self._changes_read = changes

    def _hidden(self, value: Any) -> Any:
        """A description or a default may repeat a secret, such as a database's URL."""
        if isinstance(value, dict):
            return {name: self._hidden(item) for name, item in value.items()}
        if isinstance(value, list):
            return [self._hidden(item) for item in value]
        return self._without_secrets(value) if isinstance(value, str) else value


async def _all_pages(client: Client) -> list[types.Tool]:
    """An empty cursor is a cursor. Some servers mean the end by it, and then refuse it or start again."""
    tools: dict[str, types.Tool] = {}
    cursors: list[str | None] = [None]
    for _ in range(_MOST_PAGES):
        page = None
        with suppress(*([MCPError] if cursors[-1] == "" else [])):
            page = await client.list_tools(cursor=cursors[-1])
        if page is None or (page.tools and all(one.name in tools for one in page.tools)):
            return list(tools.values())
        tools |= {one.name: one for one in page.tools}
        if page.next_cursor in cursors:
            return list(tools.values())
        cursors.append(page.next_cursor)
    raise ValueError(f"its list of tools goes on past {_MOST_PAGES} pages")
