"""What the actor manager tells a supervisor, and what it hears back."""

from pydantic import Field

from callboard.messages.errors import Problem
from callboard.messages.values import Value
from callboard.team.chart import Chart


class Membership(Value):
    """The replicas that may hold jobs. One that is missing from it is gone, whatever it may still send."""

    version: int
    chart: Chart
    replicas: dict[str, str] = Field(default_factory=dict)
    """Each replica's id, which is new for every incarnation, and its agent."""
    draining: tuple[str, ...] = ()
    crashed: tuple[str, ...] = ()
    down: dict[str, Problem] = Field(default_factory=dict)
    """Agents that cannot be started, and why."""


class Load(Value):
    membership: int
    held: dict[str, int]
    """Jobs, by replica."""
    waiting: dict[str, int]
    """Jobs without a replica, by agent."""
    conversations: int
    running: int
    queued: int
