"""Work that goes on beside the turns: starting it, and what its agent may ask about it."""

from collections.abc import Iterator
from dataclasses import replace

from callboard.journal import records as r
from callboard.messages import bounds
from callboard.messages.envelopes import (
    AssignmentBody,
    AssignmentLimits,
    Envelope,
    Outcome,
    ReceiptBody,
)
from callboard.messages.errors import Busy
from callboard.messages.steps import Queried
from callboard.messages.transcript import Entry
from callboard.messages.waits import Approval
from callboard.supervisor.routing import budgets, compensation, note_filters, transfers
from callboard.supervisor.routing.job_tree import JobState, JobTree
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
        yield _receipt(state, job, task.call, "not_run", f"Not run: {refusal}")
        return
    if not (task.limits or task.tool_call):  # A tool has its own timeout.
        limits = AssignmentLimits.of(replace(chart.limits, tokens=None, cost=None))  # It shares those two.
        envelope = envelope.model_copy(update={"body": task.model_copy(update={"limits": limits})})
    yield transfers.post(state, envelope, job)
    yield from budgets.first_permit_if_any(state, state.open_job(envelope.id), chart)
    stands = "Not run yet: it waits for approval" if task.tool_call and task.tool_call.approval else "Started"
    text = f"{stands} in the background, as {envelope.id}. Its outcome will come later, as a note."
    yield _receipt(state, job, task.call, "ok", text, started=envelope.id)


def query(state: State, job: JobState, asked: Queried) -> Iterator[r.Record]:
    """An agent is told only of what it began itself."""
    works = {id: work for id, work in state.works.items() if state.assignments[id].assigner == job.agent}
    works.pop(job.background or "", None)  # It cannot end the work that it is part of.
    notes = {
        id: note for id, note in state.timers.items() if note.is_unprompted and note.entry.author == job.agent
    }
    if asked.cancel is None:
        lines = [_describe(state, work) for work in works.values()]
        lines += (
            f"{id}: a note, due in {(note.due or 0) - state.now:.0f} seconds: {note.entry.text:.200}"
            for id, note in notes.items()
        )
        yield _receipt(
            state, job, asked.call, "ok", "\n".join(lines) or "You have no work in the background."
        )
    elif asked.cancel in works:
        yield from transfers.cancel(state, works[asked.cancel].root, with_note=False)
        yield _receipt(state, job, asked.call, "ok", state.assignments[asked.cancel].result or "")
    elif asked.cancel in notes:
        yield r.Withdrawn(turn=asked.cancel)
        yield _receipt(state, job, asked.call, "ok", "The note was cancelled.")
    else:
        text = f"Error: you have no background work {asked.cancel!r:.80}. It may have ended already."
        yield _receipt(state, job, asked.call, "error", text)


def _describe(state: State, work: JobTree) -> str:
    assignment = state.assignments[work.id]
    awaited = [
        "approval"
        if isinstance(one, Approval)
        else f"a result for {one.reference or one.tool or one.agent:.200}"
        for one, job in work.waits.values()
        if job == work.id
    ]
    stands = f"waits for {', '.join(awaited)}" if awaited else "waits" if work.is_waiting else "is running"
    return f"{work.id}: {assignment.tool or assignment.worker} ({assignment.task:.200}) {stands}"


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


def _receipt(
    state: State, job: JobState, call: str, outcome: Outcome, text: str, started: str | None = None
) -> r.Posted:
    envelope = Envelope(
        id=f"{call}.receipt",
        cause=job.id,
        conversation=state.id,
        sender=job.agent,
        recipient=job.agent,
        body=ReceiptBody(call=call, outcome=outcome, text=text, started=started),
    )
    return r.Posted(envelope=envelope, job=job.id)
