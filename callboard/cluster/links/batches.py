"""Frames as bytes, and the batches in which both ends of a link send them."""

import asyncio
from collections import deque
from typing import Annotated, Any, Literal

from pydantic import Field

from callboard.messages.codec import Codec
from callboard.messages.requests import CallerRequest, CallerResponse, FromCaller, ToCaller
from callboard.messages.steps import FromAgent, ToAgent
from callboard.messages.values import Value

Party = Literal["agent", "caller"]
Welcome = Literal[True] | tuple[int, int]
"""A shard's answer to a new connection. A pair is the range of lost commits that the peer knows of."""


class Position(Value):
    """The frames that follow may rest on the shard's commits up to this one."""

    kind: Literal["position"] = "position"
    at: int


_TAGGED = Field(discriminator="kind")
UP: dict[Party, Codec[Any]] = {
    "agent": Codec(Annotated[FromAgent | CallerRequest, _TAGGED]),
    "caller": Codec(Annotated[FromCaller, _TAGGED]),
}
DOWN: dict[Party, Codec[Any]] = {
    "agent": Codec(Annotated[ToAgent | CallerResponse | Position, _TAGGED]),
    "caller": Codec(Annotated[ToCaller | Position, _TAGGED]),
}

POLL_SECONDS = 2.0
_BATCH_BYTES = 16_000
"""A batch is handled in one pass of the event loop, and a heartbeat takes about ten passes."""
_BUSY_FRAMES = 6
_BUSY_PAUSE = 0.01


class Outbox:
    def __init__(self) -> None:
        self.size = 0
        self.ready = asyncio.Event()
        self._frames: deque[bytes] = deque()

    def put(self, frame: bytes, *, urgent: bool = True) -> None:
        self._frames.append(frame)
        self.size += len(frame)
        if urgent:
            self.ready.set()

    def take(self) -> tuple[bytes, int]:
        """The next batch, and the number of frames in it."""
        batch: list[bytes] = []
        size = 0
        while self._frames and (not batch or size + len(self._frames[0]) <= _BATCH_BYTES):
            batch.append(self._frames.popleft())
            size += len(batch[-1])
        self.size -= size
        if not self._frames:
            self.ready.clear()
        return b"".join(batch), len(batch)


async def pace(batch: bytes, frames: int) -> None:
    """A Ray call costs as much as a hundred frames, so a busy link waits for more of them."""
    if frames >= _BUSY_FRAMES and len(batch) < _BATCH_BYTES // 2:
        await asyncio.sleep(_BUSY_PAUSE)
