"""A team as plain data, for those that must not run its code: supervisors and attached callers."""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal

from callboard.messages.errors import NotFound
from callboard.messages.files.values import DEFAULT_WORKSPACE, WorkspaceTerms
from callboard.messages.values import Value
from callboard.team.limits import Limits
from callboard.team.names import suggestion


class ChartEdge(Value):
    target: str
    filter: str | None = None


class ChartAgent(Value):
    name: str
    description: str = ""
    model: str
    """Empty unless its kind is `agent`."""
    tools: tuple[str, ...] = ()
    handoffs: tuple[ChartEdge, ...] = ()
    workers: tuple[ChartEdge, ...] = ()
    kind: Literal["agent", "workflow", "person", "remote"] = "agent"
    client_tools: bool = False
    workspaces: tuple[WorkspaceTerms, ...] = ()
    cost_per_message: float | None = None
    has_input_guardrails: bool = False


class Chart(Value):
    name: str
    agents: tuple[ChartAgent, ...]
    limits: Limits
    digest: str | None = None
    """Of all that shapes the team's answers."""

    @property
    def first(self) -> str:
        return self.agents[0].name

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(agent.name for agent in self.agents)

    @cached_property
    def with_model(self) -> frozenset[str]:
        return frozenset(agent.name for agent in self.agents if agent.kind == "agent")

    @cached_property
    def workflows(self) -> frozenset[str]:
        return frozenset(agent.name for agent in self.agents if agent.kind == "workflow")

    @cached_property
    def remotes(self) -> frozenset[str]:
        return frozenset(agent.name for agent in self.agents if agent.kind == "remote")

    @cached_property
    def message_costs(self) -> dict[str, float]:
        return {agent.name: agent.cost_per_message for agent in self.agents if agent.cost_per_message}

    @property
    def has_served_workspace(self) -> bool:
        return any(one.scope == "conversation" for agent in self.agents for one in agent.workspaces)

    @property
    def served_workspace(self) -> str:
        """The one that a server's clients may use, whichever member is in control."""
        return self.workspace(None, None).name

    @property
    def guards_served_workspace(self) -> bool:
        """Whether a member that has it has input guardrails, which what tools read does not pass."""
        guarded = (one for agent in self.agents if agent.has_input_guardrails for one in agent.workspaces)
        return any(one.name == self.served_workspace for one in guarded)

    def workspace(self, member: str | None, name: str | None) -> WorkspaceTerms:
        own_first = sorted(self.agents, key=lambda agent: agent.name != member) if member else self.agents
        return choose_workspace([one for agent in own_first for one in agent.workspaces], name)


def choose_workspace(known: Sequence[WorkspaceTerms], name: str | None) -> WorkspaceTerms:
    """Without a name: the one called `files`, or else the first that belongs to the conversation."""
    for one in known:
        if one.name == (name or DEFAULT_WORKSPACE):
            return one
    if name in (None, DEFAULT_WORKSPACE):
        return next((one for one in known if one.scope == "conversation" and not name), WorkspaceTerms())
    raise NotFound(
        f"The team has no workspace {name!r}. {suggestion(str(name), [one.name for one in known])}"
    )
