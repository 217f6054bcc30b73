"""The driver that asks a model for each step, and mends a view that the model's server will not take."""

from dataclasses import replace
from functools import partial
from typing import Any

from callboard.actors import prompts, spans, user_code
from callboard.actors.drivers import refusals
from callboard.actors.drivers.model_response import take_response
from callboard.actors.job import JobContext
from callboard.actors.session import compaction
from callboard.actors.session.session import Session
from callboard.actors.tools.toolset import current_toolset
from callboard.actors.transfers import Task
from callboard.messages.errors import TurnFailed
from callboard.messages.steps import Finish
from callboard.messages.transcript import Entry
from callboard.messages.values import well_formed
from callboard.models.view import (
    Completer,
    Completion,
    ContextOverflow,
    Declined,
    InputRefused,
    Listener,
    ModelError,
    OutputSpec,
    Prompt,
    ToolSpec,
)
from callboard.team.context import ModelCall
from callboard.team.edges import Edge, Handoff
from callboard.team.model import Model
from callboard.team.names import tool_name
from callboard.team.signatures import schema_of
from callboard.team.team import Role
from callboard.team.tools import Tool

_COMPACTIONS = 2
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class ModelDriver:
    def __init__(self, role: Role, models: Completer) -> None:
        self._role = role
        self._models = models
        agent = role.agent
        self._output = (
            OutputSpec(tool_name("", agent.output.__name__), schema_of(agent.output))
            if agent.output
            else None
        )
        declared: list[Tool[..., Any] | Edge] = [*agent.tools, *agent.handoffs, *agent.workers]
        self._specs = {id(one): _describe(role, one) for one in declared}

    async def next_step(self, job: JobContext) -> Finish | None:
        await job.obtain_permit()  # First, since it also brings the newest data, which conditions read.
        job.toolset = await current_toolset(job)
        tools = [self._specs.get(id(one)) or _describe(self._role, one) for one in job.toolset.values()]
        instructions, summarise = await _instructions(job), partial(self._summarise, job)
        if compaction.is_nearly_full(job, instructions):
            await compaction.compact(job, summarise)
        attempt = partial(self._respond_to, job, instructions, tools)
        compactions = 0
        while True:
            try:
                try:
                    completion = await attempt(job.session)
                except InputRefused as refusal:
                    completion = await refusals.work_around(job, refusal, attempt)
            except ContextOverflow:
                if (compactions := compactions + 1) > _COMPACTIONS or not await compaction.compact(
                    job, summarise
                ):
                    raise
            else:
                return await take_response(job, completion, self._output)

    async def close(self) -> None:
        await self._models.close()

    async def _respond_to(
        self, job: JobContext, instructions: str, tools: list[ToolSpec], session: Session
    ) -> Completion:
        agent = job.agent
        prompt = Prompt(
            agent.name, instructions, session.view(), tools, agent.hosted_tools, self._output, session.cursor
        )
        try:
            return await self._call(
                job, self._role.model, prompt, _NullListener() if agent.output_guardrails else job.channel
            )
        except Declined:
            if agent.output_guardrails:  # Its words have passed no guardrail.
                raise TurnFailed(f"The model of agent {agent.name!r} refused to answer.") from None
            raise

    async def _summarise(self, job: JobContext, text: str) -> str:
        prompt = Prompt(job.agent.name, prompts.SUMMARISER, [Entry(role="user", text=text)])
        model = replace(self._role.model, state="local")
        return (await self._call(job, model, prompt, _NullListener())).output.text

    async def _call(self, job: JobContext, model: Model, prompt: Prompt, listener: Listener) -> Completion:
        """One model call, under a permit and inside the user's hooks."""

        async def complete() -> Completion:
            job.channel.calling()
            with spans.model_call(job, model, prompt) as describe:
                try:
                    completion = await self._models.complete(model, prompt, listener)
                except ModelError as error:
                    job.spend(error.usage.model_copy(update={"model_calls": 1}))
                    raise
                describe(completion)
            job.spend(completion.usage)
            return completion

        await job.obtain_permit()
        if not self._role.hooks:
            return await complete()
        action = ModelCall(model.name, prompt.instructions, tuple(tool.name for tool in prompt.tools))
        return await user_code.observed(self._role.hooks, job.context(), action, complete)


class _NullListener:
    """For text that no caller may see, or not yet."""

    def text(self, delta: str) -> None:
        pass

    def reset(self) -> None:
        pass


async def _instructions(job: JobContext) -> str:
    given = job.agent.instructions
    text = given if isinstance(given, str) else await user_code.consult("instructions", given, job.context())
    if not isinstance(text, str):
        raise TurnFailed(
            f"The instructions of agent {job.agent.name!r} gave {type(text).__name__}, not text."
        )
    return well_formed(text)


def _describe(role: Role, offered: Tool[..., Any] | Edge) -> ToolSpec:
    if isinstance(offered, Tool):
        return ToolSpec(offered.name, offered.description, offered.parameters.schema)
    about = role.descriptions[offered.target]
    if isinstance(offered, Handoff):
        parameters = schema_of(offered.input) if offered.input else _NO_ARGUMENTS
        return ToolSpec(offered.tool_name, prompts.handoff_description(offered.target, about), parameters)
    description = prompts.worker_description(offered.target, about)
    return ToolSpec(offered.tool_name, description, schema_of(offered.input or Task))
