"""Checks that declarations share, so that the same mistake gets the same words everywhere."""

import math
from collections.abc import Iterable, Mapping
from typing import TypeVar

from callboard.messages.errors import TeamError

T = TypeVar("T")


def check_count(what: str, value: object, *, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise TeamError(f"{what} must be a whole number of at least {least}, not {value!r}.")


def check_seconds(what: str, value: object) -> None:
    if not _is_amount(value) or value == 0:
        raise TeamError(f"{what} must be a finite number of seconds above 0, not {value!r}.")


def check_dollars(what: str, value: object) -> None:
    if not _is_amount(value) or value == 0:
        raise TeamError(f"{what} must be a finite number of US dollars above 0, not {value!r}.")


def check_amount(what: str, value: object) -> None:
    if not _is_amount(value):
        raise TeamError(f"{what} must be a finite number of at least 0, not {value!r}.")


def _is_amount(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf


def check_choice(what: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise TeamError(f"{what} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def mapped(what: str, given: Mapping[str, T]) -> dict[str, T]:
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise TeamError(f"{what} must be a dict with names as its keys, not {given!r}.")
    return dict(given)


def listed(what: str, given: Iterable[T]) -> tuple[T, ...]:
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise TeamError(f"{what} must be a list, not {given!r}.")
    return tuple(given)


def functions(what: str, given: Iterable[T]) -> tuple[T, ...]:
    found = listed(what, given)
    for one in found:
        if not callable(one):
            raise TeamError(f"{what} must be functions, not {one!r}.")
    return found


def install_extra(name: str) -> str:
    """The end of a message about a missing package."""
    from_git = f'pip install "callboard[{name}] @ git+URL"'
    return f'Install the {name} extra: pip install ".[{name}]" in Callboard\'s folder, or {from_git}'
