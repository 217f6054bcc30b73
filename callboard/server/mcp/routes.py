"""`/mcp`: streamable HTTP without stored sessions, so that any server of a deployment can answer."""

import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from callboard.runtime.conversation import Conversation
from callboard.server import turn_state
from callboard.server.context import context_of, requester_of
from callboard.server.json_body import read_json
from callboard.server.mcp.tools import Call, TeamTools

_SESSION = "mcp-session-id"

_older_calls: dict[tuple[bytes, str, str], tuple[Conversation, str]] = {}
"""The turns of the calls under way. Before 2026, a cancel is a request of its own, which names the call."""


async def call(request: Request) -> Response:
    requester, context = requester_of(request), context_of(request)
    session, body = request.headers.get(_SESSION), await read_json(request)

    @contextmanager
    def watch(call: Call, chat: Conversation, turn: str) -> Iterator[bool]:
        key = (requester.key, session or "", str(call.request_id))
        if session and call.protocol_version not in MODERN_PROTOCOL_VERSIONS:
            _older_calls[key] = chat, turn
        # Since 2026, to hang up cancels the call, but work only SHOULD stop. A broken connection looks the
        # same and must not cut a refund short, so the turn goes on for a repeat to find.
        try:
            yield False
        finally:
            _older_calls.pop(key, None)

    match body:
        case {"method": "notifications/cancelled", "params": {"requestId": id}}:
            if found := _older_calls.get((requester.key, session or "", str(id))):
                await turn_state.cancel(*found, requester)
    tools = TeamTools(context.runtime, requester, watch)
    is_greeting = isinstance(body, dict) and body.get("method") == "initialize"
    return _Exchange(tools, await request.body(), str(uuid.uuid4()) if is_greeting else None)


class _Exchange(Response):
    """Lets the library answer. A session's id only tells one client's calls from another's."""

    def __init__(self, tools: TeamTools, body: bytes, session: str | None) -> None:
        self.background = None
        # The middleware has checked the size.
        self._manager = StreamableHTTPSessionManager(
            tools.server(), stateless=True, max_request_body_size=sys.maxsize
        )
        self._unread: list[Message] = [{"type": "http.request", "body": body}]
        self._added = [(_SESSION.encode(), session.encode())] if session else []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def replay() -> Message:
            return self._unread.pop() if self._unread else await receive()

        async def respond(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *self._added]
            await send(message)

        async with self._manager.run():
            await self._manager.handle_request(scope, replay, respond)
