"""JSON and server-sent events. The SDKs' typed events would cost several times the whole call."""

import asyncio
import json
import os
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json

from callboard.messages.exact_json import Number

Json = dict[str, Any]

_SLICE = 2**16
# Random, so that no text can pass for the place of a long string.
_PLACEHOLDER = os.urandom(16).hex()
_FROM_DATA_ON = re.compile(r"\ndata:[^\S\n]*(.*(?:\n[^\r\n].*)*)")
"""An event, from its first data up to the blank line."""

# Not pydantic's parser, which refuses the half of a surrogate pair that a delta may end on.
load = json.JSONDecoder().decode
load_start = json.JSONDecoder(parse_float=Number).raw_decode
"""Quicker, for text that begins with its value. Also gives where that ends, and keeps digits."""


def dump(value: Any) -> bytes:
    return to_json(value, inf_nan_mode="null")


def without_nulls(item: Json) -> Json:
    """Servers send null fields that they refuse to take back."""
    return {name: value for name, value in item.items() if value is not None}


class _LongString:
    def __init__(self, text: str, start: int) -> None:
        self.text, self.start = text, start


def by_reference(text: str, start: int = 0) -> object:
    """Stands for `text[start:]` in a body. A long one is never copied whole."""
    return text[start:] if len(text) <= _SLICE else _LongString(text, start)


class Written:
    """Stands in a body's list for several items, which are already JSON."""

    def __init__(self) -> None:
        self.pieces = [bytearray()]
        self.long_strings: list[_LongString] = []

    def add(self, items: list[Json]) -> None:
        more = JsonBody.of(items)
        pieces = list(map(bytearray, more.pieces))
        del pieces[0][0], pieces[-1][-1]  # The list's brackets.
        self.pieces[-1] += b"," * bool(self.pieces[0]) + pieces[0]
        self.pieces += pieces[1:]
        self.long_strings += more.long_strings


@dataclass(frozen=True, slots=True)
class JsonBody:
    """A request's JSON, cut where its long strings belong."""

    pieces: list[bytes]
    long_strings: list[_LongString]

    @classmethod
    def of(cls, value: Json | list[Json]) -> "JsonBody":
        found: list[_LongString | Written] = []

        def set_aside(part: _LongString | Written) -> str:
            found.append(part)
            return _PLACEHOLDER

        whole = to_json(value, inf_nan_mode="null", fallback=set_aside)
        if not found:
            return cls([whole], [])
        first, *others = whole.split(_PLACEHOLDER.encode())
        pieces: list[list[bytes | bytearray]] = [[first]]
        long_strings = []
        for part, after in zip(found, others, strict=True):
            if isinstance(part, Written):  # It stands without the placeholder's quotation marks.
                pieces[-1][-1:] = pieces[-1][-1][:-1], part.pieces[0]
                pieces += ([piece] for piece in part.pieces[1:])
                pieces[-1].append(after[1:])
                long_strings += part.long_strings
            else:
                pieces.append([after])
                long_strings.append(part)
        return cls([b"".join(parts) for parts in pieces], long_strings)

    async def length(self) -> int:
        return sum([len(chunk) async for chunk in self.chunks()])

    async def chunks(self) -> AsyncIterator[bytes]:
        yield self.pieces[0]
        for long, after in zip(self.long_strings, self.pieces[1:], strict=True):
            for at in range(long.start, len(long.text), _SLICE):
                yield to_json(long.text[at : at + _SLICE])[1:-1]
                await asyncio.sleep(0)
            yield after


class EventSplitter:
    """Cuts a stream into the data of its events, wherever the chunks happen to end."""

    def __init__(self) -> None:
        self._open = bytearray(b"\n")

    def feed(self, chunk: bytes) -> list[str]:
        held = self._open
        held += chunk
        new = -len(chunk) - 2  # A blank line may begin in the chunk before.
        if (end := max(held.rfind(b"\n\n", new), held.rfind(b"\n\r\n", new))) < 0:
            return []
        events = _FROM_DATA_ON.findall(held[:end].decode(errors="replace"))
        del held[: end + 1]
        return [_data_in(event) if "\n" in event else event for event in events]

    def finish(self) -> list[str]:
        """The last event, from a server that left out the blank line after it."""
        return self.feed(b"\n\n")


def _data_in(event: str) -> str:
    first, *others = event.split("\n")
    return "\n".join([first, *(line[5:].lstrip() for line in others if line.startswith("data:"))])
