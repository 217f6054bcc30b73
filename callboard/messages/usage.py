"""What model calls cost."""

from typing import Any, Literal

from pydantic import Field

from callboard.messages.values import Value

_DIGITS = 12
"""Of a dollar. Rounding keeps a sum the same in any order."""


def _cost_unless_given(counts: dict[str, Any]) -> float | None:
    return None if any(counts.values()) else 0.0


class Usage(Value):
    """Cached tokens are part of the input tokens, and reasoning tokens part of the output tokens."""

    model_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    estimated_calls: int = 0
    """How many calls have token counts that are in part an estimate, as the server did not give them all."""
    cost: float | None = Field(default_factory=_cost_unless_given)
    """In US dollars. None if the price of any of the calls is unknown."""

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            model_calls=self.model_calls + other.model_calls,
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
            cached_tokens=self.cached_tokens + other.cached_tokens,
            reasoning_tokens=self.reasoning_tokens + other.reasoning_tokens,
            estimated_calls=self.estimated_calls + other.estimated_calls,
            cost=None if self.cost is None or other.cost is None else rounded(self.cost + other.cost),
        )


def rounded(dollars: float) -> float:
    return round(dollars, _DIGITS)


Grouping = Literal["day", "agent", "model", "batch", "owner", "tenant", "release"]


class Spending(Value):
    """A total over a store, deleted conversations included. What it is not grouped by is None."""

    day: str | None = None
    """In UTC, as YYYY-MM-DD."""
    agent: str | None = None
    model: str | None = None
    """Empty for calls that were stored in format 1."""
    batch: str | None = None
    """Empty for calls outside any batch."""
    owner: str | None = None
    """Empty for conversations without one, and for owners who were purged."""
    tenant: str | None = None
    release: str | None = None
    """These two are empty where there was none."""
    usage: Usage
    known_cost: float
    """Of the calls that have a price."""
    unpriced_calls: int


class BatchTag(Value):
    """Marks a turn as an item of a batch. Its model calls give way to all others."""

    name: str
    max_cost: float | None = None
    spent: float = 0.0
    """What the caller knew the batch to have cost when it sent the turn."""
