"""Keeping the digits of a structured result, which the `mcp` client would read into floats.

So each message is read here first. If it has such numbers, a copy of the result goes along as text.
"""

import codecs
import json
import re
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import httpx2
from mcp import types

from callboard.messages import exact_json

ENCODING = "callboard_mcp_lines"
"""UTF-8 that adds the copy. An encoding is the only way in to what the stdio transport reads."""
LONGEST_MESSAGE = 256 * 2**20
"""Bytes. It is far above the limit on a result, at which the model is told that the tool did run."""

_COPY = "callboard/structuredContent"
_END_OF_EVENT = re.compile(rb"\n\r?\n|\r\r")


def structured_content(result: types.CallToolResult) -> Any:
    copy = (result.meta or {}).get(_COPY)
    return exact_json.loads(copy) if isinstance(copy, str) else result.structured_content


def keep_digits(response: httpx2.Response) -> None:
    """Before its body is read."""
    if isinstance(response.stream, httpx2.AsyncByteStream):
        response.stream = _Body(response.stream, response.headers)
        response.headers.pop("content-encoding", None)


def _with_copy(text: bytes) -> bytes | None:
    """None if the message needs none."""
    if b'"structuredContent"' not in text:
        return None
    with suppress(ValueError, LookupError, TypeError, RecursionError):  # The client judges what is malformed.
        message = exact_json.loads(text.decode(errors="replace"))
        result = message["result"]
        if exact_json.has_number(structured := result["structuredContent"]):
            result["_meta"] = {_COPY: exact_json.dumps(structured)}
            result["structuredContent"] = {}
            return json.dumps(message).encode()
    return None


def _event_with_copy(event: bytes) -> bytes:
    lines = event.splitlines()
    data = _with_copy(b"\n".join(line[5:] for line in lines if line.startswith(b"data:")))
    if data is None:
        return event
    return b"\n".join(
        [*(line for line in lines if line and not line.startswith(b"data:")), b"data: " + data, b"\n"]
    )


class _Body(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream, headers: httpx2.Headers) -> None:
        self._original = httpx2.Response(200, headers=headers, stream=stream)  # It decompresses.
        self._has_events = headers.get("content-type", "").lower().startswith("text/event-stream")

    async def __aiter__(self) -> AsyncIterator[bytes]:
        pending = bytearray()
        async for chunk in self._original.aiter_bytes():
            searched = max(len(pending) - 2, 0)
            pending += chunk
            while self._has_events and (end := _END_OF_EVENT.search(pending, searched)):
                event, searched = bytes(pending[: end.end()]), 0
                del pending[: len(event)]
                yield _event_with_copy(event)
            if len(pending) > LONGEST_MESSAGE:
                raise httpx2.ReadError("the message is too large")
        yield _with_copy(bytes(pending)) or bytes(pending)

    async def aclose(self) -> None:
        await self._original.aclose()


class _LineDecoder(codecs.IncrementalDecoder):
    def __init__(self, errors: str = "strict") -> None:
        super().__init__(errors)
        self._pending = bytearray()

    def decode(self, input: Any, final: bool = False) -> str:
        self._pending += input
        if b"\n" not in input:
            return ""
        *lines, rest = bytes(self._pending).split(b"\n")
        self._pending = bytearray(rest)
        return "".join(f"{(_with_copy(line) or line).decode(errors=self.errors)}\n" for line in lines)


_UTF_8 = codecs.lookup("utf-8")
_CODEC = codecs.CodecInfo(_UTF_8.encode, _UTF_8.decode, incrementaldecoder=_LineDecoder, name=ENCODING)
codecs.register({ENCODING: _CODEC}.get)
