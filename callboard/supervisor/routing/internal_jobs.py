"""The part of `apply` for the jobs that Callboard starts by itself: compensations, and filters on notes.

Each is a job tree of its own, as background work is, but is no assignment and has no outcome to tell.
"""

from callboard.journal import records as r
from callboard.messages.envelopes import LAST_JOB, AssignmentBody, Envelope
from callboard.supervisor.routing import jobs
from callboard.supervisor.routing.job_tree import JobState, JobTree, team_allowances
from callboard.supervisor.routing.state import CutRun, SessionState, State


def cut_short(state: State, job: JobState, is_resumable: bool) -> None:
    depth = len(list(state.tree_of(job).lineage(job)))
    _leave_open(state, job, depth, is_resumable=is_resumable)


def _leave_open(
    state: State, job: JobState, depth: int, *, is_resumable: bool = False, is_put_off: bool = False
) -> None:
    tree = state.tree_of(job)
    state.cut_runs[job.session] = CutRun(
        agent=job.agent,
        depth=depth,
        is_resumable=is_resumable,
        is_put_off=is_put_off,
        work=job.background,
        turn=tree.started_in or tree.id,
        origin=tree.origin,
        cause=tree.cause,
        release=tree.release,
        member=state.member_of(tree),
    )


def begin_compensation(state: State, record: r.CompensationBegan) -> None:
    run = state.cut_runs.pop(record.session)
    if run.is_resumable and not (run.work or state.closed):
        state.last_turn = ""  # Even if the next message is withdrawn, no retry can go on from here.
    tree = JobTree(record.job, state.now, run.origin, run.turn, run.cause, run.member, release=run.release)
    tree.depth, tree.ends_at = run.depth, state.now + record.limits.seconds
    task = AssignmentBody(
        transcript=(),
        call=record.job,
        task=LAST_JOB if state.is_over(record.session) else "",
        limits=record.limits,
        internal="compensation",
    )
    _begin(state, tree, run.agent, record.session, task)


def begin_filtering(state: State, record: r.FilteringBegan) -> None:
    note = next(queued for queued in state.queue if queued.turn == record.turn)
    state.entries.add([note.entry])
    release = state.turn.release if state.turn else state.release  # That of whoever is to read it.
    tree = JobTree(record.job, state.now, note.traceparent or note.entry.id, record.turn, release=release)
    task = AssignmentBody(
        transcript=(note.entry.id,),
        call=record.job,
        task=record.target,
        limits=record.limits,
        internal="filter",
    )
    state.sessions[record.job] = SessionState(opening=task.transcript, held={note.entry.id}, is_orphan=True)
    _begin(state, tree, record.agent, record.job, task)


def _begin(state: State, tree: JobTree, agent: str, session: str, task: AssignmentBody) -> None:
    envelope = Envelope(
        id=tree.id,
        cause=tree.started_in or "",
        conversation=state.id,
        sender=agent,
        recipient=agent,
        body=task,
    )
    job = JobState(tree.id, agent, state.now, session, envelope, background=tree.id)
    job.allowances = team_allowances(tree.cause)
    jobs.set_clock(job, task.limits.seconds if task.limits else None)
    state.internal_jobs += 1
    state.background[tree.id] = tree
    tree.add(job)
    tree.make_ready(job)


def end(state: State, job: JobState, record: r.InternalEnded) -> None:
    if record.warning:
        state.tell("warning", job, outcome="compensation", text=record.warning)
    if job.internal == "compensation":
        state.cleaned_up[job.id] = state.tree_of(job).started_in or ""
    if record.is_put_off:
        _leave_open(state, job, state.tree_of(job).depth, is_put_off=True)
    jobs.drop(state, job)
    jobs.end_work(state, state.background[job.id])
    session = state.sessions[job.session]
    session.interrupted = True
    if session.is_orphan:
        jobs.forget(state, job.session)


def pass_note(state: State, record: r.NotePassed) -> None:
    passed = {"entry": state.entries[record.entry], "holder": record.holder}
    state.queue = [one.model_copy(update=passed) if one.turn == record.turn else one for one in state.queue]
