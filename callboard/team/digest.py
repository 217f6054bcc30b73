"""A digest of all in a team that shapes its answers. It is the same in every process.

Limits, timeouts, prices, replicas and a model's address are left out, and so are comments and line numbers.
"""

import dis
import hashlib
import json
import logging
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn, cast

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
_OPERATIONAL = {"replicas", "placement", "timeout", "retries", "limits", "expires", "on_crash", "resources"}
_CHANGES = {"append", "extend", "add", "update", "pop", "setdefault", "clear", "remove", "discard", "insert"}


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
    models = [member.model or team.model for member in members]
    described = _Describer().describe([members, models, team.hooks, team.close_when])
    return hashlib.sha256(described.encode()).hexdigest()[:12]


class _Describer:
    def __init__(self) -> None:
        self._open: list[int] = []
        self._functions: dict[FunctionType, str] = {}

    def describe(self, value: Any) -> str:
        if _is_proxy(cast(type, type(value))):
            return type(value).__name__
        if value is None or isinstance(value, str | bytes | int | float | Enum):
            return hex(value) if type(value) is int else ascii(value)  # Python limits decimal digits.
        if isinstance(value, set | frozenset):
            return str(sorted(map(self.describe, value)))
        if isinstance(value, list | tuple | dict) and len(value) > _MANY:
            with suppress(TypeError, ValueError):  # A table of plain data is read many times faster so.
                return hashlib.sha256(json.dumps(value, sort_keys=True, default=_refuse).encode()).hexdigest()
        if id(value) in self._open:
            return "again"
        if isinstance(value, FunctionType) and value in self._functions:
            return self._functions[value]
        self._open.append(id(value))
        text = " ".join(map(self.describe, self._parts(value)))
        self._open.pop()
        text = hashlib.sha256(text.encode()).hexdigest()
        if isinstance(value, FunctionType):
            self._functions[value] = text
        return text

    def _parts(self, value: Any) -> list[Any]:
        match value:
            case list() | tuple():
                return list(value)
            case Mapping():
                return sorted(f"{self.describe(key)} {self.describe(one)}" for key, one in value.items())
            case Model():
                return [value.name, value.api, value.settings]
            case MCPServer():
                return [value.chosen, value.prefix]
            case Agent() | Edge() | Tool():
                own = {name: one for name, one in vars(value).items() if name[0] != "_"}
                schema = value.parameters.schema if isinstance(value, Tool) else None
                left_out = {*_OPERATIONAL, "cost_per_message", "model", "parameters", "versions"}
                return [type(value).__name__, schema, {name: own[name] for name in own.keys() - left_out}]
            case type() if issubclass(value, BaseModel):
                return [_schema(value)]
            case partial():
                return [value.func, list(filter(_is_constant, value.args)), _constants(value.keywords)]
            case MethodType():
                return [value.__func__, value.__self__]
            case FunctionType():
                return _function_parts(value)
            case CodeType():
                return [value.co_code, value.co_consts, value.co_names]
            case re.Pattern():
                return [value.pattern, value.flags]
            case type():
                return [value.__name__]
        if is_dataclass(value) and value.__dataclass_params__.frozen:  # type: ignore[union-attr]
            state = {field.name: getattr(value, field.name, None) for field in fields(value)}
        else:  # What else an object holds may change as it works.
            state = {
                name: one
                for name, one in getattr(value, "__dict__", {}).items()
                if issubclass(type(one), str)
            }
        call = vars(type(value)).get("__call__")
        return [type(value).__name__, state, call if isinstance(call, FunctionType) else None]


def _refuse(value: object) -> NoReturn:
    raise TypeError


def _schema(model: type[BaseModel]) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return model.model_json_schema()
    except Exception:  # A helper's model need not have a JSON form.
        return list(model.model_fields)


def _function_parts(function: FunctionType) -> list[Any]:
    """Its code, and the helpers and constants of the user's own that it refers to."""
    code = function.__code__
    steps = list(_steps(code))
    rebound = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    used = {name: cell.cell_contents for name, cell in cells.items() if _is_filled(cell)}
    if is_library(code.co_filename):
        return [function.__qualname__, _constants(used)]
    names = {step.argval for step in steps if step.opcode in dis.hasname}
    used |= {name: function.__globals__[name] for name in names & function.__globals__.keys()}
    for module in [one for one in used.values() if issubclass(type(one), ModuleType)]:
        if not is_library(vars(module).get("__file__") or dis.__file__):
            used |= {f"{module.__name__}.{name}": vars(module)[name] for name in names & vars(module).keys()}
    # A list or a dict is a constant if it is named like one, and the function changes none.
    changes = not _CHANGES.isdisjoint(names) or any(step.opname == "STORE_SUBSCR" for step in steps)
    constants = {
        name: one
        for name, one in used.items()
        if name not in rebound
        and (
            _is_constant(one)
            or (
                name.rpartition(".")[2].isupper()
                and not changes
                and issubclass(type(one), list | dict | set | bool)
            )
        )
    }
    defaults = list(filter(_is_constant, function.__defaults__ or ()))
    return [code, constants, defaults, _constants(function.__kwdefaults__ or {})]


def _steps(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _steps(inner)


def _constants(named: Mapping[str, Any]) -> dict[str, Any]:
    return {name: one for name, one in named.items() if _is_constant(one)}


def _is_constant(value: object) -> bool:
    kinds = (str, int, float, tuple, frozenset, re.Pattern, FunctionType, partial, type, Tool)
    return issubclass(type(value), kinds) and not isinstance(value, bool)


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
