"""Putting what arrives through an agent's input guardrails, and reporting what they change."""

import json
import re
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from callboard.actors import prompts, user_code
from callboard.actors.job import JobContext
from callboard.actors.session.aside import holds_result
from callboard.actors.user_code import GuardrailFailed
from callboard.messages import cleaning, filters, large_texts
from callboard.messages.envelopes import (
    AssignmentBody,
    CorrectionBody,
    Envelope,
    HandoffBody,
    MessageBody,
    ResolutionBody,
    VerdictBody,
)
from callboard.messages.errors import Blocked
from callboard.messages.steps import Screened, Warned
from callboard.messages.text_files import TextFile
from callboard.messages.transcript import Attachment, Entry
from callboard.messages.values import well_formed
from callboard.team.context import Context

Judge = Callable[[str], Awaitable[str]]

_LEFT_OUT = Warned(
    outcome="hidden",
    text="An input guardrail keeps breaking on an earlier message, so the agent does not see it.",
)


class Unjudged(GuardrailFailed):
    def __init__(self, failure: GuardrailFailed, id: str) -> None:
        super().__init__(*failure.args)
        self.id = id


async def guard_output(job: JobContext, text: str) -> str:
    agent = job.agent
    return await user_code.guard_text(
        agent.output_guardrails, job.context(), text, has_json=bool(agent.output)
    )


async def _judge(
    job: JobContext, id: str, text: str, ctx: Context, *, is_overtaken: bool, has_json: bool
) -> str:
    """`is_overtaken` says that a newer message has come since this text did."""
    try:
        return await user_code.guard_text(job.agent.input_guardrails, ctx, text, has_json=has_json)
    except GuardrailFailed as failure:
        if not (is_overtaken and id in job.session.unjudged):
            raise Unjudged(failure, id) from None
        # It stands only if the newer message passes. Otherwise this text would fail every later turn.
        job.report(_LEFT_OUT)
        raise Blocked(str(failure)) from None


async def screen_text(job: JobContext, envelope: Envelope, text: str, *, is_overtaken: bool = False) -> str:
    """A task or a typed input. Raises `Blocked`."""
    if not job.agent.input_guardrails:
        return text
    judge = partial(_judge, job, envelope.id, is_overtaken=is_overtaken, has_json=_has_json(envelope))
    try:
        passed = await judge(text, job.context())
    except Blocked:
        job.report(Screened(envelope=envelope.id, is_text_blocked=True))
        raise
    if passed != text:
        job.report(Screened(envelope=envelope.id, text=passed))
    return passed


def _has_json(envelope: Envelope) -> bool:
    """A handoff's only text is its typed input, and an outcome may quote a tool's result."""
    match envelope.body:
        case HandoffBody() | AssignmentBody(typed=True) | CorrectionBody(is_outcome=True):
            return True
    return False


async def screen_answer(job: JobContext, envelope: Envelope) -> Envelope:
    """A user's reason for a denial, and what a client's tool gave. A remark stands in for what is blocked."""
    body = envelope.body
    if not (job.agent.input_guardrails and isinstance(body, VerdictBody | ResolutionBody) and body.is_users):
        return envelope
    is_json = body.outcome == "ok"
    text = (body.reason or "") if isinstance(body, VerdictBody) else body.text
    if is_words := is_json and isinstance(json.loads(text), str):
        text = json.loads(text)
    guardrails, has_json = job.agent.input_guardrails, is_json and not is_words
    try:
        passed = text and await user_code.guard_text(guardrails, job.context(), text, has_json=has_json)
    except Blocked:
        passed = prompts.MESSAGE_WITHHELD
    except GuardrailFailed:
        if job.session.job == job.attempt:
            raise
        passed = prompts.MESSAGE_WITHHELD  # It has failed its own turn, and must not fail every later one.
    if passed == text:
        return envelope
    passed = well_formed(json.dumps(passed) if is_json else passed)
    changed = {"reason": passed} if isinstance(body, VerdictBody) else {"text": passed, "exact": None}
    return envelope.model_copy(update={"body": body.model_copy(update=changed)})


async def screen_entries(
    job: JobContext,
    envelope: Envelope,
    transcript: list[Entry],
    held: Sequence[Entry],
    *,
    is_overtaken: bool = False,
) -> tuple[list[Entry], Blocked | None]:
    """Screens the user's new words, loaded history and notes, less what is blocked.

    Also gives the block of the newest message or note that starts a turn, which alone fails the turn.
    """
    if not job.agent.input_guardrails:
        return transcript, None
    known, ctx = {entry.id for entry in held}, job.context()
    notes = envelope.transcript if isinstance(envelope.body, MessageBody) else ()
    passed: list[Entry] = []
    changed: dict[str, str] = {}
    blocked: Blocked | None = None
    for entry in transcript:
        is_message = entry.role == "user" or (entry.role == "note" and entry.id in notes)
        blocked = None if is_message else blocked
        if entry.id in known or not (is_message or _is_input(entry)):
            passed.append(entry)
            continue
        whole = await large_texts.whole(entry, job.ask)
        try:
            judge = partial(
                _judge, job, entry.id, ctx=ctx, is_overtaken=is_overtaken, has_json=entry.role == "note"
            )
            screened = await _screened(whole, judge)
        except Blocked as block:
            changed[entry.id], blocked = "", block if is_message else blocked
            if not holds_result(entry):
                continue
            # Or the agent would not know that the work was done, and have it done again.
            remark = {"text": prompts.result_blocked(entry.text), "attachments": (), "citations": ()}
            screened = whole.model_copy(update=remark)
        if screened != whole:  # The rewrite stands for it in this session, and in all that it passes on.
            (rewrite,) = cleaning.seal([whole], [screened])
            changed[entry.id] = job.keep(rewrite := await job.shortened(rewrite))
            entry = rewrite
        passed.append(entry)
    if changed:
        job.unsaved.barred += changed
        job.report(Screened(envelope=envelope.id, entries=changed))
    return passed, blocked


def _is_input(entry: Entry) -> bool:
    """Not the list of the tools that a former member ran. Without that, its successor would repeat them."""
    return bool(entry.is_imported) or (entry.role == "note" and not entry.id.endswith(".ran"))


async def _screened(entry: Entry, judge: Judge) -> Entry:
    """All that a model would read of it. Raises `Blocked` for its text, or for that of an attached file."""
    try:
        text = await judge(entry.text)
    except Blocked:
        if not filters.is_nested(entry):
            raise
        # One message must not take the whole history with it.
        heading, *parts = filters.nested_parts(entry)
        parts = [part if await _label(part, judge) else prompts.MESSAGE_WITHHELD for part in parts]
        text = await judge("\n".join([heading, *parts]))
    entry = entry.with_text(text)
    if not entry.attachments and not entry.citations:
        return entry
    files = [await _screened_file(file, judge) for file in entry.attachments]
    citations = []
    for cited in entry.citations:
        words = " ".join(
            filter(None, (cited.title, cited.filename, cited.url, cited.file_id, cited.container_id))
        )
        citations += [cited] if await _label(words, judge) == words else []
    return entry.model_copy(update={"attachments": tuple(files), "citations": tuple(citations)})


async def _screened_file(attachment: Attachment, judge: Judge) -> Attachment:
    changed = {}
    if file := TextFile.at(attachment.url):
        passed = await judge(text := file.readable)
        if file.encoding != "utf-8":  # A vendor may take it for UTF-8, and so read what nobody has judged.
            changed["url"] = file.in_utf8().url_with(passed)
        elif passed != text:
            changed["url"] = file.url_with(passed)
    if name := attachment.filename:
        # Some vendors tell a file's type by the ending of its name.
        changed["filename"] = await _label(name, judge) or "file" + "".join(re.findall(r"\.\w{1,5}$", name))
    return attachment.model_copy(update=changed)


async def _label(text: str, judge: Judge) -> str:
    """Empty if it is blocked. That costs no message, as a rule for messages may well refuse a bare name."""
    try:
        return await judge(text)
    except Blocked:
        return ""
