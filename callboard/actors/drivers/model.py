"""Getting the model's next response, and mending a view that its server will not take."""

from callboard.actors import user_code
from callboard.actors.drivers import refusals
from callboard.actors.drivers.model_call import NullListener, ask
from callboard.actors.job import JobContext
from callboard.actors.session import compaction
from callboard.actors.session.session import Session
from callboard.actors.tools.toolset import Toolset
from callboard.messages.errors import TurnFailed
from callboard.messages.values import well_formed
from callboard.models.view import Completion, ContextOverflow, Declined, InputRefused, Prompt

_COMPACTIONS = 2


async def think(job: JobContext, toolset: Toolset) -> Completion:
    agent, instructions = job.agent, await _instructions(job)
    if compaction.is_nearly_full(job, instructions):
        await compaction.compact(job)
    tools = [job.replica.spec(offered) for offered in toolset.values()]
    listener = NullListener() if agent.output_guardrails else job.channel

    async def attempt(session: Session) -> Completion:
        view, cursor = session.view(), session.cursor
        prompt = Prompt(agent.name, instructions, view, tools, agent.hosted_tools, job.replica.output, cursor)
        try:
            return await ask(job, job.role.model, prompt, listener)
        except Declined:
            if agent.output_guardrails:  # Its words have passed no guardrail.
                raise TurnFailed(f"The model of agent {agent.name!r} refused to answer.") from None
            raise

    compactions = 0
    while True:
        try:
            try:
                return await attempt(job.session)
            except InputRefused as refusal:
                return await refusals.work_around(job, refusal, attempt)
        except ContextOverflow:
            if (compactions := compactions + 1) > _COMPACTIONS or not await compaction.compact(job):
                raise


async def _instructions(job: JobContext) -> str:
    given = job.agent.instructions
    text = given if isinstance(given, str) else await user_code.consult("instructions", given, job.context())
    if not isinstance(text, str):
        raise TurnFailed(
            f"The instructions of agent {job.agent.name!r} gave {type(text).__name__}, not text."
        )
    return well_formed(text)
