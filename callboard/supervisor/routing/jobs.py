"""The part of `apply` that starts, charges and ends jobs, and keeps the list of assignments."""

from typing import Any

from callboard.journal.records import AttemptEnded
from callboard.messages.envelopes import AssignmentBody, CorrectionBody, Envelope, Outcome, ReturnBody
from callboard.messages.events import Assignment
from callboard.messages.files.values import Access
from callboard.messages.usage import Usage, rounded
from callboard.supervisor.routing import answers
from callboard.supervisor.routing.file_state import granted
from callboard.supervisor.routing.job_tree import UNITS, Allowance, Ids, JobState, JobTree, OpenCall, Unit
from callboard.supervisor.routing.state import Handle, SessionState, State

_RECENT_TOOLS = 5


def assign(state: State, assigner: JobState, envelope: Envelope, task: AssignmentBody) -> None:
    tree, session = state.tree_of(assigner), task.task_id or envelope.id
    if task.session is not None:
        session = f"{assigner.session} {envelope.recipient!r} {task.session!r}"
        state.session(assigner.session).named[session] = None
        if task.handle:
            handle = Handle(envelope.recipient, task.session, session, envelope.id)
            state.session(assigner.session).handles[task.handle] = handle
    worker = JobState(
        envelope.id, envelope.recipient, state.now, session, envelope, assigner.id, assigner.background
    )
    worker.assigner_session = assigner.session
    worker.early_corrections = state.session(assigner.session).undelivered.pop(task.task_id or "", [])
    set_clock(worker, task.limits.seconds if task.limits else None)
    worker.allowances = _allowances(assigner, worker.id, task)
    turn, call = tree.started_in or tree.id, task.tool_call
    tool = call.tool if call else None
    if task.background:
        state.unprompted += bool(assigner.background)
        state.notes.add(worker.id)
        worker.parent, worker.background = None, worker.id
        note_action(state, assigner)
        tree = state.background[worker.id] = JobTree(
            worker.id, state.now, tree.origin, turn, tree.cause, state.member_of(tree), release=tree.release
        )
    tree.add(worker, queued=bool(task.task_id))
    state.assignments[worker.id] = Assignment(
        id=worker.id,
        parent=assigner.assignment_id,
        assigner=assigner.agent,
        worker=worker.agent,
        task=task.task,
        status="queued",
        turn=turn,
        background=bool(task.background),
        tool=tool,
        handle=task.handle,
        follows=task.follows,
    )
    details = {"outcome": "background", "tool": tool, "call": task.call} if task.background else {}
    details |= {"handle": task.handle, "follows": task.follows}
    state.tell(
        "assignment", assigner, None, target=worker.agent, envelope=envelope.id, text=task.task, **details
    )
    if not task.task_id:
        start_assignment(state, worker)
    if call:
        worker.calls[task.call] = assigner.calls.pop(task.call)
    if call and call.approval:  # No replica is needed until that is decided.
        tree.stop(worker)
        answers.open_wait(state, worker, call.approval, call.expires)


def _allowances(assigner: JobState, id: str, task: AssignmentBody) -> tuple[Allowance, ...]:
    """Background work with a limit of its own is bound by that alone."""
    own = {unit: limit for unit in UNITS if (limit := getattr(task.limits, unit, None))}
    inherited = (one for one in assigner.allowances if not (task.background and one.unit in own))
    return (*inherited, *(Allowance(unit, id, limit) for unit, limit in own.items()))


def note_action(state: State, job: JobState) -> None:
    if not job.background and state.control:
        state.acted.add(state.control)


def start_assignment(state: State, worker: JobState) -> None:
    assert worker.assignment
    if session := state.sessions.get(worker.session):
        session.inbox.append(worker.assignment)
    else:
        opening = worker.assignment.transcript
        session = state.sessions[worker.session] = SessionState(opening=opening, held=set(opening))
        # A follow-up must find the first task there, should that be cancelled before it is taken.
        session.inbox += [worker.assignment] if worker.handle else []
    session.files = _files_of(state, worker)
    session.inbox += worker.early_corrections
    session.busy, session.said, worker.began, worker.early_corrections = True, None, state.now, []
    _unfinished(state, worker).pop(worker.session, None)
    state.tree_of(worker).make_ready(worker)
    _update(state, worker, status="running", attempts=1, started_at=state.now)


def _files_of(state: State, worker: JobState) -> Access:
    assert worker.task
    grant = worker.task.files or ("none" if worker.task.filter else "read")
    assigner = state.session(worker.assigner_session or "")
    return granted(assigner.files, grant, Access(space=worker.session, member=worker.agent))


def correct(state: State, worker: JobState, envelope: Envelope, body: CorrectionBody) -> None:
    is_queued = state.tree_of(worker).is_queued(worker)
    (worker.early_corrections if is_queued else state.session(worker.session).inbox).append(envelope)
    details = {"envelope": envelope.id, "handle": worker.handle, "sender": envelope.sender, "by": body.by}
    state.tell("correction", worker, text=body.text, target=worker.agent, **details)
    state.corrections[envelope.id] = len(state.events)


def end_assignment(state: State, worker: JobState, envelope: Envelope, back: ReturnBody) -> None:
    tree, task = state.tree_of(worker), worker.task
    assert task
    has_started = not tree.is_queued(worker)
    drop(state, worker)
    if has_started:
        session = state.sessions[worker.session]
        session.busy = False
        session.interrupted |= back.outcome in ("failed", "cancelled")
        if task.session is None and task.task_id and back.outcome != "done":
            _unfinished(state, worker)[worker.session] = None
        elif task.session is None or session.is_orphan:
            forget(state, worker.session)
    if worker.parent:
        assigner = tree.jobs[worker.parent]
        if worker.early_corrections and task.task_id:
            state.session(assigner.session).undelivered[task.task_id] = worker.early_corrections
        state.session(assigner.session).inbox.append(envelope)
        state.resume(tree)  # A cancelled assignment may have been all that the turn waited for.
        assigner.awaited.discard(back.call)
        if not assigner.awaited:
            tree.make_ready(assigner)
    else:
        end_work(state, tree)
    _update(state, worker, status=back.outcome, ended_at=state.now, result=back.text, code=back.code)
    omitted = back.omitted.characters if back.omitted else None
    state.tell(
        "return",
        worker,
        target=envelope.recipient,
        outcome=back.outcome,
        text=back.text,
        envelope=envelope.id,
        by=back.by,
        omitted=omitted,
        handle=task.handle,
    )
    if worker.parent and (call := assigner.calls.pop(back.call, None)):  # A follow-up is a tool's call.
        outcome = "ok" if back.outcome in ("done", "asked") else "error"
        state.tell_result(assigner, back.call, call, outcome=outcome, text=back.text, omitted=omitted)


def end_work(state: State, work: JobTree) -> None:
    del state.background[work.id]
    forget_all(state, work.unfinished)
    state.usage = sum(work.usage.values(), state.usage)


def end_attempt(state: State, worker: JobState, record: AttemptEnded) -> None:
    _close_calls(state, worker)
    state.tree_of(worker).stop(worker)
    state.tree_of(worker).add_timer(worker.id, state.now + record.pause, worker)
    state.sessions[worker.session].interrupted = True
    beyond = worker.seconds_beyond
    set_clock(worker, None if beyond is None else beyond + max(worker.seconds_left or 0, 0))
    state.tell("retry", worker, error=record.problem, text=record.problem.message)


def begin_attempt(state: State, worker: JobState) -> None:
    state.tree_of(worker).remove_timer(worker.id)
    state.tree_of(worker).make_ready(worker)
    worker.attempt += 1
    _update(state, worker, attempts=worker.attempt)


def set_clock(worker: JobState, limit: float | None) -> None:
    """For one attempt. `limit` is what is left of the assignment's own `Limits.seconds`."""
    bounds = [bound for bound in (worker.task.timeout if worker.task else None, limit) if bound is not None]
    worker.seconds_left = min(bounds, default=None)
    worker.seconds_beyond = None if limit is None else limit - min(bounds)


def _update(state: State, worker: JobState, **changes: Any) -> None:
    state.assignments[worker.id] = state.assignments[worker.id].model_copy(update=changes)


def _unfinished(state: State, worker: JobState) -> Ids:
    return state.tree_of(worker).unfinished if worker.background else state.unfinished


def forget_all(state: State, sessions: Ids) -> None:
    for session in sessions:
        forget(state, session)
    sessions.clear()


def forget(state: State, key: str) -> None:
    if key in state.cut_runs or any(
        work.root.session == key for work in state.background.values() if work.jobs
    ):
        state.sessions[key].is_orphan = True
    elif session := state.sessions.pop(key, None):
        for named in session.named:
            forget(state, named)
        space = session.files.space
        # A member's own files last, and a worker's for as long as any session works on them.
        is_workers = state.files.trees and space != session.files.member
        if is_workers and not any(other.files.space == space for other in state.sessions.values()):
            state.files.drop_space(space)


def permit(state: State, job: JobState) -> None:
    tree, job.permit = state.tree_of(job), True
    tree.permits += 1
    for above in tree.lineage(job):
        above.permits += 1


def charge(state: State, job: JobState, usage: Usage) -> None:
    tree, job.permit = state.tree_of(job), job.permit and not usage.model_calls
    for allowance in job.allowances:
        state.spent[allowance.key] = rounded(
            state.spent.get(allowance.key, 0) + amount_of(usage, allowance.unit)
        )
    for totals in (tree.usage, state.usage_by_agent):
        before = totals.get(job.agent)
        totals[job.agent] = before + usage if before else usage
    for above in tree.lineage(job):
        if above.assignment_id:
            _update(state, above, usage=state.assignments[above.id].usage + usage)


def amount_of(usage: Usage, unit: Unit) -> float:
    return usage.total_tokens if unit == "tokens" else usage.cost or 0


def note_run(state: State, job: JobState, call: OpenCall, outcome: Outcome) -> None:
    if not (call.started and job.task):
        return
    if job.handle:
        session = state.session(job.session)
        session.recent_tools = (*session.recent_tools, f"{call.tool} ({outcome})")[-_RECENT_TOOLS:]
    for above in state.tree_of(job).lineage(job):
        if above.assignment:
            above.ran.append((call.tool, outcome))
    if job.task.tool_call and outcome == "unknown":
        state.unknown_calls[job.task.tool_call.key] = None
    elif job.task.tool_call and outcome == "ok":
        state.unknown_calls.pop(job.task.tool_call.key, None)


def _close_calls(state: State, job: JobState) -> None:
    answers.lapse(state, job)
    for id, call in job.calls.items():
        note_run(state, job, call, "unknown")
        state.tell_result(job, id, call, outcome="unknown" if call.started else "not_run")
    job.calls = {}


def drop(state: State, job: JobState) -> None:
    """End a job, and account for whatever it left open."""
    _close_calls(state, job)
    state.tree_of(job).remove(job)
