"""Records for the three transfers."""

from collections.abc import Iterator

from callboard.journal import records as r
from callboard.messages.cleaning import common_prefix, merge
from callboard.messages.entry_store import result_id
from callboard.messages.envelopes import CorrectionBody, Ending, Envelope, HandoffBody, ReturnBody
from callboard.messages.errors import FailureCode, Problem
from callboard.messages.transcript import Entry, Omitted
from callboard.supervisor.routing import compensation, note_filters, queueing
from callboard.supervisor.routing.job_tree import JobState
from callboard.supervisor.routing.state import State, edge_of

FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 60.0
_NOT_RETRIED = ("limit", "tenant_quota", "blocked", "diverged", "error", None)
_ENDINGS = {"done": "is done", "asked": "asks", "failed": "did not succeed", "cancelled": "was cancelled"}


def post(state: State, envelope: Envelope, sender: JobState | None) -> r.Posted:
    """A handoff or an assignment, less the part of its transcript that the journal already has."""
    keep = common_prefix(state.edges.get(edge_of(envelope), ()), envelope.transcript)
    shortened = envelope.with_body(transcript=envelope.transcript[keep:]) if keep else envelope
    return r.Posted(envelope=shortened, keep=keep, job=sender.id if sender else None)


def send_back(
    state: State,
    worker: JobState,
    outcome: Ending,
    text: str,
    code: FailureCode | None = None,
    *,
    with_note: bool = True,
    by: str | None = None,
    exact: str | None = None,
    omitted: Omitted | None = None,
    is_resumable: bool = False,
) -> Iterator[r.Record]:
    """End an assignment, and first those below it. A background one's outcome then comes as a note."""
    assert worker.assignment and worker.task
    is_resumable = is_resumable and bool(worker.task.task_id)  # Only a workflow asks for it again.
    yield from cancel_workers(state, worker, is_resumable=is_resumable)
    if worker.internal:
        yield from _end_internal(state, worker, outcome, text)
        return
    yield from compensation.cut_short(worker, is_resumable=is_resumable)
    if outcome in ("failed", "cancelled") and (worker.calls or not worker.task.tool_call):
        text += aftermath(state, worker, outcome)
    envelope = Envelope(
        id=f"{worker.id}.return",
        cause=worker.id,
        conversation=state.id,
        sender=worker.agent,
        recipient=worker.assignment.sender,
        body=ReturnBody(
            call=worker.task.call,
            outcome=outcome,
            text=text,
            code=code,
            by=by,
            exact=exact,
            omitted=omitted,
            handle=worker.handle,
        ),
    )
    tree = state.tree_of(worker)
    yield r.Posted(envelope=envelope, job=worker.id)
    if worker.task.background and with_note:
        reader = _supervising_worker(state, worker)
        is_for_assigner = bool(reader) or worker.assigner_session == state.control
        note = _outcome_note(state, worker, outcome, text, omitted, is_for_assigner)
        if reader:
            body = CorrectionBody(text=note.text, omitted=note.omitted, is_outcome=True)
            told = {"id": f"{worker.id}.outcome", "body": body}
            yield r.Posted(envelope=envelope.model_copy(update=told), job=reader.id)
            yield r.Withdrawn(turn=worker.id, reader=reader.agent)
        else:
            yield queueing.own_note(state, tree, worker.id, note, traceparent=tree.origin)
    elif worker.task.background:
        yield r.Withdrawn(turn=worker.id, by=by)


def _supervising_worker(state: State, work: JobState) -> JobState | None:
    """If one is still at work, the outcome is for it, as the member in control cannot use the handle."""
    if not (work.task and work.task.supervised_by == "model"):
        return None
    trees = (tree for tree in state.trees if tree.id != work.background)
    in_session = (job for tree in trees for job in tree.jobs.values() if job.session == work.assigner_session)
    return next(
        (job for job in in_session if job.assignment_id and not state.tree_of(job).is_queued(job)), None
    )


def aftermath(state: State, worker: JobState, outcome: Ending) -> str:
    """What its return says after the reason why it did not finish."""
    return _effects(worker) + _left_behind(state, worker, outcome)


def _left_behind(state: State, worker: JobState, outcome: Ending) -> str:
    if state.tree_of(worker).is_queued(worker):
        return ""
    said, text = state.session(worker.session).said, _unread(state, worker)
    if said and (outcome == "failed" or worker.handle):
        text += f" Its last text: {state.entries[said].text}"
    return text


def _unread(state: State, worker: JobState) -> str:
    if not (count := state.unread(worker)):
        return ""
    if worker.task and worker.task.session is not None:
        return f" Messages that it had yet to read, and will read with the next one: {count}."
    # Its session ends here, and nobody else has been told how its own workers ended.
    bodies = (envelope.body for envelope in state.session(worker.session).inbox)
    outcomes = (f" {body.text}" for body in bodies if isinstance(body, CorrectionBody) and body.is_outcome)
    return f" Messages that it did not get to read: {count}.{''.join(outcomes)}"


def _end_internal(state: State, job: JobState, outcome: str, text: str) -> Iterator[r.Record]:
    failure = text if outcome == "failed" else None
    if job.internal == "compensation":
        yield compensation.ending(job, failure, is_done=outcome == "done")
    elif outcome == "cancelled":
        yield r.InternalEnded(job=job.id)
    else:
        yield from note_filters.end(state, job, "" if failure else text, failure)


def _outcome_note(
    state: State, worker: JobState, outcome: str, text: str, omitted: Omitted | None, is_for_assigner: bool
) -> Entry:
    """It leaves out the task, since it may go to another member."""
    assert worker.task
    call, id = worker.task.tool_call, result_id(worker.task.call)
    result = state.entries[id] if call and id in state.entries else None
    what = f"call to {call.tool}" if call else f"assignment to {worker.agent}"
    # Another reader may have a worker of its own under that handle.
    assigner = state.assignments[worker.id].assigner
    handle = worker.handle if is_for_assigner else f"{assigner}'s {worker.handle}"
    name = f"{handle}, {worker.id}" if worker.handle else worker.id
    if outcome == "asked" and not is_for_assigner:
        text += f"\nOnly {assigner} can answer it."
    elif outcome == "asked" and worker.task.supervised_by == "model":
        text += f"\n{worker.handle} waits until you answer with message_worker."
    return Entry(
        id=f"{worker.id}.entry",
        role="note",
        author=worker.agent,
        text=f"The background {what} ({name}) {_ENDINGS[outcome]}: {text}",
        attachments=result.attachments if result else (),
        omitted=result.omitted if result and outcome == "done" else omitted,
    )


def fail_attempt(state: State, worker: JobState, problem: Problem) -> Iterator[r.Record]:
    """The worker goes on after a pause if it has retries left, and trying again can help."""
    assert worker.task
    if worker.attempt > (worker.task.retries or 0) or problem.code in _NOT_RETRIED:
        yield from send_back(state, worker, "failed", problem.message, problem.code)
    else:
        yield from cancel_workers(state, worker, is_resumable=True)
        pause = min(FIRST_PAUSE * 2 ** min(worker.attempt - 1, 16), _LONGEST_PAUSE)
        yield r.AttemptEnded(job=worker.id, problem=problem, pause=pause)


def _effects(worker: JobState) -> str:
    """Without this, the assigner would assign the task again, and repeat them."""
    ran = [*worker.ran, *((call.tool, "unknown") for call in worker.calls.values() if call.started)]
    known = ", ".join(dict.fromkeys(f"{tool} ({outcome})" for tool, outcome in ran if outcome != "unknown"))
    unknown = ", ".join(dict.fromkeys(tool for tool, outcome in ran if outcome == "unknown"))
    text = f" These calls had already run: {known}." if known else ""
    if unknown:
        text += f" The outcome of these calls is unknown, and they may have taken effect: {unknown}."
    return text


def cancel(
    state: State,
    worker: JobState,
    *,
    with_note: bool = True,
    by: str | None = None,
    is_resumable: bool = False,
) -> Iterator[r.Record]:
    text = "The assignment was cancelled before it finished."
    return send_back(state, worker, "cancelled", text, with_note=with_note, by=by, is_resumable=is_resumable)


def cancel_workers(state: State, assigner: JobState, *, is_resumable: bool = False) -> Iterator[r.Record]:
    """`is_resumable` says that a retry may go on with them."""
    for id in list(assigner.children.values()):
        yield from cancel(state, state.open_job(id), is_resumable=is_resumable)


def _what_it_ran(state: State, job: JobState) -> Entry | None:
    """Its own calls and results go with it, and its successor would repeat them. Only names are told."""
    results = (one for one in state.events if one.type == "tool_result" and one.agent == job.agent)
    ran = dict.fromkeys(f"{one.tool} ({one.outcome})" for one in results if one.outcome in ("ok", "unknown"))
    if not ran:
        return None
    text = f"{job.agent} has left the team. In this conversation it had run these calls: {', '.join(ran)}."
    return Entry(id=f"{job.id}.ran", role="note", author="callboard", text=text, position=state.position - 1)


def take_over(state: State, job: JobState, successor: str, input: str | None) -> Iterator[r.Record]:
    """Hand off for an agent that has left the team. The successor gets what it was sent, and no more."""
    yield from cancel_workers(state, job)
    session = state.sessions[job.session]
    ids = session.held.union(*(envelope.transcript for envelope in session.inbox)) - session.barred
    transcript: list[Entry] = []
    for id in sorted(ids):  # One by one, since it may have had a message in several forms.
        transcript = merge(transcript, [state.entries[id]])
    if note := _what_it_ran(state, job):
        yield r.Stored(entries=(note,))
        transcript = merge(transcript, [note])
    known = state.sessions.get(successor)
    is_kept_apart = known and known.files.space != session.files.space  # As by a filter, which must hold.
    envelope = Envelope(
        id=f"{job.id}.takeover",
        cause=job.id,
        conversation=state.id,
        sender=job.agent,
        recipient=successor,
        body=HandoffBody(
            transcript=tuple(entry.id for entry in transcript),
            input=input,
            files="none" if is_kept_apart else None,
        ),
    )
    yield post(state, envelope, job)
