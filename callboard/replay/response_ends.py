"""Which step is the last that a model's response led to, so that a cut does not excuse a missing call."""

from collections import defaultdict

from callboard.actors.session import changes as c
from callboard.journal import records as r
from callboard.messages.envelopes import AssignmentBody
from callboard.messages.events import Event
from callboard.replay.recording import TraceStep

Response = tuple[str, ...]
"""The refs of its calls. Each call of a workflow's counts as one."""


class ResponseEnds:
    def __init__(self) -> None:
        self._response_of: dict[str, Response] = {}
        self._call_of_assignment: dict[str | None, str] = {}
        self._steps: defaultdict[Response, dict[tuple[str, str], TraceStep]] = defaultdict(dict)
        """By call and kind, so that a step which a retry repeats counts once."""
        self._settled: set[str] = set()
        """The calls that can lead to no further step."""

    def take(self, record: r.Record) -> None:
        if isinstance(record, r.Posted) and isinstance(body := record.envelope.body, AssignmentBody):
            self._call_of_assignment[record.envelope.id] = body.call

    def change(self, change: c.Change) -> None:
        if isinstance(change, c.Responded):
            self._response_of |= dict.fromkeys(change.refs, change.refs)
        elif isinstance(change, c.Staged) and change.stage == "started":
            self._settled.add(change.ref)

    def traced(self, event: Event, step: TraceStep) -> None:
        if not (call := self._call_of(event)):
            return
        self._steps[self._response_of.get(call, (call,))].setdefault((call, step.kind), step)
        if step.kind != "tool_call":  # That may yet be followed by an approval.
            self._settled.add(call)

    def mark(self) -> None:
        """Once all steps are traced."""
        for response, steps in self._steps.items():
            *earlier, last = steps.values()
            for step in earlier:
                step.ends_response = False
            last.ends_response = self._settled.issuperset(response) or None

    def _call_of(self, event: Event) -> str | None:
        if event.approval:
            return event.approval.call
        if event.type == "assignment":
            return self._call_of_assignment.get(event.envelope)
        return event.call if event.type == "tool_call" else None
