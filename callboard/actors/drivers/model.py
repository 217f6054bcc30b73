"""The driver that asks a model for each step, and mends a view that the model's server will not take."""

import hashlib
import logging
from dataclasses import dataclass, field, replace
from typing import Any

from callboard.actors import prompts, spans, user_code
from callboard.actors.drivers import refusals
from callboard.actors.drivers.encoded_arguments import decoded
from callboard.actors.drivers.model_response import REPAIRS, take_response
from callboard.actors.job import JobContext
from callboard.actors.session import compaction
from callboard.actors.session.changes import CursorDropped
from callboard.actors.session.session import Session
from callboard.actors.tools.toolset import current_toolset
from callboard.actors.transfers import Task
from callboard.messages.errors import TurnFailed
from callboard.messages.steps import Finish, Warned
from callboard.messages.transcript import Entry
from callboard.messages.values import well_formed
from callboard.models.view import (
    Completer,
    Completion,
    ContextOverflow,
    Declined,
    EmptyAnswer,
    InputRefused,
    Listener,
    ModelError,
    NullListener,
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

log = logging.getLogger("callboard")

_COMPACTIONS = 2
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_TRUNCATED = Warned(
    outcome="truncated",
    text="The model's server counted far fewer tokens than it was sent, so it seems to cut long prompts. "
    "Give it a larger window (for Ollama, OLLAMA_CONTEXT_LENGTH), and set Model(context_window=...) to that.",
)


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
        self._specs = {id(one): describe_tool(role, one) for one in declared}

    async def next_step(self, job: JobContext) -> Finish | None:
        await job.obtain_permit()  # First, since it also brings the newest data, which conditions read.
        job.toolset = await current_toolset(job)
        tools = [self._specs.get(id(one)) or describe_tool(self._role, one) for one in job.toolset.values()]
        output = self._output if job.agent.output else None
        step = _ModelStep(job, self._models, await _instructions(job), tools, output)
        try:
            completion = await step.complete()
            return await take_response(job, completion, output) if completion else Finish(text="")
        finally:
            # Last, since a stored event ends the text that is being streamed.
            for warning in dict.fromkeys(filter(None, step.warnings)):
                log.warning("Agent %r in conversation %r: %s", job.agent.name, job.conversation, warning.text)
                job.report(warning)

    async def close(self) -> None:
        await self._models.close()


@dataclass(slots=True)
class _ModelStep:
    """The model calls that it takes to get one response."""

    job: JobContext
    models: Completer
    instructions: str
    tools: list[ToolSpec]
    output: OutputSpec | None
    warnings: list[Warned | None] = field(default_factory=list)

    async def complete(self) -> Completion | None:
        """None if the tools have done all there was to do, and the model has nothing to add."""
        job = self.job
        try:
            return await self._fit_and_respond()
        except ModelError as error:
            if isinstance(error, EmptyAnswer) and not self.output and _tools_just_worked(job.session):
                job.change(CursorDropped())  # The server may have kept the empty responses.
                return None
            if not error.may_lie_in_view:
                raise
            if remedy := await refusals.with_summary(job, error, self._respond, self._summarise):
                return self._adopt(remedy)
            refusals.blame_newest_message(job, error)
            if isinstance(error, Declined) and job.agent.output_guardrails:  # Its words have passed none.
                raise TurnFailed(
                    f"The model of agent {job.agent.name!r} refused to answer.", code="refused"
                ) from None
            raise

    async def _fit_and_respond(self) -> Completion:
        job = self.job
        if compaction.is_nearly_full(job, self.instructions):
            self.warnings.append(compaction.clip_to_window(job))
            if compaction.is_nearly_full(job, self.instructions):
                await compaction.compact(job, self._summarise)
        compactions = 0
        while True:
            try:
                try:
                    return await self._respond(job.session)
                except InputRefused as refusal:
                    if remedy := await refusals.without_refused(job, refusal, self._respond):
                        return self._adopt(remedy)
                    raise
            except ContextOverflow:
                clipped = compaction.clip_by_half(job) if compaction.is_mostly_newest(job.session) else None
                if (
                    not clipped
                    and compactions < _COMPACTIONS
                    and await compaction.compact(job, self._summarise)
                ):
                    compactions += 1
                elif clipped := clipped or compaction.clip_by_half(job):
                    self.warnings.append(clipped)
                else:
                    raise

    def _adopt(self, remedy: refusals.Remedy) -> Completion:
        for change in remedy.changes:
            self.job.change(change)
        self.warnings.append(remedy.warning)
        return remedy.completion

    async def _respond(self, session: Session) -> Completion:
        job, agent, view = self.job, self.job.agent, session.view()
        prompt = Prompt(
            agent.name,
            self.instructions,
            view,
            self.tools,
            agent.hosted_tools,
            self.output,
            session.cursor,
            key=self._key(len(view), sum([len(item.text) for item in view])),
            must_fit=self.output is not None and session.answers >= REPAIRS,
        )
        completion = await self._call(
            job.role.model, prompt, NullListener() if agent.output_guardrails else job.channel
        )
        if completion.is_truncated:
            self.warnings.append(_TRUNCATED)
        output = completion.output
        if (calls := tuple(decoded(call, self.tools) for call in output.calls)) != output.calls:
            return replace(completion, output=output.model_copy(update={"calls": calls}))
        return completion

    async def _summarise(self, text: str) -> str:
        view = [Entry(role="user", text=text)]
        prompt = Prompt(self.job.agent.name, prompts.SUMMARISER, view, key=self._key(text))
        model = replace(self.job.role.model, state="local")
        if not (summary := (await self._call(model, prompt, NullListener())).output.text):
            raise ModelError(f"Model {model.name!r} gave a call in place of a summary.", code="bad_answer")
        return summary

    def _key(self, *request: object) -> str:
        """Made of what a resumed job has too. `request` tells apart the calls at one position."""
        job = self.job
        place = f"{job.conversation} {job.id} {job.session.position} {request}"
        return hashlib.sha256(place.encode()).hexdigest()[:40]

    async def _call(self, model: Model, prompt: Prompt, listener: Listener) -> Completion:
        """One model call, under a permit and inside the user's hooks."""
        job = self.job

        async def complete() -> Completion:
            job.channel.calling()
            with spans.model_call(job, model, prompt) as describe:
                try:
                    completion = await self.models.complete(model, prompt, listener)
                except ModelError as error:
                    job.spend(error.usage.model_copy(update={"model_calls": 1}))
                    raise
                describe(completion)
            job.spend(completion.usage)
            return completion

        await job.obtain_permit()
        if not job.role.hooks:
            return await complete()
        action = ModelCall(model.name, prompt.instructions, tuple(tool.name for tool in prompt.tools))
        return await user_code.observed(job.role.hooks, job.context(), action, complete)


def _tools_just_worked(session: Session) -> bool:
    calls = session.exchange.calls if session.exchange else ()
    return bool(calls) and all(call.result and call.result.outcome == "ok" for call in calls)


async def _instructions(job: JobContext) -> str:
    given = job.agent.instructions
    text = given if isinstance(given, str) else await user_code.consult("instructions", given, job.context())
    if not isinstance(text, str):
        raise TurnFailed(
            f"The instructions of agent {job.agent.name!r} gave {type(text).__name__}, not text."
        )
    return well_formed(text)


def describe_tool(role: Role, offered: Tool[..., Any] | Edge) -> ToolSpec:
    if isinstance(offered, Tool):
        return ToolSpec(offered.name, well_formed(offered.description), offered.parameters.schema)
    about = well_formed(role.descriptions[offered.target])
    if isinstance(offered, Handoff):
        parameters = schema_of(offered.input) if offered.input else _NO_ARGUMENTS
        return ToolSpec(offered.tool_name, prompts.handoff_description(offered.target, about), parameters)
    description = prompts.worker_description(offered.target, about)
    return ToolSpec(offered.tool_name, description, schema_of(offered.input or Task))
