"""How long things take, and what waits now."""

from bisect import bisect_left
from collections.abc import Iterable
from typing import Literal

from callboard.messages.values import Value

Kind = Literal["turn", "first_token", "model", "tool", "waiting"]
TimingGroup = Literal["agent", "name", "error", "release"]
BOUNDS = tuple(round(step * 10**power, 3) for power in range(-2, 3) for step in (1, 1.5, 2.5, 4, 6))
"""Seconds: the most that each bucket takes. One more takes the rest. Stored rows name them by their place."""
KEPT_SECONDS = 2 * 86_400
"""For the rows of each minute. The totals stay."""


def bucket_of(seconds: float) -> int:
    return bisect_left(BOUNDS, seconds)


class Seconds(Value):
    """Where a turn's time went. Work that ran side by side is added up."""

    waiting: float = 0
    """For a replica, a quota, a model's limits, or the next try at a failed request."""
    model: float = 0
    tools: float = 0


Timed = tuple[Kind, str, float, str, float]
"""One measurement on its way: its kind, name, seconds, error and cost. A class would cost each step more."""


class Timing(Value):
    """The measurements of one kind. What they are not grouped by is None."""

    kind: Kind
    at: float | None = None
    """The start of its step."""
    agent: str | None = None
    name: str | None = None
    """Of the model or the tool."""
    error: str | None = None
    """A failure's code, or a tool's outcome. Empty for a success."""
    release: str | None = None
    count: int
    failures: int
    seconds: float
    """In all."""
    cost: float
    """Of the model calls that have a price."""
    median: float
    p95: float
    buckets: tuple[int, ...]
    """How many fell into each bucket of `BOUNDS`."""


WaitsFor = Literal["limit", "rate_limit", "quota", "replica", "turn", "scheduler", "model", "tool"]


class Queue(Value):
    """Work that waits now for the same thing."""

    waits_for: WaitsFor
    """A model's declared `limit`, its pause after a 429, a tenant's `quota`, a `replica`, an earlier `turn`,
    room in the `scheduler`, or a `model` or `tool` that is at work."""
    what: str
    whom: str
    """A tenant, or else an owner, or else a conversation."""
    count: int
    seconds: float | None = None
    """For which the oldest has waited."""


def group_of(tenant: str | None, owner: str | None, conversation: str) -> str:
    """Whose turn it is in a queue."""
    return f"tenant {tenant}" if tenant else f"owner {owner}" if owner else f"conversation {conversation}"


def merged(queues: Iterable[Queue]) -> list[Queue]:
    """One for each thing that is waited for and each waiter, the longest wait first."""
    found: dict[tuple[str, str, str], Queue] = {}
    for one in queues:
        if other := found.get(key := (one.waits_for, one.what, one.whom)):
            oldest = max(one, other, key=lambda queue: queue.seconds or 0)
            one = oldest.model_copy(update={"count": one.count + other.count})
        found[key] = one
    return sorted(found.values(), key=lambda one: (-(one.seconds or 0), -one.count))
