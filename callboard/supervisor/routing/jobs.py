"""The part of `apply` that starts, charges and ends jobs, and keeps the list of assignments."""

from typing import Any

from callboard.messages.envelopes import AssignmentBody, Envelope, ReturnBody
from callboard.messages.events import Assignment
from callboard.messages.steps import Outcome
from callboard.messages.usage import Usage
from callboard.supervisor.journal.records import AttemptEnded
from callboard.supervisor.routing.state import Decided, SessionState, State
from callboard.supervisor.routing.turn_state import JobState, OpenCall


def assign(state: State, assigner: JobState, envelope: Envelope, task: AssignmentBody) -> None:
    session = task.task_id or envelope.id
    if task.session is not None:
        session = f"{assigner.session} {envelope.recipient!r} {task.session!r}"
        state.session(assigner.session).named[session] = None
    worker = JobState(envelope.id, envelope.recipient, state.now, session, envelope, assigner.id)
    _set_clock(worker, task.limits.seconds if task.limits else None)
    state.current.add(worker, queued=bool(task.task_id))
    state.assignments[worker.id] = Assignment(
        id=worker.id,
        parent=assigner.assignment_id,
        assigner=assigner.agent,
        worker=worker.agent,
        task=task.task,
        status="queued",
        turn=state.current.id,
    )
    state.tell("assignment", assigner, target=worker.agent, envelope=envelope.id, text=task.task)
    if not task.task_id:
        start_assignment(state, worker)


def start_assignment(state: State, worker: JobState) -> None:
    assert worker.assignment
    if session := state.sessions.get(worker.session):
        session.inbox.append(worker.assignment)
    else:
        opening = worker.assignment.transcript
        session = state.sessions[worker.session] = SessionState(opening=opening, held=set(opening))
    session.busy, worker.began = True, state.now
    state.unfinished.pop(worker.session, None)
    state.current.make_ready(worker)
    _update(state, worker, status="running", attempts=1, started_at=state.now)


def end_assignment(state: State, worker: JobState, envelope: Envelope, back: ReturnBody) -> None:
    turn, task = state.current, worker.task
    assert worker.parent and task
    assigner, has_started = turn.jobs[worker.parent], not turn.is_queued(worker)
    drop(state, worker)
    if has_started:
        session = state.sessions[worker.session]
        session.busy, session.interrupted = False, session.interrupted or back.outcome != "done"
        if task.session is None and task.task_id and back.outcome != "done":
            state.unfinished[worker.session] = None
        elif task.session is None:
            _forget(state, worker.session)
    state.session(assigner.session).inbox.append(envelope)
    state.resume()  # A cancelled assignment may have been all that the turn waited for.
    assigner.awaited.discard(back.call)
    if not assigner.awaited:
        turn.make_ready(assigner)
    _update(state, worker, status=back.outcome, ended_at=state.now, result=back.text)
    state.tell(
        "return", worker, target=assigner.agent, outcome=back.outcome, text=back.text, envelope=envelope.id
    )


def end_attempt(state: State, worker: JobState, record: AttemptEnded) -> None:
    _close_calls(state, worker)
    state.current.stop(worker)
    state.current.add_timer(worker.id, state.now + record.pause, worker)
    state.sessions[worker.session].interrupted = True
    beyond = worker.seconds_beyond
    _set_clock(worker, None if beyond is None else beyond + max(worker.seconds_left or 0, 0))
    state.tell("retry", worker, error=record.problem, text=record.problem.message)


def begin_attempt(state: State, worker: JobState) -> None:
    state.current.remove_timer(worker.id)
    state.current.make_ready(worker)
    worker.attempt += 1
    _update(state, worker, attempts=worker.attempt)


def _set_clock(worker: JobState, limit: float | None) -> None:
    """For one attempt. `limit` is what is left of the assignment's own `Limits.seconds`."""
    bounds = [bound for bound in (worker.task.timeout if worker.task else None, limit) if bound is not None]
    worker.seconds_left = min(bounds, default=None)
    worker.seconds_beyond = None if limit is None else limit - min(bounds)


def _update(state: State, worker: JobState, **changes: Any) -> None:
    state.assignments[worker.id] = state.assignments[worker.id].model_copy(update=changes)


def forget_unfinished(state: State) -> None:
    for session in state.unfinished:
        _forget(state, session)
    state.unfinished = {}


def _forget(state: State, key: str) -> None:
    if session := state.sessions.pop(key, None):
        for named in session.named:
            _forget(state, named)


def permit(state: State, job: JobState) -> None:
    job.permit = True
    state.current.permits += 1
    for above in state.current.lineage(job):
        above.permits += 1


def charge(state: State, job: JobState, usage: Usage) -> None:
    job.permit = False
    before = state.current.usage.get(job.agent)
    state.current.usage[job.agent] = before + usage if before else usage
    for above in state.current.lineage(job):
        if above.assignment:
            _update(state, above, usage=state.assignments[above.id].usage + usage)


def note_run(state: State, job: JobState, call: OpenCall, outcome: Outcome) -> None:
    for above in state.current.lineage(job):
        if call.started and above.assignment:
            above.ran.append((call.tool, outcome))


def lapse_approvals(state: State, job: JobState, call: str | None = None) -> None:
    turn = state.current
    for approval, asker in list(turn.approvals.values()):
        if asker == job.id and call in (None, approval.call):
            del turn.approvals[approval.id]
            state.decided[approval.id] = Decided(turn.id, "lapsed")
            state.tell("decision", job, approval=approval, outcome="lapsed")


def _close_calls(state: State, job: JobState) -> None:
    lapse_approvals(state, job)
    for id, call in job.calls.items():
        note_run(state, job, call, "unknown")
        state.tell(
            "tool_result", job, call=id, tool=call.tool, outcome="unknown" if call.started else "not_run"
        )
    job.calls = {}


def drop(state: State, job: JobState) -> None:
    """End a job, and account for whatever it left open."""
    _close_calls(state, job)
    state.current.remove(job)
