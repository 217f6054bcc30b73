"""A workflow, as its user declares it: a member of a team that is driven by code."""

import importlib
import inspect
import sys
import typing
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypedDict, TypeVar, Unpack, overload

from pydantic import BaseModel

from callboard.messages.errors import TeamError
from callboard.team.agent import Agent, Output, Placement
from callboard.team.context import Guardrail, Hook
from callboard.team.edges import Handoff, Worker
from callboard.team.mcp import MCPServer
from callboard.team.signatures import check_schema, name_of, underlying
from callboard.team.toolkit import Toolkit
from callboard.team.workflow_context import WorkflowContext

T = TypeVar("T")
WorkflowFunction = Callable[[WorkflowContext, Any], Awaitable[T]]


class WorkflowOptions(TypedDict, total=False):
    name: str
    description: str
    tools: Iterable[Callable[..., Any] | Toolkit | MCPServer]
    handoffs: Iterable[Handoff | str]
    workers: Iterable[Worker | str]
    replicas: int | tuple[int, int]
    placement: Placement | None
    resources: Mapping[str, Callable[[], Any]] | None
    input_guardrails: Iterable[Guardrail]
    output_guardrails: Iterable[Guardrail]
    tool_guardrails: Iterable[Guardrail]
    hooks: Iterable[Hook]


class Workflow(Agent[Output]):
    """Made by `workflow`."""

    def __init__(self, function: WorkflowFunction[Output], options: WorkflowOptions) -> None:
        if not callable(function):
            raise TeamError(
                f"@workflow takes its options by name, and goes on a function, not on {function!r}."
            )
        self.function = function
        self.name = options.get("name", name_of(function))
        if unknown := options.keys() - WorkflowOptions.__annotations__.keys():
            raise TeamError(f"{self}: there is no option {', '.join(sorted(unknown))}.")
        self.input, output = self._read_signature()
        summary = (inspect.getdoc(underlying(function)) or "").partition("\n\n")[0]
        given: dict[str, Any] = {"name": self.name, "description": summary, **options}
        super().__init__(output=output, **given)
        if self.hosted_tools:
            raise TeamError(f"{self} has a hosted tool, which only a model can use. Give it to a worker.")
        if edge := next((edge for edge in (*self.handoffs, *self.workers) if edge.when), None):
            raise TeamError(f"{self}: its edge to {edge.target!r} has `when`. In a workflow, write an `if`.")

    def __repr__(self) -> str:
        return f"Workflow({self.name!r})"

    def _read_signature(self) -> tuple[type[BaseModel] | None, Any]:
        """The models of its input and its output. None stands for text."""
        described, form = (
            underlying(self.function),
            f"Write it as `async def {name_of(self.function)}(ctx, message)`.",
        )
        if not inspect.iscoroutinefunction(described):
            raise TeamError(f"{self} is not an async function. {form}")
        try:
            bound = inspect.signature(self.function).bind(None, None)
        except TypeError:
            raise TeamError(f"{self} must take two arguments. {form}") from None
        try:
            hints = typing.get_type_hints(described, localns={"WorkflowContext": WorkflowContext})
        except (NameError, TypeError) as error:
            raise TeamError(f"{self}: its annotations cannot be read: {error}.") from None
        models = []
        for what, name in (("its second parameter", [*bound.arguments][-1]), ("what it returns", "return")):
            hint = hints.get(name, Any)
            is_text = hint in (str, Any, type(None), str | None)
            if not is_text:
                check_schema(f"{self}: {what}, unless it is text,", hint)
            models.append(None if is_text else hint)
        return models[0], models[1]

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        # The decorator took the function's place in its module. The actor imports it from there, so that
        # the module keeps its own state.
        module, name = getattr(self.function, "__module__", ""), getattr(self.function, "__name__", "")
        declared = getattr(sys.modules.get(module), name, None)
        if module != "__main__" and isinstance(declared, Workflow) and declared.function is self.function:
            return {**vars(self), "function": _FunctionOf(module, name)}
        return vars(self)


@dataclass(frozen=True)
class _FunctionOf:
    module: str
    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _import_function, (self.module, self.name)


def _import_function(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name).function


@overload
def workflow(function: WorkflowFunction[T], /, **options: Unpack[WorkflowOptions]) -> Workflow[T]: ...
@overload
def workflow(**options: Unpack[WorkflowOptions]) -> Callable[[WorkflowFunction[T]], Workflow[T]]: ...
def workflow(function: WorkflowFunction[Any] | None = None, /, **options: Unpack[WorkflowOptions]) -> Any:
    """Make an async function a member of a team. The options are those of an `Agent`.

    The function takes a `WorkflowContext`, and the user's message or the task. What it returns is its answer.
    """
    if function is None:
        return lambda function: Workflow(function, options)
    return Workflow(function, options)
