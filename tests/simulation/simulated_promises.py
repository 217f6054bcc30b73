"""What must hold at each model call and each commit of a run in which all features meet."""

import re
from collections import Counter
from itertools import pairwise, takewhile

from callboard import Entry
from callboard.models.view import Output, Reminder, Result
from callboard.supervisor.routing.apply import apply
from callboard.supervisor.routing.state import State

SECRET, RUDE, BANNED = "4111-1111", "you-fool", "the-password"
_UNSHARED_RESULT = re.compile(r"(?:ask|gated|report) (\w{12}-\d) done")


class Views:
    """Checks what each model call is shown. No two responses are alike, so a label names one."""

    def __init__(self, *, is_nesting):
        self.is_nesting = is_nesting
        self.agents, self.shown = {}, {}
        """By the label of a response: whose it was, and what it answered."""

    def check(self, prompt, label):
        view, text = prompt.view, " ".join(item.text for item in prompt.view)
        check_form(view)
        assert prompt.agent != "back" or SECRET not in text, "a filter was passed"
        assert RUDE not in text, "an answer was shown as it stood before its guardrail"
        if prompt.tools:  # A summary is asked for with the agent's own view as one message.
            assert prompt.agent != "front" or BANNED not in text, "a guardrail was passed"
            self._check_privacy(prompt)
            self._check_memory(prompt, label)

    def _check_privacy(self, prompt):
        for call in _calls(prompt.view):
            assert self.agents[call[:12]] == prompt.agent, "a call was passed to another agent"
        for entry in _entries(prompt.view):
            # Only front has tools in the background, whose results come as notes.
            for call in _UNSHARED_RESULT.findall(entry.text):
                assert self.agents[call[:12]] == "front", "a result was passed on"

    def _check_memory(self, prompt, label):
        """It sees again, in the same order, what it saw when it last responded, and what it then did."""
        view = prompt.view
        calls, messages = _calls(view), [entry.id for entry in _entries(view)]
        self.agents[label], self.shown[label] = prompt.agent, (calls, messages)
        is_summarised = any(isinstance(item, Entry) and item.id == "summary" for item in view)
        may_be_filtered = prompt.agent == "back" or (prompt.agent == "front" and self.is_nesting)
        if prompt.agent != "helper" and not is_summarised:
            assert any(word in item.text for item in view for word in (" one ", "Hello")), "the start is lost"
        if last := next((item for item in reversed(view) if isinstance(item, Output) and item.calls), None):
            old_calls, old_messages = self.shown[last.calls[0].id[:12]]
            assert _keeps(calls, old_calls, only_the_end=is_summarised), "an agent forgot its calls"
            # The request that is being worked on outlives a summary, and stands right after it.
            requests = len([*takewhile(lambda one: one.role != "assistant", _entries(view))]) * is_summarised
            rests = (messages[kept:] for kept in range(requests + 1))
            is_kept = any(_keeps(rest, old_messages, only_the_end=is_summarised) for rest in rests)
            assert may_be_filtered or is_kept, "it forgot"


def check_form(view, has_follow_ups=False):
    ends_on_answer = isinstance(view[-1], Output) or getattr(view[-1], "role", None) == "assistant"
    assert not ends_on_answer, "a request ends on an answer"
    entries = _entries(view)
    assert len(entries) == len({entry.id for entry in entries}), "a message stands twice"
    for stretch in _stretches(view) if has_follow_ups else [entries]:
        # The outcome of a worker's own worker is in no transcript, and so has no position.
        positions = [entry.position for entry in stretch if entry.position or not entry.id.endswith(".entry")]
        assert positions == sorted(positions), "messages are out of order"
    assert _calls(view) == [item.call for item in view if isinstance(item, Result)], "a call has no result"
    for index, item in enumerate(view):
        if isinstance(item, Output):
            assert all(isinstance(one, Result) for one in view[index + 1 : index + 1 + len(item.calls)])
        assert not isinstance(item, Reminder) or "says" not in item.text, "a reminder has a model's text"


def _stretches(view):
    """What came with each task, and what each author has said.

    A follow-up may bring a message that is older than one which the worker has seen, if their authors ran
    at the same time. It then stands after the work that was done without it.
    """
    cuts = [at for at, item in enumerate(view) if isinstance(item, Entry) and item.id == "brief"]
    yield from (_entries(view[start:end]) for start, end in pairwise([0, *cuts, None]))
    said = [entry for entry in _entries(view) if entry.role != "note"]
    yield from ([one for one in said if one.author == author] for author in {one.author for one in said})


def _entries(view):
    private = ("brief", "summary", "correction", "kept")
    return [item for item in view if isinstance(item, Entry) and item.id not in private]


def _calls(view):
    return [call.id for item in view if isinstance(item, Output) for call in item.calls]


def _keeps(now, before, *, only_the_end):
    kept = [one for one in now if one in before]
    return kept == (before[len(before) - len(kept) :] if only_the_end else before)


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
        self.turn, self.ended, self.handoffs = None, set(), Counter()

    def add(self, row):
        self.rows += 1
        for record in row:
            apply(self.state, record)
        ids = self.state.transcript_ids
        assert len(ids) == len(set(ids)), "a message stands twice"
        left = set()
        for event in self.state.events.after(self.checked):
            self.checked += 1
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
        if event.type == "takeover":  # The handoffs to the person and back do not count.
            self.handoffs[event.turn] -= 1 + (event.agent != event.target)
        if event.type == "handoff" and not event.envelope.endswith(".takeover"):
            self.handoffs[event.turn] += 1
            assert self.handoffs[event.turn] <= self.limits.handoffs, "a turn has too many handoffs"
        if ends:
            assert event.turn not in self.open.values(), "something outlasts its turn"
            assert event.turn not in self.ended, "a turn ended twice"
            assert event.usage.model_calls <= self.limits.model_calls, "a turn spent more than it may"
            self.ended.add(event.turn)
            self.turn = None if self.turn == event.turn else self.turn
