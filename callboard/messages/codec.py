"""The only way that data is stored or sent: msgpack, validated on arrival."""

from functools import cached_property
from typing import Any, Generic, TypeVar

import msgpack
from pydantic import TypeAdapter

T = TypeVar("T")

_BIG_INTEGER = 1


class Codec(Generic[T]):
    """Packs values of one type. `unpack` raises `ValueError` for bytes that hold anything else."""

    def __init__(self, kind: Any) -> None:
        self._kind = kind

    @cached_property
    def _adapter(self) -> TypeAdapter[T]:
        return TypeAdapter(self._kind)

    def pack(self, value: T) -> bytes:
        return msgpack.packb(self._adapter.serializer.to_python(value, exclude_none=True), default=_extend)

    def unpack(self, data: bytes) -> T:
        value: T = self._adapter.validator.validate_python(msgpack.unpackb(data, ext_hook=_read_extension))
        return value

    def unpack_all(self, data: bytes) -> list[T]:
        """Values that were packed one by one and joined."""
        unpacker = msgpack.Unpacker(ext_hook=_read_extension, max_buffer_size=len(data) or 1)
        unpacker.feed(data)
        return list(map(self._adapter.validator.validate_python, unpacker))


def _extend(value: object) -> msgpack.ExtType:
    # JSON, and so a model, can write integers that do not fit msgpack's 64 bits.
    if isinstance(value, int):
        return msgpack.ExtType(_BIG_INTEGER, str(value).encode())
    raise TypeError(f"{type(value).__name__} is not plain data")


def _read_extension(code: int, data: bytes) -> int:
    if code != _BIG_INTEGER:
        raise ValueError(f"unknown msgpack extension {code}")
    return int(data)
