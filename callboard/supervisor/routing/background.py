"""Work that goes on beside the turns: starting it, and ending it for a close or a fork."""

from collections.abc import Iterator
from dataclasses import replace

from callboard.journal import records as r
from callboard.messages import bounds
from callboard.messages.envelopes import (
    AssignmentBody,
    AssignmentLimits,
    Envelope,
)
from callboard.messages.errors import Busy
from callboard.messages.transcript import Entry
from callboard.supervisor.routing import budgets, compensation, note_filters, transfers
from callboard.supervisor.routing.job_tree import JobState
from callboard.supervisor.routing.receipts import receipt
from callboard.supervisor.routing.state import State
from callboard.team.chart import Chart


def start(
    state: State, job: JobState, envelope: Envelope, task: AssignmentBody, chart: Chart
) -> Iterator[r.Record]:
    try:
        bounds.check_unprompted(state.unprompted)
        if len(state.works) >= bounds.BACKGROUND_WORK:
            raise Busy(
                f"A conversation may have only {bounds.BACKGROUND_WORK} pieces of background work at once."
            )
    except Busy as refusal:
        yield receipt(state, job, task.call, "not_run", f"Not run: {refusal}")
        return
    if not (task.limits or task.tool_call):  # A tool has its own timeout.
        limits = AssignmentLimits.of(replace(chart.limits, tokens=None, cost=None))  # It shares those two.
        envelope = envelope.with_body(limits=limits)
    yield transfers.post(state, envelope, job)
    yield from budgets.first_permit_if_any(state, state.open_job(envelope.id), chart)
    stands = "Not run yet: it waits for approval" if task.tool_call and task.tool_call.approval else "Started"
    name = task.handle or envelope.id
    text = f"{stands} in the background, as {name}. Its outcome will come later, as a note."
    yield receipt(state, job, task.call, "ok", text, started=envelope.id)


def end_all(state: State) -> Iterator[r.Record]:
    """For a conversation that closes. A compensation goes on."""
    for work in list(state.background.values()):
        if work.root.internal != "compensation":
            yield from transfers.cancel(state, work.root, with_note=False)
    for turn in list(state.timers):
        yield r.Withdrawn(turn=turn)


def leave_to_original(state: State) -> Iterator[r.Record]:
    """For a fork, which must repeat none of it. Each member is told what it need not wait for."""
    for queued in list(state.queue):
        if queued.holder and queued.turn in state.assignments:
            yield from note_filters.leave_for(state, queued.holder, queued.entry)
    elsewhere = "This conversation is a copy of another"
    for work in state.works.values():
        what = state.assignments[work.id].tool or work.root.agent
        text = (
            f"{elsewhere}, in which the background work {work.id} ({what}) goes on. It may take effect "
            "there, so do not start it again. Its outcome will not come here."
        )
        yield from _tell(state, state.member_of(work), work.id, text)
    for timer in list(state.timers.values()):
        if timer.holder:
            text = f"{elsewhere}. The note that was scheduled as {timer.turn} will come there, and not here."
            yield from _tell(state, timer.holder, timer.turn, text)
    yield from end_all(state)
    for work in compensation.running(state):
        yield from transfers.cancel(state, work.root)


def _tell(state: State, member: str, about: str, text: str) -> Iterator[r.Record]:
    return note_filters.leave_for(
        state, member, Entry(id=f"{about}.forked", role="note", author="callboard", text=text)
    )
