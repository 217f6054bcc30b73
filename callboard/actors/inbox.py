"""How an agent takes in its envelopes."""

import json
from collections.abc import Sequence

from callboard.actors import prompts, user_code
from callboard.actors.job import JobContext
from callboard.actors.session import changes as c
from callboard.messages import cleaning
from callboard.messages.envelopes import (
    AssignmentBody,
    Envelope,
    HandoffBody,
    MessageBody,
    ReturnBody,
    VerdictBody,
)
from callboard.messages.errors import Blocked
from callboard.messages.transcript import Entry
from callboard.messages.values import well_formed


async def receive(job: JobContext) -> None:
    frame, session = job.frame, job.session
    if frame.interrupted and session.cursor and not session.cursor.forks:
        job.change(c.CursorDropped())
    _take_answers(job, frame.inbox)
    transcripts = [
        envelope for envelope in frame.inbox if isinstance(envelope.body, MessageBody | HandoffBody)
    ]
    if session.job != frame.job:
        _answer_leftovers(job, handed_back=bool(transcripts) and isinstance(transcripts[0].body, HandoffBody))
        job.change(c.JobStarted(job=frame.job))
        if frame.assignment and isinstance(frame.assignment.body, AssignmentBody):
            await _take_assignment(job, frame.assignment, frame.assignment.body)
    for envelope in transcripts:
        await _take_transcript(job, envelope, newest=envelope is transcripts[-1])


def receive_arrivals(job: JobContext) -> None:
    _take_answers(job, job.arrivals)
    job.arrivals = []
    job.has_verdict.clear()


def _take_answers(job: JobContext, envelopes: Sequence[Envelope]) -> None:
    job.unsaved.taken += len(envelopes)
    for envelope in envelopes:
        if isinstance(envelope.body, ReturnBody):
            _take_return(job, envelope.body)
        elif isinstance(envelope.body, VerdictBody):
            _take_verdict(job, envelope.body)


def _take_return(job: JobContext, back: ReturnBody) -> None:
    assert job.session.exchange
    call = job.session.exchange.find(back.call)
    job.answer(call, *(("ok", back.text) if back.outcome == "done" else ("error", prompts.error(back.text))))


def _take_verdict(job: JobContext, verdict: VerdictBody) -> None:
    assert job.session.exchange
    call = job.session.exchange.find(verdict.call)
    if verdict.outcome == "approved":
        job.change(c.Staged(ref=call.ref, stage="approved", arguments=verdict.arguments))
    elif call.key:
        job.answer(
            call, "unknown", prompts.unknown("a crash interrupted it, and a second attempt was not approved")
        )
    else:
        job.answer(
            call,
            "denied",
            prompts.EXPIRED if verdict.outcome == "expired" else prompts.denied(verdict.reason),
        )


def _answer_leftovers(job: JobContext, *, handed_back: bool) -> None:
    """Answer the calls that were open when the last job ended. Only now is it known how it ended."""
    for call in job.session.exchange.unanswered if job.session.exchange else ():
        if call.stage == "chosen" and handed_back:
            targets = {edge.tool_name: edge.target for edge in job.agent.handoffs}
            fallback = call.call.name.removeprefix("transfer_to_")
            job.answer(call, "ok", prompts.transferred(targets.get(call.call.name, fallback)))
        elif call.key:
            job.answer(call, "unknown", prompts.unknown("the turn ended while it was running"))
        else:
            job.answer(call, "not_run", prompts.NOT_RUN)


async def _take_assignment(job: JobContext, envelope: Envelope, assignment: AssignmentBody) -> None:
    task = assignment.task
    if job.agent.input_guardrails:
        screened, _ = await _screen(job, job.session.transcript, held=())
        set_transcript(job, screened)
        task = well_formed(await user_code.guard(job.agent.input_guardrails, job.context(), task))
    input = _if_json(task) if assignment.typed else None
    job.change(c.NoteAdded(author=envelope.sender, text=prompts.task(task), input=input))


async def _take_transcript(job: JobContext, envelope: Envelope, *, newest: bool) -> None:
    session, handoff = job.session, envelope.body if isinstance(envelope.body, HandoffBody) else None
    if handoff and handoff.filter:
        transcript = [session.entries[id] for id in envelope.transcript]
    else:
        held = {entry.id for entry in session.transcript}
        transcript = cleaning.merge(
            session.transcript, (session.entries[id] for id in envelope.transcript if id not in held)
        )
    if session.rejected:
        transcript = [entry for entry in transcript if not session.rejected.issuperset(entry.originals)]
    blocked = None
    if job.agent.input_guardrails:
        transcript, blocked = await _screen(job, transcript, held=session.transcript)
    set_transcript(job, transcript)
    if blocked and newest:
        raise blocked
    if handoff and handoff.input:
        await _take_input(job, envelope.sender, handoff.input, newest=newest)
    elif handoff and newest:
        ending = session.view()[-1:]
        if not (ending and isinstance(ending[0], Entry) and ending[0].role == "user"):
            job.change(c.ReminderAdded(text=prompts.reminder(job.agent.name)))


async def _take_input(job: JobContext, sender: str, input: str, *, newest: bool) -> None:
    try:
        text = well_formed(await user_code.guard(job.agent.input_guardrails, job.context(), input))
    except Blocked:
        if newest:
            raise
    else:
        job.change(c.NoteAdded(author=sender, text=prompts.handoff_input(sender, text), input=_if_json(text)))


def _if_json(input: str) -> str | None:
    """A guardrail's rewrite of a typed input may no longer be one."""
    try:
        return input if isinstance(json.loads(input), dict) else None
    except (ValueError, RecursionError):
        return None


def _replace_entry(job: JobContext, entry: Entry, changed: Entry) -> Entry:
    """The entry that stands for another in this session, and in all that it passes on."""
    (sealed,) = cleaning.seal([entry], [changed])
    job.unsaved.barred.append(entry.id)
    job.keep(sealed)
    return sealed


def set_transcript(job: JobContext, transcript: list[Entry]) -> None:
    old, new = [entry.id for entry in job.session.transcript], [entry.id for entry in transcript]
    keep = cleaning.common_prefix(old, new)
    if keep < max(len(old), len(new)):
        job.change(c.TranscriptSet(keep=keep, ids=tuple(new[keep:])))


async def _screen(
    job: JobContext, transcript: Sequence[Entry], held: Sequence[Entry]
) -> tuple[list[Entry], Blocked | None]:
    """Put the user's words that are new here through the guardrails. What they block is left out.

    Also gives the block of the user's newest message, which alone fails the turn.
    """
    known, ctx = {entry.id for entry in held}, job.context()
    passed: list[Entry] = []
    blocked: Blocked | None = None
    for entry in transcript:
        # A note that replaces entries, as a nested history does, may quote the user.
        if entry.id in known or not (entry.role == "user" or (entry.role == "note" and entry.replaces)):
            passed.append(entry)
            blocked = None if entry.role == "user" else blocked
            continue
        try:
            text = await user_code.guard(job.agent.input_guardrails, ctx, entry.text)
        except Blocked as block:
            job.unsaved.barred.append(entry.id)
            blocked = block if entry.role == "user" else blocked
        else:
            passed.append(entry if text == entry.text else _replace_entry(job, entry, entry.with_text(text)))
            blocked = None if entry.role == "user" else blocked
    return passed, blocked
