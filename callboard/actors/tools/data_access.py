"""A tool's `ctx.data`, and what it has done to it."""

from collections.abc import Callable, Mapping
from typing import Any

from callboard.messages import bounds
from callboard.messages.steps import Data, DataWrite


def _noting_key(method: Callable[..., Any]) -> Any:
    def read(self: "WatchedData", key: str, *default: Any) -> Any:
        self.read.add(key)
        return method(self, key, *default)

    return read


def _noting_all(method: Callable[..., Any]) -> Any:
    def read(self: "WatchedData", *args: Any) -> Any:
        self.read.update(dict.keys(self))
        return method(self, *args)

    return read


class WatchedData(dict[str, Any]):
    """Notes which keys are read, since only a value that was made from the old one can be merged."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.read: set[str] = set()

    __getitem__, __contains__ = _noting_key(dict.__getitem__), _noting_key(dict.__contains__)
    get, setdefault, pop = _noting_key(dict.get), _noting_key(dict.setdefault), _noting_key(dict.pop)
    __iter__, __or__, copy = _noting_all(dict.__iter__), _noting_all(dict.__or__), _noting_all(dict.copy)
    items, values = _noting_all(dict.items), _noting_all(dict.values)


def write_of(call: str, before: Data, data: Mapping[str, Any]) -> DataWrite | None:
    """None if nothing has changed. Raises `InvalidInput` for what cannot be stored."""
    read = {*data.read} if isinstance(data, WatchedData) else {*before}
    # Parallel writes may together have passed the limit. That is no fault of a tool that adds nothing.
    after = bounds.encode_data(data, max(bounds.DATA_CHARACTERS, bounds.size_of(before)))
    if not (keys := {key for key in before | after if before.get(key) != after.get(key)}):
        return None
    return DataWrite(
        call=call,
        before={key: before[key] for key in keys & before.keys()},
        after={key: value for key, value in after.items() if key in keys},
        erased=tuple(sorted(keys - after.keys())),
        read=tuple(keys & read),
    )
