"""Puts a response on the wire, whole or as events, and breaks it where a fault says so."""

import asyncio
import json
from collections.abc import Iterable

from aiohttp import web

from callboard.testing.faults import BadEnding
from callboard.testing.wire.exchange import ApiExchange, Frame, Rendering

# A client may throw away what it has not read yet when it learns of a broken connection.
_SECONDS_TO_READ_BEFORE_DROP = 0.05


class ResponseWriter:
    def __init__(self, http: web.Request, exchange: ApiExchange) -> None:
        self._http = http
        self._exchange = exchange
        self.ended = False
        """The server has had its say, so a client that leaves now has not aborted."""

    async def whole(self, rendering: Rendering, ending: BadEnding | None) -> web.StreamResponse:
        body = json.dumps(rendering.body).encode()
        await self._conclude(ending)
        if ending and ending.how == "drop":
            self._disconnect()
        if ending and ending.how == "truncate":
            body = body[: len(body) // 2]
        return web.Response(body=body, content_type="application/json")

    async def stream(
        self, rendering: Rendering, ending: BadEnding | None, pause: float
    ) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
        await response.prepare(self._http)
        unsent: list[Frame] = []
        for frame in rendering.frames:
            unsent.append(frame)
            if pause and frame.is_delta:
                await response.write(_encode(unsent))
                unsent.clear()
                await asyncio.sleep(pause)
        await response.write(_encode(unsent))
        await self._conclude(ending)
        if ending and ending.how == "drop":
            await asyncio.sleep(_SECONDS_TO_READ_BEFORE_DROP)
            self._disconnect()
        elif ending and ending.how == "truncate":
            await response.write_eof()
        else:
            await response.write_eof(_encode(rendering.closing))
        return response

    async def _conclude(self, ending: BadEnding | None) -> None:
        """Store and unlock before the last bytes leave: the client's next request may follow at once."""
        if ending is None or ending.keep:
            self._exchange.commit()
        if ending and ending.how == "hang":
            await asyncio.Event().wait()
        self._exchange.release()
        self.ended = True

    def _disconnect(self) -> None:
        if self._http.transport is not None:
            self._http.transport.close()


def _encode(frames: Iterable[Frame]) -> bytes:
    lines = []
    for frame in frames:
        if frame.event:
            lines.append(f"event: {frame.event}\n")
        lines.append(f"data: {frame.data if isinstance(frame.data, str) else json.dumps(frame.data)}\n\n")
    return "".join(lines).encode()
