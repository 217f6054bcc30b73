"""Server-sent events. Frames that are ready together leave in one write, and silence is filled with pings.

Not sse-starlette: importing it patches uvicorn to cut every stream at shutdown, where a turn's should finish,
and it takes over four times the processor time.
"""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import AbstractContextManager, aclosing, nullcontext
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

_PING_SECONDS = 15
_BUFFERED_FRAMES = 500


def frame(data: Any, event: str | None = None) -> bytes:
    name = b"event: %s\n" % event.encode() if event else b""
    return b"%sdata: %s\n\n" % (name, to_json(data, inf_nan_mode="null"))


class EventStream(Response):
    """Ends with its frames, when the client leaves, or once `until` is set. None of these ends a turn."""

    media_type = "text/event-stream"

    def __init__(
        self,
        frames: AsyncGenerator[bytes],
        headers: Mapping[str, str] | None = None,
        until: asyncio.Event | None = None,
        holding: AbstractContextManager[None] | None = None,
    ) -> None:
        """`holding` is entered before the first byte, so it may still refuse, and left after the last."""
        self.status_code, self.background = 200, None
        self.init_headers({"x-accel-buffering": "no", **(headers or {})})
        self._frames = frames
        self._until = until
        self._holding = holding or nullcontext()
        self._buffer: list[bytes] = []
        self._ready = asyncio.Event()
        self._room = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._holding:
            await self._stream(receive, send)

    async def _stream(self, receive: Receive, send: Send) -> None:
        filling = asyncio.create_task(self._fill())
        tasks: list[asyncio.Task[Any]] = [filling, asyncio.create_task(until_disconnect(receive))]
        tasks += [asyncio.create_task(self._until.wait())] if self._until else []
        for task in tasks:
            task.add_done_callback(lambda _: self._ready.set())
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            more = True
            while more:
                ping = asyncio.get_running_loop().call_later(_PING_SECONDS, self._ready.set)
                await self._ready.wait()
                ping.cancel()
                self._ready.clear()
                more = not any(task.done() for task in tasks)
                body, self._buffer = b"".join(self._buffer), []
                if filling.done():
                    filling.result()  # A bug breaks the connection, so that it cannot pass for an end.
                body = body or (b": ping\n\n" if more else b"")
                await send({"type": "http.response.body", "body": body, "more_body": more})
                self._room.set()
        finally:
            for task in tasks:
                task.cancel()

    async def _fill(self) -> None:
        async with aclosing(self._frames):
            async for data in self._frames:
                self._buffer.append(data)
                self._ready.set()
                if len(self._buffer) >= _BUFFERED_FRAMES:
                    self._room.clear()
                    await self._room.wait()


async def until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
