"""What one run of a workflow's function has done. A replay is checked against it, and answered from it."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple, assert_never

from callboard.actors.session import changes as c
from callboard.actors.session.exchanges import CallState, Exchange
from callboard.messages.transcript import Entry
from callboard.models.view import FunctionCall, Output

SLEEP = "ctx.sleep"
"""The name of a timer's call, which no tool can have."""
ANSWERED = "answered"
"""The mark of a function that has returned."""

Signatures = frozenset[tuple[str, str]]


class CallKey(NamedTuple):
    name: str
    arguments: str
    session: str | None
    number: int


class RunRecord:
    def __init__(self, input: str, exact: str | None, transcript: tuple[Entry, ...]) -> None:
        self.input, self.exact = input, exact
        self.transcript = transcript
        """As it was when the run began."""
        self.done_before: Signatures = frozenset()
        """The calls of earlier runs that this one must not repeat."""
        self.exchange = Exchange(0, Output(), None, [])
        """A run is one exchange that keeps growing, so its calls are answered as a model's are."""
        self.calls: dict[CallKey, CallState] = {}
        self.results: dict[str, CallState] = {}
        """By ref, in the order in which the function is given them."""
        self.undelivered: deque[CallState] = deque()
        self.marks: dict[str, str] = {}
        self.void: set[str] = set()
        """Calls whose result does not stand after a retry."""
        self.optional: set[str] = set()
        """Calls that followed a void result, so the function need not make them again."""
        self.cancelled_at: int | None = None
        """On the count below."""
        self._is_over = False
        self._by_ref: dict[str, CallState] = {}
        self._causes: tuple[str, ...] = ()
        # When each call was made and answered, on one count.
        self._made_at: dict[str, int] = {}
        self._answered_at: dict[str, int] = {}
        self._time = self._last_made_at = 0

    def apply(self, change: c.RunChange) -> None:
        match change:
            case c.CallMade():
                self._make(change)
            case c.CallCancelled():
                self.exchange.cancel(change.ref)
            case c.ResultReused():
                call = self._by_ref[change.ref]
                call.is_cancelled = False
                self.results.pop(call.ref, None)
                self.answered(call)
            case c.Marked():
                self.marks[change.key] = change.value
            case c.RunFailed():
                self._causes, self._is_over = change.causes, not change.has_tasks
            case c.RunCancelled():
                self.cancelled_at = self._time
                for call in self.exchange.unanswered:
                    self.exchange.cancel(call.ref)
            case _:
                assert_never(change)

    def _make(self, change: c.CallMade) -> None:
        key = CallKey(change.name, change.arguments, change.session, change.number)
        made = FunctionCall(id=change.ref, name=change.name, arguments=change.arguments)
        call = CallState(change.ref, made, change.position, change.arguments, session=change.session)
        call.exact = change.exact
        if earlier := self.calls.get(key):
            call.earlier = earlier
            call.first_ref = earlier.key or earlier.first_ref or earlier.ref
            in_doubt = earlier.result and earlier.result.outcome == "unknown"
            if earlier.stage == "approved" or in_doubt:
                call.begins_as = "approved" if earlier.stage == "approved" else "started"
                call.arguments, call.asked_about = earlier.arguments, earlier.asked_about
                call.key, call.pinned = earlier.key, earlier.pinned
        self._time += 1
        self.calls[key], self._by_ref[call.ref], self._made_at[call.ref] = call, call, self._time
        self._last_made_at = self._time
        self.exchange.add(call)

    def answered(self, call: CallState) -> None:
        self._time += 1
        self._answered_at[call.ref] = self._time
        if not call.is_cancelled:
            self.results[call.ref] = call
            self.undelivered.append(call)

    @property
    def is_open(self) -> bool:
        """Whether the function may have `finally` blocks that are yet to run."""
        return not self._is_over and ANSWERED not in self.marks and self.cancelled_at is None

    def came_after_cancel(self, call: CallState) -> bool:
        return self.cancelled_at is not None and self._answered_at[call.ref] > self.cancelled_at

    def resume(self, cut_short: Iterable[str]) -> None:
        self._is_over = False
        if self.cancelled_at is not None and self._last_made_at <= self.cancelled_at:
            self.cancelled_at = None  # It had nothing to clean up, so it can go on.
        void, self._causes = {*cut_short, *self._causes}, ()
        self.void |= void
        for ref in void:
            self.results.pop(ref, None)
        first = min((self._answered_at[ref] for ref in void), default=self._time)
        self.optional |= {ref for ref, at in self._made_at.items() if at > first}

    def stands(self, call: CallState) -> bool:
        """Whether the call has, or will get, a result that the function may be given."""
        if call.is_cancelled:  # It may have finished all the same.
            return call.result is not None and call.result.has_done_its_work
        return call.ref not in self.void

    def is_last_news(self, ref: str) -> bool:
        """Whether no call has followed this one's result."""
        return self._answered_at[ref] > self._last_made_at

    def failed_at_the_end(self) -> list[str]:
        """The failed assignments that no call has followed."""
        return [
            ref
            for ref, call in self.results.items()
            if call.result and call.result.form == "failed" and self.is_last_news(ref)
        ]
