"""Getting the model's next response, and mending a view that its server will not take."""

from callboard.actors import user_code
from callboard.actors.drivers import refusals
from callboard.actors.drivers.model_call import Silence, ask
from callboard.actors.job import Desk
from callboard.actors.session import compaction
from callboard.actors.session.session import Session
from callboard.actors.tools.toolset import Offer
from callboard.messages.errors import TurnFailed
from callboard.messages.values import well_formed
from callboard.models.view import Completion, ContextOverflow, Declined, InputRefused, Prompt

_COMPACTIONS = 2


async def think(desk: Desk, offer: Offer) -> Completion:
    agent, instructions = desk.agent, await _instructions(desk)
    if compaction.is_nearly_full(desk, instructions):
        await compaction.compact(desk)
    tools = [desk.equipment.spec(offered) for offered in offer.values()]
    listener = Silence() if agent.output_guardrails else desk.channel

    async def attempt(session: Session) -> Completion:
        view, cursor = session.view(), session.cursor
        prompt = Prompt(
            agent.name, instructions, view, tools, agent.hosted_tools, desk.equipment.output, cursor
        )
        try:
            return await ask(desk, desk.role.model, prompt, listener)
        except Declined:
            if agent.output_guardrails:  # Its words have passed no guardrail.
                raise TurnFailed(f"The model of agent {agent.name!r} refused to answer.") from None
            raise

    compactions = 0
    while True:
        try:
            try:
                return await attempt(desk.session)
            except InputRefused as refusal:
                return await refusals.work_around(desk, refusal, attempt)
        except ContextOverflow:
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
