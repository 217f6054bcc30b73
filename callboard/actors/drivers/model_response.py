"""Taking a model's response into the session: guarded, checked against the output type, and recorded."""

import json
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from callboard.actors import prompts
from callboard.actors.job import JobContext
from callboard.actors.screening import guard_output
from callboard.actors.session import changes as c
from callboard.messages import exact_json
from callboard.messages.errors import TurnFailed
from callboard.messages.steps import Finish, Said
from callboard.messages.transcript import Entry
from callboard.messages.typed.carrying import readable
from callboard.messages.typed.exact_form import form_of_parsed, whole_form
from callboard.messages.values import new_id
from callboard.models.view import Completion, OutputSpec
from callboard.team.signatures import mismatches, parse_answer

REPAIRS = 2
_REPORT_CHARACTERS = 200


async def take_response(job: JobContext, completion: Completion, spec: OutputSpec | None) -> Finish | None:
    """Add a response to the session. Gives the job's result if the response is that."""
    agent, output = job.agent, completion.output
    if output.text and agent.output_guardrails:
        completion = await _guard_output(job, completion)
        output = completion.output
    value: Any = None
    answer = None
    text = completion.final if spec and completion.final is not None else output.text
    if agent.output and spec and not output.calls:
        try:
            answer = parse_answer(agent.output, text)
            value = answer.model_dump(mode="json", by_alias=True)
        except ValidationError as error:
            _send_back_for_repair(job, completion, spec, mismatches(error))
            return None
    _record(job, completion, public=True)
    if output.calls:
        return None
    if job.session.answers < agent.rounds:
        job.change(c.ReminderAdded(text=prompts.GO_ON))
        return None
    # A secret has no exact form. The caller reads it from the model's own words.
    exact = form_of_parsed(answer) if job.assignment or whole_form(answer) else None
    if agent.output and job.assignment:
        text = exact_json.dumps(readable(answer, value))
    return Finish(text=text if agent.output else with_report(job, text), output=value, exact=exact)


def with_report(job: JobContext, answer: str) -> str:
    """A worker may give its report beside a call, and then add nothing, or only "see above".

    The user has read that report, but an assigner gets nothing else than the answer.
    """
    report = job.session.said.text if job.session.said and job.body else ""
    if len(report) <= len(answer):
        return answer
    # Code may parse the answer, so it is not given a mere "Let me look that up" with it.
    is_for_code = job.body and job.body.task_id
    if is_for_code and answer and len(report) < _REPORT_CHARACTERS and "above" not in answer.lower():
        return answer
    return f"{report}\n\n{answer}".rstrip()


async def _guard_output(job: JobContext, completion: Completion) -> Completion:
    # The server holds the response as it was, so the cursor survives only if that passes unchanged.
    job.change(c.CursorDropped())
    output = completion.output
    text = await guard_output(job, output.text)
    if text == output.text:
        return completion
    commentary = output.text.removesuffix(completion.final or output.text)
    citations = (
        Entry(role="assistant", text=output.text, citations=output.citations).with_text(text).citations
    )
    edited = output.model_copy(update={"text": text, "citations": citations, "edited": True})
    return replace(completion, output=edited, cursor=None, final=text.removeprefix(commentary))


def _send_back_for_repair(job: JobContext, completion: Completion, spec: OutputSpec, mismatch: str) -> None:
    job.channel.reset()
    _record(job, completion, public=False)
    if job.session.answers > REPAIRS:
        raise TurnFailed(
            f"Agent {job.agent.name!r} gave {job.session.answers} answers that do not fit "
            f"{spec.name}. The last: {mismatch}.",
            code="bad_answer",
        )
    job.change(c.NoteAdded(author="callboard", text=prompts.repair(mismatch, json.dumps(spec.schema))))


def _record(job: JobContext, completion: Completion, *, public: bool) -> None:
    output, entry = completion.output, None
    position = max(job.frame.position, job.session.position) + 1
    if public and output.text.strip():
        said = Entry(
            role="assistant",
            author=job.agent.name,
            text=output.text,
            citations=output.citations,
            position=position,
            phase=completion.phase,
        )
        entry = job.keep(said)
        job.report(Said(entry=entry))
        output = output.model_copy(update={"text": "", "citations": ()})
    job.change(
        c.Responded(
            position=position,
            output=output,
            entry=entry,
            refs=tuple(new_id("call") for _ in output.calls),
            cursor=completion.cursor,
            conversation=job.conversation,
            tokens=completion.size,
            input_tokens=completion.counted or None,
        )
    )
