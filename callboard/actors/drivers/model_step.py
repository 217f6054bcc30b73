"""Getting one response from a model, and mending a view that its server will not take."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from callboard.actors import prompts, spans, user_code
from callboard.actors.drivers import refusals
from callboard.actors.drivers.call_recorder import CallRecorder, Stopwatch
from callboard.actors.drivers.encoded_arguments import decoded
from callboard.actors.drivers.model_response import REPAIRS
from callboard.actors.drivers.rate_limit_client import QuotaChanged, RateLimitClient
from callboard.actors.job import JobContext
from callboard.actors.session import clearing, compaction
from callboard.actors.session.changes import CursorDropped
from callboard.actors.session.session import Session
from callboard.messages.errors import CallboardError, TurnFailed
from callboard.messages.steps import Warned
from callboard.messages.timings import group_of
from callboard.messages.transcript import Attachment, Entry
from callboard.messages.usage import Usage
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
    View,
    ViewItem,
    text_length,
)
from callboard.team.context import ModelCall
from callboard.team.model import ANSWER_LIMITS, Model
from callboard.team.prices import most_cost

_COMPACTIONS = 2
_SUMMARY_TOKENS = 4_096
_ANSWER_FORMS = ("stop", "stop_sequences", "response_format", "tool_choice")


@dataclass(slots=True)
class ModelStep:
    """The model calls that it takes to get one response."""

    job: JobContext
    models: Completer
    limits: RateLimitClient
    recorder: CallRecorder
    instructions: str
    describe_tools: Callable[[], list[ToolSpec]]
    output: OutputSpec | None
    warnings: list[Warned | None] = field(default_factory=list)
    compactions: int = 0
    watch: Stopwatch = field(default_factory=Stopwatch)

    async def complete(self) -> Completion:
        job = self.job
        if job.session.unseen and clearing.set_aside_large(job):
            self.warnings.append(clearing.SET_ASIDE)
        if compaction.is_nearly_full(job, self.instructions):
            self.warnings.append(compaction.clip_to_window(job))
            if compaction.is_nearly_full(job, self.instructions):
                await compaction.make_room(job, self.instructions, self._summarise)
        while True:
            try:
                try:
                    return await self._respond(job.session)
                except InputRefused as refusal:
                    if remedy := await refusals.without_refused(job, refusal, self._respond):
                        return self._adopt(remedy)
                    raise
            except ContextOverflow:
                if not await self._make_room():
                    raise

    async def recover(self, error: ModelError) -> Completion | None:
        """After `complete` has failed. None if the tools worked, and the model has nothing to add."""
        job = self.job
        if isinstance(error, EmptyAnswer) and not self.output and _tools_just_worked(job.session):
            job.change(CursorDropped())  # The server may have kept the empty responses.
            return None
        if remedy := await refusals.by_experiment(job, error, self._respond, self._summarise, self._control):
            return self._adopt(remedy)
        self.warnings.append(refusals.blame_newest_message(job, error))
        if isinstance(error, Declined) and job.agent.output_guardrails:  # Its words have passed none.
            raise TurnFailed(
                f"The model of agent {job.agent.name!r} refused to answer.", code="refused"
            ) from None
        raise error

    async def _make_room(self) -> bool:
        """Clipping loses what is newest, so it comes first only if a summary would gain little."""
        job = self.job
        clipped = compaction.clip_by_half(job) if compaction.is_mostly_newest(job.session) else None
        if not clipped and await compaction.clear_after_overflow(job):
            return True
        if not clipped and self.compactions < _COMPACTIONS and await compaction.compact(job, self._summarise):
            self.compactions += 1
            return True
        self.warnings.append(clipped := clipped or compaction.clip_by_half(job))
        return clipped is not None

    def _adopt(self, remedy: refusals.Remedy) -> Completion:
        for change in remedy.changes:
            self.job.change(change)
        self.warnings.append(remedy.warning)
        return remedy.completion

    async def _respond(self, session: Session) -> Completion:
        job, agent, view = self.job, self.job.agent, session.view()
        prompt = self._prompt(
            self.instructions,
            view,
            tools=self.describe_tools(),  # Making room may have added one.
            hosted_tools=agent.hosted_tools,
            output=self.output,
            cursor=session.cursor,
            key=self._key(len(view), view.total(text_length)),
            must_fit=self.output is not None and session.answers >= REPAIRS,
            found=_found_in_view(session) if job.toolset.catalog else None,
            counted=session.counted if session.tokens and self._only_grows(session) else 0,
        )
        listener = NullListener() if agent.output_guardrails else job.channel
        await job.obtain_permit()
        completion = await self._call(job.model, prompt, listener, session)
        output = completion.output
        if (calls := tuple(decoded(call, prompt.tools) for call in output.calls)) != output.calls:
            return replace(completion, output=output.model_copy(update={"calls": calls}))
        return completion

    def _only_grows(self, session: Session) -> bool:
        """Instructions and tools may change between calls, and a server may drop earlier reasoning."""
        agent = self.job.agent
        is_fixed = isinstance(agent.instructions, str) and not (agent.tool_sources or agent.client_tools)
        is_fixed = is_fixed and not any(edge.when for edge in (*agent.handoffs, *agent.workers))
        is_fixed = is_fixed and not (self.job.role.choose_model or any(one.when for one in agent.tools))
        return is_fixed and not session.cleaned().provider_items

    async def _summarise(self, text: str) -> str:
        view = [Entry(role="user", text=text)]
        prompt = self._prompt(prompts.SUMMARISER, view, key=self._key(text))
        model = _for_summaries(self.job.model)
        await self.job.obtain_permit()
        if not (summary := (await self._call(model, prompt, NullListener(), None)).output.text):
            raise ModelError(f"Model {model.name!r} gave a call in place of a summary.", code="bad_answer")
        return summary

    async def _control(self, attachments: tuple[Attachment, ...]) -> bool:
        """Whether the server takes a request that has the agent's settings and tools, but no history."""
        job = self.job
        view = [Entry(role="user", text="user: Hello.", attachments=attachments)]
        key = self._key("control", len(attachments))
        tools = self.describe_tools()
        prompt = self._prompt(
            prompts.SUMMARISER, view, tools=tools, hosted_tools=job.agent.hosted_tools, key=key
        )
        await job.obtain_permit()
        try:
            await self._call(_stateless(job.model), prompt, NullListener(), None)
        except ModelError as error:
            return error.code in ("incomplete", "bad_answer")  # What it answers does not matter.
        return True

    def _prompt(self, instructions: str, view: Sequence[ViewItem], **details: Any) -> Prompt:
        job, frame = self.job, self.job.frame
        return Prompt(
            job.agent.name,
            instructions,
            view,
            **details,
            rank=frame.rank or "live",
            tenant=frame.tenant,
            group=group_of(frame.tenant, frame.owner, frame.conversation),
            is_model_chosen=bool(job.role.choose_model),
            on_queue=job.channel.queueing,
            on_waited=self.watch.add_wait,
            on_usage=job.channel.spending,
        )

    def _key(self, *request: object) -> str:
        """Made of what a resumed or retried job has too. `request` tells apart the calls at one position."""
        job, session = self.job, self.job.session
        cause = session.task or (session.transcript[-1].originals if session.transcript else job.id)
        place = f"{job.conversation} {job.agent.name} {cause} {session.position} {request}"
        return hashlib.sha256(place.encode()).hexdigest()[:40]

    def _call(
        self, model: Model, prompt: Prompt, listener: Listener, shown: Session | None
    ) -> Awaitable[Completion]:
        """One model call, inside the user's hooks. The job must hold a permit."""
        job, call = self.job, partial(self._counted_call, model, prompt, listener, shown)
        if not job.role.hooks:
            return call()
        action = ModelCall(model.name, prompt.instructions, tuple(tool.name for tool in prompt.tools))
        return user_code.observed(job.role.hooks, job.context(), action, call)

    async def _counted_call(
        self, model: Model, prompt: Prompt, listener: Listener, shown: Session | None
    ) -> Completion:
        job = self.job
        if job.playback:
            await job.playback.before_model_call(job)
        self.watch.start(model.name)
        while True:
            try:
                if not job.has_quota:
                    return await self._recorded_call(model, prompt, listener, shown)
                async with await self._quota(model, prompt):
                    prompt = replace(prompt, is_under_quota=True)
                    return await self._recorded_call(model, prompt, listener, shown)
            except QuotaChanged:
                if prompt.cursor and not prompt.cursor.forks:  # A failed attempt may have added to it.
                    prompt = replace(prompt, cursor=None)
                await job.obtain_permit()
                job.has_quota = True

    async def _quota(self, model: Model, prompt: Prompt) -> AbstractAsyncContextManager[None]:
        estimate = partial(most_cost, model, _most_input_tokens(prompt))
        # The first look-up of a price loads the table.
        may_cost = estimate() if model.price and not model.fallback else await asyncio.to_thread(estimate)
        cost = partial(_cost_of_call, self.job, self.job.unsaved.usage)
        return self.limits.quota(prompt, may_cost, cost, self.job.channel.when_saved)

    async def _recorded_call(
        self, model: Model, prompt: Prompt, listener: Listener, shown: Session | None
    ) -> Completion:
        job, watch = self.job, self.watch
        job.channel.calling()
        with spans.model_call(job, model, prompt) as describe:
            try:
                completion = await self.models.complete(model, prompt, listener)
            except ModelError as error:
                usage = error.usage.model_copy(update={"model_calls": 1})
                job.spend(usage, error.by_model or {error.model or model.name: usage})
                self.recorder.record(job, prompt, shown, error, watch)
                raise
            except (QuotaChanged, CallboardError):  # It got no slot for its next attempt.
                _spend_on_attempts(job)
                raise
            describe(completion)
        job.spend(completion.usage, completion.by_model or {completion.model: completion.usage})
        self.recorder.record(job, prompt, shown, completion, watch)
        return completion


def _most_input_tokens(prompt: Prompt) -> int:
    """Half a token for each character is more than most text takes."""
    tools = sum(len(tool.description) + len(str(tool.parameters)) for tool in prompt.tools)
    return (len(prompt.instructions) + tools + View.of(prompt.view).total(text_length)) // 2


def _spend_on_attempts(job: JobContext) -> None:
    spent = {
        name: usage.model_copy(update={"model_calls": 0}) for name, usage in job.channel.spent_so_far.items()
    }
    if (usage := sum(spent.values(), Usage())).total_tokens:
        job.spend(usage, spent)


def _cost_of_call(job: JobContext, before: Usage | None) -> float:
    """One that was cut short has cost what it had come to."""
    return (
        (job.unsaved.usage.cost or 0)
        if job.unsaved.usage and job.unsaved.usage is not before
        else sum(usage.cost or 0 for usage in job.channel.spent_so_far.values())
    )


def _found_in_view(session: Session) -> set[str]:
    summarised = session.summary.position if session.summary else -1
    return {name for name, position in session.found.items() if position > summarised}


def _stateless(model: Model) -> Model:
    return replace(model, state="local", fallback=model.fallback and _stateless(model.fallback))


def _for_summaries(model: Model) -> Model:
    """Without the settings that keep answers short, which would cut every summary."""
    caps = [name for name in ANSWER_LIMITS if (model.settings.get(name) or 0) < _SUMMARY_TOKENS]
    settings = {name: value for name, value in model.settings.items() if name not in (*caps, *_ANSWER_FORMS)}
    return replace(
        model, state="local", settings=settings, fallback=model.fallback and _for_summaries(model.fallback)
    )


def _tools_just_worked(session: Session) -> bool:
    calls = session.exchange.calls if session.exchange else ()
    return bool(calls) and all(call.result and call.result.outcome == "ok" for call in calls)
