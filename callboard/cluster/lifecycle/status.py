"""A team's actors at one moment."""

from typing import Literal

from callboard.messages.values import Value

ActorState = Literal["pending", "starting", "serving", "draining", "down"]


class ActorStatus(Value):
    role: Literal["agent", "supervisor"]
    name: str
    replica: int
    state: ActorState
    pid: int | None = None
    node: str | None = None
    restarts: int = 0
    sessions: int = 0
    """In memory: an agent's sessions, or a supervisor's conversations."""
    jobs: int = 0
    problem: str | None = None
    release: str | None = None


class ReleaseStatus(Value):
    name: str
    state: Literal["current", "trial", "starting", "retiring"]
    traffic: float = 0
    """Its share of the conversations, in percent."""
    open_work: int = 0
    """How many conversations keep one that retires alive."""
    kept_by: tuple[str, ...] = ()
    """Some of those."""
    since: float | None = None
    """During a trial: the start of the minute in which that began. The figures below count from then."""
    turns: int = 0
    failures: int = 0
    median: float | None = None
    p95: float | None = None
    cost: float = 0


class Status(Value):
    team: str
    actors: tuple[ActorStatus, ...]
    running: int
    """Turns."""
    queued: int
    """Messages behind a running turn, jobs without a replica, and model calls at an endpoint's limit."""
    keeper_pid: int | None = None
    """Of the actor that watches a deployment. A plain runtime watches its actors itself."""
    scaled_to_zero: tuple[str, ...] = ()
    """The agents that have no actor until there is work for them."""
    store: str | None = None
    """Its file, or its database and schema."""
    releases: tuple[ReleaseStatus, ...] = ()
    """Of a deployment."""
