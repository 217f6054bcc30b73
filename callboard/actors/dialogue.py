"""A worker's side of a dialogue with its assigner: corrections, its questions, and their answers."""

from callboard.actors import prompts, user_code
from callboard.actors.job import JobContext
from callboard.actors.screening import screen_text
from callboard.actors.session import changes as c
from callboard.actors.session.exchanges import CallState
from callboard.actors.user_code import GuardrailFailed
from callboard.messages import bounds, large_texts
from callboard.messages.envelopes import USER, CorrectionBody, Envelope
from callboard.messages.errors import Blocked
from callboard.messages.filters import redacted_text
from callboard.messages.steps import Finish, Screened, Warned
from callboard.messages.transcript import Entry
from callboard.messages.values import well_formed

_BLOCKED = Warned(outcome="hidden", text="An input guardrail has blocked a message to this worker.")


async def screen_correction(job: JobContext, envelope: Envelope) -> c.Corrected:
    """A block does not fail the worker. A remark stands in for the message."""
    body, text = envelope.body, prompts.MESSAGE_WITHHELD
    assert isinstance(body, CorrectionBody) and job.assignment
    # What comes from outside has not met the edge's code.
    redactions = job.role.redactions.get(job.assignment.sender, ()) if envelope.sender == USER else ()
    whole = await large_texts.whole_text(body.text, body.omitted, job.ask)
    if (sent := redacted_text(redactions, whole)) != whole:
        job.report(Screened(envelope=envelope.id, text=sent))
    try:
        text = await screen_text(job, envelope, sent, is_overtaken=True)
    except Blocked:
        job.report(_BLOCKED)
        text = prompts.result_blocked(sent) if body.is_outcome else text
    author = "application" if envelope.sender == USER else envelope.sender
    has_answered = bool(job.session.exchange and not job.session.exchange.calls)
    text = text if body.is_outcome else prompts.correction(text)
    text = f"{text}\n\n{prompts.ANSWER_AGAIN}" if has_answered else text
    if not body.is_outcome:
        return c.Corrected(author=author, text=text)
    note = await job.shortened(Entry(id=f"{envelope.id}.text", role="note", author=author, text=text))
    if note.omitted:  # The journal keeps a blob for as long as an entry names it.
        job.store(note)
    return c.Corrected(author=author, text=note.text, result=f"{envelope.cause}.entry", omitted=note.omitted)


async def pose(job: JobContext, call: CallState, question: str) -> None:
    """The question is the worker's words, so it passes what an answer would."""
    if job.session.questions >= bounds.QUESTIONS:
        job.answer(call, "not_run", prompts.NO_MORE_QUESTIONS)
    elif open_question(job):
        job.answer(call, "not_run", prompts.SECOND_QUESTION)
    elif not question.strip():
        job.answer(call, "error", prompts.error("the question is empty."))
    else:
        try:
            question = await user_code.guard(job.agent.output_guardrails, job.context(), question)
        except GuardrailFailed:
            raise
        except Blocked as block:
            job.answer(call, "error", prompts.error(str(block)))
        else:
            job.stage(call, "asking", well_formed(question))


def open_question(job: JobContext) -> CallState | None:
    calls = job.session.exchange.unanswered if job.session.exchange else ()
    return next((call for call in calls if call.stage == "asking"), None)


def end_with_question(job: JobContext) -> Finish | None:
    """Once all other calls are answered."""
    if not (call := open_question(job)):
        return None
    if job.session.has_unread:  # It may be the answer.
        job.answer(call, "not_run", prompts.MESSAGE_CAME_FIRST)
        return None
    return Finish(text=call.arguments, is_question=True)
