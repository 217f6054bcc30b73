"""JSON and server-sent events, as bytes. The SDK's typed events would cost several times the whole call."""

import json
from typing import Any

from pydantic_core import PydanticSerializationError, from_json, to_json

from callboard.messages.values import well_formed_json

Json = dict[str, Any]


def dump(value: Any) -> bytes:
    try:
        return to_json(value)
    except PydanticSerializationError:
        return to_json(well_formed_json(value))


def load(data: bytes | str) -> Any:
    """Raises ValueError."""
    try:
        return from_json(data)
    except ValueError:
        # The fast parser refuses half a surrogate pair, which a delta may well end on.
        try:
            return json.loads(data if isinstance(data, str) else data.decode(errors="replace"))
        except RecursionError:
            raise ValueError("JSON nested too deeply") from None


def without_nulls(item: Json) -> Json:
    """Servers send null fields that they refuse to take back."""
    return {name: value for name, value in item.items() if value is not None}


class EventSplitter:
    """Cuts a stream into the data of its events, wherever the chunks happen to end."""

    def __init__(self) -> None:
        self._open_line: list[bytes] = []
        self._data: list[bytes] = []

    def feed(self, chunk: bytes) -> list[bytes]:
        self._open_line.append(chunk)
        if b"\n" not in chunk:
            return []
        lines = b"".join(self._open_line).split(b"\n")
        self._open_line = [lines.pop()]
        events = []
        data = self._data
        for line in lines:
            if line.startswith(b"data:"):
                data.append(line[5:])
            elif data and (not line or line == b"\r"):
                events.append(b"\n".join(data))
                data.clear()
        return events

    def finish(self) -> list[bytes]:
        """The last event, from a server that left out the blank line after it."""
        return self.feed(b"\n\n")
