"""One connection to an MCP server, from its start to its end. A lost one is replaced, never revived.

The client must be opened and closed by the same task, while calls come from many. So the connection has a
task of its own.
"""

import asyncio
import logging
import os
import threading
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import anyio
import httpx2
from mcp import Client, StdioServerParameters, types
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError

from callboard.actors.tools.mcp import digits
from callboard.actors.tools.mcp.elicitation import ask_outside
from callboard.actors.tools.mcp.listing import ToolListing
from callboard.child_processes import watched
from callboard.messages.errors import TurnFailed
from callboard.team.mcp_places import Command, Endpoint

_GAVE_UP_WAITING = (408, 424, 499)
"""A gateway may say so of a request that it has passed on."""

log = logging.getLogger("callboard")

# Shorter values are settings or dummies, and hiding those would garble every result.
_SHORTEST_SECRET = 8
_PROBE_SECONDS = 5


@dataclass(slots=True)
class Delivery:
    """Over stdio it stays as it is made."""

    status: int | None = None
    was_taken: bool = False
    is_answer: bool = True
    """If not, an error is the client's or a gateway's, and is not the server's word on the call."""

    @property
    def was_turned_away(self) -> bool:
        status = self.status or 0
        return 400 <= status < 500 and status not in _GAVE_UP_WAITING and not self.was_taken

    @contextmanager
    def watching(self) -> Iterator[None]:
        """The transport sends each request in its caller's context."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[Delivery | None] = ContextVar("delivery", default=None)


def note_response(response: httpx2.Response) -> None:
    if (delivery := _current.get()) and response.request.method == "POST":
        kind = response.headers.get("content-type", "").lower()
        delivery.status = response.status_code
        delivery.was_taken |= response.is_success
        delivery.is_answer = response.status_code == 200 and kind.startswith(
            ("application/json", "text/event-stream")
        )


async def _default_content(message: Any, call_next: Any) -> Any:
    """Some servers give only `structuredContent`. The client would refuse that, after the tool has run."""
    result = await call_next(message)
    if message.method == "tools/call" and "structuredContent" in result and not result.get("content"):
        return {**result, "content": []}
    return result


class MCPConnection:
    _client: Client

    def __init__(self, place: Command | Endpoint, start_timeout: float) -> None:
        self.listing = ToolListing(place.label, start_timeout, self.without_secrets)
        self.is_lost = False
        self.has_session = False
        self._calls = 0
        self._place = place
        self._start_timeout = start_timeout
        self._secrets = sorted((one for one in place.secrets() if len(one) >= _SHORTEST_SECRET), key=len)
        self._stderr_tail: deque[str] = deque(maxlen=5)
        self._listener: threading.Thread | None = None
        self._status: int | None = None
        self._failure: TurnFailed | None = None
        self._settled = asyncio.Event()
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + start_timeout)
        self.task = asyncio.create_task(self._live())

    @property
    def is_open(self) -> bool:
        return self._settled.is_set() and not self.is_lost

    async def opened(self) -> None:
        """Raises `TurnFailed` if the server has not listed its tools in time."""
        await self._settled.wait()
        if self._failure:
            raise TurnFailed(str(self._failure))

    def end(self) -> None:
        """The task finishes once the server's process, if there is one, is gone."""
        self.is_lost = True
        self._scope.cancel()

    def retire(self) -> None:
        """End after the calls under way, since a server that seems stuck may only be busy with those."""
        self.is_lost = True
        if not self._calls:
            self.end()

    async def call(self, tool: str, arguments: dict[str, Any], **options: Any) -> types.CallToolResult:
        with self._in_use():
            return await self._client.call_tool(tool, arguments, **options)

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1
            if self.is_lost:
                self.retire()

    async def refresh_tools(self) -> None:
        await self.listing.refresh(self._client)

    async def is_turned_away(self) -> bool:
        """Whether the server now refuses even to list its tools."""
        delivery = Delivery()
        with delivery.watching(), self._in_use():
            await self.answers()
        return self.is_lost or (delivery.was_turned_away and delivery.status != 429)

    async def answers(self) -> bool:
        with suppress(Exception):
            async with asyncio.timeout(_PROBE_SECONDS):
                await self._client.list_tools()
                return True
        return False

    def without_secrets(self, text: str) -> str:
        """For whatever comes from the server, which may repeat what it was given."""
        for secret in reversed(self._secrets):
            text = text.replace(secret, "[hidden]")
        return text

    async def _live(self) -> None:
        failure: BaseException | None = None
        try:
            with self._scope:
                place = self._place
                transport = self._stdio(place) if isinstance(place, Command) else self._http(place)
                client = Client(
                    transport,
                    cache=None,
                    validate_tool_results=False,
                    middleware=[_default_content, ask_outside],
                    message_handler=self.listing.hear,
                )
                async with client as self._client, anyio.create_task_group() as tasks:
                    tasks.start_soon(self.listing.subscribe, client, asked := anyio.Event())
                    with anyio.move_on_after(min(_PROBE_SECONDS, self._start_timeout / 4)):
                        await asked.wait()
                    asked.set()
                    await self.listing.read(client)
                    self._scope.deadline = float("inf")
                    self._settled.set()
                    await anyio.sleep_forever()
        except Exception as error:
            failure = error
        finally:
            self.is_lost = True
            if not self._settled.is_set():
                try:
                    self._failure = await self._explain(failure)
                finally:
                    self._settled.set()

    async def _explain(self, error: BaseException | None) -> TurnFailed:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, TurnFailed):
            return error
        if self._listener:
            await asyncio.to_thread(self._listener.join, 1)
        if isinstance(error, ConnectionClosedError) and isinstance(self._place, Command):
            trouble = "stopped while starting"
        elif error is None:
            trouble = f"did not answer within {self._start_timeout:g} seconds (start_timeout)"
        elif self._status:
            advice = "Check token_env" if self._status in (401, 403) else "Check the URL and the server"
            trouble = f"answered with HTTP {self._status}. {advice}"
        else:
            trouble = f"cannot be reached: {str(error.__cause__ or error) or type(error).__name__}"
        words = "\n    ".join([" Its last words:", *self._stderr_tail.copy()]) if self._stderr_tail else ""
        return TurnFailed(self.without_secrets(f"The MCP server {self._place.label!r} {trouble}.{words}"))

    @asynccontextmanager
    async def _stdio(self, command: Command) -> AsyncIterator[Any]:
        # The client starts it in a new session, or on Windows in a job object, which needs no watcher.
        program, *arguments = watched(command.words)
        server = StdioServerParameters(
            command=program,
            args=arguments,
            env=command.environment(),
            cwd=command.cwd,
            encoding=digits.ENCODING,
        )
        reading, writing = os.pipe()
        self._listener = threading.Thread(target=self._listen, args=(reading,), daemon=True)
        self._listener.start()
        with open(writing, "w") as errors:
            async with (
                stdio_client(server, errors) as (incoming, outgoing),
                anyio.create_task_group() as tasks,
            ):
                passed_on, received = anyio.create_memory_object_stream[Any]()
                tasks.start_soon(self._pass_on, incoming, passed_on)
                with received:
                    yield received, outgoing
                tasks.cancel_scope.cancel()

    async def _pass_on(self, incoming: Any, passed_on: Any) -> None:
        """The client does not say that an idle server has died, and the next call would count as unknown."""
        with passed_on, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async for message in incoming:
                await passed_on.send(message)
            self.is_lost = True

    def _listen(self, pipe: int) -> None:
        with open(pipe, errors="replace") as errors:
            while line := errors.readline(10_000):
                if line := self.without_secrets(line.rstrip()):
                    self._stderr_tail.append(line[:300])
                    log.info("MCP server %r: %s", self._place.label, line)

    @asynccontextmanager
    async def _http(self, endpoint: Endpoint) -> AsyncIterator[Any]:
        async def on_response(response: httpx2.Response) -> None:
            note_response(response)
            digits.keep_digits(response)
            self.has_session |= "mcp-session-id" in response.headers
            if response.request.method == "POST":
                self._status = response.status_code if response.is_error else None

        async with (
            httpx2.AsyncClient(
                headers=endpoint.headers(),
                timeout=httpx2.Timeout(None, connect=self._start_timeout),  # Each tool has its own timeout.
                limits=httpx2.Limits(max_connections=None),
                event_hooks={"response": [on_response]},
                # A proxy has a loopback of its own.
                trust_env=urlsplit(endpoint.url).hostname not in ("localhost", "127.0.0.1", "::1"),
            ) as http,
            # One request's broken connection must not end the others'.
            streamable_http_client(
                endpoint.url,
                http_client=http,
                keep_open_on_network_error=True,
                max_sse_event_size=digits.LONGEST_MESSAGE,
            ) as streams,
        ):
            yield streams
