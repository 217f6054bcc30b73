"""`apply(state, record)`: the only code that changes a conversation, live and in recovery alike.

It reads no clock, team or limit. It changes the state in place, because a copy at every step would
make a long conversation quadratic.
"""

import operator
from collections.abc import Iterable, Sequence
from typing import assert_never

from callboard.journal import records as r
from callboard.messages.blobs import references_in
from callboard.messages.entry_store import Splices
from callboard.messages.envelopes import (
    AlarmBody,
    AssignmentBody,
    CorrectionBody,
    HandoffBody,
    MergeBody,
    MessageBody,
    ReceiptBody,
    ResolutionBody,
    ReturnBody,
    VerdictBody,
)
from callboard.messages.events import EventType
from callboard.messages.steps import (
    Answered,
    Asked,
    Called,
    Deferred,
    Dropped,
    MadeRoom,
    Progress,
    Queried,
    Report,
    Said,
    Scheduled,
    Screened,
    Slept,
    Started,
    Warned,
)
from callboard.messages.transcript import Entry
from callboard.messages.usage import Usage
from callboard.supervisor.routing import answers, arrivals, internal_jobs, jobs
from callboard.supervisor.routing.job_tree import JobState, JobTree, OpenCall, team_allowances
from callboard.supervisor.routing.state import State, edge_of


def replay(conversation: str, records: Iterable[r.Record]) -> State:
    state = State(conversation)
    for record in records:
        apply(state, record)
    return state


def apply(state: State, record: r.Record) -> None:
    match record:
        case r.Clock():
            _advance(state, record)
        case r.Saved():
            _save(state, state.open_job(record.job), record.progress)
        case r.Permitted():
            jobs.permit(state, state.open_job(record.job))
        case r.Dispatched():
            job = state.open_job(record.job)
            state.tree_of(job).hold(job, record.holder)
            job.epoch, job.stepped, job.moved_at = job.epoch + 1, False, state.now
        case r.Posted():
            _post(state, record)
        case r.Opened():
            assert state.control
            state.current.add(job := JobState(record.job, state.control, state.now, session=state.control))
            job.allowances = team_allowances(state.current.cause)
            state.current.make_ready(job)
        case r.Stored():
            _store(state, record.entries, record.splices)
            state.transcript_ids += [entry.id for entry in record.entries if record.imported]
        case r.Queued():
            arrivals.accept(state, record)
        case r.FellDue():
            arrivals.fall_due(state, record.turn)
        case r.Fired():
            arrivals.fire(state, record)
        case r.Joined():
            arrivals.join(state, record.turn)
        case r.Began():
            arrivals.begin(state, record.agent)
        case r.Reopened():
            state.turns[record.turn] = len(state.events)
            state.retries.add(record.turn)
            state.turn = JobTree(
                record.turn, state.now, record.origin, cause=record.turn, release=state.release
            )
            state.turn.is_from_timer, state.turn.takeover = bool(record.gives_way), state.cut_takeover
            arrivals.open_turn(state, record.batch)
            state.tell("retry", None)
        case r.Admitted():
            job = state.open_job(record.job)
            state.tree_of(job).leave_queue(job)
            jobs.start_assignment(state, job)
        case r.AttemptEnded():
            jobs.end_attempt(state, state.open_job(record.job), record)
        case r.AttemptBegan():
            jobs.begin_attempt(state, state.open_job(record.job))
        case r.Ended():
            arrivals.end(state, record)
        case r.Parked():
            _park(state, state.open_job(record.job), record.calls)
        case r.Continued():
            job = state.open_job(record.job)
            state.tree_of(job).let_go(job)
            state.tree_of(job).make_ready(job)
        case r.Charged():
            jobs.charge(state, state.open_job(record.job), record.usage)
        case r.Stalled():
            job = state.open_job(record.job)
            state.tree_of(job).stall(job, record.is_waiting)
            job.moved_at = state.now
        case r.BatchSpent():
            state.is_batch_spent = True
        case r.Paused():
            arrivals.pause(state)
        case r.Lost():
            job = state.open_job(record.job)
            state.tree_of(job).let_go(job)
            state.tree_of(job).make_ready(job)
            job.crashes += record.crashed
            state.session(job.session).interrupted = True
        case r.Withdrawn():
            arrivals.withdraw(state, record)
        case r.Closed():
            state.closed = True
            state.tell("closed", None, next(reversed(state.turns), ""), by=record.by)
        case r.Owned():
            state.owner, state.tenant = record.owner, record.tenant
        case r.Released(tree=None):
            state.release = record.release
        case r.Released():
            next(tree for tree in state.trees if tree.id == record.tree).release = record.release
        case r.Handled():
            state.handled.add(record.request)
        case r.DataSet():
            state.data |= record.data
            for key in record.erased or ():
                state.data.pop(key, None)
        case r.ContentsUploaded():
            state.files.uploaded(record, state.now)
        case r.FilesWritten():
            state.files.write(record, state.now)
        case r.ContentsRemoved():
            state.files.remove(record.digests)
        case r.CutShort():
            internal_jobs.cut_short(state, state.open_job(record.job), record.is_resumable)
        case r.CompensationBegan():
            internal_jobs.begin_compensation(state, record)
        case r.FilteringBegan():
            internal_jobs.begin_filtering(state, record)
        case r.InternalEnded():
            internal_jobs.end(state, state.open_job(record.job), record)
        case r.NotePassed():
            internal_jobs.pass_note(state, record)
        case r.Forked():
            state.cut_runs.clear()  # The original makes up for them.
            state.files.after_fork()
            arrivals.leave_behind(state)
            state.closing, state.created = False, state.now
            state.usage = Usage() if record.resets_usage else state.usage
            state.usage_by_agent = {} if record.resets_usage else state.usage_by_agent
            for session in state.sessions.values():
                session.interrupted = True
        case _:
            assert_never(record)


def _advance(state: State, clock: r.Clock) -> None:
    for tree in state.trees if clock.counted else ():
        if tree.is_timed:
            tree.seconds += clock.at - state.now
        if tree.is_active:
            tree.elapsed += clock.at - state.now
        if tree.ready:
            tree.ms = (tree.ms[0] + round(1_000 * (clock.at - state.now)), *tree.ms[1:])
    state.created, state.now = state.created or clock.at, clock.at


def _store(state: State, entries: Sequence[Entry], splices: Splices | None = None) -> None:
    state.entries.add(entries, splices)
    for entry in entries:
        state.blobs.update(references_in(entry))
        state.position = max(state.position, entry.position)


def _post(state: State, record: r.Posted) -> None:
    envelope, body = record.envelope, record.envelope.body
    if isinstance(body, HandoffBody | AssignmentBody):
        if record.keep:
            envelope = envelope.with_body(
                transcript=state.edges[edge_of(envelope)][: record.keep] + body.transcript
            )
        state.edges[edge_of(envelope)] = envelope.transcript
    match body:
        case MessageBody():
            state.control = state.control or envelope.recipient
            state.session(envelope.recipient).inbox.append(envelope)
        case HandoffBody():
            sender = state.job(record.job or "")
            state.tell("handoff", sender, target=envelope.recipient, envelope=envelope.id, text=body.input)
            if sender:
                jobs.drop(state, sender)
            state.control = envelope.recipient
            state.left_by[envelope.sender] = (envelope.recipient, body.filter is not None)
            turn = state.current
            turn.handoffs += not turn.takeover
            turn.is_handed_back = bool(turn.takeover and turn.takeover.person == envelope.sender)
            if turn.is_handed_back:
                turn.takeover = None
            grant = body.files or ("none" if body.filter else "write")
            had = state.session(envelope.sender).files
            access = state.files.hand_off(envelope.sender, had, envelope.recipient, grant)
            state.session(envelope.recipient).files = access
            state.session(envelope.recipient).inbox.append(envelope)
        case AssignmentBody():
            jobs.assign(state, state.open_job(record.job), envelope, body)
        case CorrectionBody():
            jobs.correct(state, state.open_job(record.job), envelope, body)
        case ReturnBody():
            jobs.end_assignment(state, state.open_job(record.job), envelope, body)
        case AlarmBody() | MergeBody() | VerdictBody() | ResolutionBody() | ReceiptBody():
            answers.deliver(state, answers.addressee(state, envelope, record.job), envelope)
        case _:
            assert_never(body)


def _park(state: State, job: JobState, calls: Sequence[str]) -> None:
    """Answers may have come while the job was still with its replica."""
    bodies = [envelope.body for envelope in state.session(job.session).inbox]
    job.awaited = set(calls) - {body.call for body in bodies if isinstance(body, ReturnBody)}
    state.tree_of(job).let_go(job)
    if not calls:  # A workflow may run for weeks, and must not add up crashes that it has got past.
        job.crashes, job.has_open_run = 0, True
    has_news = not job.awaited or any(
        isinstance(body, VerdictBody | ResolutionBody | ReceiptBody | MergeBody) for body in bodies
    )
    if has_news and bodies:
        state.tree_of(job).make_ready(job)


def _save(state: State, job: JobState, progress: Progress) -> None:
    session = state.session(job.session)
    session.log.append(progress.log)
    for envelope in session.inbox[: progress.taken]:
        session.held.update(envelope.transcript)
    del session.inbox[: progress.taken]
    session.held.update(progress.made)
    session.barred.update(progress.barred or ())
    session.results.update(progress.results or ())
    session.interrupted, job.stepped, job.has_open_run = False, True, bool(progress.has_open_run)
    state.cut_runs.pop(job.session, None)  # A retry goes on with it.
    state.position = max(state.position, progress.position)
    state.data |= progress.data or {}
    for key in progress.erased or ():
        state.data.pop(key, None)
    state.closing |= progress.close
    job.moved_at = state.now
    if progress.ms:
        state.tree_of(job).ms = tuple(map(operator.add, state.tree_of(job).ms, progress.ms))
    if progress.usage:
        jobs.charge(state, job, progress.usage)
    for number, report in enumerate(progress.reports):
        _report(state, job, report, None if number else progress.usage)


def _report(state: State, job: JobState, report: Report, usage: Usage | None) -> None:
    match report:
        case Said():
            entry = state.entries[report.entry]
            state.transcript_ids += () if job.assignment or report.is_progress else (entry.id,)
            if job.assignment:
                state.session(job.session).said = entry.id
            outcome = "progress" if report.is_progress else None
            state.tell("message", job, text=entry.text, entry=entry, usage=usage, outcome=outcome)
        case Called():
            job.calls[report.call] = OpenCall(report.tool, report.is_private)
            state.tell(
                "tool_call",
                job,
                call=report.call,
                tool=report.tool,
                arguments=report.arguments,
                exact_arguments=report.exact_arguments,
                is_private=report.is_private,
                usage=usage,
            )
        case Started():
            jobs.note_action(state, job)
            job.calls[report.call].started, job.calls[report.call].started_at = True, state.now
            job.calls[report.call].is_deferring = bool(report.is_deferred)
        case Answered():
            call = job.calls.pop(report.call)
            answers.lapse(state, job, report.call)
            jobs.note_run(state, job, call, report.outcome)
            result = state.entries[report.entry] if report.entry else None
            state.tell_result(
                job,
                report.call,
                call,
                outcome=report.outcome,
                text=result.text if result else report.text,
                omitted=result.omitted.characters if result and result.omitted else None,
                seconds=None if report.ms is None else report.ms / 1_000,
            )
        case Slept():
            state.tree_of(job).add_timer(report.call, state.now + report.seconds, job)
        case Dropped():
            state.tree_of(job).remove_timer(report.call)
        case Asked():
            answers.open_wait(state, job, report.approval, report.expires)
        case Deferred():
            if report.shown is not None:
                session = state.session(job.session)
                session.shown = session.shown[: report.keep] + report.shown
            answers.open_wait(state, job, report.pending, report.expires)
        case Scheduled() | Queried():
            pass  # The records that follow say what came of it.
        case Screened():
            pass  # Only a question about that delivery reads it.
        case Warned() | MadeRoom():
            type: EventType = "warning" if isinstance(report, Warned) else "compaction"
            state.tell(type, job, outcome=report.outcome, text=report.text, usage=usage)
        case _:
            assert_never(report)
