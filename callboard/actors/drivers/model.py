"""The driver that asks a model for each step."""

import logging
from functools import partial
from typing import Any

from callboard.actors import answers, inbox, prompts, user_code
from callboard.actors.drivers.call_recorder import CallRecorder
from callboard.actors.drivers.model_response import take_response, with_report
from callboard.actors.drivers.model_step import ModelStep
from callboard.actors.drivers.rate_limit_client import RateLimitClient
from callboard.actors.job import JobContext
from callboard.actors.session.changes import Noted, Opened
from callboard.actors.session.clearing import SET_ASIDE, withdraw_outdated
from callboard.actors.tools.execution import checked_memo
from callboard.actors.transfers import Task
from callboard.messages.errors import Blocked, Diverged, TurnFailed
from callboard.messages.steps import Finish, Warned
from callboard.messages.values import well_formed
from callboard.models.view import Completer, Completion, ModelError, OutputSpec, ToolSpec
from callboard.team.edges import Edge, Handoff, Worker
from callboard.team.names import tool_name
from callboard.team.signatures import schema_of
from callboard.team.team import Role
from callboard.team.tools import Tool

log = logging.getLogger("callboard")

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class ModelDriver:
    def __init__(self, role: Role, models: Completer, limits: RateLimitClient) -> None:
        self._role = role
        self._models, self._limits = models, limits
        agent = role.agent
        self._output = (
            OutputSpec(tool_name("", agent.output.__name__), schema_of(agent.output))
            if agent.output
            else None
        )
        self._specs = declared_tools(role)
        self._recorder = CallRecorder(self._specs.values())

    def has_news(self, job: JobContext) -> bool:
        # A model is shown a response's results all together. A workflow's calls must not go on under it.
        return job.session.run is not None

    async def next_step(self, job: JobContext) -> Finish | None:
        if job.session.run:
            raise Diverged(f"{job.agent.name!r} was a workflow when this turn began, and is now an agent.")
        # First, since it also brings new messages, and the newest data, which conditions read.
        await job.obtain_permit(between_steps=True)
        if job.playback:
            await job.playback.before_step(job)
        await inbox.receive_messages(job)
        await answers.take_arrivals(job)
        if job.agent.toolkits and not job.session.is_opened:
            await _open_session(job)
        withdraw_outdated(job)
        await job.refresh_toolset()
        tools = partial(self._tools, job)
        output = self._output if job.agent.output else None
        step = ModelStep(
            job, self._models, self._limits, self._recorder, await _instructions(job), tools, output
        )
        try:
            try:
                completion: Completion | None = await step.complete()
            except ModelError as error:
                completion = await step.recover(error)
            return (
                await take_response(job, completion, output)
                if completion
                else Finish(text=with_report(job, ""))
            )
        finally:
            # Last, since a stored event ends the text that is being streamed.
            for warning in dict.fromkeys(filter(None, step.warnings)):
                level = logging.INFO if warning is SET_ASIDE else logging.WARNING
                log.log(
                    level, "Agent %r in conversation %r: %s", job.agent.name, job.conversation, warning.text
                )
                job.report(warning)

    def _tools(self, job: JobContext) -> list[ToolSpec]:
        return [
            self._specs.get(id(one)) or _describe(self._role, one) for one in job.toolset.shown(job).values()
        ]

    async def close(self) -> None:
        await self._models.close()


async def _instructions(job: JobContext) -> str:
    given = job.agent.instructions
    text = given if isinstance(given, str) else await user_code.consult("instructions", given, job.context())
    if not isinstance(text, str):
        raise TurnFailed(
            f"The instructions of agent {job.agent.name!r} gave {type(text).__name__}, not text."
        )
    return well_formed("\n\n".join(filter(None, [text, *(kit.instructions() for kit in job.agent.toolkits)])))


async def _open_session(job: JobContext) -> None:
    """What is read from files is input, so it passes the guardrails. What they block is left out."""
    if job.playback and (recorded := job.playback.opening(job)) is not None:
        job.change(Opened(text=recorded))
        return
    ctx, notes = job.context(), []
    ctx._workspaces = job.workspaces(is_tool=False)  # The note is recorded whole, so its reads need not be.
    memo = job.with_memo(ctx)
    for kit in job.agent.toolkits:
        if note := await kit.opening(ctx):
            try:
                notes.append(await user_code.guard(job.agent.input_guardrails, ctx, note))
            except user_code.GuardrailFailed:
                raise
            except Blocked:
                job.report(
                    Warned(outcome="hidden", text=f"An input guardrail has blocked the note of {kit!r}.")
                )
    if written := checked_memo(memo):
        job.change(Noted(memo=written))
    job.change(Opened(text=well_formed("\n\n".join(notes))))


def declared_tools(role: Role) -> dict[int, ToolSpec]:
    """As the model is told of them, by the identity of each tool and edge."""
    declared: list[Tool[..., Any] | Edge] = [*role.agent.tools, *role.agent.handoffs, *role.agent.workers]
    return {id(one): _describe(role, one) for one in declared}


def _describe(role: Role, offered: Tool[..., Any] | Edge) -> ToolSpec:
    if isinstance(offered, Tool):
        about = well_formed(offered.description)
        about = prompts.in_background(about) if offered.background else about
        return ToolSpec(offered.name, about, offered.parameters.schema)
    about = well_formed(role.descriptions[offered.target])
    if isinstance(offered, Handoff):
        parameters = schema_of(offered.input) if offered.input else _NO_ARGUMENTS
        return ToolSpec(offered.tool_name, prompts.handoff_description(offered.target, about), parameters)
    description = prompts.worker_description(offered.target, about)
    if isinstance(offered, Worker) and offered.background:
        description = prompts.in_background(description)
    return ToolSpec(offered.tool_name, description, schema_of(offered.input or Task))
