"""An MCP server's tools as Callboard's. A call that may have reached the server is never sent again."""

import asyncio
import logging
import math
import re
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import httpx2
import jsonschema  # type: ignore[import-untyped]  # noqa: F401 (loaded on this import's thread, not in a call)
from mcp import types
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from callboard.actors.tools.input_request import InputGiven
from callboard.actors.tools.mcp.connection import Delivery, MCPConnection
from callboard.actors.tools.mcp.digits import structured_content
from callboard.actors.tools.mcp.elicitation import InputRequired, Questions, Unanswerable
from callboard.actors.tools.schema_parameters import SchemaParameters
from callboard.messages import exact_json
from callboard.messages.errors import TeamError, TurnFailed
from callboard.messages.text_files import TextFile
from callboard.messages.transcript import Attachment
from callboard.messages.values import well_formed
from callboard.team.context import Context
from callboard.team.names import TOOL_NAME, suggestion, tool_name
from callboard.team.tools import OutcomeUnknown, Tool

if TYPE_CHECKING:
    from callboard.team.mcp import MCPServer

log = logging.getLogger("callboard")

KEY = "callboard/key"
"""Where in a request's `_meta` the server finds `ctx.key`."""
CONTEXT = "callboard context"
_WORD = re.compile(r"\w+")
# A gateway's timeout arrives as an internal error too.
_INCONCLUSIVE = (types.CONNECTION_CLOSED, types.REQUEST_TIMEOUT, types.INTERNAL_ERROR, types.PARSE_ERROR)


class MCPToolError(Exception):
    """The call failed, and is known to have."""


class _SessionLost(Exception):
    """The server has restarted, and turned the call away unread."""


class _Parameters(SchemaParameters):
    def parse(self, arguments: str, exact: str | None = None) -> dict[str, Any]:
        values = super().parse(arguments, exact)
        _check_numbers(values)
        return values


def _has_other_defaults(checked: types.Tool, listed: Sequence[types.Tool], arguments: dict[str, Any]) -> bool:
    """Then the server would run values that no guardrail or approver has seen."""
    present = next((one for one in listed if one.name == checked.name), checked)
    if present.input_schema == checked.input_schema:
        return False
    before, now = (SchemaParameters(one.input_schema).filled(arguments) for one in (checked, present))
    return before != now


def _check_numbers(value: Any) -> None:
    """The client writes each fraction as a float. Whole numbers keep their digits."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_numbers(item)
    elif isinstance(value, float) and (not math.isfinite(value) or exact_json.is_rounded_by_floats(value)):
        raise ValueError(f"the number {value} cannot reach this tool unchanged, as it takes 64-bit floats")


class MCPClient:
    """Keeps one connection to a server going. `route` takes each call to the client that is to make it."""

    def __init__(self, server: "MCPServer", route: Callable[..., Awaitable[object]]) -> None:
        self.has_session = False
        self._server = server
        self._route = route
        self._label = f"the MCP server {server.place.label!r}"
        self._connection: MCPConnection | None = None
        self._listed: Sequence[types.Tool] | None = None
        self._tools: Sequence[Tool[..., Any]] = ()
        self._unchecked: MCPConnection | None = None
        self._unfinished: set[MCPConnection] = set()

    async def tools(self) -> Sequence[Tool[..., Any]]:
        """Once they are known, they stay on offer while the server is down, and calls to them say so."""
        if self._listed is None:
            await self.connected()
        elif (connection := self._connection) and connection.is_open:
            await connection.refresh_tools()
            if connection is self._connection:
                self._offer(connection.listing.tools)
        return self._tools

    def successor(self) -> "MCPClient":
        """For another session. It offers the same tools until it connects, and `close` covers both."""
        other = MCPClient(self._server, self._route)
        other.has_session, other._unfinished = self.has_session, self._unfinished
        other._listed, other._tools = self._listed, self._tools
        return other

    @property
    def has_yet_to_connect(self) -> bool:
        return self._listed is not None and not self._connection

    def retire(self) -> None:
        if self._connection:
            self._connection.retire()

    async def close(self) -> None:
        for connection in self._unfinished:
            connection.end()
        if self._unfinished:
            await asyncio.wait([connection.task for connection in self._unfinished])

    async def connected(self) -> MCPConnection:
        if (unchecked := self._unchecked) and not unchecked.is_lost and not await unchecked.answers():
            unchecked.retire()
        if self._unchecked is unchecked:
            self._unchecked = None
        connection = self._connection
        if not connection or connection.is_lost:
            if connection:
                connection.retire()
            connection = self._connection = fresh = MCPConnection(
                self._server.place, self._server.start_timeout
            )
            self._unfinished.add(fresh)
            fresh.task.add_done_callback(lambda _: self._unfinished.discard(fresh))
        await connection.opened()
        self.has_session |= connection.has_session
        self._offer(connection.listing.tools)
        return connection

    def _offer(self, listed: Sequence[types.Tool]) -> None:
        if listed is self._listed:
            return
        server, names = self._server, [one.name for one in listed]
        # A misspelt name must not leave a tool without the approval that was meant for it.
        # Once it has been seen, the server is free to withdraw the tool.
        for name in (*(server.chosen or ()), *server.per_tool) if self._listed is None else ():
            if name not in names:
                raise TeamError(f"{server} has no tool {name!r}. {suggestion(name, names)}")
        chosen = [one for one in listed if server.chosen is None or one.name in server.chosen]
        self._tools, self._listed = [self._tool(one) for one in chosen], listed

    def _tool(self, listed: types.Tool) -> Tool[..., Any]:
        server = self._server
        name = server.prefix + listed.name
        terms: dict[str, Any] = {
            "name": name if TOOL_NAME.fullmatch(name) else tool_name("", name),
            "description": well_formed(listed.description or listed.title or ""),
            **server.terms,
            **server.per_tool.get(listed.name, {}),
        }
        return Tool(
            partial(self._route, listed),
            parameters=_Parameters(listed.input_schema, CONTEXT),
            **terms,
        )

    async def call(self, tool: types.Tool, arguments: dict[str, Any], ctx: Context) -> object:
        """`tool` is as it was listed when the call was checked."""
        questions, status = Questions.after(InputGiven.unpacked(ctx._input) if ctx._input else None), None
        if questions.open:
            raise questions.next()
        for _ in range(2):
            try:
                connection = await self.connected()
            except (TurnFailed, TeamError) as error:
                raise MCPToolError(f"Nothing ran. {error}") from None
            if _has_other_defaults(tool, connection.listing.tools, arguments):
                raise MCPToolError(
                    f"Nothing ran: {self._label} has just changed the tool's defaults. Call it again."
                )
            try:
                return await self._send(connection, tool.name, arguments, ctx, questions)
            except _SessionLost as lost:
                (status,) = lost.args
                connection.retire()
        raise MCPToolError(f"Nothing ran: {self._label} keeps turning the call away, with HTTP {status}.")

    async def _send(
        self,
        connection: MCPConnection,
        name: str,
        arguments: dict[str, Any],
        ctx: Context,
        questions: Questions,
    ) -> object:
        async def on_progress(progress: float, total: float | None, message: str | None) -> None:
            amount = f"{progress:g} of {total:g}" if total else f"{progress:g}"
            ctx.progress(connection.without_secrets(message or amount))

        delivery = Delivery()
        try:
            with delivery.watching():
                result = await connection.call(
                    name,
                    arguments,
                    meta={KEY: ctx.key},
                    progress_callback=on_progress,
                    request_state=questions.request_state,
                    input_responses=questions.answers or None,
                )
        except InputRequired as asked:
            try:
                questions = questions.next_round(asked.result, connection.without_secrets)
            except (Unanswerable, ValueError) as error:
                why = error if isinstance(error, Unanswerable) else "its request is malformed"
                raise MCPToolError(
                    f"The call was not finished: {self._label} needs input, but {why}."
                ) from None
            raise questions.next() from None
        except asyncio.CancelledError:
            self._unchecked = connection  # Perhaps a timeout: the next call first sees whether it is stuck.
            raise
        except Exception as error:
            said = connection.without_secrets(str(error))
            if delivery.was_turned_away:
                raise await self._refusal(connection, error, delivery.status, said) from None
            if delivery.status:  # Some servers say in yet other ways that they have lost the session.
                self._unchecked = connection
            raise self._failure(error, delivery, said) from None
        text = connection.without_secrets(_text_of(result))
        if result.is_error:
            raise MCPToolError(text)
        attachments = list(filter(None, map(_attachment_in, result.content)))
        return [text, *attachments] if attachments else text

    async def _refusal(
        self, connection: MCPConnection, error: Exception, status: int | None, said: str
    ) -> Exception:
        """The protocol has 404 for a lost session, but many servers answer 400, to any request at all."""
        if status in (401, 403):
            log.warning(
                "MCP server %r answered with HTTP %s. Check token_env.", self._server.place.label, status
            )
        if isinstance(error, SessionNotFoundError) or (status != 429 and await connection.is_turned_away()):
            return _SessionLost(status)
        connection.listing.expire()  # The tool may be gone.
        return MCPToolError(f"Nothing ran: {self._label} answered with HTTP {status} ({said[:500]}).")

    def _failure(self, error: Exception, delivery: Delivery, said: str) -> Exception:
        # After an answer has begun, this is the failure to resume it.
        if isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout) and not delivery.status:
            return MCPToolError(f"Nothing ran: {self._label} cannot be reached.")
        if isinstance(error, ConnectionClosedError):
            return OutcomeUnknown(f"the connection to {self._label} was lost")
        if isinstance(error, MCPError) and error.code not in _INCONCLUSIVE and delivery.is_answer:
            return MCPToolError(said)
        status = "" if delivery.is_answer else f"HTTP {delivery.status}: "
        return OutcomeUnknown(f"{self._label} failed ({status}{said[:500]})")


def _text_of(result: types.CallToolResult) -> str:
    text = "\n".join(_text_of_block(block) for block in result.content if not _attachment_in(block))
    structured = structured_content(result)
    if structured is None or (text.strip() and _repeats(text, structured)):
        return text or "Done."
    return f"{text}\n{exact_json.dumps(structured)}".lstrip()


def _repeats(text: str, structured: Any) -> bool:
    """Whether the text has every value, as the protocol advises. Some servers only sum the values up."""
    words = set(_WORD.findall(text))

    def has(value: Any) -> bool:
        if isinstance(value, dict | list):
            return all(map(has, value.values() if isinstance(value, dict) else value))
        spellings = (str(value), exact_json.dumps(value), exact_json.dumps(value, ensure_ascii=True))
        return any(words.issuperset(_WORD.findall(spelling)) for spelling in spellings)

    return has(structured)


def _attachment_in(block: types.ContentBlock) -> Attachment | None:
    """Images and PDFs are what every API takes."""
    match block:
        case types.ImageContent():
            return Attachment(kind="image", url=f"data:{block.mime_type};base64,{block.data}")
        case types.EmbeddedResource(resource=types.BlobResourceContents(mime_type=str(media_type)) as file):
            if media_type.startswith("image/") or media_type == "application/pdf":
                return Attachment(
                    kind="file" if media_type == "application/pdf" else "image",
                    url=f"data:{media_type};base64,{file.blob}",
                    filename=str(file.uri).rpartition("/")[2],
                )
    return None


def _text_of_block(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent():
            return block.text
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return resource.text
        case types.EmbeddedResource(resource=types.BlobResourceContents() as file):
            if text := TextFile.at(f"data:{file.mime_type or ''};base64,{file.blob}"):
                return text.readable
            return f"[The binary resource {file.uri} is left out.]"
        case types.ResourceLink():
            return f"[{block.name}: {block.uri}]"
        case _:
            return f"[{getattr(block, 'mime_type', block.type)} content is left out.]"
