"""Frames as bytes, and the batches in which both ends of a link send them."""

import asyncio
from collections import deque
from types import GenericAlias
from typing import Annotated, Any, Literal, get_type_hints

import msgpack
from pydantic import Field

from callboard.messages.agent_frames import FromAgent, Text, ToAgent
from callboard.messages.caller_frames import CallerRequest, CallerResponse, Delta, FromCaller, ToCaller
from callboard.messages.codec import Codec, plain_value
from callboard.messages.peers import Frame
from callboard.messages.values import Value

Party = Literal["agent", "caller"]
Welcome = Literal[True] | tuple[int, int]
"""A shard's answer to a new connection. A pair is the range of lost commits that the peer knows of."""


class Position(Value):
    """The frames that follow may rest on the shard's commits up to this one."""

    kind: Literal["position"] = "position"
    at: int


class FrameCodec:
    """For one direction of a link. It has at most one kind of frame that is a tuple."""

    def __init__(self, models: Any, short: Any = None) -> None:
        self.models: Codec[Any] = Codec(Annotated[models, Field(discriminator="kind")])
        self._short = short
        self._fields: Codec[Any] = Codec(short and GenericAlias(tuple, tuple(get_type_hints(short).values())))

    def unpack_all(self, batch: bytes) -> list[Any]:
        return [
            tuple.__new__(self._short, self._fields.validate(plain))
            if type(plain) is list
            else self.models.validate(plain)
            for plain in plain_value(batch)
        ]


UP: dict[Party, FrameCodec] = {
    "agent": FrameCodec(FromAgent | CallerRequest, Text),
    "caller": FrameCodec(FromCaller),
}
DOWN: dict[Party, FrameCodec] = {
    "agent": FrameCodec(ToAgent | CallerResponse | Position),
    "caller": FrameCodec(ToCaller | Position, Delta),
}

POLL_SECONDS = 2
_BATCH_BYTES = 16_000
"""A batch is handled in one pass of the event loop, and a heartbeat takes about ten passes."""
_BUSY_FRAMES = 6
_BUSY_PAUSE = 0.01


class Outbox:
    def __init__(self, codec: FrameCodec) -> None:
        self.size = 0
        self.ready = asyncio.Event()
        self._frames: deque[bytes] = deque()
        self._codec = codec
        self._packer = msgpack.Packer()

    def put(self, frame: Frame, *, urgent: bool = True) -> None:
        packed = self._packer.pack(frame) if isinstance(frame, tuple) else self._codec.models.pack(frame)
        self._frames.append(packed)
        self.size += len(packed)
        if urgent:
            self.ready.set()

    def take(self) -> tuple[bytes, int]:
        """The next batch, which is a msgpack array, and the number of frames in it."""
        frames, size = self._frames, self.size
        if size <= _BATCH_BYTES:
            batch = list(frames)
            frames.clear()
        else:
            batch = [frames.popleft()]
            size = len(batch[0])
            while frames and size + len(frames[0]) <= _BATCH_BYTES:
                batch.append(frames.popleft())
                size += len(batch[-1])
        self.size -= size
        if not frames:
            self.ready.clear()
        return b"".join([self._packer.pack_array_header(len(batch)), *batch]), len(batch)


async def pace(batch: bytes, frames: int) -> None:
    """A Ray call costs as much as a hundred frames, so a busy link waits for more of them."""
    if frames >= _BUSY_FRAMES and len(batch) < _BATCH_BYTES // 2:
        await asyncio.sleep(_BUSY_PAUSE)
