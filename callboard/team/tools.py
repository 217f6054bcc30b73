"""Tools: functions that a model may call, and the terms on which they run."""

import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from types import MethodType
from typing import (
    Any,
    Concatenate,
    Generic,
    Literal,
    ParamSpec,
    Protocol,
    SupportsIndex,
    TypedDict,
    TypeVar,
    Unpack,
    get_args,
    overload,
)

from pydantic import BaseModel

from callboard.messages.errors import TeamError
from callboard.team.checks import check_choice, check_count, check_seconds
from callboard.team.names import LONGEST_NAME, TOOL_NAME, tool_name
from callboard.team.signatures import Signature, check_schema, is_unbound, name_of, underlying

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
FileUse = Literal["read", "write", "run"]
OnCrash = Literal["report", "retry", "ask"]
Approver = Literal["staff", "user"]


class Parameters(Protocol):
    """How a tool takes its arguments."""

    schema: dict[str, Any]
    context: str | None
    """The name of the parameter that is given the `Context`."""

    @property
    def names(self) -> list[str]: ...

    def parse(self, arguments: str, exact: str | None = None) -> dict[str, Any]:
        """`exact` is the exact form of arguments that code gave. Raises `ValueError`."""


@dataclass(frozen=True, eq=False)
class Tool(Generic[P, R]):
    """Made by `tool`. Calling it calls the function."""

    function: Callable[P, R]
    _: KW_ONLY
    name: str
    description: str
    parameters: Parameters
    approval: bool | Callable[..., Any] = False
    approver: Approver = "staff"
    expires: float | None = None
    on_crash: OnCrash = "report"
    share: bool = False
    timeout: float = 300.0
    background: bool = False
    deferred: bool = False
    result: type[BaseModel] | None = None
    max_result: int | None = None
    keep: bool = False
    on_demand: bool = False
    when: Callable[..., Any] | None = None
    on_files: tuple[str, FileUse] | None = None
    """The workspace that it works on, and how. A response's calls on one workspace keep their order."""
    reads_team: bool = False
    """It only gives a part of the team's declaration. So a replay runs it, and an edit of that part shows."""
    versions: Mapping[str, str] | None = None
    """Of the parts that it gives, by its argument `name`. A result is withdrawn once its version is gone."""
    binds_to: Literal["instance", "class"] | None = None
    """Set on a method that has yet to be taken from its instance or its class."""

    def __post_init__(self) -> None:
        what = f"Tool {self.name!r}"
        if not isinstance(self.name, str) or not TOOL_NAME.fullmatch(self.name):
            raise TeamError(f"{what}: a name has up to {LONGEST_NAME} ASCII letters, digits, _ and -.")
        check_choice(f"{what}: on_crash", self.on_crash, get_args(OnCrash))
        check_choice(f"{what}: approver", self.approver, get_args(Approver))
        check_seconds(f"{what}: timeout", self.timeout)
        if self.expires is not None:
            check_seconds(f"{what}: expires", self.expires)
        if self.max_result is not None:
            check_count(f"{what}: max_result", self.max_result, least=1)
        if self.result is not None:
            check_schema(f"{what}: result", self.result)
            if not self.deferred:
                raise TeamError(
                    f"{what}: `result` is the type of a result from outside, so it needs deferred=True."
                )
        if not (self.when is None or callable(self.when)):
            raise TeamError(f"{what}: when must be a function that takes a Context, not {self.when!r}.")
        if not isinstance(self.approval, bool):
            self._check_predicate(what)

    def _check_predicate(self, what: str) -> None:
        if not callable(self.approval):
            raise TeamError(f"{what}: approval must be True, False or a function, not {self.approval!r}.")
        offered = [*self.parameters.names, "ctx", *(["self"] if self.binds_to else [])]
        for name, parameter in inspect.signature(self.approval).parameters.items():
            gathers = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if name not in offered and not gathers and parameter.default is parameter.empty:
                raise TeamError(
                    f"{what}: its approval function asks for {name!r}, but takes the tool's arguments "
                    f"by name: any of {', '.join(offered)}."
                )

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    @overload
    def __get__(self, instance: None, owner: type) -> "Tool[..., R]": ...
    @overload
    def __get__(self: "Tool[Concatenate[Any, Q], R]", instance: object, owner: type) -> "Tool[Q, R]": ...
    def __get__(self, instance: object, owner: type | None = None) -> "Tool[..., R]":
        receiver = (owner or type(instance)) if self.binds_to == "class" else instance
        if not self.binds_to or receiver is None:
            return self
        approval = self.approval
        if callable(approval) and "self" in inspect.signature(approval).parameters:
            approval = MethodType(approval, receiver)
        return replace(self, function=MethodType(self.function, receiver), approval=approval, binds_to=None)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        # The decorator took the function's place in its module. Shipping that name, not the code,
        # lets the actor import the module with its locks, clients and other state.
        module, name = getattr(self.function, "__module__", None), getattr(self.function, "__name__", "")
        if module not in (None, "__main__") and getattr(sys.modules.get(str(module)), name, None) is self:
            return _import, (module, name)
        receiver = getattr(self.function, "__self__", None)
        if isinstance(method := getattr(receiver, name, None), Tool) and method.function == self.function:
            changed = {key: value for key, value in vars(self).items() if value != vars(method)[key]}
            return getattr, (receiver, name), changed
        return super().__reduce_ex__(protocol)


def _import(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


class OutcomeUnknown(Exception):
    """Raised by a tool that cannot tell whether its effect took place, as after a lost connection."""


class Terms(TypedDict, total=False):
    name: str
    description: str
    approval: bool | Callable[..., Any]
    approver: Approver
    expires: float | None
    on_crash: OnCrash
    share: bool
    timeout: float
    background: bool
    deferred: bool
    result: type[BaseModel] | None
    max_result: int | None
    keep: bool
    on_demand: bool
    when: Callable[..., Any] | None


@overload
def tool(function: Callable[P, R], /, **terms: Unpack[Terms]) -> Tool[P, R]: ...
@overload
def tool(**terms: Unpack[Terms]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Callable[..., Any] | None = None, /, **terms: Unpack[Terms]) -> Any:
    """Make a function a tool. Its schema comes from its annotations and its docstring.

    Args:
        approval: Whether a person must approve each call, or a function that takes any of the tool's
            arguments (and `ctx`) by name and says so.
        approver: Over HTTP, whether the end `"user"` may approve, or only `"staff"`.
        expires: Seconds after which an undecided approval counts as denied, and the outcome of a deferred
            call as unknown.
        on_crash: What follows a call that a crash interrupted: `"report"`, `"retry"` or `"ask"`.
        share: Put each result into the transcript, for later agents to see.
        timeout: Seconds after which the call's outcome counts as unknown.
        background: Answer the call at once, and bring its outcome later, as a note.
        deferred: The function starts outside work and returns its reference. The result comes by `resolve`.
        result: A pydantic model that a deferred call's result must fit.
        max_result: Of a result with more characters, the model sees the ends, and can read the rest.
        keep: The model keeps each result word for word, until such results fill half its window.
        on_demand: The model is sent its schema only once it has found it with `search_tools`.
        when: Takes a `Context`. The tool is offered, and can be run, only where this holds.
    """
    if function is None:
        return lambda function: tool(function, **terms)
    if isinstance(function, Tool):
        return Tool(**{**vars(function), **terms})
    binds_to = "class" if isinstance(function, classmethod) else "instance"
    if isinstance(function, classmethod | staticmethod):
        function = function.__func__
    if not callable(function):
        raise TeamError(f"A tool must be a function, not {function!r}.")
    name = terms.get("name") or name_of(function)
    if name == "<lambda>":
        raise TeamError("A lambda has no name to show the model. Use tool(function, name='...').")
    if unknown := terms.keys() - Terms.__annotations__.keys():
        raise TeamError(f"Tool {name!r}: there is no option {', '.join(sorted(unknown))}.")
    if inspect.isgeneratorfunction(underlying(function)) or inspect.isasyncgenfunction(underlying(function)):
        raise TeamError(f"Tool {name!r} is a generator. A tool returns one result.")
    signature = Signature(function, name)
    found = {
        "name": name if TOOL_NAME.fullmatch(name) else tool_name("", name),
        "description": signature.description,
        "binds_to": binds_to if is_unbound(function) else None,
    }
    given: dict[str, Any] = {**found, **terms}
    return Tool(function, parameters=signature, **given)
