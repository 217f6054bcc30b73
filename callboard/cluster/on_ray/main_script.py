"""Pickling what a main script defines. An actor cannot import that script, so all of it travels by value."""

import dataclasses
import functools
import importlib
import inspect
import io
import re
import sys
import typing
from collections.abc import Callable, Iterable
from contextlib import suppress
from pickle import Unpickler
from typing import Any

from pydantic import BaseModel
from pydantic.dataclasses import is_pydantic_dataclass, rebuild_dataclass
from ray import cloudpickle

_CACHED_FUNCTION = type(functools.cache(len))


def dumps(value: object, imported: Iterable[object] = ()) -> bytes:
    """The value, and after it the script's globals that annotations name, which a library may look up.

    Each of `imported` that is a global of a module is sent as that name.
    """
    pickler = _Pickler(file := io.BytesIO())
    pickler.places = {id(one): place for one in imported if (place := _place_of(one))}
    pickler.dump(value)
    script, sent = vars(sys.modules["__main__"]), set[str]()
    while names := (pickler.annotated & script.keys()) - sent:
        pickler.dump({name: script[name] for name in names if can_pickle(script[name])})
        sent |= names
    return file.getvalue()


def loads(data: bytes) -> Any:
    unpickler = Unpickler(file := io.BytesIO(data))
    value = unpickler.load()
    while file.tell() < len(data):
        vars(sys.modules["__main__"]).update(unpickler.load())
    return value


def can_pickle(value: object) -> bool:
    with suppress(Exception):
        _Pickler(io.BytesIO()).dump(value)
        return True
    return False


class _Pickler(cloudpickle.Pickler):
    dump: Callable[[object], None]

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)  # type: ignore[no-untyped-call]
        self.annotated: set[str] = set()
        self.places: dict[int, tuple[str, str]] = {}

    def reducer_override(self, value: Any) -> Any:
        if place := self.places.get(id(value)):
            return _imported, place
        if value is dataclasses.MISSING:  # Libraries know it by its identity.
            return getattr, (dataclasses, "MISSING")
        if isinstance(value, functools.cached_property):  # It holds a lock.
            return functools.cached_property, (value.func,), {"attrname": value.attrname}
        if isinstance(value, _CACHED_FUNCTION) and not _is_importable(value):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, typing.NewType) and not _is_importable(value):
            return typing.NewType, (value.__name__, value.__supertype__)
        if type(value).__name__ == "TypeAliasType" and value.__module__ == "__main__":  # `type X = ...`
            kind: Callable[..., Any] = type(value)
            alias = functools.partial(kind, type_params=value.__type_params__)
            return alias, (value.__name__, value.__value__)
        if inspect.isfunction(value) and "dispatch" in (parts := vars(value)) and not _is_importable(value):
            registry = dict(parts["registry"])
            return functools.singledispatch, (parts["__wrapped__"],), registry, None, None, _register
        if inspect.isfunction(value) and not _is_importable(value):  # Workflows need a result's type.
            self.annotated.update(re.findall(r"\w+", str(value.__annotations__.get("return", ""))))
        if isinstance(value, type) and not _is_importable(value):
            _resolve_forward_references(value)
            for annotation in vars(value).get("__annotations__", {}).values():
                self.annotated.update(re.findall(r"\w+", str(annotation)))
        return super().reducer_override(value)  # type: ignore[no-untyped-call]


def _place_of(value: object) -> tuple[str, str] | None:
    """Its class's module is tried first."""
    for module in (type(value).__module__, *list(sys.modules)):
        if module not in ("__main__", "__mp_main__", "builtins"):
            for name, one in list(getattr(sys.modules.get(module), "__dict__", {}).items()):
                if one is value:
                    return module, name
    return None


def _imported(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _is_importable(value: Any) -> bool:
    return value.__module__ != "__main__" and "<locals>" not in value.__qualname__


def _resolve_forward_references(kind: type) -> None:
    """Pydantic would do this at the first use, which is in the actor, where the names are missing."""
    if issubclass(kind, BaseModel):
        kind.model_rebuild(raise_errors=False, _parent_namespace_depth=0)
    elif is_pydantic_dataclass(kind):
        rebuild_dataclass(kind, raise_errors=False, _parent_namespace_depth=0)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _register(function: Any, registry: dict[type, Any]) -> None:
    for kind, implementation in registry.items():
        function.register(kind, implementation)
