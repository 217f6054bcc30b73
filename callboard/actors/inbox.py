"""How an agent takes in its envelopes."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from callboard.actors import answers, dialogue, prompts
from callboard.actors.drivers import background_call
from callboard.actors.files import writing
from callboard.actors.job import JobContext
from callboard.actors.screening import Unjudged, screen_entries, screen_text
from callboard.actors.session import changes as c
from callboard.messages import cleaning
from callboard.messages.envelopes import (
    AssignmentBody,
    CorrectionBody,
    Envelope,
    HandoffBody,
    MessageBody,
)
from callboard.messages.errors import NOTHING_TO_RETRY, Blocked
from callboard.messages.transcript import Entry
from callboard.models.view import Output


async def receive(job: JobContext) -> None:
    frame, session = job.frame, job.session
    if job.internal and session.remote:  # It only cancels a task. The inbox is for the session's next job.
        return
    if frame.interrupted and session.cursor and not session.cursor.forks:
        job.change(c.CursorDropped())
    assignment = job.body
    if assignment and assignment.tool_call and not session.job:
        background_call.open_call(job, assignment)
    is_new = session.job != job.attempt
    if is_new and job.internal and session.run and session.run.is_open:
        job.change(c.RunCancelled())  # First, so that the function is not given the answers below.
    left_open = session.run.exchange.unanswered if is_new and session.run else []
    await answers.take(job, frame.inbox)
    transcripts = [one for one in frame.inbox if isinstance(one.body, MessageBody | HandoffBody)]
    if not is_new:
        with _noting_a_block(job):
            await _take_from_assigner(job, with_task=False)
        await _take_joined(job, transcripts)
        return
    requests = [one for one in transcripts if not _is_aside(one)]
    await writing.settle(job)
    _answer_leftovers(job, handed_back=bool(requests) and isinstance(requests[0].body, HandoffBody))
    if job.internal:
        job.change(c.JobStarted(job=job.attempt, task=session.task, resumes=True, compensates=True))
        await _take_joined(job, transcripts)
        return
    if assignment:
        task = assignment.task_id or frame.job
        resumes = (session.task == task and not session.is_blocked) or task in session.unfinished
        asked_by = assignment.call if assignment.session is not None else None
    else:
        task, resumes, asked_by = None, not requests, None
    redo = tuple(
        call.ref
        for call in left_open
        if call.result and not call.result.has_done_its_work and call.result.outcome != "denied"
    )
    held = list(session.transcript) if assignment and session.job else []
    follows = bool(assignment and assignment.follows) or None
    job.change(
        c.JobStarted(
            job=job.attempt,
            task=task,
            resumes=resumes or None,
            redo=redo or None,
            call=asked_by,
            follows=follows,
        )
    )
    job.is_new = not resumes
    with _noting_a_block(job):
        if resumes and session.is_blocked:
            raise Blocked(NOTHING_TO_RETRY)
        await _take_from_assigner(job, with_task=not resumes, held=held)
        if resumes:
            _resume(job)
    await _take_joined(job, transcripts)


def _is_aside(envelope: Envelope) -> bool:
    return isinstance(envelope.body, MessageBody) and bool(envelope.body.is_aside)


def _resume(job: JobContext) -> None:
    ending = job.session.view()[-1:]
    if not ending or isinstance(ending[0], Output) or getattr(ending[0], "role", None) == "assistant":
        job.change(c.ReminderAdded(text=prompts.reminder(job.agent.name)))


async def receive_messages(job: JobContext) -> None:
    """Those that have joined the turn. Every call must have been answered."""
    messages, job.messages = job.messages, []
    job.unsaved.taken += len(messages)
    await _take_joined(job, messages)


async def _take_joined(job: JobContext, messages: Sequence[Envelope]) -> None:
    if not messages:
        return
    newest = next((one for one in reversed(messages) if not _is_aside(one)), None)
    with _noting_a_block(job):
        for envelope in messages:
            await _take_transcript(job, envelope, newest=envelope is newest)


@contextmanager
def _noting_a_block(job: JobContext) -> Iterator[None]:
    try:
        yield
    except Blocked:
        job.change(c.InputBlocked())
        raise
    except Unjudged as failure:  # The envelopes stay in the inbox, for a retry or the next turn.
        job.take_back()
        job.change(c.GuardrailBroke(id=failure.id))
        raise


def _answer_leftovers(job: JobContext, *, handed_back: bool) -> None:
    """Answer the calls that were open when the last job ended. Only now is it known how it ended."""
    for call in job.session.exchange.unanswered if job.session.exchange else ():
        if call.stage == "chosen" and handed_back:
            targets = {edge.tool_name: edge.target for edge in job.agent.handoffs}
            fallback = call.call.name.removeprefix("transfer_to_")
            job.answer(call, "ok", prompts.transferred(targets.get(call.call.name, fallback)))
        elif call.stage == "asking":
            # To a second attempt, the answer in its task is that to an earlier question.
            is_retried = job.session.task == ((job.body and job.body.task_id) or job.id)
            # A member that has since become a workflow or a remote agent takes the answer as a task.
            if is_retried or not (job.role.has_model and any(body.is_answer for _, body in _tasks(job))):
                job.answer(call, "not_run", prompts.UNANSWERED)
        elif call.key:
            job.answer(call, "unknown", prompts.unknown("the turn ended while it was running"))
        else:
            job.answer(call, "not_run", prompts.NOT_RUN)


def _tasks(job: JobContext) -> list[tuple[Envelope, AssignmentBody]]:
    """The job's own, after a lead's earlier ones that were cancelled before they were taken."""
    earlier = [
        (one, one.body)
        for one in job.frame.inbox
        if isinstance(one.body, AssignmentBody)
        and one.body.handle
        and not one.body.task_id
        and one.id != job.id
    ]
    return [*earlier, (job.assignment, job.body)] if job.assignment and job.body else []


async def _take_from_assigner(job: JobContext, *, with_task: bool, held: Sequence[Entry] = ()) -> None:
    """Tasks and corrections, in the order in which they came."""
    order = {envelope.id: number for number, envelope in enumerate(job.frame.inbox)}
    envelopes = [one for one in job.frame.inbox if isinstance(one.body, CorrectionBody)]
    envelopes += (envelope for envelope, _ in _tasks(job)) if with_task else ()
    blocked: Blocked | None = None
    for envelope in sorted(envelopes, key=lambda one: order.get(one.id, -1)):
        if not isinstance(envelope.body, AssignmentBody):
            job.change(await dialogue.screen_correction(job, envelope))
            continue
        try:
            await _take_assignment(job, envelope, envelope.body, held)
        except Blocked as block:  # The corrections after it count as taken too.
            blocked = block if envelope.id == job.id else None
        held = list(job.session.transcript)
    if blocked:
        raise blocked


async def _take_assignment(
    job: JobContext, envelope: Envelope, assignment: AssignmentBody, held: Sequence[Entry]
) -> None:
    """`held` is what an earlier assignment left in the same session."""
    is_overtaken = envelope.id != job.id
    if assignment.is_answer and (question := dialogue.open_question(job)):
        try:
            job.answer(
                question, "ok", await screen_text(job, envelope, assignment.task, is_overtaken=is_overtaken)
            )
        except Blocked:
            job.answer(question, "not_run", prompts.MESSAGE_WITHHELD)
            raise
        return
    task, transcript = assignment.task, _merged(job, envelope) if job.frame.inbox else job.session.transcript
    if own := job.session.own_answers:  # It has them already, as its own words.
        transcript = [entry for entry in transcript if not own.issuperset(entry.originals)]
    transcript, _ = await screen_entries(job, envelope, transcript, held, is_overtaken=is_overtaken)
    set_transcript(job, transcript)
    task = job.task = await screen_text(job, envelope, task, is_overtaken=is_overtaken)
    job.sent_input = (assignment.task, assignment.exact)
    input = _if_json(task) if assignment.typed else None
    job.change(c.NoteAdded(author=envelope.sender, text=prompts.task(task), input=input))


async def _take_transcript(job: JobContext, envelope: Envelope, *, newest: bool) -> None:
    session, handoff = job.session, envelope.body if isinstance(envelope.body, HandoffBody) else None
    if handoff and handoff.filter:
        transcript = [session.entries[id] for id in envelope.transcript]
    else:
        transcript = _merged(job, envelope)
    if session.rejected:
        transcript = [entry for entry in transcript if not session.rejected.issuperset(entry.originals)]
    transcript, blocked = await screen_entries(
        job, envelope, transcript, session.transcript, is_overtaken=not newest
    )
    set_transcript(job, transcript)
    if blocked and newest:
        raise blocked
    if _is_aside(envelope):
        return
    if not handoff and transcript and transcript[-1].role == "note":
        job.task = transcript[-1].text
    elif not handoff:
        job.task = None
    job.sent_input = (handoff.input, handoff.exact) if handoff and handoff.input else None
    if handoff and handoff.input:
        await _take_input(job, envelope, handoff.input, newest=newest)
    elif handoff and newest:
        ending = session.view()[-1:]
        if not (ending and isinstance(ending[0], Entry) and ending[0].role == "user"):
            job.change(c.ReminderAdded(text=prompts.reminder(job.agent.name)))


def _merged(job: JobContext, envelope: Envelope) -> list[Entry]:
    session = job.session
    held = {entry.id for entry in session.transcript}
    return cleaning.merge(
        session.transcript, (session.entries[id] for id in envelope.transcript if id not in held)
    )


async def _take_input(job: JobContext, envelope: Envelope, input: str, *, newest: bool) -> None:
    sender = envelope.sender
    try:
        text = await screen_text(job, envelope, input, is_overtaken=not newest)
    except Blocked:
        if newest:
            raise
    else:
        job.task = text if newest else None
        job.change(c.NoteAdded(author=sender, text=prompts.handoff_input(sender, text), input=_if_json(text)))


def _if_json(input: str) -> str | None:
    """A guardrail's rewrite of a typed input may no longer be one."""
    try:
        return input if isinstance(json.loads(input), dict) else None
    except (ValueError, RecursionError):
        return None


def set_transcript(job: JobContext, transcript: list[Entry]) -> None:
    old, new = [entry.id for entry in job.session.transcript], [entry.id for entry in transcript]
    keep = cleaning.common_prefix(old, new)
    if keep < max(len(old), len(new)):
        job.change(c.TranscriptSet(keep=keep, ids=tuple(new[keep:])))
