"""What the one serving loop needs from each API."""

import re
import secrets
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from callboard.testing.answers import Answer, Call
from callboard.testing.faults import BadEnding
from callboard.testing.request import Request
from callboard.testing.vendors import VendorProfile
from callboard.testing.wire.errors import Json
from callboard.testing.wire.service import Service
from callboard.testing.wire.store import new_id

_MOST_DELTAS = 200


@dataclass(frozen=True, slots=True)
class Frame:
    """One server-sent event."""

    data: Json | str
    event: str | None = None
    is_delta: bool = False


@dataclass(frozen=True, slots=True)
class Rendering:
    body: Json
    """The response when it is not streamed."""
    frames: list[Frame] = field(default_factory=list)
    closing: list[Frame] = field(default_factory=list)
    """The frames that tell a client how the stream ended."""


class ApiExchange(ABC):
    """One request and its response."""

    def __init__(self, request: Request, service: Service) -> None:
        self.request = request
        self.service = service

    @property
    def streamed(self) -> bool:
        return bool(self.request.body.get("stream"))

    @property
    def always_reasons(self) -> bool:
        return self.service.vendor.reasoning_content or self.service.vendor.reasoning_details

    @abstractmethod
    def read(self) -> None:
        """Fill in the request's instructions and what the model sees."""

    @abstractmethod
    def check(self) -> None:
        """Raise `Refused` for the first rule that is broken."""

    @abstractmethod
    def render(self, answer: Answer, ending: BadEnding | None) -> Rendering: ...

    def commit(self) -> None:  # noqa: B027 (an API without state has nothing to do)
        """Remember the response that was rendered."""

    def release(self) -> None:  # noqa: B027
        """Let go of what `check` locked. May be called twice."""


def deltas(text: str) -> list[str]:
    """Pieces of about a word. Two characters are enough for two pieces, and no text makes very many."""
    pieces = re.findall(r"\s*\S{1,12}|\s+", text)
    if len(pieces) == 1 and len(text) > 1:
        return [text[: len(text) // 2], text[len(text) // 2 :]]
    step = len(pieces) // _MOST_DELTAS + 1
    return ["".join(pieces[at : at + step]) for at in range(0, len(pieces), step)]


def cut(frames: list[Frame], ending: BadEnding | None) -> list[Frame]:
    """The frames that get through before a bad ending."""
    positions = [at for at, frame in enumerate(frames) if frame.is_delta]
    if ending is None or ending.after is None or ending.after > len(positions) or not positions:
        return frames
    return frames[: positions[ending.after - 1] + 1 if ending.after else positions[0]]


def call_id(call: Call, vendor: VendorProfile) -> str:
    if call.id is not None:
        return call.id
    return {"prefixed": new_id("call"), "nine_characters": secrets.token_hex(5)[:9], "empty": ""}[
        vendor.call_ids
    ]
