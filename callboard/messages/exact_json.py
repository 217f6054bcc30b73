"""Reading and writing JSON without rounding a number."""

import json
import math
import os
import re
from decimal import Decimal
from typing import Any, Self

_LARGEST_SAFE_INTEGER = 2**53
_MARK = os.urandom(16).hex()
_MARKED = re.compile(rf'"{_MARK}([^"]+)"')


class Number(float):
    """A float that still has the digits that were written. They are its `str`, which a `Decimal` takes."""

    __slots__ = ("_digits",)
    _digits: str

    def __new__(cls, digits: str) -> Self:
        number = super().__new__(cls, digits)
        number._digits = digits
        return number

    def __repr__(self) -> str:
        return self._digits

    def __reduce__(self) -> tuple[Any, ...]:
        return Number, (self._digits,)


def _number(digits: str) -> float:
    if repr(nearest := float(digits)) == digits:
        return nearest
    if _LARGEST_SAFE_INTEGER <= abs(nearest) < math.inf and (whole := int(Decimal(digits))) == Decimal(
        digits
    ):
        return whole  # An `int` field would take the float's digits.
    return Number(digits)


def loads(text: str | bytes, **options: Any) -> Any:
    """`json.loads`, with a `Number` wherever a float would be written with other digits."""
    return json.loads(text, parse_float=_number, **options)


def dumps(data: Any, **options: Any) -> str:
    """`json.dumps`, with each `Number` as it was written."""
    options.setdefault("ensure_ascii", False)
    if not has_number(data):
        return json.dumps(data, **options)
    return _MARKED.sub(r"\1", json.dumps(_marked(data), **options))


def has_number(data: Any) -> bool:
    if isinstance(data, dict | list | tuple):
        return any(map(has_number, data.values() if isinstance(data, dict) else data))
    return isinstance(data, Number)


def is_rounded_by_floats(data: Any) -> bool:
    """Whether a reader that has only floats, as JavaScript does, would get another value."""
    if isinstance(data, dict | list | tuple):
        return any(map(is_rounded_by_floats, data.values() if isinstance(data, dict) else data))
    if isinstance(data, Number):
        return Decimal(str(data)) != Decimal(repr(float(data)))
    return isinstance(data, int) and abs(data) > _LARGEST_SAFE_INTEGER


def canonical(data: Any) -> str:
    """The same for the same data, however its JSON was laid out."""
    return dumps(_without_layout(data), sort_keys=True, ensure_ascii=True)


def _without_layout(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _without_layout(item) for key, item in data.items()}
    if isinstance(data, list | tuple):
        return [_without_layout(item) for item in data]
    return float(data) if isinstance(data, Number) and not is_rounded_by_floats(data) else data


def _marked(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _marked(item) for key, item in data.items()}
    if isinstance(data, list | tuple):
        return [_marked(item) for item in data]
    return f"{_MARK}{data}" if isinstance(data, Number) else data
