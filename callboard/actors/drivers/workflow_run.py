"""A workflow's function in memory. It is given one result at a time, first those on record."""

import asyncio
import json
from collections import Counter
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from callboard.actors.drivers.workflow_loop import WorkflowLoop
from callboard.actors.job import JobContext
from callboard.actors.session import changes as c
from callboard.actors.session.exchanges import CallState
from callboard.actors.session.run_record import SLEEP, CallKey, RunRecord
from callboard.messages.bounds import COMPENSATION_SECONDS, LONGEST_DELAY
from callboard.messages.errors import Diverged, TeamError, TurnFailed
from callboard.messages.values import Data, new_id

Answer = asyncio.Future[CallState]

_CANCEL_ROUNDS = 10


class WorkflowRun:
    def __init__(self, job: JobContext, record: RunRecord) -> None:
        self.job = job
        """The present one. A run outlasts a job that is parked."""
        self.record = record
        self.task: asyncio.Task[Any] | None = None
        self.messages: list[tuple[str, str]] = []
        """Said since the last step, each with its mark."""
        self.had_ended = False
        """Before it was cancelled."""
        self.given_notes: set[str] = set()
        self._actor_loop = asyncio.get_running_loop()
        self._loop = WorkflowLoop(self.sleep)
        self._loop.set_exception_handler(self._report)
        self._counts: Counter[object] = Counter()
        self._awaited: dict[str, Answer] = {}
        self._new: list[tuple[CallKey, str | None, Answer]] = []
        self._cancelled: list[CallState] = []
        self._unmade = {key: call for key, call in record.calls.items() if call.ref not in record.optional}
        self._passed_over: set[str] = set()
        self._recorded_results = 0
        self._last_result = ""
        self._last_timeout: str | None = None
        self._data: Data | None = None
        self._is_closed = False
        self._is_cancelled = False
        self._waits_for_tasks = False
        """The function has returned or is cancelled, and its other tasks have a while to clean up."""

    # For the function

    @property
    def is_replaying(self) -> bool:
        return bool(self._recorded_results or self._unmade)

    def count(self, *what: object) -> int:
        """How often the function has done this before."""
        self._counts[what] += 1
        return self._counts[what] - 1

    def call(self, name: str, arguments: str, exact: str | None = None, session: str | None = None) -> Answer:
        if asyncio._get_running_loop() is not self._loop and not self._is_closed:
            raise TeamError("A workflow's ctx works only inside its own function, and not in a tool.")
        answer: Answer = self._loop.create_future()
        key = CallKey(name, arguments, session, self.count(name, arguments, session))
        self._unmade.pop(key, None)
        call = self.record.calls.get(key)
        if call and self.record.stands(call) and not call.is_cancelled and call.ref not in self._passed_over:
            self._await(call, answer)
        else:
            self._new.append((key, exact, answer))
        return answer

    def sleep(self, seconds: float) -> Answer:
        if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds <= LONGEST_DELAY:
            raise TeamError(f"A workflow sleeps for a number of seconds, up to 100 years, not {seconds!r}.")
        timer, end = self.call(SLEEP, json.dumps(float(max(seconds, 0)))), self._loop.time() + seconds
        timer.add_done_callback(lambda _: None if timer.cancelled() else self._loop.advance_to(end))
        return timer

    def mark(self, key: str, value: str = "") -> bool:
        """Says whether the mark is new."""
        if is_new := key not in self.record.marks and not self._is_closed:
            self.job.change(c.Marked(key=key, value=value))
        return is_new

    def data(self) -> Data:
        """It is recorded when it is read, and only if it has changed."""
        is_new = not self.is_replaying and self._data != self.job.data
        if (self._data is None or is_new) and self.mark(
            f"data {self._last_result}", json.dumps(self.job.data)
        ):
            self._data = dict(self.job.data)
        return self._data or {}

    # For the driver

    def replay(self, start: Callable[[], Coroutine[Any, Any, Any]]) -> None:
        """Call the function, and bring it to where the record ends. Its new calls are held back."""
        results = list(self.record.results.values())
        self.record.undelivered.clear()
        self._recorded_results = len(results)
        self._restore_data("")
        self.task = self._loop.create_task(start())
        self.task.add_done_callback(self._end_tasks)
        self._loop.run_until_blocked()
        for call in results:
            if self.record.came_after_cancel(call):
                self._cancel()
            self._recorded_results -= 1
            if call.ref in self._awaited:
                self._give(call)
            elif call.ref in self.record.optional:
                self._passed_over.add(call.ref)
            else:
                raise self._diverged(call)
        if self.record.cancelled_at is not None:
            self._cancel()
        for call in self._unmade.values():
            raise self._diverged(call)

    @property
    def has_tasks(self) -> bool:
        return bool(self._loop.tasks)

    @property
    def is_over(self) -> bool:
        assert self.task
        return self.task.done() and not (self._waits_for_tasks and self.has_tasks)

    def go_on(self) -> None:
        """Give it the results that have come since, and record what it does next."""
        while self.record.undelivered and not self.is_over:
            self._give(self.record.undelivered.popleft())
        if self.is_over:
            return
        for call in self._cancelled:
            if not call.result and not call.is_cancelled:
                self.job.change(c.CallCancelled(ref=call.ref))
        for key, exact, answer in self._new:
            if not answer.done():
                self._await(self._make(key, exact), answer)
        self._new, self._cancelled = [], []
        if all(answer.done() for answer in reversed(self._awaited.values())):
            raise TurnFailed(
                f"The workflow {self.job.agent.name!r} waits for something that will never come. "
                "It can wait only for ctx, and for tasks of its own."
            )

    def timeouts(self) -> list[str]:
        """The timers that no call has followed, or else the last one that cancelled a call."""
        timers = (ref for ref, call in self.record.results.items() if call.call.name == SLEEP)
        return [*filter(self.record.is_last_news, timers)] or [*filter(None, [self._last_timeout])]

    def close(self) -> None:
        """Drop it from memory. Whatever its `finally` blocks ask for now is not started."""

        def unwind() -> None:
            with suppress(TurnFailed):
                for _ in range(_CANCEL_ROUNDS):
                    for task in list(self._loop.tasks):
                        task.cancel()
                    self._loop.run_until_blocked()

        self._is_closed = True
        if self._loop.tasks and not self._actor_loop.is_closed():
            self._actor_loop.call_soon(unwind)

    def _cancel(self) -> None:
        assert self.task
        if self._is_cancelled:
            return
        self._is_cancelled = self._waits_for_tasks = True
        cancels = {task: task.cancelling() for task in self._loop.tasks}
        if self.task.cancel():
            self._loop.run_until_blocked()
        else:  # It had ended, and a task that it cancelled is cleaning up already.
            self.had_ended = True
            cancels = {task: 0 for task, count in cancels.items() if not count}
        for task, count in cancels.items():
            if task.cancelling() == count:  # The function does not wait for this one.
                task.cancel()
        self._loop.run_until_blocked()

    def _end_tasks(self, function: "asyncio.Task[Any]") -> None:
        """Those of a function that fails are left as they are, for a retry."""
        if function.cancelled() or function.exception() or self._is_cancelled or not self.has_tasks:
            return
        self._waits_for_tasks = True
        for task in list(self._loop.tasks):
            if not task.cancelling():
                task.cancel()
        self._loop.call_later(COMPENSATION_SECONDS, setattr, self, "_waits_for_tasks", False)

    def _await(self, call: CallState, answer: Answer) -> None:
        self._awaited[call.ref] = answer
        answer.add_done_callback(lambda _: self._cancelled.append(call) if answer.cancelled() else None)

    def _make(self, key: CallKey, exact: str | None) -> CallState:
        job, earlier = self.job, self.record.calls.get(key)
        if earlier and self.record.stands(earlier):
            job.change(c.ResultReused(ref=earlier.ref))
        else:
            position = max(job.frame.position, job.session.position) + 1
            job.change(c.CallMade(ref=new_id("call"), position=position, exact=exact, **key._asdict()))
        return self.record.calls[key]

    def _give(self, call: CallState) -> None:
        assert call.result
        self._restore_data(call.ref)
        if call.result.note:
            self.given_notes.add(call.result.note)
        if not (answer := self._awaited.pop(call.ref)).done():
            answer.set_result(call)
        cancelled = len(self._cancelled)
        self._loop.run_until_blocked()
        if call.call.name == SLEEP and len(self._cancelled) > cancelled:
            self._last_timeout = call.ref

    def _restore_data(self, result: str) -> None:
        self._last_result = result
        if recorded := self.record.marks.get(f"data {result}"):
            self._data = json.loads(recorded)

    def _diverged(self, call: CallState) -> Diverged:
        return Diverged(
            f"The workflow {self.job.agent.name!r} no longer makes a call that this turn has recorded: "
            f"{call.call.name}({call.call.arguments:.300}). Nothing new was done. If its code was edited, "
            "bring the old code back or put the edit behind ctx.patched, and retry the turn. "
            "Otherwise look in it for a clock or randomness."
        )

    def _report(self, _: object, context: dict[str, Any]) -> None:
        if not self._is_closed:
            self._actor_loop.default_exception_handler(context)
