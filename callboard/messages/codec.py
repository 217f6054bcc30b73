"""The only way that data is stored or sent: msgpack, validated on arrival."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any, Generic, TypeVar

import msgpack
from pydantic import TypeAdapter

T = TypeVar("T")

LONG_TEXT = 4_096
"""Characters. The journal stores a string of this length once, however often it occurs."""

_BIG_INTEGER = 1
_REFERENCE = 2


class Codec(Generic[T]):
    """Packs values of one type. `unpack` raises `ValueError` for bytes that hold anything else."""

    def __init__(self, kind: Any) -> None:
        self._kind = kind

    @cached_property
    def _adapter(self) -> TypeAdapter[T]:
        return TypeAdapter(self._kind)

    def pack(self, value: T, refer: Callable[[str], str] | None = None) -> bytes:
        """`refer` takes each long string away, and gives the reference that stands in its place."""
        plain = self._adapter.serializer.to_python(value, exclude_none=True)
        packed = msgpack.packb(plain, default=_extend)
        if refer and len(packed) >= LONG_TEXT:
            return msgpack.packb(_with_references(plain, refer), default=_extend)
        return packed

    def unpack(self, data: bytes, resolve: Callable[[str], str] | None = None) -> T:
        plain = msgpack.unpackb(data, ext_hook=partial(_read_extension, resolve=resolve))
        return self.validate(plain)

    @cached_property
    def validate(self) -> Callable[[Any], T]:
        return self._adapter.validator.validate_python


def plain_value(data: bytes) -> Any:
    """It has yet to be validated."""
    return msgpack.unpackb(data, ext_hook=_read_extension)


def long_texts_in(packed: Iterable[bytes]) -> list[str]:
    """The references that `unpack` would have to resolve."""
    found: dict[str, None] = {}
    for data in packed:
        msgpack.unpackb(
            data, ext_hook=lambda code, text: code == _REFERENCE and found.setdefault(text.decode())
        )
    return list(found)


def _with_references(value: Any, refer: Callable[[str], str]) -> Any:
    kind = type(value)
    if kind is str:
        return msgpack.ExtType(_REFERENCE, refer(value).encode()) if len(value) >= LONG_TEXT else value
    if kind is dict:
        return {key: _with_references(item, refer) for key, item in value.items()}
    if kind is list or kind is tuple:
        return [_with_references(item, refer) for item in value]
    return value


def _extend(value: object) -> object:
    # JSON, and so a model, can write integers that do not fit msgpack's 64 bits.
    if isinstance(value, int):
        return msgpack.ExtType(_BIG_INTEGER, str(value).encode())
    if isinstance(value, set):
        return list(value)
    raise TypeError(f"{type(value).__name__} is not plain data")


def _read_extension(code: int, data: bytes, resolve: Callable[[str], str] | None = None) -> int | str:
    if code == _BIG_INTEGER:
        return int(data)
    if code == _REFERENCE and resolve:
        return resolve(data.decode())
    raise ValueError(f"unknown msgpack extension {code}")
