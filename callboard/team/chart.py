"""A team as plain data, for those that must not run its code: supervisors and attached callers."""

from functools import cached_property
from typing import Literal

from callboard.messages.values import Value
from callboard.team.limits import Limits


class ChartEdge(Value):
    target: str
    filter: str | None = None


class ChartAgent(Value):
    name: str
    description: str = ""
    model: str
    """Empty for a workflow or a person."""
    tools: tuple[str, ...] = ()
    handoffs: tuple[ChartEdge, ...] = ()
    workers: tuple[ChartEdge, ...] = ()
    kind: Literal["agent", "workflow", "person"] = "agent"
    client_tools: bool = False


class Chart(Value):
    name: str
    agents: tuple[ChartAgent, ...]
    limits: Limits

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
