"""The driver that asks an A2A agent elsewhere. A message is journaled before it leaves, and its task at once.

So a task is followed again after any fault, and a message whose fate is not known is never repeated unasked.
"""

import asyncio
import json
import uuid
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from callboard.actors import user_code
from callboard.actors.a2a import metering, outbox
from callboard.actors.a2a.client import A2AClient, Lost, NotReached, Refused, TaskView, is_news
from callboard.actors.a2a.sending import OpenSends
from callboard.actors.drivers.rate_limit_client import RateLimitClient
from callboard.actors.drivers.speech import say
from callboard.actors.job import JobContext
from callboard.actors.screening import guard_output
from callboard.actors.session import changes as c
from callboard.actors.session.exchanges import CallState
from callboard.actors.session.remote_record import SEND
from callboard.messages import bounds, exact_json
from callboard.messages.envelopes import LAST_JOB
from callboard.messages.errors import Diverged, FailureCode, TurnFailed
from callboard.messages.steps import Finish
from callboard.messages.typed.carrying import readable
from callboard.messages.typed.exact_form import form_of_parsed
from callboard.messages.usage import Usage
from callboard.messages.values import new_id, well_formed
from callboard.models.view import FunctionCall
from callboard.team.remote import Remote
from callboard.team.signatures import mismatches, parse_answer

CANCEL_SECONDS = 10.0
_FAILURES: dict[str, tuple[str, FailureCode]] = {
    "failed": ("failed", "unavailable"),
    "cancelled": ("has cancelled its task", "error"),
    "rejected": ("has rejected the task", "error"),
    "needs_sign_in": ("needs a further sign-in", "auth"),
}


class RemoteDriver:
    def __init__(self, remote: Remote, limits: RateLimitClient) -> None:
        self._remote = remote
        self._meter = metering.RemoteMeter(remote, limits)
        self._client = A2AClient(remote)
        self._sends = OpenSends(self._client)

    def has_news(self, job: JobContext) -> bool:
        return True  # It leaves no call for the loop to answer.

    async def close(self) -> None:
        self._sends.close()
        await self._client.close()

    async def next_step(self, job: JobContext) -> Finish | None:
        if job.internal:
            await self._call_off(job)
            return Finish(text="")
        if job.session.run or (job.session.exchange and job.session.exchange.unanswered):
            raise Diverged(f"{job.agent.name!r} was another kind of member when this turn began.")
        if job.is_new:
            job.is_new = False
            with suppress(TurnFailed):  # Its clean-up has not got to it yet.
                await self._call_off(job)
            if job.session.remote and not self._unsent(job):
                return Finish(text="")  # It has control back. Its last message would start that task again.
        if not (job.session.remote or self._remote.history) and (held_back := outbox.inherited(job)):
            _note(job, keys=held_back)  # They count as sent, and are not what a retry sends again.
            _note(job, keys=())
        try:
            view = await (self._replayed(job) if job.playback else self._exchange(job))
        except TurnFailed as failure:
            if isinstance(failure, Lost) and _step(job).stage == "sending":
                _note(job, stage="doubted")
            elif isinstance(failure, Refused) and _doubted(job):  # Its task is yet to be looked at again.
                _note(job, stage=_unless_in_doubt(job, "ended"))
            elif isinstance(failure, Lost | Refused):
                _note(job, stage=_unless_in_doubt(job, "ended"), task=None, question=None)
            await _keep_for_replay(job, failure)
            raise
        try:
            finish = await self._conclude(job, view)
            if _step(job).is_overtaken:
                raise TurnFailed(
                    f"{self._remote} has gone on from an earlier answer, and not from the newest message. "
                    f"It said: {finish.text[:2000]}"
                )
        except TurnFailed as failure:
            await _keep_for_replay(job, failure)
            raise
        await _keep_for_replay(job, finish)
        return None if self._unsent(job) else finish

    # Sending and following

    async def _exchange(self, job: JobContext) -> TaskView:
        view = None
        if _doubted(job) and not _step(job).is_open:
            view = await self._find_answer(job, newer=self._newer(job))
        try:
            if _step(job).stage == "sending" and not (view := await self._take_task(job)):
                raise Lost(
                    f"The message to {self._remote} was interrupted, so the outcome is unknown. "
                    "It may or may not have taken effect."
                )
            if _step(job).stage != "working":
                view = await self._send(job)
        except (Lost, Refused) as failure:  # Maybe only the reply is lost, or an earlier try has won.
            is_lost = isinstance(failure, Lost)
            if not ((is_lost or _doubted(job)) and (view := await self._find_answer(job, is_lost=is_lost))):
                raise
        step = _step(job)
        if view and (not view.id or is_news(view, step.question)):
            return view
        assert step.task

        def on_progress(text: str) -> None:
            if not job.agent.output_guardrails:
                job.channel.progress(job.id, text)

        view = await self._client.follow(step.task, step.question, on_progress)
        if view.messages & _doubted(job) and step.message not in view.messages:
            _note(job, is_overtaken=True)  # A server may accept a second answer while it works on the first.
        return view

    async def _send(self, job: JobContext) -> TaskView:
        await self._meter.obtain_permit(job)
        last = _step(job)
        message, keys = self._next_message(job)
        text, files = await outbox.compose(job, keys, from_the_start=not last.context)
        if not (text.strip() or files):
            raise TurnFailed(f"{self._remote} has nothing to answer: a filter has left it no message.")
        await self._client.connect()
        task = last.task if last.question else None
        async with self._meter.message(job, text, len(files)) as charge:
            if job.replica.stopping:
                await asyncio.Future()
            _note(job, stage="sending", message=message, keys=keys, task=task, is_overtaken=False)
            await job.save()
            charge.incur()
            self._sends.begin(message, self._client.send(message, text, files, last.context, task))
            view = await self._take_task(job, charge.usage)
        assert view
        return view

    def _next_message(self, job: JobContext) -> tuple[str, tuple[str, ...]]:
        """Its id, and the keys of what it is made of."""
        last = _step(job)
        keys, is_retry = self._unsent(job), not self._newer(job)
        # A retry that the user asks for keeps the id, since only the agent can tell whether it has it.
        if is_retry and last.stage == "doubted":
            return last.message, last.keys
        if is_retry and last.is_overtaken:
            keys = (*last.keys, *keys)
        _note(job, stage="unsent", keys=(keys := keys or last.keys))
        return str(uuid.uuid4()), keys

    async def _take_task(self, job: JobContext, usage: Usage | None = None) -> TaskView | None:
        """Journals the task that the message has begun, and its `usage`, if this replica sent that."""
        step, view = _step(job), None
        try:
            if view := await self._sends.outcome(step.message):
                _note(job, stage="working", task=view.id, context=view.context or step.context)
                metering.count(job, usage)
                if view.id:
                    await job.save()
        except asyncio.CancelledError:
            self._sends.leave(step.message, may_be_journaled=view is not None)
            raise
        except TurnFailed as failure:
            self._sends.settle(step.message)
            _note(
                job, stage=_unless_in_doubt(job, "unsent") if isinstance(failure, NotReached) else "sending"
            )
            metering.count(job, None if isinstance(failure, metering.FREE) else usage)
            raise
        self._sends.settle(step.message)
        return view

    async def _find_answer(
        self, job: JobContext, *, newer: tuple[str, ...] = (), is_lost: bool = False
    ) -> TaskView | None:
        """The task, if an answer has reached it. One that has not may still be on its way.

        What is `newer` then counts as sent, however the task ends, so only a retry sends it.
        It might repeat what is done, or answer a question that its sender has not seen.
        """
        if not (step := _step(job)).task:
            return None
        view = await self._client.get(step.task)
        has_left = step.stage in ("sending", "doubted")
        is_listed = has_left and step.message in view.messages
        if not is_listed and view.question == step.question:
            return None
        has_arrived = is_listed or (has_left and _doubted(job) <= {step.message})
        if is_lost and not has_arrived:  # An earlier answer has won, but this one may yet arrive too.
            return None
        keys = () if step.stage == "unsent" else step.keys
        _note(job, stage="working", keys=keys, is_overtaken=bool(newer) or not has_arrived)
        if newer:
            _note(job, keys=newer)
        await job.save()  # So that a cancel is passed on.
        return view

    def _unsent(self, job: JobContext) -> tuple[str, ...]:
        return outbox.unsent(job, history=self._remote.history)

    def _newer(self, job: JobContext) -> tuple[str, ...]:
        """A correction adds to the last message, and never takes its place."""
        return outbox.without_corrections(job, self._unsent(job))

    async def _call_off(self, job: JobContext) -> None:
        if job.playback or not (_step(job).is_open or _is_left_in_doubt(job)):
            return
        try:
            async with asyncio.timeout(CANCEL_SECONDS):
                # An answer's task is known, whatever became of the answer.
                with suppress(TurnFailed) if _step(job).task else suppress(NotReached, Refused):
                    if _step(job).stage == "sending" and not (await self._take_task(job) or _step(job).task):
                        raise Lost(f"{self._remote} has not named its task, which may go on.")
                if task := _step(job).task:
                    await self._client.cancel(task)
        except TimeoutError:
            raise TurnFailed(f"{self._remote} did not answer in time, so its task may go on.") from None
        finally:
            _note(job, stage="ended", task=None, question=None)

    # What comes back

    async def _conclude(self, job: JobContext, view: TaskView) -> Finish:
        step = _step(job)
        metering.count_answer(job, view.text)
        if view.state not in ("asked", "needs_sign_in"):  # Those two stay open, and so are cancelled.
            _note(job, stage="ended", task=None, question=None, questions=0)
        if len(view.text) > bounds.MESSAGE_CHARACTERS:
            raise TurnFailed(
                f"The answer of {self._remote} has {len(view.text):,} characters, "
                f"and the limit is {bounds.MESSAGE_CHARACTERS:,}."
            )
        try:
            text = view.text and await guard_output(job, view.text)
        except user_code.GuardrailFailed:
            if view.id:  # A retry is to fetch this answer again, and not to start another task.
                job.change(step)
            raise
        if view.state in _FAILURES:
            what, code = _FAILURES[view.state]
            what += ". It had not taken the newest message" if step.is_overtaken else ""
            raise TurnFailed(f"{self._remote} {what}." + (text and f" It said: {text[:2000]}"), code=code)
        if view.state == "asked":
            return self._ask(job, text or "It needs more input, and has not said what.", view.question)
        finish = self._typed(job, text) if job.agent.output else Finish(text=text)
        if text.strip():
            say(job, text)
        return finish

    def _ask(self, job: JobContext, text: str, question: str | None) -> Finish:
        questions = _step(job).questions + 1
        if job.body and not job.body.handle:
            raise TurnFailed(
                f"{self._remote} has asked a question, which needs Worker(supervise=True): {text[:2000]}"
            )
        if job.body and questions > bounds.QUESTIONS:
            raise TurnFailed(f"{self._remote} has asked {questions} questions without giving an answer.")
        _note(job, stage="ended", question=question, questions=questions)
        say(job, text)
        return Finish(text=text, is_question=bool(job.body) or None)

    def _typed(self, job: JobContext, text: str) -> Finish:
        assert job.agent.output
        try:
            answer = parse_answer(job.agent.output, text)
        except ValidationError as error:
            raise TurnFailed(
                f"The answer of {self._remote} does not fit {job.agent.output.__name__}: "
                f"{mismatches(error)}.",
                code="bad_answer",
            ) from None
        value = answer.model_dump(mode="json", by_alias=True)
        text = exact_json.dumps(readable(answer, value)) if job.assignment else text
        return Finish(text=text, output=value, exact=form_of_parsed(answer))

    async def _replayed(self, job: JobContext) -> TaskView:
        assert job.playback
        await self._meter.obtain_permit(job)
        await job.playback.before_model_call(job)
        keys = self._unsent(job) or _step(job).keys
        text, files = await outbox.compose(job, keys, from_the_start=False)
        metering.count(job, self._meter.usage_of(text, len(files)))
        _note(job, stage="ended", keys=keys)
        await job.save()  # As with a real task. A replay cancels a turn only once its calls are all stored.
        arguments = await _arguments(job)
        call = FunctionCall(id=SEND, name=SEND, arguments=arguments)
        result = await job.playback.result(job, CallState(SEND, call, 0, arguments))
        if result.outcome != "ok":
            raise TurnFailed(result.text, code="unavailable" if result.form == "failed" else "error")
        view = TaskView(None, None, "done", result.text)
        return replace(view, state="asked") if result.form == "asked" else view


def _step(job: JobContext) -> c.RemoteStep:
    """A fork must not go on with its source's task or context."""
    record = job.session.remote
    if record and record.step.conversation == job.conversation:
        return record.step
    return c.RemoteStep(conversation=job.conversation, stage="ended", keys=record.step.keys if record else ())


def _doubted(job: JobContext) -> set[str]:
    return job.session.remote.doubted if job.session.remote and _step(job).task else set()


def _is_left_in_doubt(job: JobContext) -> bool:
    """While a message can still come, the task is kept, to show what became of the answer."""
    return bool(job.internal and job.body and job.body.task == LAST_JOB and _doubted(job))


def _unless_in_doubt(job: JobContext, stage: str) -> str:
    """An earlier try at the newest message may have arrived, whatever has become of this one."""
    record, step = job.session.remote, _step(job)
    is_doubted = record and step.stage in ("sending", "doubted") and step.message in record.doubted
    return "doubted" if is_doubted else stage


def _note(job: JobContext, **changes: Any) -> None:
    job.change(_step(job).model_copy(update=changes))


async def _arguments(job: JobContext) -> str:
    keys = _step(job).keys if job.session.remote else ()
    text, _ = await outbox.compose(job, keys[-1:], from_the_start=False)
    return json.dumps({"to": job.agent.name, "text": text[:2000]})


async def _keep_for_replay(job: JobContext, outcome: Finish | TurnFailed) -> None:
    ref = new_id("call")
    job.change(c.CallOpened(ref=ref, name=SEND, arguments=await _arguments(job)))
    job.change(c.Staged(ref=ref, stage="started", key=ref))
    if isinstance(outcome, Finish):
        said = job.session.transcript[-1].id if outcome.text.strip() else None
        job.change(
            c.Resolved(
                ref=ref, outcome="ok", text="", entry=said, form="asked" if outcome.is_question else None
            )
        )
    else:
        form: c.ResultForm | None = None if outcome.code in ("error", "blocked") else "failed"
        job.change(c.Resolved(ref=ref, outcome="error", text=well_formed(str(outcome)), form=form))
