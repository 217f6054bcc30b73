"""What must hold at each model call and each commit of a run in which all features meet."""

import re

from callboard import Entry
from callboard.models.view import Output, Reminder, Result
from callboard.supervisor.routing.apply import apply
from callboard.supervisor.routing.state import State

SECRET, RUDE, BANNED = "4111-1111", "you-fool", "the-password"
_UNSHARED_RESULT = re.compile(r"ask \w+-\d done")


def check_view(prompt, authors):
    """`authors` has the agent whose model made each call."""
    view, text = prompt.view, " ".join(item.text for item in prompt.view)
    entries = [item for item in view if isinstance(item, Entry) and item.id != "brief"]
    assert len(entries) == len({entry.id for entry in entries}), "a message stands twice"
    ends_on_answer = isinstance(view[-1], Output) or getattr(view[-1], "role", None) == "assistant"
    assert not ends_on_answer, "a request ends on an answer"
    asked = [call.id for item in view if isinstance(item, Output) for call in item.calls]
    assert asked == [item.call for item in view if isinstance(item, Result)], "a call has not one result"
    assert all(authors[call] == prompt.agent for call in asked), "a call was passed to another agent"
    for index, item in enumerate(view):
        if isinstance(item, Output):
            assert all(isinstance(one, Result) for one in view[index + 1 : index + 1 + len(item.calls)])
        assert not isinstance(item, Reminder) or "says" not in item.text, "a reminder holds a model's text"
    if prompt.tools:  # A summary is made of the agent's own view, as one message.
        assert not any(_UNSHARED_RESULT.search(entry.text) for entry in entries), "a result was passed on"
        assert prompt.agent != "front" or BANNED not in text, "a guardrail was passed"
    assert prompt.agent != "back" or SECRET not in text, "a filter was passed"
    assert RUDE not in text, "an answer was shown as it stood before its guardrail"


def _opened(event):
    match event.type:
        case "tool_call":
            return "call", event.call
        case "assignment":
            return "assignment", event.envelope
        case "approval":
            return "approval", event.approval.id
        case "pending":
            return "pending", event.pending.id
    return None


def _closed(event):
    match event.type:
        case "tool_result":
            return "call", event.call
        case "return":
            return "assignment", event.assignment
        case "decision":
            return "approval", event.approval.id
        case "resolution":
            return "pending", event.pending.id
    return None


class Committed:
    """One conversation as its journal has it so far."""

    def __init__(self, id, limits):
        self.state, self.limits = State(id), limits
        self.rows = self.checked = 0
        self.open, self.closed = {}, set()
        """Calls, assignments, approvals and pending calls. Each open one has the turn that it holds up."""
        self.turn, self.ended = None, set()

    def add(self, row):
        self.rows += 1
        for record in row:
            apply(self.state, record)
        ids = self.state.transcript_ids
        assert len(ids) == len(set(ids)), "a message stands twice"
        left = set()
        for event in self.state.events.after(self.checked):
            self.checked += 1
            assert event.seq == self.checked
            self._check_pairs(event)
            self._check_turn(event)
            if event.type == "handoff":
                left |= (waiting := {key for key, turn in self.open.items() if turn == event.turn})
                # A workflow may return without waiting, and an edit may take away the agent in control.
                may_leave = event.agent == "flow" or event.envelope.endswith(".takeover")
                assert may_leave or not waiting, "a model's handoff did not wait for its other calls"
        assert left <= self.closed, "something outlasts a handoff"

    def _check_pairs(self, event):
        if key := _opened(event):
            assert key not in self.open and key not in self.closed, f"{key} began twice"
            self.open[key] = event.turn
            if event.outcome == "background":
                self.open[key] = None
                if event.tool:
                    self.open["call", event.call] = None
        elif key := _closed(event):
            assert key in self.open, f"{key} ended twice, or before it began"
            del self.open[key]
            self.closed.add(key)

    def _check_turn(self, event):
        ends = event.type == "failed" or (event.type == "done" and event.reply.status != "waiting")
        if event.type in ("input", "note"):
            assert self.turn in (None, event.turn), "two turns run at once"
            assert event.turn not in self.ended, "a turn ran twice"
            self.turn = event.turn
        if ends:
            assert event.turn not in self.open.values(), "something outlasts its turn"
            assert event.turn not in self.ended, "a turn ended twice"
            assert event.usage.model_calls <= self.limits.model_calls, "a turn spent more than it may"
            self.ended.add(event.turn)
            self.turn = None if self.turn == event.turn else self.turn
