"""Talking with workers: handles, corrections and follow-ups.

A message to a worker is decided in the commit that stores it. So it is a correction if the worker still runs,
and otherwise a follow-up, and no message falls between the two.
"""

from collections.abc import Iterator

from callboard.journal import records as r
from callboard.messages import bounds
from callboard.messages.envelopes import USER, AssignmentBody, CorrectionBody, Envelope
from callboard.messages.errors import Busy, Conflict, NotFound
from callboard.messages.requests import Tell
from callboard.supervisor.routing import receipts
from callboard.supervisor.routing.job_tree import JobState
from callboard.supervisor.routing.releases import Releases
from callboard.supervisor.routing.state import Handle, State
from callboard.team.chart import Chart

_HANDLES_NAMED = 50


def handles_of(state: State, assigner: JobState) -> dict[str, Handle]:
    return state.session(assigner.session).handles


def no_such_handle(state: State, assigner: JobState, name: str) -> str:
    known = ", ".join(list(handles_of(state, assigner))[-_HANDLES_NAMED:])
    hint = f"Yours are: {known}." if known else "Each gets its handle when you give it a task."
    return f"Error: you have no worker {name!r:.100}. {hint}"


def address(
    state: State, assigner: JobState, envelope: Envelope, task: AssignmentBody, chart: Chart
) -> Envelope | list[r.Record]:
    """The assignment with its handle, or else the records that take its place."""
    handles = handles_of(state, assigner)
    own = [name for name, one in handles.items() if one.worker == envelope.recipient]
    name = task.handle or next((name for name in own if handles[name].session == task.session), None)
    if name is None:
        return envelope.with_body(handle=f"{envelope.recipient}-{len(own) + 1}")
    if name not in own:
        return [receipts.receipt(state, assigner, task.call, "error", no_such_handle(state, assigner, name))]
    newest = state.assignments[handles[name].newest]
    if not task.task_id and (worker := state.job(newest.id)):
        return _correct(state, assigner, worker, envelope, task, chart)
    if task.only_corrects:
        text = f"Not sent: {name} has ended, and {newest.worker} cannot be given work now."
        return [receipts.receipt(state, assigner, task.call, "not_run", text)]
    follow_up = envelope.with_body(handle=name, session=handles[name].session, follows=newest.id)
    # An answer is the result of the worker's call, and nothing may come between the two.
    return follow_up.with_body(is_answer=True, transcript=()) if newest.status == "asked" else follow_up


def _correct(
    state: State, assigner: JobState, worker: JobState, sent: Envelope, task: AssignmentBody, chart: Chart
) -> list[r.Record]:
    try:
        _check_reader(state, worker, chart)
    except (Busy, Conflict) as refusal:
        return [receipts.receipt(state, assigner, task.call, "not_run", f"Not sent: {refusal}")]
    correction = sent.model_copy(update={"body": CorrectionBody(text=task.task, redacted=task.redacted)})
    text = f"Sent. {worker.name} is still at work, and reads this before its next step."
    return [
        r.Posted(envelope=correction, job=worker.id),
        receipts.receipt(state, assigner, task.call, "ok", text, started=worker.id),
    ]


def tell(state: State, request: Tell, releases: Releases) -> Iterator[r.Record]:
    if request.id in state.handled:
        _check_repeat(state, request)
        return
    worker = _named(state, request.assignment)
    _check_reader(state, worker, releases.chart(state.tree_of(worker).release))
    envelope = Envelope(
        id=request.id,
        cause=worker.id,
        conversation=state.id,
        sender=USER,
        recipient=worker.agent,
        body=CorrectionBody(text=request.text, by=request.by),
    )
    yield r.Handled(request=request.id)
    yield r.Posted(envelope=envelope, job=worker.id)


def _check_repeat(state: State, request: Tell) -> None:
    told = state.events.at(state.corrections[request.id])
    if told.text != request.text or request.assignment not in (told.assignment, told.handle):
        raise Conflict(f"That is the id of another correction in conversation {state.id!r}. Choose another.")


def _named(state: State, name: str) -> JobState:
    """By an assignment's id, or by a handle. Several assigners may each have that handle."""
    named = [one for one in state.assignments.values() if name in (one.id, one.handle)]
    if not named:
        raise NotFound(f"Conversation {state.id!r} has no assignment {name!r}.")
    running = [job for one in named if (job := state.job(one.id))]
    if len(running) > 1:
        ids = ", ".join(job.id for job in running)
        raise Conflict(f"Several open assignments have the handle {name!r}. Name one by its id: {ids}.")
    if not running:
        raise Conflict(f"The assignment {name!r} has ended as {named[-1].status!r}, so it was told nothing.")
    return running[0]


def _check_reader(state: State, worker: JobState, chart: Chart) -> None:
    if worker.agent not in chart.with_model | chart.remotes or (worker.task and worker.task.tool_call):
        raise Conflict(f"{worker.name} is not run by a model, so it reads no message before it has ended.")
    if state.unread(worker) >= bounds.QUEUED_MESSAGES:
        raise Busy(f"{worker.name} already has {bounds.QUEUED_MESSAGES} messages that it has yet to read.")
