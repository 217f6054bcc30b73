"""A digest of all in a team that shapes its answers. It is the same in every process.

That is its declaration, the user's own code that it reaches, and the constants that this code names. Left out
are limits, timeouts, prices, replicas, a model's key and address, comments, and the tables that are data.
"""

import dis
import hashlib
import json
import logging
import re
import sys
import warnings
from collections import deque
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import cached_property, lru_cache, partial, partialmethod
from inspect import getattr_static
from pathlib import PurePath
from string import Template
from types import (
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, Literal, NoReturn, cast
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import BaseModel

from callboard.team.agent import Agent
from callboard.team.chart import Chart
from callboard.team.edges import Edge
from callboard.team.mcp import MCPServer
from callboard.team.model import Model
from callboard.team.origin import is_library
from callboard.team.team import Team, chart_of
from callboard.team.tools import Tool

log = logging.getLogger("callboard")

_MANY = 100
_DEEPEST = 60
_MOST_SEARCHED = 10_000
_OPERATIONAL = {"replicas", "placement", "timeout", "retries", "limits", "expires", "on_crash", "resources"}
_CHANGES = {"append", "extend", "add", "update", "pop", "setdefault", "clear", "remove", "discard", "insert"}
_ACCESS = re.compile(r"(key|token|secret|password|url|host|(?<![a-z])port|endpoint)$", re.IGNORECASE)

_PLAIN = (
    str,
    bytes,
    int,
    float,
    complex,
    Decimal,
    Fraction,
    range,
    date,
    time,
    timedelta,
    timezone,
    ZoneInfo,
    UUID,
)
_CODE = (FunctionType, MethodType, partial, type, Tool, Model)
_METHODS = (staticmethod, classmethod, property, cached_property, partialmethod)
_CONSTANT = (
    *_PLAIN,
    *_CODE,
    *_METHODS,
    Enum,
    tuple,
    frozenset,
    MappingProxyType,
    re.Pattern,
    Template,
    PurePath,
)

_Reader = Literal["team", "tool", "model"]
"""Whose code has led to a value. The tables that a tool or a model function reads are data."""


def chart_with_digest(team: Team) -> Chart:
    """For a team that is to run. Reading a store needs no digest."""
    chart = chart_of(team)
    try:
        return chart.model_copy(update={"digest": digest_of(team)})
    except Exception:  # It looks into the user's objects, and only batches and releases need it.
        log.warning("The team's code could not be read, so a batch will not notice an edit.", exc_info=True)
        return chart


def digest_of(team: Team) -> str:
    first, *others = team.agents
    members = [team.agents[name] for name in (first, *sorted(others))]
    describer = _Describer()
    declared = describer.describe([members, team.hooks, team.close_when], "team")
    models = describer.describe([member.model or team.model for member in members], "model")
    return _hash(" ".join([declared, models, *sorted(describer.definitions())]))[:12]


class _Describer:
    def __init__(self) -> None:
        self._depth = 0
        self._known: dict[tuple[int, _Reader], tuple[Any, str]] = {}
        """Each text with its value, so that no other value gets that id."""
        self._named: list[tuple[Any, _Reader]] = []

    def describe(self, value: Any, reader: _Reader) -> str:
        kind = type(value)
        if _is_proxy(cast(type, kind)):
            return kind.__name__
        if value is None or (issubclass(kind, _PLAIN) and not issubclass(kind, Enum)):
            return _plain(value, reader)
        if known := self._known.get(key := (id(value), reader)):
            return known[1]
        if name := _top_level_name(value):  # Described later, so that no order or depth of calls matters.
            self._named.append((value, reader))
        else:
            self._known[key] = (value, "again")
            name = self._whole(value, reader)
        self._known[key] = (value, name)
        return name

    def definitions(self) -> Iterator[str]:
        """Of the functions and classes that have so far only been named."""
        while self._named:
            value, reader = self._named.pop()
            yield f"{_top_level_name(value)} {self._whole(value, reader)}"

    def _whole(self, value: Any, reader: _Reader) -> str:
        if self._depth == _DEEPEST:
            return "deep"
        self._depth += 1
        try:
            reader = "tool" if isinstance(value, Tool) else reader
            return _hash(" ".join([self.describe(part, reader) for part in self._parts(value, reader)]))
        except Exception:  # One odd object must not hide the edits in all the rest.
            return type(value).__name__
        finally:
            self._depth -= 1

    def _parts(self, value: Any, reader: _Reader) -> list[Any]:
        if isinstance(value, list | tuple | dict) and len(value) > _MANY:
            with suppress(TypeError, ValueError):  # A table of plain data is read many times faster so.
                return [_hash(json.dumps(value, sort_keys=True, default=_refuse))]
        match value:
            case list() | tuple():
                return list(value)
            case set() | frozenset():
                return sorted(self.describe(one, reader) for one in value)
            case dict() | MappingProxyType():
                pairs = sorted(((self.describe(key, reader), key) for key in value), key=lambda pair: pair[0])
                return [part for text, key in pairs for part in (text, value[key])]
            case Model():
                return [value.name, value.api, value.settings]
            case MCPServer():
                return [value.chosen, value.prefix]
            case Agent() | Edge() | Tool():
                return _declared_parts(value)
            case Enum():
                return [type(value), value.name, value.value]
            case type():
                return _class_parts(value, reader)
            case partial() | partialmethod():
                return [value.func, _constants(dict(enumerate(value.args)) | value.keywords, reader)]
            case MethodType():
                return [value.__func__, value.__self__]
            case staticmethod() | classmethod():
                return [value.__func__]
            case property():
                return [value.fget, value.fset]
            case cached_property():
                return [value.func]
            case FunctionType():
                return _function_parts(value, reader)
            case CodeType():
                return [value.co_code, value.co_consts, value.co_names]
            case re.Pattern():
                return [value.pattern, value.flags]
            case PurePath():  # Where the project lies is no part of it.
                return [value.suffix and value.name if value.is_absolute() else str(value)]
            case Mapping() if not _is_own(type(value)):
                return [dict(value)]
        return _object_parts(value, reader)


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _plain(value: Any, reader: _Reader) -> str:
    if isinstance(value, str) and reader == "model" and re.match(r"https?://", value):
        return "address"
    if isinstance(value, datetime) and value.microsecond:  # Read from the clock, so another in each process.
        return "now"
    if isinstance(value, datetime | time):  # A zone's `repr` may hold its place in memory.
        return value.isoformat()
    if isinstance(value, int):
        return hex(value)  # Python limits decimal digits.
    # Not a subclass's own `repr`, which may hide the value.
    base: Any = next((kind for kind in _PLAIN if isinstance(value, kind)), type(None))
    return ascii(base.__repr__(value))


def _top_level_name(value: Any) -> str | None:
    name = value.__code__.co_qualname if type(value) is FunctionType else None
    name = value.__qualname__ if issubclass(type(value), type) else name
    return name if name and "<" not in name else None


def _refuse(value: object) -> NoReturn:
    raise TypeError


def _schema(model: type[BaseModel]) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return model.model_json_schema()
    except Exception:  # A helper's model need not have a JSON form.
        return list(model.model_fields)


def _declared_parts(value: Agent | Edge | Tool[..., Any]) -> list[Any]:
    left_out = {*_OPERATIONAL, "cost_per_message", "model", "parameters", "versions"}
    own = {name: one for name, one in vars(value).items() if name[0] != "_" and name not in left_out}
    if isinstance(value, Tool):
        own["parameters"] = [value.parameters.schema, _code_in(vars(value.parameters))]
        if value.on_files and value.on_files[1] == "run":  # It tells the model of the sandbox's time limit.
            own["description"] = re.sub(r"\S+ seconds", "", value.description)
    return [type(value).__name__, own]


def _class_parts(kind: type, reader: _Reader) -> list[Any]:
    parts: list[Any] = [kind.__name__]
    if issubclass(kind, BaseModel):  # The core schema has the validators of its fields and of nested models.
        parts += [_schema(kind), _code_in(vars(kind).get("__pydantic_core_schema__"))]
    if not _is_own(kind):
        return parts
    if issubclass(kind, Enum):
        parts.append({name: one.value for name, one in kind.__members__.items()})
    # Python and libraries keep notes of their own in a class, such as its line number.
    members = {
        name: one
        for name, one in vars(kind).items()
        if not (name.startswith("_") and name.endswith("_")) or type(one) is FunctionType
    }
    return [*parts, kind.__bases__, _constants(members, reader, _assigned_by(kind))]


def _object_parts(value: Any, reader: _Reader) -> list[Any]:
    kind = type(value)
    held = getattr(value, "__dict__", {}) if kind.__dictoffset__ else {}
    # A wrapper has its function's `__module__`, which depends on how the file was started.
    state = {name: one for name, one in held.items() if not name.startswith("__")}
    if is_dataclass(kind) and kind.__dataclass_params__.frozen:  # type: ignore[attr-defined]
        state = {field.name: getattr(value, field.name, None) for field in fields(kind)}
        state = {name: one for name, one in state.items() if not _gives_access(name, reader)}
    elif _is_own(kind):
        slots = (
            n for base in kind.__mro__ for n, one in vars(base).items() if type(one) is MemberDescriptorType
        )
        state |= {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
        cached = {name for name in state if type(getattr_static(kind, name, None)) is cached_property}
        state = _constants(state, reader, _assigned_by(kind) | cached)
    else:  # What else a library's object holds may change as it works.
        state = {name: one for name, one in state.items() if issubclass(type(one), str)}
    return [kind if _is_own(kind) else kind.__name__, state, _wrapped_by(value), _own_call(kind)]


def _own_call(kind: type) -> FunctionType | None:
    call = vars(kind).get("__call__")
    return call if isinstance(call, FunctionType) else None


def _function_parts(function: FunctionType, reader: _Reader) -> list[Any]:
    """Its code, and the helpers and constants of the user's own that it refers to."""
    code = function.__code__
    steps = list(_steps(code))
    rebound = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    used = {name: cell.cell_contents for name, cell in cells.items() if _is_filled(cell)}
    if is_library(code.co_filename) or code.co_filename.startswith("<frozen"):
        return [function.__qualname__, _constants(used, reader, rebound), _wrapped_by(function)]
    names = {step.argval for step in steps if step.opcode in dis.hasname}
    used |= {name: function.__globals__[name] for name in names & function.__globals__.keys()}
    modules = [one for one in used.values() if _is_own_module(one)]
    for module in modules:
        found = {f"{module.__name__}.{name}": vars(module)[name] for name in names & vars(module).keys()}
        modules += [one for one in found.values() if _is_own_module(one) and one not in modules]
        used |= found
    changes = not _CHANGES.isdisjoint(names) or any(step.opname == "STORE_SUBSCR" for step in steps)
    arguments = reversed(code.co_varnames[: code.co_argcount])
    defaults = dict(zip(arguments, reversed(function.__defaults__ or ()), strict=False))
    defaults |= function.__kwdefaults__ or {}
    return [code, _constants(used, reader, rebound, changes_tables=changes), _constants(defaults, reader)]


def _steps(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _steps(inner)


def _assigned_by(kind: type) -> set[str]:
    """The attributes that its methods change as it works."""
    assigned: set[str] = set()
    for base in filter(_is_own, kind.__mro__):
        for name, member in vars(base).items():
            method = _wrapped_by(member) or member
            if type(method) is FunctionType and name not in ("__init__", "__post_init__", "model_post_init"):
                assigned |= _attributes_set_in(method.__code__)
    return assigned


@lru_cache(maxsize=4096)
def _attributes_set_in(code: CodeType) -> frozenset[str]:
    return frozenset(step.argval for step in _steps(code) if step.opname == "STORE_ATTR")


def _constants(
    named: Mapping[Any, Any], reader: _Reader, rebound: Container[str] = (), *, changes_tables: bool = False
) -> dict[Any, Any]:
    constants = {}
    for name, one in named.items():
        if name in rebound and not issubclass(type(one), _METHODS):
            continue
        if issubclass(type(one), list | dict | set):
            # Outside tools and model functions, it is a constant if it is named like one and left alone.
            is_constant = reader == "team" and str(name).rpartition(".")[2].isupper() and not changes_tables
            if counted := one if is_constant else _code_in(one):
                constants[name] = counted
        elif _is_constant(one):
            is_plain = issubclass(type(one), _PLAIN)
            if not (is_plain and _gives_access(name, reader)):
                constants[name] = one
    return constants


def _gives_access(name: object, reader: _Reader) -> bool:
    return reader == "model" and bool(_ACCESS.search(str(name)))


def _is_constant(value: object) -> bool:
    kind = type(value)
    if _is_proxy(cast(type, kind)):
        return False
    return issubclass(kind, _CONSTANT) or _is_own(kind) or _wrapped_by(value) is not None


def _code_in(table: Any) -> set[Any]:
    """Even a table of data may hold functions, as one that dispatches does. Large ones are not searched."""
    found: set[Any] = set()
    left, room = deque([(None, table)]), _MOST_SEARCHED
    while left:
        key, one = left.popleft()
        if issubclass(type(one), list | tuple | set | dict):
            if len(one) <= room:
                room -= len(one)
                left += one.items() if issubclass(type(one), dict) else ((key, inner) for inner in one)
        elif issubclass(type(one), _CODE) or (callable(one) and _is_constant(one)):
            found.add(_Entry(key, one))
    return found


@dataclass(frozen=True, eq=False)
class _Entry:
    """It can be in a set, whatever it holds."""

    place: Any
    code: Any


def _wrapped_by(value: object) -> Any:
    """What a decorator such as `lru_cache` has wrapped."""
    if type(value) in (staticmethod, classmethod):
        return cast(Any, value).__func__
    return getattr_static(value, "__wrapped__", None) if callable(value) else None


def _is_own(kind: type) -> bool:
    name = str(kind.__module__)
    if name.partition(".")[0] in sys.stdlib_module_names:
        return False
    return not is_library(getattr_static(sys.modules.get(name), "__file__", None) or "")


def _is_own_module(value: object) -> bool:
    if not issubclass(type(value), ModuleType):
        return False
    file = vars(value).get("__file__") or next(iter(vars(value).get("__path__", ())), None)
    return bool(file) and not is_library(str(file))


@lru_cache(maxsize=256)
def _is_proxy(kind: type) -> bool:
    """Such as Django's settings. Even `isinstance` would make it load what it stands for."""
    return any("__class__" in vars(one) for one in kind.__mro__[:-1])


def _is_filled(cell: CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True
