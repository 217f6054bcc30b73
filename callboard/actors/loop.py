"""The one step loop. A fresh job, a resumed one and one recovered after a crash all start at the top."""

import json
import logging
import re
from typing import Any

from pydantic import ValidationError

from callboard.actors import changes as c
from callboard.actors import compaction, inbox, user_code, wording
from callboard.actors.asking import Silence, ask
from callboard.actors.calls import Calls
from callboard.actors.desk import Desk
from callboard.actors.offer import Offer, make_offer
from callboard.actors.sending import FilterFailed
from callboard.messages.errors import CallboardError, Problem, TurnFailed
from callboard.messages.steps import Fail, Finish, Said, Then
from callboard.messages.transcript import Entry
from callboard.messages.values import new_id, well_formed
from callboard.models.view import Completion, ContextOverflow, Prompt
from callboard.team.signatures import complaints

log = logging.getLogger("callboard")

REPAIRS = 2
_COMPACTIONS = 2
_FENCED = re.compile(r"\s*```(?:json)?(.*)```\s*", re.DOTALL)


async def work(desk: Desk) -> Then:
    """Take the job as far as it goes here, and say how that ends."""
    try:
        await inbox.receive(desk)
        offer = await make_offer(desk) if desk.session.exchange else {}
        while True:
            exchange = desk.session.exchange
            if exchange and exchange.calls and (ending := await Calls(desk, exchange, offer).answer()):
                return ending
            await desk.obtain_permit()
            offer = await make_offer(desk)
            if finish := await _take_response(desk, await _think(desk, offer)):
                return await _finish(desk, finish)
    except CallboardError as error:
        desk.channel.reset()
        return Fail(problem=Problem.of(error), whole_turn=isinstance(error, FilterFailed))
    except Exception as error:
        log.exception("Agent %r failed unexpectedly", desk.agent.name)
        return Fail(
            problem=Problem.of(TurnFailed(f"Agent {desk.agent.name!r} failed: {user_code.describe(error)}"))
        )


async def _think(desk: Desk, offer: Offer) -> Completion:
    agent, instructions = desk.agent, await _instructions(desk)
    if compaction.is_nearly_full(desk, instructions):
        await compaction.compact(desk)
    tools = [desk.equipment.spec(offered) for offered in offer.values()]
    compactions = 0
    while True:
        view, cursor = desk.session.view(), desk.session.cursor
        prompt = Prompt(
            agent.name, instructions, view, tools, agent.hosted_tools, desk.equipment.output, cursor
        )
        try:
            return await ask(
                desk, desk.role.model, prompt, Silence() if agent.output_guardrails else desk.channel
            )
        except ContextOverflow:
            desk.channel.reset()
            if (compactions := compactions + 1) > _COMPACTIONS or not await compaction.compact(desk):
                raise


async def _instructions(desk: Desk) -> str:
    given = desk.agent.instructions
    text = given if isinstance(given, str) else await user_code.consult("instructions", given, desk.context())
    if not isinstance(text, str):
        raise TurnFailed(
            f"The instructions of agent {desk.agent.name!r} gave {type(text).__name__}, not text."
        )
    return well_formed(text)


async def _take_response(desk: Desk, completion: Completion) -> Finish | None:
    """Add a response to the session. Gives the job's result if the response is that."""
    agent, output = desk.agent, completion.output
    if output.text and agent.output_guardrails:
        completion = await _guard_output(desk, completion)
        output = completion.output
    value: Any = None
    if agent.output and not output.calls:
        try:
            fenced = _FENCED.fullmatch(output.text)
            parsed = agent.output.model_validate_json(fenced[1] if fenced else output.text)
            value = parsed.model_dump(mode="json", by_alias=True, round_trip=True)
        except ValidationError as error:
            _send_back_for_repair(desk, completion, complaints(error))
            return None
    _record(desk, completion, public=True)
    if output.calls:
        return None
    if not agent.output and desk.session.answers < agent.rounds:
        desk.change(c.Cued(text=wording.GO_ON))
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
            author="callboard", text=wording.repair(complaint, json.dumps(desk.equipment.output.schema))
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


async def _finish(desk: Desk, finish: Finish) -> Finish:
    if desk.role.close_when and not desk.job.assignment:
        desk.unsaved.close |= bool(
            await user_code.consult("closing condition", desk.role.close_when, desk.context())
        )
    return finish
