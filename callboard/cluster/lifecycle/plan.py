"""What an actor manager is told to run, and the checkpoint from which a successor takes over."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol, Self, runtime_checkable

from callboard.cluster.hosts import AgentCode, Handle
from callboard.journal.store import Store
from callboard.messages.errors import Problem
from callboard.messages.releases import member_in
from callboard.messages.values import Value, new_id
from callboard.team.agent import Placement
from callboard.team.chart import Chart
from callboard.team.checks import check_count, check_seconds
from callboard.team.team import Role, Team, role_of


@dataclass(frozen=True, kw_only=True)
class Supervision:
    """When an actor counts as frozen, how often it is restarted, and when its agent is scaled."""

    frozen_after: float = 15.0
    """Seconds for which an actor's event loop may stand still before the actor is replaced."""
    restarts: int = 30
    within: float = 300.0
    """An actor that needs more than `restarts` in so many seconds stays down until these have passed."""
    jobs_per_replica: int = 20
    """An agent with `replicas=(low, high)` gets a replica for every so many jobs that it has at once."""
    shrink_after: float = 60.0
    """Seconds for which such an agent must have had a replica too many before that is drained."""

    def __post_init__(self) -> None:
        check_seconds("Supervision: frozen_after", self.frozen_after)
        check_count("Supervision: restarts", self.restarts, least=1)
        check_seconds("Supervision: within", self.within)
        check_count("Supervision: jobs_per_replica", self.jobs_per_replica, least=1)
        check_seconds("Supervision: shrink_after", self.shrink_after)


@dataclass(frozen=True)
class AgentPlan:
    """What it takes to run one agent."""

    code: AgentCode
    placement: Placement
    replicas: tuple[int, int]


def agent_plans(team: Team, ship: Callable[[Role], AgentCode]) -> dict[str, AgentPlan]:
    return {
        name: AgentPlan(
            ship(replace(role_of(team, name), id=new_id("role"))), agent.placement, agent.replicas
        )
        for name, agent in team.agents.items()
    }


@dataclass(frozen=True)
class Plan:
    chart: Chart
    agents: Mapping[str, AgentPlan]
    store: Store
    shards: int
    supervision: Supervision
    environment: bytes | None
    release: str = ""
    scaled: Mapping[str, int] = field(default_factory=dict)
    """For each agent that starts with another number of replicas than it declares."""

    def least(self, agent: str) -> int:
        return self.scaled.get(agent, self.agents[agent].replicas[0])

    def as_scaled(self, least: Mapping[str, int]) -> Self:
        """With the numbers that `scale` has set since it started. `least` is as in a `Checkpoint`."""
        now = {name: least.get(member_in(self.release, name), self.least(name)) for name in self.agents}
        return replace(
            self, scaled={name: n for name, n in now.items() if n != self.agents[name].replicas[0]}
        )

    def keeps_replicas(self, agent: str, before: "Plan") -> bool:
        """Whether both declare the same. If not, the declaration is the newer word."""
        mine, earlier = self.agents.get(agent), before.agents.get(agent)
        return bool(mine and earlier and mine.replicas == earlier.replicas)

    def after(self, before: "Plan") -> Self:
        kept = {name: n for name, n in before.scaled.items() if self.keeps_replicas(name, before)}
        return replace(self, scaled=kept)


@dataclass(frozen=True)
class Shortage:
    """No node has room for a replica now."""

    reason: str
    outlook: Literal["fixed", "growing", "refused"]
    """The cluster has no autoscaler, its autoscaler may add a node, or it has said that it will not."""


@runtime_checkable
class Cluster(Protocol):
    """A host that has nodes."""

    async def prepare(self, agents: Mapping[str, AgentPlan], files: Iterable[str | os.PathLike[str]]) -> None:
        """Check that the agents fit on the nodes or may get new ones, and make their code available there."""

    def shortage(self, placement: Placement) -> Shortage | None: ...

    async def keep_a_spare(self, is_busy: Callable[[], bool], idle_seconds: float) -> None:
        """Until cancelled, keep a blank agent actor ready, except while the team is idle."""

    def take_spare(self, placement: Placement) -> Handle | None:
        """That actor, if there is one and it will do."""


class Rollout(Value):
    """Which releases there are, by id, and what becomes of each."""

    current: str = ""
    earlier: tuple[str, ...] = ()
    """Those that a rollback returns to, the last first."""
    trial: str | None = None
    traffic: float = 0
    trial_began: float = 0
    starting: str | None = None
    starting_traffic: float | None = None
    """Set if it starts for a trial."""
    is_rollback: bool = False
    is_awaited: bool = False
    """New turns wait for the one that starts, since the current one has to make room for it first."""
    retiring: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()
    """They never served, and their replicas are yet to be stopped."""
    failure: tuple[str, Problem] | None = None
    """The last that did not come to serve, and why."""
    request: str | None = None
    """The last promotion or rollback, which its caller repeats after a restart."""

    @property
    def running(self) -> tuple[str, ...]:
        beside = filter(None, (self.trial, self.starting, *self.retiring, *self.dropped))
        return (self.current, *beside)


class ActorCheckpoint(Value):
    name: str
    release: str
    replica: int
    incarnation: str | None = None
    """Set if it was serving."""
    has_served: bool
    draining: bool
    restarts: int


class Checkpoint(Value):
    """Saved before an attempt or a version is sent to any actor, so a successor never uses one again."""

    run: str
    attempts: int
    version: int
    crashed: tuple[str, ...]
    shards: tuple[ActorCheckpoint, ...]
    replicas: tuple[ActorCheckpoint, ...]
    least: dict[str, int]
    giving_way: tuple[str, ...]
    on_probation: bool
    rollout: Rollout
    began: float


def shard_name(number: int) -> str:
    return f"supervisor-{number}"
