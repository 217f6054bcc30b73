"""A team: agents whose edges all lead somewhere, and what they share."""

import copy
import inspect
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from pydantic import BaseModel

from callboard.messages.envelopes import USER
from callboard.messages.errors import TeamError
from callboard.messages.events import Reply
from callboard.messages.files.values import WorkspaceTerms
from callboard.messages.filters import Redact
from callboard.messages.transcript import Attachment
from callboard.team.agent import Agent, E, ModelChoice, checked_hooks, declared_model
from callboard.team.chart import Chart, ChartAgent, ChartEdge
from callboard.team.context import Condition, Hook
from callboard.team.edges import Edge
from callboard.team.limits import Limits
from callboard.team.model import Model
from callboard.team.names import check_name, suggestion, tool_name
from callboard.team.origin import origin_of
from callboard.team.person import Person
from callboard.team.prices import check_priced
from callboard.team.remote import Remote, unknown_cost, without_history
from callboard.team.signatures import name_of
from callboard.team.supervision import check_supervision, unreachable_limits
from callboard.team.tool_counts import check_tool_count
from callboard.team.workflow import Workflow


@dataclass(frozen=True)
class Role:
    """All that one agent's actor needs to know of its team."""

    agent: Agent
    model: Model | None
    """None for a member that has none, and where `choose_model` gives it."""
    descriptions: Mapping[str, str]
    hooks: tuple[Hook, ...]
    close_when: Condition | None
    outputs: Mapping[str, type[BaseModel]] | None = None
    """For a workflow: what its workers answer with, unless that is text."""
    playback: Any = None
    redactions: Mapping[str, tuple[Redact, ...]] = field(default_factory=dict)
    """Those of the edges over which it is given work, by assigner."""
    workspaces: tuple[WorkspaceTerms, ...] = ()
    """The team's, with its own first."""
    choose_model: ModelChoice | None = None
    people: frozenset[str] = frozenset()
    """The members that can take over from it without an edge."""
    workflows: frozenset[str] = frozenset()
    id: str = ""
    """Once it is shipped: the same in all the replicas that were started from one declaration."""

    @property
    def has_model(self) -> bool:
        return bool(self.model or self.choose_model)

    @property
    def model_name(self) -> str:
        return (
            f"{name_of(self.choose_model)}()" if self.choose_model else self.model.name if self.model else ""
        )


class Team:
    """Agents that work on the same conversations. The first takes each new one.

    Args:
        name: Names the default store, a PostgreSQL schema and a deployment. Without it, the team is known
            by where it is declared, and is called after its first agent.
        model: For the agents that name none.
        hooks: Run around every agent's own.
        close_when: Asked after each answer; if it holds, the conversation closes.
    """

    _playback: Any = None
    """Set on the copy that a replay runs."""

    def __init__(
        self,
        *agents: Agent,
        name: str | None = None,
        model: Model | str | ModelChoice | None = None,
        limits: Limits | None = None,
        hooks: Iterable[Hook] = (),
        close_when: Condition | None = None,
    ) -> None:
        if not agents:
            raise TeamError("A team needs at least one agent.")
        self.agents: dict[str, Agent] = {}
        for agent in agents:
            self._add(agent)
        self.name = agents[0].name if name is None else name
        check_name("A team", self.name)
        self._is_named = name is not None
        self._origin = origin_of(self)
        self.model = declared_model("Team", model)
        self.limits = Limits() if limits is None else limits
        self.hooks = checked_hooks("Team", hooks)
        self.close_when = close_when
        if not isinstance(self.limits, Limits):
            raise TeamError(f"Team: limits must be Limits(...), not {limits!r}.")
        if close_when is not None and not callable(close_when):
            raise TeamError(f"Team: close_when must be a function, not {close_when!r}.")
        for agent in agents:
            self._check(agent)
        self._check_cost_limits()
        self._check_workspaces()
        for remark in unreachable_limits(self.agents, self.limits):
            warnings.warn(remark, stacklevel=2)

    def __repr__(self) -> str:
        return f"Team({', '.join(map(repr, self.agents))})"

    def run(
        self,
        message: str,
        *,
        attachments: Iterable[Attachment | str | os.PathLike[str]] = (),
        data: Mapping[str, Any] | None = None,
        address: str | None = None,
        store: str | os.PathLike[str] | None = None,
    ) -> Reply:
        """Take one turn of a new conversation, and block until it ends. Raises if it has to wait."""
        from callboard.runtime.single_turn import run_once  # The one place where a declaration runs.

        return run_once(self, message, attachments=attachments, data=data, address=address, store=store)

    def with_model(self, model: Model | str | ModelChoice) -> "Team":
        """A copy in which every agent uses this model, as for a test."""
        team = copy.copy(self)
        team.model = declared_model("Team", model)
        team.agents = {name: copy.copy(agent) for name, agent in self.agents.items()}
        for agent in team.agents.values():
            agent.model = None
            team._check(agent)
        team._check_cost_limits()
        return team

    def _add(self, agent: Agent) -> None:
        if not isinstance(agent, Agent):
            raise TeamError(f"A team is made of agents, as in Team(first, second), not of {agent!r}.")
        if agent.name == USER:
            raise TeamError(f"An agent cannot be named {USER!r}: that is the author of the user's messages.")
        if agent.name in self.agents:
            raise TeamError(f"Two agents are named {agent.name!r}.")
        as_tool = tool_name("transfer_to", agent.name)
        for other in self.agents:
            if tool_name("transfer_to", other) == as_tool:
                raise TeamError(
                    f"The agents {other!r} and {agent.name!r} are both {as_tool!r} to a model. Rename one."
                )
        self.agents[agent.name] = agent

    def _check(self, agent: Agent) -> None:
        for verb, edges in (("hands off to", agent.handoffs), ("assigns work to", agent.workers)):
            for edge in edges:
                if edge.target not in self.agents:
                    raise TeamError(
                        f"{agent} {verb} {edge.target!r}, which is not in the team. "
                        + suggestion(edge.target, self.agents)
                    )
        check_supervision(agent, self.agents)
        model = role_of(self, agent.name).model
        check_tool_count(agent, model)
        if agent.hosted_tools and model and model.api == "chat":
            raise TeamError(
                f"{agent} has hosted tools, which need a model with api='responses' or 'messages'."
            )

    def _check_workspaces(self) -> None:
        names = [one.name for one in _workspaces(*self.agents.values())]
        for name in (name for name in names if names.count(name) > 1):
            raise TeamError(
                f"Two workspaces are named {name!r}, and differ in scope or max_bytes. Give the members the "
                "same one, or rename one."
            )

    def _check_cost_limits(self) -> None:
        if self.limits.cost:
            check_prices(self, "Limits(cost=...)")
        for edge in (edge for agent in self.agents.values() for edge in agent.workers):
            if edge.limits and edge.limits.cost:
                check_prices(self, f"The cost limit of worker {edge.target!r}", edge.target)


def check_prices(team: Team, limit: str, worker: str | None = None) -> None:
    """Raises unless every member has a price, or with `worker`, every one that its assignments can reach."""
    names = [worker] if worker else list(team.agents)
    for name in names:
        names += {edge.target for edge in team.agents[name].workers}.difference(names)
        check_priced(role_of(team, name).model, limit)
        if isinstance(member := team.agents[name], Remote) and member.cost_per_message is None:
            raise TeamError(unknown_cost(member, limit))


def role_of(team: Team, name: str) -> Role:
    agent = team.agents[name]
    if any(isinstance(team.agents[edge.target], Workflow | Remote) for edge in _edges(agent)):
        agent = copy.copy(agent)
        agent.handoffs = tuple(_fitted(team, agent, edge) for edge in agent.handoffs)
        agent.workers = tuple(_fitted(team, agent, edge) for edge in agent.workers)
    descriptions = {edge.target: team.agents[edge.target].description for edge in _edges(agent)}
    hooks = (*team.hooks, *agent.hooks)
    redactions = {
        assigner.name: edge.redactions
        for assigner in team.agents.values()
        for edge in assigner.workers
        if edge.target == name and edge.redactions
    }
    workspaces = _workspaces(agent, *team.agents.values())
    role = Role(
        agent, None, descriptions, hooks, team.close_when, None, team._playback, redactions, workspaces
    )
    people, workflows = (
        frozenset(one.name for one in team.agents.values() if isinstance(one, kind))
        for kind in (Person, Workflow)
    )
    role = replace(role, people=people, workflows=workflows)
    if isinstance(agent, Workflow):
        outputs = {
            edge.target: output for edge in agent.workers if (output := team.agents[edge.target].output)
        }
        return replace(role, outputs=outputs)
    if isinstance(agent, Person | Remote):
        return role
    if (model := agent.model or team.model) is None:
        raise TeamError(f"{agent} has no model. Give one to the agent or to the team: model='gpt-5.4-mini'.")
    return replace(role, model=model) if isinstance(model, Model) else replace(role, choose_model=model)


def _fitted(team: Team, agent: Agent, edge: E) -> E:
    return without_history(_with_input(team, agent, edge), agent, team.agents[edge.target])


def _with_input(team: Team, agent: Agent, edge: E) -> E:
    """A workflow's typed parameter is the input of every edge that leads to it."""
    target = team.agents[edge.target]
    if not isinstance(target, Workflow) or not target.input:
        return edge
    if edge.input and edge.input is not target.input:
        raise TeamError(
            f"{agent} gives {target} the input {edge.input.__name__}, but that takes {target.input.__name__}."
        )
    return replace(edge, input=target.input)


def chart_of(team: Team) -> Chart:
    return Chart(
        name=team.name,
        agents=tuple(_charted(team, agent) for agent in team.agents.values()),
        limits=team.limits,
    )


def _charted(team: Team, agent: Agent) -> ChartAgent:
    model = role_of(team, agent.name).model_name
    return ChartAgent(
        name=agent.name,
        description=agent.description,
        model=model,
        kind="agent" if model else _kind(agent),
        client_tools=bool(agent.client_tools),
        workspaces=_workspaces(agent),
        has_input_guardrails=bool(agent.input_guardrails),
        cost_per_message=agent.cost_per_message if isinstance(agent, Remote) else None,
        tools=tuple(one.name for one in agent.tools),
        handoffs=tuple(ChartEdge(target=edge.target, filter=edge.filter_name) for edge in agent.handoffs),
        workers=tuple(ChartEdge(target=edge.target, filter=edge.filter_name) for edge in agent.workers),
    )


def _kind(member: Agent) -> Literal["person", "remote", "workflow"]:
    return "person" if isinstance(member, Person) else "remote" if isinstance(member, Remote) else "workflow"


def _workspaces(*agents: Agent) -> tuple[WorkspaceTerms, ...]:
    return tuple(dict.fromkeys(kit.workspace for agent in agents for kit in agent.toolkits if kit.workspace))


def _edges(agent: Agent) -> tuple[Edge, ...]:
    return (*agent.handoffs, *agent.workers)


def with_playback(team: Team, playback: object) -> Team:
    """A copy whose agents get their tools' results and their clock from a recording."""
    team = copy.copy(team)
    team._playback = playback
    return team


def replace_resources(team: Team, replacements: Mapping[str, Any]) -> None:
    """Changes the team's agents, so give it a copy."""
    known = {name for agent in team.agents.values() for name in agent.resources}
    for name in replacements.keys() - known:
        raise TeamError(f"No agent has a resource {name!r} to replace. {suggestion(name, sorted(known))}")
    for agent in team.agents.values():
        agent.resources = {
            name: _factory(replacements[name]) if name in replacements else factory
            for name, factory in agent.resources.items()
        }


def _factory(given: Any) -> Callable[[], Any]:
    # Being callable is not enough, since a mock is too. The test's own object is neither entered nor closed.
    is_factory = inspect.isroutine(given) or inspect.isclass(given) or type(given) is partial
    return given if is_factory else partial(nullcontext, given)
