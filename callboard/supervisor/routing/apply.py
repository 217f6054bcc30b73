"""`apply(state, record)`: the only code that changes a conversation, live and in recovery alike.

It reads no clock, team or limit. It changes the state in place, because a copy at every step would
make a long conversation quadratic.
"""

from collections.abc import Iterable, Sequence
from typing import Any, assert_never

from callboard.messages.blobs import references_in
from callboard.messages.entry_store import Splices
from callboard.messages.envelopes import (
    AlarmBody,
    AssignmentBody,
    Envelope,
    HandoffBody,
    MessageBody,
    ReturnBody,
    VerdictBody,
)
from callboard.messages.errors import Problem
from callboard.messages.events import Reply
from callboard.messages.steps import (
    Answered,
    Asked,
    Called,
    Dropped,
    Progress,
    Report,
    Said,
    Slept,
    Started,
    Warned,
)
from callboard.messages.transcript import Entry
from callboard.messages.usage import Usage
from callboard.supervisor.journal import records as r
from callboard.supervisor.routing import jobs
from callboard.supervisor.routing.state import Decided, State, edge_of
from callboard.supervisor.routing.turn_state import JobState, OpenCall, TurnState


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
            _save(state, state.current.jobs[record.job], record.progress)
        case r.Permitted():
            jobs.permit(state, state.current.jobs[record.job])
        case r.Dispatched():
            job = state.current.jobs[record.job]
            state.current.hold(job, record.holder)
            job.epoch, job.stepped = job.epoch + 1, False
        case r.Posted():
            _post(state, record)
        case r.Opened():
            assert state.control
            state.current.add(JobState(record.job, state.control, state.now, session=state.control))
        case r.Stored():
            _store(state, record.entries, record.splices)
            state.transcript_ids += [entry.id for entry in record.entries if record.imported]
        case r.Queued():
            state.queue.append(record)
            state.blobs.update(references_in(record.entry))
            state.turns[record.turn] = len(state.events)
        case r.Began():
            _begin(state, record.agent)
        case r.Reopened():
            state.turns[record.turn] = len(state.events)
            state.turn = TurnState(record.turn, state.now, record.origin)
            state.tell("retry", None)
        case r.Admitted():
            state.current.leave_queue(state.current.jobs[record.job])
            jobs.start_assignment(state, state.current.jobs[record.job])
        case r.AttemptEnded():
            jobs.end_attempt(state, state.current.jobs[record.job], record)
        case r.AttemptBegan():
            jobs.begin_attempt(state, state.current.jobs[record.job])
        case r.Ended():
            _end(state, record)
        case r.Parked():
            _park(state, state.current.jobs[record.job], record.calls)
        case r.Charged():
            jobs.charge(state, state.current.jobs[record.job], record.usage)
        case r.Paused():
            _pause(state)
        case r.Lost():
            job = state.current.jobs[record.job]
            state.current.release(job)
            state.current.make_ready(job)
            job.crashes += record.crashed
            state.session(job.session).interrupted = True
        case r.Withdrawn():
            state.queue = [queued for queued in state.queue if queued.turn != record.turn]
            reply = Reply(id=record.turn, status="cancelled", agent=state.control or "")
            _conclude(state, reply, record.problem)
        case r.Closed():
            state.closed = True
            state.tell("closed", None, turn=next(reversed(state.turns), ""))
        case r.Handled():
            state.handled.add(record.request)
        case r.DataSet():
            state.data |= record.data
        case r.Forked():
            for queued in state.queue:
                del state.turns[queued.turn]
                state.endings.pop(queued.turn, None)
            state.queue, state.closing, state.created = [], False, state.now
            for session in state.sessions.values():
                session.interrupted = True
        case _:
            assert_never(record)


def _advance(state: State, clock: r.Clock) -> None:
    if clock.counted and state.turn and state.turn.held:
        state.turn.seconds += clock.at - state.now
    state.created, state.now = state.created or clock.at, clock.at


def _store(state: State, entries: Sequence[Entry], splices: Splices | None = None) -> None:
    state.entries.add(entries, splices)
    for entry in entries:
        state.blobs.update(references_in(entry))
        state.position = max(state.position, entry.position)


def _begin(state: State, agent: str) -> None:
    queued = state.queue.pop(0)
    state.turn = TurnState(queued.turn, state.now, queued.traceparent or queued.entry.id)
    state.control = agent
    jobs.forget_unfinished(state)
    state.data |= queued.data or {}
    entry = queued.entry.model_copy(update={"position": state.position + 1})
    _store(state, [entry])
    state.transcript_ids.append(entry.id)
    state.tell("input", None, text=entry.text, entry=entry)


def _post(state: State, record: r.Posted) -> None:
    envelope, body = record.envelope, record.envelope.body
    if isinstance(body, HandoffBody | AssignmentBody):
        if record.keep:
            envelope = envelope.with_transcript(
                state.edges[edge_of(envelope)][: record.keep] + body.transcript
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
            state.current.handoffs += 1
            state.session(envelope.recipient).inbox.append(envelope)
        case AssignmentBody():
            jobs.assign(state, state.current.jobs[record.job or ""], envelope, body)
        case ReturnBody():
            jobs.end_assignment(state, state.current.jobs[record.job or ""], envelope, body)
        case AlarmBody():
            sleeper = state.current.jobs[state.current.timers[body.call][1]]
            state.current.remove_timer(body.call)
            state.session(sleeper.session).inbox.append(envelope)
            state.current.make_ready(sleeper)
        case VerdictBody():
            _decide(state, envelope, body)
        case _:
            assert_never(body)


def _park(state: State, job: JobState, calls: Sequence[str]) -> None:
    """Answers may have come while the job was still with its replica."""
    bodies = [envelope.body for envelope in state.session(job.session).inbox]
    job.awaited = set(calls) - {body.call for body in bodies if isinstance(body, ReturnBody)}
    state.current.release(job)
    if not calls:  # A workflow may run for weeks, and must not add up crashes that it has got past.
        job.crashes = 0
    has_news = not job.awaited or any(isinstance(body, VerdictBody) for body in bodies)
    if has_news and bodies:
        state.current.make_ready(job)


def _decide(state: State, envelope: Envelope, verdict: VerdictBody) -> None:
    turn = state.current
    approval, asker = turn.approvals.pop(verdict.approval)
    job = turn.jobs[asker]
    turn.make_ready(job)
    state.decided[approval.id] = Decided(turn.id, verdict.outcome, verdict.arguments)
    state.session(job.session).inbox.append(envelope)
    state.resume()
    state.tell("decision", job, approval=approval, outcome=verdict.outcome, text=verdict.reason)


def _save(state: State, job: JobState, progress: Progress) -> None:
    session = state.session(job.session)
    session.log.append(progress.log)
    for envelope in session.inbox[: progress.taken]:
        session.held.update(envelope.transcript)
    del session.inbox[: progress.taken]
    session.held.update(progress.made)
    session.barred.update(progress.barred or ())
    session.results.update(progress.results or ())
    session.interrupted, job.stepped = False, True
    state.position = max(state.position, progress.position)
    state.data |= progress.data or {}
    for key in progress.erased or ():
        state.data.pop(key, None)
    state.closing |= progress.close
    if progress.usage:
        jobs.charge(state, job, progress.usage)
    for number, report in enumerate(progress.reports):
        _report(state, job, report, None if number else progress.usage)


def _report(state: State, job: JobState, report: Report, usage: Usage | None) -> None:
    match report:
        case Said():
            entry = state.entries[report.entry]
            state.transcript_ids += () if job.assignment or report.is_progress else (entry.id,)
            outcome = "progress" if report.is_progress else None
            state.tell("message", job, text=entry.text, entry=entry, usage=usage, outcome=outcome)
        case Called():
            job.calls[report.call] = OpenCall(report.tool)
            state.tell(
                "tool_call",
                job,
                call=report.call,
                tool=report.tool,
                arguments=report.arguments,
                usage=usage,
            )
        case Started():
            job.calls[report.call].started = True
        case Answered():
            call = job.calls.pop(report.call)
            jobs.lapse_approvals(state, job, report.call)
            jobs.note_run(state, job, call, report.outcome)
            state.tell(
                "tool_result",
                job,
                call=report.call,
                tool=call.tool,
                outcome=report.outcome,
                text=state.entries[report.entry].text if report.entry else report.text,
            )
        case Slept():
            state.current.add_timer(report.call, state.now + report.seconds, job)
        case Dropped():
            state.current.remove_timer(report.call)
        case Asked():
            expiry = report.expires and state.now + report.expires
            approval = report.approval.model_copy(update={"expires_at": expiry})
            state.current.approvals[approval.id] = (approval, job.id)
            state.tell("approval", job, approval=approval)
        case Warned():
            state.tell("warning", job, outcome=report.outcome, text=report.text, usage=usage)
        case _:
            assert_never(report)


def _reply(state: State, **details: Any) -> Reply:
    turn = state.current
    usage = sum(turn.usage.values(), Usage())
    return Reply(id=turn.id, agent=state.control or "", usage=usage, usage_by_agent=turn.usage, **details)


def _conclude(state: State, reply: Reply, problem: Problem | None = None) -> None:
    details: dict[str, Any] = {"error": problem, "text": problem.message} if problem else {"reply": reply}
    state.tell("failed" if problem else "done", None, reply.id, usage=reply.usage, **details)
    state.endings[reply.id] = len(state.events)


def _pause(state: State) -> None:
    turn = state.current
    if not turn.paused:
        _conclude(state, _reply(state, status="waiting", approvals=turn.pending))
    turn.paused = True
    for queued in state.queue:
        if queued.turn not in state.endings:
            _conclude(
                state,
                Reply(id=queued.turn, status="waiting", agent=state.control or "", approvals=turn.pending),
            )


def _end(state: State, record: r.Ended) -> None:
    state.resume()
    for job in reversed(list(state.current.jobs.values())):
        jobs.drop(state, job)
        state.session(job.session).interrupted |= record.status != "done"
    status = "done" if record.status == "done" else "cancelled"
    reply = _reply(state, status=status, text=record.text, output=record.output)
    _conclude(state, reply, record.problem)
    state.usage += reply.usage
    state.turn = None
