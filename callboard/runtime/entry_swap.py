"""Swaps the entries in a request or a result, so that large attachments can travel by reference."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from pydantic import BaseModel

from callboard.messages.transcript import Entry

R = TypeVar("R")


async def with_entries(value: R, swap: Callable[[Entry], Awaitable[Entry]]) -> R:
    """A request or a result, with each entry that has attachments swapped. The rest stays the same object."""
    found = {id(entry): await swap(entry) for entry in _entries_in(value)}
    swapped: R = _swapped(value, found) if found else value
    return swapped


def _entries_in(value: Any) -> list[Entry]:
    if isinstance(value, Entry):
        return [value] if value.attachments else []
    parts = vars(value).values() if isinstance(value, BaseModel) else value
    has_parts = isinstance(value, BaseModel | tuple | list)
    return [entry for part in parts if part for entry in _entries_in(part)] if has_parts else []


def _swapped(value: Any, found: dict[int, Entry]) -> Any:
    if isinstance(value, Entry):
        return found.get(id(value), value)
    if isinstance(value, BaseModel):
        return value.model_copy(update={name: _swapped(part, found) for name, part in vars(value).items()})
    if not isinstance(value, tuple | list):
        return value
    rebuild = getattr(value, "_make", type(value))  # A named tuple's own constructor takes no iterable.
    return rebuild(_swapped(part, found) for part in value)
