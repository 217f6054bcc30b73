"""An agent, as its user declares it."""

import copy
import inspect
import os
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, cast

from pydantic import BaseModel
from typing_extensions import TypeVar

from callboard.messages.errors import TeamError
from callboard.team.checks import check_amount, check_count, functions, listed, mapped
from callboard.team.context import Context, Guardrail, Hook
from callboard.team.edges import Edge, Handoff, Worker
from callboard.team.mcp import MCPServer
from callboard.team.model import Model
from callboard.team.names import check_name, suggestion
from callboard.team.signatures import check_schema, name_of, underlying
from callboard.team.toolkit import Toolkit
from callboard.team.tools import Tool, tool

E = TypeVar("E", bound=Edge)
Output = TypeVar("Output", default=Any, covariant=True)
ModelChoice = Callable[[Context], Model | Awaitable[Model]]
Instructions = str | Callable[[Context], str | Awaitable[str]]

# Anthropic's have a date after their name.
_RUN_BY_THE_CLIENT = re.compile(
    r"computer(_use_preview)?|local_shell|apply_patch|custom|namespace"
    r"|(bash|text_editor|computer|browser|memory)(_toolset)?_\d+"
)


@dataclass(frozen=True, kw_only=True)
class Placement:
    """What each replica needs of a Ray node."""

    cpus: float = 0
    gpus: float = 0
    resources: Mapping[str, float] = field(default_factory=dict)
    labels: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_amount("Placement: cpus", self.cpus)
        check_amount("Placement: gpus", self.gpus)
        for name, amount in mapped("Placement: resources", self.resources).items():
            check_amount(f"Placement: the resource {name!r}", amount)
        for name, label in mapped("Placement: labels", self.labels).items():
            if not isinstance(label, str):
                raise TeamError(f"Placement: the label {name!r} must be text, not {label!r}.")


def needs(placement: Placement) -> dict[str, float]:
    amounts = {"CPU": placement.cpus, "GPU": placement.gpus, **placement.resources}
    return {name: need for name, need in amounts.items() if need}


class Agent(Generic[Output]):
    """One member of a team. Each of its replicas is a Ray actor.

    Args:
        description: Tells other agents' models when to turn to this one.
        model: A model, or a function that gives one for a `Context`. It is asked before each call.
        tools: Functions, workspaces, MCP servers, and dicts that declare the provider's hosted tools.
        skills: Folders of Agent Skills. They are read now, and travel with the team.
        output: A pydantic model that the final answer must fit.
        replicas: How many actors serve this agent, or `(low, high)` to follow the load.
            With `(0, high)` it has no process while it has no work.
        rounds: Above 1, the agent goes on without the user until it hands off or has answered so often.
        resources: Factories, each called once in a replica. What they make is in `ctx.resources`.
        client_tools: Offer the model the tools that a client declares, too. The client answers their calls.
    """

    def __init__(
        self,
        name: str,
        *,
        instructions: Instructions = "",
        description: str = "",
        model: Model | str | ModelChoice | None = None,
        tools: Iterable[Callable[..., Any] | Toolkit | MCPServer | Mapping[str, Any]] = (),
        skills: Iterable[str | os.PathLike[str]] = (),
        handoffs: Iterable[Handoff | str] = (),
        workers: Iterable[Worker | str] = (),
        output: type[Output] | None = None,
        replicas: int | tuple[int, int] = 1,
        placement: Placement | None = None,
        rounds: int = 1,
        resources: Mapping[str, Callable[[], Any]] | None = None,
        input_guardrails: Iterable[Guardrail] = (),
        output_guardrails: Iterable[Guardrail] = (),
        tool_guardrails: Iterable[Guardrail] = (),
        hooks: Iterable[Hook] = (),
        client_tools: bool = False,
    ) -> None:
        check_name("An agent", name)
        self.name = name
        self.instructions = instructions
        self.description = description
        self.model = declared_model(f"{self}", model)
        offered = listed(f"{self}: tools", tools)
        if folders := listed(f"{self}: skills", skills):
            offered += (self._skills(folders, offered),)
        self.tool_sources = tuple(one for one in offered if isinstance(one, MCPServer))
        self.hosted_tools = tuple(dict(one) for one in offered if isinstance(one, Mapping))
        self.toolkits = tuple(one for one in offered if isinstance(one, Toolkit))
        self.tools = tuple(
            self._tool(function)
            for one in offered
            if not isinstance(one, MCPServer | Mapping)
            for function in (one.tools() if isinstance(one, Toolkit) else [one])
        )
        self.handoffs = self._edges(Handoff, "handoffs", handoffs)
        self.workers = self._edges(Worker, "workers", workers)
        self.output = cast(type[BaseModel] | None, output)
        self.replicas = replica_range(f"{self}", replicas)
        self.placement = placement or Placement()
        self.rounds = rounds
        self.resources = mapped(f"{self}: resources", resources or {})
        self.input_guardrails = functions(f"{self}: input_guardrails", input_guardrails)
        self.output_guardrails = functions(f"{self}: output_guardrails", output_guardrails)
        self.tool_guardrails = functions(f"{self}: tool_guardrails", tool_guardrails)
        self.hooks = checked_hooks(f"{self}", hooks)
        self.client_tools = client_tools
        self._check()

    def __repr__(self) -> str:
        return f"Agent({self.name!r})"

    def _skills(self, folders: Iterable[str | os.PathLike[str]], beside: Iterable[object]) -> Toolkit:
        from callboard.toolkits.skills import Skills

        try:
            return Skills(folders, can_run=any(getattr(one, "sandbox", None) for one in beside))
        except TeamError as error:
            raise TeamError(f"{self}: {error}") from None

    def _tool(self, function: Any) -> Tool[..., Any]:
        try:
            made = function if isinstance(function, Tool) else tool(function)
        except TeamError as error:
            raise TeamError(f"{self}: {error}") from None
        if made.binds_to:
            raise TeamError(f"{self}: the tool {made.name!r} is a method, so take it from an instance.")
        return made

    def _edges(self, kind: type[E], option: str, given: Iterable[E | str]) -> tuple[E, ...]:
        edges = tuple(
            kind(one) if isinstance(one, str) else one for one in listed(f"{self}: {option}", given)
        )
        for edge in edges:
            if not isinstance(edge, kind):
                raise TeamError(
                    f"{self}: {option} must be agents' names or {kind.__name__}(...), not {edge!r}."
                )
        return edges

    def _check(self) -> None:
        if not isinstance(self.instructions, str) and not callable(self.instructions):
            raise TeamError(f"{self}: instructions must be text or a function, not {self.instructions!r}.")
        if not isinstance(self.description, str):
            raise TeamError(f"{self}: description must be text, not {self.description!r}.")
        if not isinstance(self.placement, Placement):
            raise TeamError(f"{self}: placement must be Placement(...), not {self.placement!r}.")
        if self.output is not None:
            check_schema(f"{self}: output", self.output)
        check_count(f"{self}: rounds", self.rounds, least=1)
        if self.output and self.rounds > 1:
            raise TeamError(f"{self} has both `output` and `rounds`, but a structured answer ends its work.")
        functions(f"{self}: resources", self.resources.values())
        for hosted in self.hosted_tools:
            check_hosted_tool(f"{self}", hosted)
        if any(edge.target == self.name for edge in self.handoffs):
            raise TeamError(f"{self} hands off to itself. To let it go on without the user, set `rounds`.")
        check_tool_names(self, self.tools)
        names = [one.name for one in self.tools]
        for edge in self.workers:
            for shared in edge.share:
                if shared not in names and not self.tool_sources:
                    raise TeamError(
                        f"{self} shares {shared!r} with {edge.target!r} but has no such tool. "
                        + suggestion(shared, names)
                    )


def without_tools(agent: Agent) -> Agent:
    """A copy that gives one answer in words. Its instructions, guardrails and hooks stay."""
    bare = copy.copy(agent)
    bare.tools = bare.toolkits = bare.tool_sources = bare.hosted_tools = bare.handoffs = bare.workers = ()
    bare.output, bare.rounds, bare.client_tools = None, 1, False
    return bare


def check_tool_names(agent: Agent, tools: Iterable[Tool[..., Any]]) -> None:
    offered = [(one.name, f"the tool {one.name!r}") for one in tools]
    offered += [(edge.tool_name, f"the handoff to {edge.target!r}") for edge in agent.handoffs]
    offered += [(edge.tool_name, f"the worker {edge.target!r}") for edge in agent.workers]
    owners: dict[str, str] = {}
    for name, owner in offered:
        if name in owners:
            raise TeamError(
                f"{agent}: {owners[name]} and {owner} are both {name!r} to the model. Rename one."
            )
        owners[name] = owner


def as_model(owner: str, model: Model | str | None) -> Model | None:
    if model is not None and not isinstance(model, Model | str):
        raise TeamError(f"{owner}: model must be a Model or a model's name, not {model!r}.")
    return Model(model) if isinstance(model, str) else model


def declared_model(owner: str, given: Model | str | ModelChoice | None) -> Model | ModelChoice | None:
    if callable(given) and not isinstance(given, type):
        return given
    found = model = as_model(owner, cast("Model | str | None", given))
    while model:
        if model.api_key:
            raise TeamError(
                f"{owner}: a declared model travels with the team's code, so it cannot hold a key. Name the "
                "key's variable with api_key_env, or give a function that makes the Model."
            )
        model = model.fallback
    return found


def replica_range(owner: str, replicas: int | tuple[int, int]) -> tuple[int, int]:
    low, high = (
        replicas if isinstance(replicas, tuple | list) and len(replicas) == 2 else (replicas, replicas)
    )
    check_count(f"{owner}: replicas", low, least=0 if isinstance(replicas, tuple | list) else 1)
    assert isinstance(low, int)
    check_count(f"{owner}: the most replicas", high, least=max(low, 1))
    assert isinstance(high, int)
    return low, high


def checked_hooks(owner: str, given: Iterable[Hook]) -> tuple[Hook, ...]:
    hooks = functions(f"{owner}: hooks", given)
    for hook in hooks:
        if not inspect.iscoroutinefunction(underlying(hook)):
            raise TeamError(
                f"{owner}: write the hook {name_of(hook)!r} as `async def (ctx, action, proceed)`."
            )
    return hooks


def check_hosted_tool(owner: str, tool: Mapping[str, Any]) -> None:
    kind = tool.get("type")
    if not isinstance(kind, str) or kind == "function":
        raise TeamError(f"{owner}: a dict among the tools declares a hosted tool by its 'type': {tool!r}.")
    if advice := _advice(kind, tool):
        raise TeamError(
            f"{owner}: the provider would wait for Callboard to answer each use of the tool {kind!r}, "
            f"which Callboard cannot do. {advice}"
        )


def _advice(kind: str, tool: Mapping[str, Any]) -> str | None:
    if _RUN_BY_THE_CLIENT.fullmatch(kind):
        return "Write it as a function of your own."
    if kind == "shell" and not str(_field(tool, "environment", "type")).startswith("container"):
        return "Give it environment={'type': 'container_auto'}, or write it as a function of your own."
    if kind == "tool_search" and tool.get("execution") == "client":
        return "Give it execution='server'."
    if kind == "mcp" and not _never_asks(tool):
        return "Give it require_approval='never', or use MCPServer(..., approval=True)."
    return None


def _never_asks(mcp: Mapping[str, Any]) -> bool:
    """The provider asks for approval of every tool that is not exempt."""
    if mcp.get("require_approval") == "never":
        return True
    allowed = _field(mcp, "allowed_tools", "tool_names") or mcp.get("allowed_tools")
    exempt = _field(mcp, "require_approval", "never", "tool_names") or ()
    return isinstance(allowed, list | tuple) and all(name in exempt for name in allowed)


def _field(value: Any, *path: str) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, Mapping) else None
    return value
