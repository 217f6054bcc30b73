"""How an agent takes in its envelopes at the start of a job."""

import json
from collections.abc import Sequence

from callboard.actors import prompts, user_code
from callboard.actors.job import Desk
from callboard.actors.session import changes as c
from callboard.messages import cleaning
from callboard.messages.envelopes import Assignment, Envelope, Handoff, Message, Return, Verdict
from callboard.messages.errors import Blocked
from callboard.messages.transcript import Entry
from callboard.messages.values import well_formed


async def receive(desk: Desk) -> None:
    job, session = desk.job, desk.session
    if job.interrupted and session.cursor and not session.cursor.forks:
        desk.change(c.CursorDropped())
    for envelope in job.inbox:
        if isinstance(envelope.body, Return):
            _take_return(desk, envelope.body)
        elif isinstance(envelope.body, Verdict):
            _take_verdict(desk, envelope.body)
    arrivals = [envelope for envelope in job.inbox if isinstance(envelope.body, Message | Handoff)]
    desk.unsaved.taken = len(job.inbox)
    if session.job != job.job:
        _answer_leftovers(desk, handed_back=bool(arrivals) and isinstance(arrivals[0].body, Handoff))
        desk.change(c.Joined(job=job.job))
        if job.assignment and isinstance(job.assignment.body, Assignment):
            await _take_assignment(desk, job.assignment, job.assignment.body)
    for envelope in arrivals:
        await _take_transcript(desk, envelope, newest=envelope is arrivals[-1])


def _take_return(desk: Desk, back: Return) -> None:
    assert desk.session.exchange
    call = desk.session.exchange.find(back.call)
    desk.answer(call, *(("ok", back.text) if back.outcome == "done" else ("error", prompts.error(back.text))))


def _take_verdict(desk: Desk, verdict: Verdict) -> None:
    assert desk.session.exchange
    call = desk.session.exchange.find(verdict.call)
    if verdict.outcome == "approved":
        desk.change(c.Staged(ref=call.ref, stage="approved", arguments=verdict.arguments))
    elif call.key:
        desk.answer(
            call, "unknown", prompts.unknown("a crash interrupted it, and a second attempt was not approved")
        )
    else:
        desk.answer(
            call,
            "denied",
            prompts.EXPIRED if verdict.outcome == "expired" else prompts.denied(verdict.reason),
        )


def _answer_leftovers(desk: Desk, *, handed_back: bool) -> None:
    """Answer the calls that were open when the last job ended. Only now is it known how it ended."""
    for call in desk.session.exchange.unanswered if desk.session.exchange else ():
        if call.stage == "chosen" and handed_back:
            targets = {edge.tool_name: edge.target for edge in desk.agent.handoffs}
            fallback = call.call.name.removeprefix("transfer_to_")
            desk.answer(call, "ok", prompts.transferred(targets.get(call.call.name, fallback)))
        elif call.key:
            desk.answer(call, "unknown", prompts.unknown("the turn ended while it was running"))
        else:
            desk.answer(call, "not_run", prompts.NOT_RUN)


async def _take_assignment(desk: Desk, envelope: Envelope, assignment: Assignment) -> None:
    task = assignment.task
    if desk.agent.input_guardrails:
        screened, _ = await _screen(desk, desk.session.transcript, held=())
        set_transcript(desk, screened)
        task = well_formed(await user_code.guard(desk.agent.input_guardrails, desk.context(), task))
    input = _if_json(task) if assignment.typed else None
    desk.change(c.Briefed(author=envelope.sender, text=prompts.task(task), input=input))


async def _take_transcript(desk: Desk, envelope: Envelope, *, newest: bool) -> None:
    session, handoff = desk.session, envelope.body if isinstance(envelope.body, Handoff) else None
    if handoff and handoff.filter:
        transcript = [session.entries[id] for id in envelope.transcript]
    else:
        held = {entry.id for entry in session.transcript}
        transcript = cleaning.merge(
            session.transcript, (session.entries[id] for id in envelope.transcript if id not in held)
        )
    if session.shunned:
        transcript = [entry for entry in transcript if not session.shunned.issuperset(entry.originals)]
    blocked = None
    if desk.agent.input_guardrails:
        transcript, blocked = await _screen(desk, transcript, held=session.transcript)
    set_transcript(desk, transcript)
    if blocked and newest:
        raise blocked
    if handoff and handoff.input:
        await _take_input(desk, envelope.sender, handoff.input, newest=newest)
    elif handoff and newest:
        ending = session.view()[-1:]
        if not (ending and isinstance(ending[0], Entry) and ending[0].role == "user"):
            desk.change(c.Cued(text=prompts.cue(desk.agent.name)))


async def _take_input(desk: Desk, sender: str, input: str, *, newest: bool) -> None:
    try:
        text = well_formed(await user_code.guard(desk.agent.input_guardrails, desk.context(), input))
    except Blocked:
        if newest:
            raise
    else:
        desk.change(c.Briefed(author=sender, text=prompts.handoff_input(sender, text), input=_if_json(text)))


def _if_json(input: str) -> str | None:
    """A guardrail's rewrite of a typed input may no longer be one."""
    try:
        return input if isinstance(json.loads(input), dict) else None
    except (ValueError, RecursionError):
        return None


def _replace_entry(desk: Desk, entry: Entry, changed: Entry) -> Entry:
    """The entry that stands for another in this session, and in all that it passes on."""
    (sealed,) = cleaning.seal([entry], [changed])
    desk.unsaved.barred.append(entry.id)
    desk.keep(sealed)
    return sealed


def set_transcript(desk: Desk, transcript: list[Entry]) -> None:
    old, new = [entry.id for entry in desk.session.transcript], [entry.id for entry in transcript]
    keep = cleaning.common_prefix(old, new)
    if keep < max(len(old), len(new)):
        desk.change(c.Took(keep=keep, ids=tuple(new[keep:])))


async def _screen(
    desk: Desk, transcript: Sequence[Entry], held: Sequence[Entry]
) -> tuple[list[Entry], Blocked | None]:
    """Put the user's words that are new here through the guardrails. What they block is left out.

    Also gives the block of the user's newest message, which alone fails the turn.
    """
    known, ctx = {entry.id for entry in held}, desk.context()
    passed: list[Entry] = []
    blocked: Blocked | None = None
    for entry in transcript:
        # A note that replaces entries, as a nested history does, may quote the user.
        if entry.id in known or not (entry.role == "user" or (entry.role == "note" and entry.replaces)):
            passed.append(entry)
            blocked = None if entry.role == "user" else blocked
            continue
        try:
            text = await user_code.guard(desk.agent.input_guardrails, ctx, entry.text)
        except Blocked as block:
            desk.unsaved.barred.append(entry.id)
            blocked = block if entry.role == "user" else blocked
        else:
            passed.append(entry if text == entry.text else _replace_entry(desk, entry, entry.with_text(text)))
            blocked = None if entry.role == "user" else blocked
    return passed, blocked
