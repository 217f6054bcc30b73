"""`decide(state, command)`: who goes next. No I/O, no randomness, and the time is an argument.

`decide` only reads the state. It yields records, and its caller applies each before asking for the
next. A refusal is raised before the first record, so it changes nothing.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import assert_never

from callboard.journal import records as r
from callboard.messages import bounds
from callboard.messages.envelopes import USER, AssignmentBody, Envelope, MessageBody
from callboard.messages.errors import (
    BATCH_STOPPING_CODES,
    Busy,
    Conflict,
    NotFound,
    Problem,
    TurnFailed,
)
from callboard.messages.ownership import UNCONFINED, Ownership
from callboard.messages.requests import (
    Cancel,
    Change,
    Close,
    Decide,
    Import,
    Note,
    PutContents,
    Resolve,
    Retry,
    Send,
    SetData,
    Skip,
    TakeOver,
    Tell,
    WriteFiles,
)
from callboard.messages.steps import (
    Dropped,
    Fail,
    Finish,
    HandOver,
    Park,
    Queried,
    Queueing,
    RequestPermit,
    Scheduled,
    Step,
)
from callboard.messages.usage import Usage
from callboard.supervisor.routing import (
    arrivals,
    background,
    budgets,
    data_merge,
    dialogue,
    file_writes,
    inquiries,
    queueing,
    retries,
    takeovers,
    timers,
    transfers,
    turns,
    waits,
)
from callboard.supervisor.routing.job_tree import JobState
from callboard.supervisor.routing.receipts import receipt
from callboard.supervisor.routing.releases import Releases
from callboard.supervisor.routing.state import State
from callboard.team.chart import Chart

FATAL_CRASHES = 5


@dataclass(frozen=True, slots=True)
class Dispatch:
    job: str
    holder: str


@dataclass(frozen=True, slots=True)
class Reclaim:
    """Take a job back from a holder that `crashed`, or that went for a reason that is no job's fault."""

    job: str
    crashed: bool


@dataclass(frozen=True, slots=True)
class Abandon:
    """No replica will ever take the job."""

    job: str
    problem: Problem


@dataclass(frozen=True, slots=True)
class Tick:
    """Look at the deadlines. After a recovery, the time since the last record is not `counted`."""

    counted: bool = True


@dataclass(frozen=True, slots=True)
class Streaming:
    """A job's model is still writing. `under_way` is what each job's call has cost so far."""

    job: str
    under_way: Mapping[str, Usage]


Command = Change | Step | Queueing | Streaming | Dispatch | Reclaim | Abandon | Tick


def decide(
    state: State, command: Command, releases: Releases, now: float, whose: Ownership = UNCONFINED
) -> Iterator[r.Record]:
    """`whose` the conversation becomes, should this command begin it."""
    counted = command.counted if isinstance(command, Tick) else not isinstance(command, Reclaim)
    clock = r.Clock(at=max(now, state.now), counted=counted)
    try:
        records = _route(state, command, releases, clock.at)
        if not isinstance(command, Tick):
            if (first := next(records, None)) is None:
                return
            records = chain(
                [r.Owned(**whose._asdict())] if any(whose) and not state.exists else [], [first], records
            )
        # A cancel that finds nothing to end does not count as an update.
        if clock.at > state.now and (
            state.turn or not isinstance(command, Cancel) or command.turn or command.assignment
        ):
            yield clock
        if state.release != releases.newest:
            yield r.Released(release=releases.newest)
        yield from records
    except budgets.BudgetSpent as spent:
        job = spent.assignment
        yield from turns.fail_job(state, job, spent.problem) if job else turns.fail(state, spent.problem)
    yield from turns.settle(state, releases)
    yield from file_writes.remove_unused(state)


def _route(state: State, command: Command, releases: Releases, now: float) -> Iterator[r.Record]:
    job = state.open_job(command.job) if isinstance(command, Step | Streaming) else None
    chart = releases.chart(state.tree_of(job).release if job else None)
    match command:
        case Step():
            yield from _step(state, state.open_job(command.job), command, chart)
        case Queueing():
            if state.open_job(command.job).is_stalled != command.is_waiting:
                yield r.Stalled(job=command.job, is_waiting=command.is_waiting)
        case Streaming():
            budgets.check_under_way(state, state.open_job(command.job), chart.limits, command.under_way)
        case Dispatch():
            yield r.Dispatched(job=command.job, holder=command.holder)
        case Send():
            yield from _send(state, command)
        case Note():
            yield from _note(state, command, now)
        case Retry():
            yield from retries.begin(state, command, chart)
        case Decide():
            yield from waits.decide(state, command)
        case Resolve():
            yield from waits.resolve(state, command, releases)
        case Cancel():
            yield from _cancel(state, command)
        case Tell():
            yield from dialogue.tell(state, command, releases)
        case TakeOver():
            yield from takeovers.take_over(state, command, chart)
        case Skip():
            yield from timers.skip(state, command, releases)
        case Close():
            yield from () if state.closed else turns.close(state, command.by)
        case Import():
            yield from _import(state, command, chart)
        case SetData():
            if command.id not in state.handled:
                turns.check_open(state)
                bounds.check_data(state.data | command.data)
                yield r.Handled(request=command.id)
                yield r.DataSet(data=command.data)
        case PutContents():
            yield from file_writes.upload(state, command)
        case WriteFiles():
            yield from file_writes.write(state, command)
        case Reclaim():
            yield from _reclaim(state, state.open_job(command.job), command.crashed)
        case Abandon():
            yield from turns.fail_job(state, state.open_job(command.job), command.problem)
        case Tick():
            yield from timers.fire(state, releases)
            yield from budgets.check_time(
                state, releases.chart(state.turn.release if state.turn else None).limits
            )
        case _:
            assert_never(command)


def _step(state: State, job: JobState, step: Step, chart: Chart) -> Iterator[r.Record]:
    new, splices = state.entries.shortened(step.entries)
    if new:
        yield r.Stored(entries=new, splices=splices or None)
    yield r.Saved(job=job.id, progress=step.progress)
    for write in step.writes or ():
        yield from data_merge.write(state, job, write)
    for report in step.progress.reports:
        if isinstance(report, Dropped) and report.call in job.children:
            yield from transfers.cancel(state, state.open_job(job.children[report.call]))
        elif isinstance(report, Scheduled):
            yield from queueing.schedule(state, job, report)
        elif isinstance(report, Queried) and report.cancel is not None:
            yield from inquiries.answer(state, job, report)
    for envelope in step.assignments:
        yield from _assign(state, job, envelope, chart)
    for report in step.progress.reports:  # Last, so that they tell of what this step has begun.
        if isinstance(report, Queried) and report.cancel is None:
            yield from inquiries.answer(state, job, report)
    match step.then:
        case None:
            pass
        case RequestPermit(between_steps=between_steps):
            yield from () if job.permit else [budgets.permit(state, job, chart)]
            yield from queueing.steer(state, job) if between_steps else ()
        case Park(calls=calls):
            yield r.Parked(job=job.id, calls=calls)
        case HandOver(envelope=envelope):
            budgets.check_handoff(state.current, envelope, chart.limits)
            yield from transfers.cancel_workers(state, job)
            yield transfers.post(state, envelope, job)
            yield from turns.open_job(state, envelope.id, chart)
        case Finish() if job.task and not job.internal and state.unread(job):
            yield r.Continued(job=job.id)
        case Finish(text=text, is_question=True):
            yield from transfers.send_back(state, job, "asked", text)
        case Finish(text=text, exact=exact, omitted=omitted) if job.task:
            yield from transfers.send_back(
                state, job, "done", text, exact=exact if job.task.task_id else None, omitted=omitted
            )
        case Finish(text=text, output=output, exact=exact):
            yield from transfers.cancel_workers(state, job)
            may_be_item = state.batch_of(state.current) or state.current.id in state.retries
            digest = chart.digest if may_be_item else None
            yield r.Ended(status="done", text=text, output=output, exact=exact, digest=digest)
        case Fail(problem=problem, whole_turn=whole_turn):
            whole_turn = whole_turn or _stops_batch(state, job, problem, chart)
            yield from turns.fail_job(state, state.tree_of(job).root if whole_turn else job, problem)
        case _:
            assert_never(step.then)


def _stops_batch(state: State, job: JobState, problem: Problem, chart: Chart) -> bool:
    """A model would answer without its worker, and every item would be done for good with that answer."""
    if job.background or not (job.task and problem.code in BATCH_STOPPING_CODES):
        return False
    assigner, is_last_try = state.open_job(job.parent), job.attempt > (job.task.retries or 0)
    return bool(state.batch_of(state.current)) and is_last_try and assigner.agent in chart.with_model


def _assign(state: State, job: JobState, envelope: Envelope, chart: Chart) -> Iterator[r.Record]:
    tree, sent = state.tree_of(job), envelope.body
    assert isinstance(sent, AssignmentBody)
    refusal = None if sent.background else budgets.refuse_assignment(tree, job, sent, chart.limits)
    if refusal and sent.supervised_by == "model" and not sent.handle:  # What never begins takes no handle.
        envelope = envelope.with_body(session=None)
    elif sent.supervised_by:
        if isinstance(addressed := dialogue.address(state, job, envelope, sent, chart), list):
            yield from addressed
            return
        envelope = addressed
    task = envelope.body
    assert isinstance(task, AssignmentBody)
    if task.background:
        yield from background.start(state, job, envelope, task, chart)
    elif refusal and sent.handle:  # In the worker's inbox it would be read beside its repeat.
        yield receipt(state, job, task.call, "not_run", refusal)
    else:
        yield transfers.post(state, envelope, job)
        worker = tree.jobs[envelope.id]
        if refusal:
            yield from transfers.send_back(state, worker, "failed", refusal, "limit")
        elif not tree.is_queued(worker):
            yield from budgets.first_permit(state, worker, chart)


def _send(state: State, send: Send) -> Iterator[r.Record]:
    if arrivals.is_repeated_message(state, send):
        return
    if send.after is not None and send.after != next(reversed(state.turns), None):
        raise Conflict(f"Turn {send.after!r} is not the newest in conversation {state.id!r}.")
    turns.check_open(state)
    if (state.turn or state.queue) and send.when_busy == "reject":
        raise Busy(f"Conversation {state.id!r} is in the middle of a turn.")
    if sum(queued.entry.role == "user" for queued in state.queue) >= bounds.QUEUED_MESSAGES:
        raise Busy(f"Conversation {state.id!r} already has {bounds.QUEUED_MESSAGES} messages in its queue.")
    if send.data:
        queued = {key: value for one in state.queue for key, value in (one.data or {}).items()}
        bounds.check_data(state.data | queued | send.data)
    is_busy = bool(state.turn or state.queue)
    yield queueing.enqueue(
        state,
        send.turn,
        send.entry,
        data=send.data,
        traceparent=send.traceparent,
        client_tools=send.client_tools,
        steers=send.when_busy == "steer" or None,
        batch=send.batch,
    )
    if is_busy and send.when_busy == "interrupt":
        yield from turns.cancel_current(state)


def _note(state: State, note: Note, now: float) -> Iterator[r.Record]:
    if arrivals.is_repeated_note(state, note, now):
        return
    if not state.exists:
        raise NotFound(f"There is no conversation {state.id!r}. A note needs one that has begun.")
    turns.check_open(state)
    bounds.check_timers(state.open_notes)
    when = queueing.timing(now, note.delay, note.schedule)
    traceparent = None if when.get("schedule") else note.traceparent  # Each firing is a trace of its own.
    yield queueing.enqueue(state, note.turn, note.entry, traceparent=traceparent, **when)


def _cancel(state: State, cancel: Cancel) -> Iterator[r.Record]:
    if cancel.assignment is not None:
        if cancel.assignment not in state.assignments:
            raise NotFound(f"Conversation {state.id!r} has no assignment {cancel.assignment!r}.")
        if worker := state.job(cancel.assignment):
            yield from transfers.cancel(state, worker, by=cancel.by)
        return
    is_open = state.turn is not None and state.turn.id == state.joined.get(cancel.turn or "", cancel.turn)
    is_hidden = cancel.only_messages and cancel.turn in state.notes and not is_open
    if cancel.turn is not None and (is_hidden or not state.knows(cancel.turn)):
        raise NotFound(f"Conversation {state.id!r} has no turn {cancel.turn!r}.")
    if cancel.id in state.handled:
        return
    if cancel.turn is None:
        if state.exists and not state.closed:
            yield r.Handled(request=cancel.id)  # Or a repeat of this frame would end the next turn.
            yield from turns.cancel_current(state, cancel.by, cancel.draft)
    elif is_open:
        yield from turns.cancel(state, cancel.by, cancel.draft)
    elif cancel.turn in state.works:
        yield from transfers.cancel(state, state.background[cancel.turn].root, with_note=False, by=cancel.by)
    elif cancel.turn in state.timers or any(queued.turn == cancel.turn for queued in state.queue):
        yield r.Handled(request=cancel.id)  # Or a repeat would end the next note that has this id.
        yield from timers.withdraw(state, cancel.turn, cancel.by)


def _import(state: State, history: Import, chart: Chart) -> Iterator[r.Record]:
    if history.entries[0].id in state.entries:
        return
    turns.check_open(state)
    if state.entries.stored:
        raise Conflict(f"Conversation {state.id!r} has begun. History can only be loaded into a new one.")
    entries = tuple(
        entry.model_copy(update={"position": n, "is_imported": entry.role != "user" or None})
        for n, entry in enumerate(history.entries, 1)
    )
    yield r.Stored(entries=entries, imported=True)
    body = MessageBody(transcript=tuple(entry.id for entry in entries))
    yield r.Posted(
        envelope=Envelope(
            id="import", cause="import", conversation=state.id, sender=USER, recipient=chart.first, body=body
        )
    )


def _reclaim(state: State, job: JobState, crashed: bool) -> Iterator[r.Record]:
    # A suspect saves a step when its turn to run alone comes. Until then a crash is someone else's.
    yield r.Lost(job=job.id, crashed=crashed and (job.stepped or not job.suspect))
    if job.crashes >= FATAL_CRASHES:
        error = TurnFailed(
            f"Agent {job.agent!r} crashed or froze {job.crashes} times while it worked on this turn, "
            "so the turn was given up. Look for a tool that kills its process or blocks the event loop."
        )
        yield from turns.fail_job(state, job, Problem.of(error))
