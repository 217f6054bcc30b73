"""Taking a model's response into the session: guarded, checked against the output type, and recorded."""

import json
from typing import Any

from pydantic import ValidationError

from callboard.actors import prompts, user_code
from callboard.actors.job import Desk
from callboard.actors.session import changes as c
from callboard.messages.errors import TurnFailed
from callboard.messages.steps import Finish, Said
from callboard.messages.transcript import Entry
from callboard.messages.values import new_id, well_formed
from callboard.models.view import Completion
from callboard.team.signatures import complaints, parse_answer

REPAIRS = 2


async def take_response(desk: Desk, completion: Completion) -> Finish | None:
    """Add a response to the session. Gives the job's result if the response is that."""
    agent, output = desk.agent, completion.output
    if output.text and agent.output_guardrails:
        completion = await _guard_output(desk, completion)
        output = completion.output
    value: Any = None
    if agent.output and not output.calls:
        try:
            value = parse_answer(agent.output, output.text).model_dump(mode="json", by_alias=True)
        except ValidationError as error:
            _send_back_for_repair(desk, completion, complaints(error))
            return None
    _record(desk, completion, public=True)
    if output.calls:
        return None
    if desk.session.answers < agent.rounds:
        desk.change(c.Cued(text=prompts.GO_ON))
        return None
    typed_return = agent.output and desk.job.assignment
    return Finish(text=json.dumps(value, ensure_ascii=False) if typed_return else output.text, output=value)


async def _guard_output(desk: Desk, completion: Completion) -> Completion:
    # The server holds the response as it was, so the cursor survives only if that passes unchanged.
    desk.change(c.CursorDropped())
    output = completion.output
    text = well_formed(await user_code.guard(desk.agent.output_guardrails, desk.context(), output.text))
    if text == output.text:
        return completion
    citations = (
        Entry(role="assistant", text=output.text, citations=output.citations).with_text(text).citations
    )
    edited = output.model_copy(update={"text": text, "citations": citations, "edited": True})
    return Completion(edited, completion.usage, completion.model)


def _send_back_for_repair(desk: Desk, completion: Completion, complaint: str) -> None:
    assert desk.equipment.output
    desk.channel.reset()
    _record(desk, completion, public=False)
    if desk.session.answers > REPAIRS:
        raise TurnFailed(
            f"Agent {desk.agent.name!r} gave {desk.session.answers} answers that do not fit "
            f"{desk.equipment.output.name}. The last: {complaint}."
        )
    desk.change(
        c.Briefed(
            author="callboard", text=prompts.repair(complaint, json.dumps(desk.equipment.output.schema))
        )
    )


def _record(desk: Desk, completion: Completion, *, public: bool) -> None:
    output, entry = completion.output, None
    position = max(desk.job.position, desk.session.position) + 1
    if public and output.text.strip():
        said = Entry(
            role="assistant",
            author=desk.agent.name,
            text=output.text,
            citations=output.citations,
            position=position,
        )
        entry = desk.keep(said)
        desk.report(Said(entry=entry))
        output = output.model_copy(update={"text": "", "citations": ()})
    desk.change(
        c.Responded(
            position=position,
            output=output,
            entry=entry,
            refs=tuple(new_id("call") for _ in output.calls),
            cursor=completion.cursor,
            conversation=desk.job.conversation,
            tokens=completion.usage.total_tokens,
        )
    )
