"""The two ends of a link, as an actor sees them."""

import zlib
from typing import Protocol

from callboard.messages.values import Value

Frame = Value | tuple[str | int | None, ...]
"""Most frames carry a token or two. Those are tuples, which cost a fraction of a model."""


class Peer(Protocol):
    """One connection to an agent's replica or to a caller. Frames arrive in order until it breaks."""

    id: str

    def send(self, frame: Frame, *, urgent: bool = True) -> None:
        """A frame that is not urgent waits for the next one that is."""

    def drop(self) -> None:
        """Break the connection. The other end connects again and repeats what was not answered."""


class Uplink(Protocol):
    """The way to one supervisor shard. Frames sent while it is down are lost."""

    @property
    def is_up(self) -> bool: ...

    def send(self, frame: Frame) -> None: ...


def shard_of(key: str, shards: int) -> int:
    return zlib.crc32(key.encode()) % shards
