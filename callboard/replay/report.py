"""What a replay found."""

import textwrap
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, Self

from callboard.messages.errors import CallboardError
from callboard.messages.usage import Usage
from callboard.messages.values import Value, well_formed

_COLUMN = 48


class Difference(Value):
    """The first place at which a conversation went another way."""

    turn: str
    before: str
    after: str


class TurnPair(Value):
    """One turn's answer, then and now. A failed turn's text is its error."""

    turn: str
    message: str
    before: str
    after: str
    output_before: Any = None
    output_after: Any = None


class ReplayedConversation(Value):
    conversation: str
    difference: Difference | None
    unrecorded: tuple[str, ...]
    """The calls and waits that the recording had no answer to."""
    turns: tuple[TurnPair, ...]
    usage_before: Usage
    usage_after: Usage
    error: str | None = None
    """Why it could not be read or played."""

    @classmethod
    def of_failure(cls, conversation: str, error: Exception) -> Self:
        """It has a difference too, so that a test of `changed` cannot pass on what was never compared."""
        why = well_formed(str(error) if isinstance(error, CallboardError) else repr(error))
        return cls(
            conversation=conversation,
            difference=Difference(turn="", before="it took place", after=f"it cannot be replayed: {why}"),
            unrecorded=(),
            turns=(),
            usage_before=Usage(),
            usage_after=Usage(),
            error=why,
        )


class ReplayReport(Value):
    conversations: tuple[ReplayedConversation, ...]

    @property
    def changed(self) -> tuple[ReplayedConversation, ...]:
        """Those in which routing, tool calls or typed output differ, and those with an `error`."""
        return tuple(one for one in self.conversations if one.difference)

    def __str__(self) -> str:
        return "\n".join([*(line for one in self.changed for line in _details(one)), *self._totals()])

    def _totals(self) -> Iterator[str]:
        played, same = self.conversations, [one for one in self.conversations if not one.difference]
        reworded = sum(any(pair.before != pair.after for pair in one.turns) for one in same)
        wording = f" {reworded:,} more differ only in wording." if reworded else ""
        noun = "conversation" if len(played) == 1 else "conversations"
        failed = sum(one.error is not None for one in played)
        failures = f" {failed:,} could not be replayed." if failed else ""
        yield f"{len(self.changed) - failed:,} of {len(played):,} {noun} changed.{wording}{failures}"
        before = sum((one.usage_before for one in played), Usage())
        yield _spending(before, sum((one.usage_after for one in played), Usage()))


def _details(one: ReplayedConversation) -> Iterator[str]:
    assert one.difference
    if one.error is not None:
        yield f"{one.conversation} could not be replayed: {one.error}\n"
        return
    pair = next(pair for pair in one.turns if pair.turn == one.difference.turn)
    message = textwrap.shorten(pair.message, 70, placeholder="…")
    yield f"{one.conversation}, turn {one.turns.index(pair) + 1} of {len(one.turns)}: {message}"
    yield f"  before: {one.difference.before}"
    yield f"  after:  {one.difference.after}"
    yield from (f"  not recorded, and not run: {what}" for what in one.unrecorded)
    columns = (_column("ANSWER BEFORE", pair.before), _column("ANSWER AFTER", pair.after))
    yield from (
        f"  {left:{_COLUMN}} | {right}".rstrip() for left, right in zip_longest(*columns, fillvalue="")
    )
    yield f"  {_spending(one.usage_before, one.usage_after)}\n"


def _column(head: str, text: str) -> list[str]:
    return [head, *(part for line in text.splitlines() for part in textwrap.wrap(line, _COLUMN) or [""])]


def _spending(before: Usage, after: Usage) -> str:
    costs = ["unknown" if usage.cost is None else f"${usage.cost:,.4f}" for usage in (before, after)]
    return (
        f"Model calls: {before.model_calls:,} -> {after.model_calls:,}. "
        f"Tokens: {before.total_tokens:,} -> {after.total_tokens:,}. Cost: {costs[0]} -> {costs[1]}."
    )
