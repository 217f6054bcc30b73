"""The driver that runs a workflow's function for each step."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from typing import Any

from pydantic import BaseModel, ValidationError

from callboard.actors import transfers, user_code
from callboard.actors.drivers.speech import say
from callboard.actors.drivers.workflow_context import RunContext
from callboard.actors.drivers.workflow_run import WorkflowRun
from callboard.actors.job import JobContext
from callboard.actors.screening import guard_output
from callboard.actors.session import changes as c
from callboard.actors.session.run_record import ANSWERED
from callboard.messages import bounds, exact_json, large_texts
from callboard.messages.errors import CallboardError, Diverged, TurnFailed, WorkerFailed
from callboard.messages.steps import Finish, HandOver
from callboard.messages.typed.carrying import adapter_of, as_json, read
from callboard.messages.typed.editing import edited
from callboard.messages.typed.exact_form import exact_form, form_of_parsed
from callboard.messages.values import well_formed
from callboard.team.signatures import mismatches
from callboard.team.workflow import Workflow

log = logging.getLogger("callboard")


class _Function:
    """What a session holds while its function is in memory."""

    def __init__(self, run: WorkflowRun) -> None:
        self.run, self.ctx, self.close = run, RunContext(run), run.close

    def causes_of(self, error: BaseException) -> tuple[str, ...]:
        """The calls whose results ended the function, which a retry makes again."""
        record, failed = self.run.record, self.ctx.failed_calls
        raised = list(_chain(error, with_context=False))
        causes = [failed[one] for one in raised if one in failed]
        # An error that was only being handled does not count if the handler has acted on it.
        handled = (failed[one] for one in _chain(error, with_context=True) if one in failed)
        causes += filter(record.is_last_news, handled)
        if any(isinstance(one, TimeoutError) for one in raised):
            causes += self.run.timeouts()
        return tuple(dict.fromkeys([*causes, *record.failed_at_the_end()]))


class WorkflowDriver:
    def __init__(self, workflow: Workflow) -> None:
        self._workflow = workflow

    def has_news(self, job: JobContext) -> bool:
        # A replay comes before anything else, so that edited code is found out before any effect.
        return not job.session.run or not job.session.function or bool(job.session.run.undelivered)

    async def next_step(self, job: JobContext) -> Finish | HandOver | None:
        is_cancelled = job.session.run and job.session.run.cancelled_at is not None
        if job.internal and not is_cancelled:
            return Finish(text="")
        if is_cancelled and not job.internal:
            raise TurnFailed(
                f"The workflow {self._workflow.name!r} was cancelled and has run its clean-up, so it cannot "
                "go on from where it was. Send a new message."
            )
        for call in job.session.partial_results:  # The function's own loop can fetch nothing.
            assert call.result
            call.whole_text = await large_texts.whole_text(call.result.text, call.omitted, job.ask)
        job.session.partial_results = []
        try:
            function = (
                job.session.function
                if isinstance(job.session.function, _Function)
                else await self._replay(job)
            )
            run, run.job = function.run, job
            await _outside_any_task(run.go_on)
            messages, run.messages = run.messages, []
            await self._say(job, messages)
            if not run.task or not run.is_over:
                return None
            job.session.drop_function()
            if job.internal:
                if error := None if run.had_ended or run.task.cancelled() else run.task.exception():
                    raise self._failure(error)
                return Finish(text="")
            return await self._finish(job, function, run.task)
        except Exception:
            job.session.drop_function()
            raise

    async def close(self) -> None:
        pass

    async def _say(self, job: JobContext, messages: list[tuple[str, str]]) -> None:
        for number, (_, text) in enumerate(messages):
            try:
                say(job, await self._guarded(job, text), is_progress=True)
            except user_code.GuardrailFailed:  # A retry is to say them.
                job.take_back(c.Marked(key=mark) for mark, _ in messages[number:])
                raise

    async def _replay(self, job: JobContext) -> _Function:
        session = job.session
        if not session.run:
            if not job.is_new:
                raise Diverged(
                    f"{job.agent.name!r} was an agent when this turn began, and is now a workflow."
                )
            said = (entry.text for entry in reversed(session.transcript) if entry.role == "user")
            text = next(said, "") if job.task is None else job.task
            turn = None if job.assignment else job.frame.turn
            job.change(c.RunStarted(input=text, exact=self._exact_input(job, text), turn=turn))
        assert session.run
        if job.is_new:
            await job.refresh_toolset()
        argument = self._argument(session.run.input, session.run.exact)
        function = session.function = _Function(WorkflowRun(job, session.run))

        async def start() -> Any:
            return await self._workflow.function(function.ctx, argument)

        await _outside_any_task(lambda: function.run.replay(start))
        return function

    def _exact_input(self, job: JobContext, text: str) -> str | None:
        if not (self._workflow.input and job.sent_input):
            return None
        sent, exact = job.sent_input
        return exact if text == sent else _rewritten(self._workflow.input, sent, exact, text)

    def _argument(self, text: str, exact: str | None) -> object:
        if not (model := self._workflow.input):
            return text
        try:
            return read(adapter_of(model), text, exact)
        except ValidationError as error:
            raise TurnFailed(
                f"The workflow {self._workflow.name!r} takes {model.__name__} as JSON, "
                f"and was given something else: {mismatches(error)}."
            ) from None

    async def _finish(
        self, job: JobContext, function: _Function, task: "asyncio.Task[Any]"
    ) -> Finish | HandOver:
        record = function.run.record
        if error := asyncio.CancelledError() if task.cancelled() else task.exception():
            job.change(
                c.RunFailed(causes=function.causes_of(error), has_tasks=function.run.has_tasks or None)
            )
            raise self._failure(error)
        value = task.result()
        written, exact = self._carried(value, is_return=job.body is not None)
        text, output = await self._guarded(job, written), None
        if isinstance(value, BaseModel):
            exact = exact if text == written else _rewritten(type(value), written, exact, text)
            try:
                output = read(adapter_of(type(value)), text, exact).model_dump(mode="json", by_alias=True)
            except ValidationError as invalid:
                raise self._bad_answer(
                    f"does not fit {type(value).__name__}: {mismatches(invalid)}"
                ) from None
        omitted = None
        if job.body and not isinstance(value, BaseModel):
            text, omitted = await large_texts.shortened(text, job.ask, job.id)
        if ANSWERED not in record.marks:  # A retry may come here a second time.
            job.change(c.Marked(key=ANSWERED))
            if text.strip():
                say(job, text, omitted=omitted)
        asked = (call.result.handoff for call in record.results.values() if call.result)
        if chosen := function.ctx.chosen_handoff:
            return HandOver(envelope=await transfers.handoff(job, chosen[0], transfers.parse_input(*chosen)))
        for edge in (edge for target in asked for edge in job.agent.handoffs if edge.target == target):
            return HandOver(envelope=await transfers.handoff(job, edge, None))
        return Finish(text=text, output=output, exact=exact, omitted=omitted)

    def _carried(self, value: object, *, is_return: bool) -> tuple[str, str | None]:
        wanted = self._workflow.output
        if not isinstance(value, wanted or (str, BaseModel, type(None))):
            expected = wanted.__name__ if wanted else "text or a pydantic model"
            raise self._bad_answer(f"is {type(value).__name__}, not {expected}")
        try:
            is_typed = isinstance(value, BaseModel)
            text = as_json(value, separators=(",", ":")) if is_typed else str(value or "")
            exact = exact_form(value) if is_typed else None
            limit = bounds.RESULT_CHARACTERS if is_return and not is_typed else bounds.MESSAGE_CHARACTERS
            bounds.check_size("It", len(text), limit)
        except ValueError as error:
            raise self._bad_answer(f"cannot be stored. {str(error).rstrip('.')}") from None
        return well_formed(text), exact

    def _bad_answer(self, why: str) -> TurnFailed:
        return TurnFailed(f"The answer of the workflow {self._workflow.name!r} {why}.")

    def _failure(self, error: BaseException) -> TurnFailed:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, TurnFailed):
            return error
        if not isinstance(error, CallboardError):
            log.error("The workflow %r raised", self._workflow.name, exc_info=error)
        code = error.code if isinstance(error, WorkerFailed) else None
        return TurnFailed(
            f"The workflow {self._workflow.name!r} raised {user_code.describe(error)}", code=code
        )

    async def _guarded(self, job: JobContext, text: str) -> str:
        if not (text and self._workflow.output_guardrails):
            return text
        return await guard_output(job, text)


def _rewritten(model: type[BaseModel], text: str, exact: str | None, rewrite: str) -> str | None:
    """The exact form after a guardrail's rewrite of the text. None if only the text can say what it is."""
    try:
        value = edited(
            read(adapter_of(model), text, exact), exact_json.loads(text), exact_json.loads(rewrite)
        )
    except (ValueError, RecursionError):
        return None
    return form_of_parsed(value)


def _chain(error: BaseException, *, with_context: bool) -> Iterator[BaseException]:
    """The error and those it was raised from. `with_context` adds those that were being handled."""
    seen, ahead = set[BaseException](), [error]
    while ahead:
        if (one := ahead.pop()) not in seen:
            seen.add(one)
            yield one
            context = one.__context__ if with_context else None
            ahead += filter(None, (one.__cause__, context, *getattr(one, "exceptions", ())))


def _outside_any_task(work: Callable[[], None]) -> "asyncio.Future[None]":
    """Some versions of asyncio let no task run inside another, even on another loop."""
    loop = asyncio.get_running_loop()
    done: asyncio.Future[None] = loop.create_future()

    def run() -> None:
        if not done.cancelled():
            try:
                work()
            except Exception as error:
                done.set_exception(error)
            else:
                done.set_result(None)

    loop.call_soon(run)
    return done
