"""Answering every call that a driver makes: tools, approvals, assignments, and last the handoff."""

import asyncio
import json
from collections.abc import Callable, Coroutine
from functools import partial
from itertools import takewhile
from typing import Any

from pydantic import ValidationError

from callboard.actors import answers, dialogue, prompts, transfers
from callboard.actors.drivers.driver import Driver
from callboard.actors.files import writing
from callboard.actors.job import JobContext, ToolResult
from callboard.actors.session.exchanges import CallState, Exchange
from callboard.actors.session.run_record import SLEEP
from callboard.actors.tools import built_in, checks, execution, outcomes
from callboard.actors.tools.arguments import arguments_of, with_exact
from callboard.actors.user_code import GuardrailFailed
from callboard.messages.errors import TurnFailed
from callboard.messages.steps import Called, Dropped, Finish, HandOver, Park, Slept, Started
from callboard.team.edges import Edge, Handoff, Worker
from callboard.team.tools import Tool


class CallRunner:
    def __init__(self, job: JobContext) -> None:
        self._job = job
        self._running: dict[CallState, tuple[Callable[[Any], None], asyncio.Task[Any]]] = {}
        """Tools and commits of files, each with what takes its outcome."""
        self._to_write: list[CallState] = []

    @property
    def _exchange(self) -> Exchange:
        assert self._job.session.exchange
        return self._job.session.exchange

    async def answer(self, driver: Driver) -> Park | HandOver | Finish | None:
        """Go as far as this replica can. Gives None when the driver is to see the results."""
        job = self._job
        if not job.session.exchange or not job.session.exchange.calls:
            return None
        has_waited = False
        while True:
            job.wakeup.clear()
            self._collect()
            try:
                await answers.take_arrivals(job)
                if driver.has_news(job):
                    return None
                await self._read_conditions(has_waited)
                starts = await self._advance_all()
            except GuardrailFailed:
                await self._let_running_end()
                raise
            if not (starts or self._to_write or self._running or driver.has_news(job)):
                break
            await self._start(starts)
            if not driver.has_news(job):
                has_waited = await job.wakeup.wait()
        if job.session.run:
            return Park(calls=())
        if awaited := [one.ref for one in self._exchange.unanswered if one.stage not in ("chosen", "asking")]:
            return Park(calls=tuple(awaited))
        if has_waited and any(map(self._has_condition, self._exchange.unanswered)):
            await self._refresh()
        return dialogue.end_with_question(job) or await self._hand_over()

    async def _read_conditions(self, has_waited: bool) -> None:
        """The data may have changed since the calls that are about to go on were offered."""
        for call in self._exchange.actionable:
            is_late = call.stage in ("approved", "cleared") or (has_waited and call.stage == "new")
            if is_late and self._has_condition(call):
                await self._refresh()
                return

    def _has_condition(self, call: CallState) -> bool:
        return bool((offered := self._job.toolset.get(call.call.name)) and offered.when)

    async def _refresh(self) -> None:
        await self._job.save()  # Brings the newest data.
        try:
            await self._job.refresh_toolset()
        except TurnFailed:
            await self._let_running_end()
            raise

    async def _let_running_end(self) -> None:
        """The job is about to fail, which would leave their outcomes unknown."""
        if self._running:
            await asyncio.wait([task for _, task in self._running.values()])
            self._collect()

    def cancel_running(self) -> None:
        for _, task in self._running.values():
            task.cancel()

    async def _start(self, starts: list[checks.Start]) -> None:
        job = self._job
        if job.replica.stopping:
            # Nothing new starts, so nothing new can be left in doubt when the replica stops.
            starts, self._to_write = [], []
            if not self._running:
                await job.save()
                await asyncio.Future()
        for call, tool, _ in starts:
            self._mark_started(call, tool)
        await job.save()  # The start of a tool is durable before the tool runs.
        for call, tool, arguments in starts:
            self._run(
                call,
                execution.run_tool(job, tool, call, arguments),
                partial(outcomes.record, job, tool, call),
            )
        while self._to_write:
            call = self._to_write.pop()
            self._run(call, writing.commit(job, call), partial(writing.conclude, job, call))

    def _run(self, call: CallState, work: Coroutine[Any, Any, Any], take: Callable[[Any], None]) -> None:
        task = asyncio.create_task(work)
        task.add_done_callback(self._on_done)
        self._running[call] = (take, task)

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        if not task.cancelled():
            task.exception()  # Or asyncio would log it, should the job end before it is collected.
        self._job.wakeup.set()

    async def _advance_all(self) -> list[checks.Start]:
        # Transfers go last, as one may wait for a tool that is answered in this same pass.
        idle = [call for call in self._exchange.actionable if call.is_cancelled or call not in self._running]
        idle.sort(key=lambda call: _is_transfer(self._job.toolset.get(call.call.name)))
        return [start for call in idle if (start := await self._advance(call))]

    def _cancel(self, call: CallState) -> None:
        """A workflow no longer waits for the call."""
        if running := self._running.get(call):
            if not running[1].cancelling():
                running[1].cancel()
        elif call.stage == "merging":  # It has run, and its result is on the way.
            self._job.stage(call, "merging")
        elif call.stage == "assigned":  # Its return answers it, and may yet say that it is done.
            self._job.report(Dropped(call=call.ref))
            self._job.stage(call, "cancelling")
        else:
            if call.stage in ("new", "sleeping"):
                self._job.report(Dropped(call=call.ref))
                self._job.stage(call, "cancelling")
            if call.key:
                self._job.answer(call, "unknown", prompts.unknown("it was cancelled"))
            else:
                self._job.answer(call, "not_run", prompts.CANCELLED)

    async def _advance(self, call: CallState) -> checks.Start | None:
        offered = self._job.toolset.get(call.call.name)
        if call.stage == "writing":  # It has run, so not even a cancel stops this.
            self._to_write += [] if call in self._running else [call]
            return None
        if call.is_cancelled:
            self._cancel(call)
            return None
        if call.call.name == SLEEP and self._job.session.run:
            self._job.report(Slept(call=call.ref, seconds=float(call.arguments)))
            self._job.stage(call, "sleeping")
            return None
        if isinstance(offered, Edge) and call.stage == "new":
            await self._transfer(call, offered)
            return None
        if isinstance(offered, Tool) and offered.function is built_in.ask_assigner:
            await self._ask(call, offered)
            return None
        if call.stage == "new" and self._must_wait(call):
            return None
        if call.stage == "new":
            self._announce(call)
            checks.begin(self._job, call)
        if call.stage == "started" and not (isinstance(offered, Tool) and offered.on_crash == "retry"):
            checks.after_crash(self._job, call, offered)
        elif isinstance(offered, Tool):
            return await checks.check(self._job, call, offered)
        else:
            checks.refuse(
                self._job, call, prompts.no_such_tool(call.call.name, self._job.toolset.shown(self._job))
            )
        return None

    def _must_wait(self, call: CallState) -> bool:
        """A model that edits a file, and in the same response tests or assigns it, means that order."""
        toolset = self._job.toolset
        if self._job.session.run or not self._job.agent.toolkits:
            return False
        own = getattr(offered := toolset.get(call.call.name), "on_files", None)
        for earlier in takewhile(lambda other: other is not call, self._exchange.unanswered):
            if other := getattr(toolset.get(earlier.call.name), "on_files", None):
                if _is_transfer(offered) and other[1] != "read":
                    return True
                if own and other[0] == own[0] and {own[1], other[1]} != {"read"}:
                    return True
        return False

    def _announce(self, call: CallState) -> None:
        name, arguments = call.call.name, with_exact(arguments_of(call.arguments))
        is_private = built_in.is_private(name, self._job.toolset.get(name))
        self._job.report(Called(call=call.ref, tool=name, is_private=is_private or None, **arguments))

    def _mark_started(self, call: CallState, tool: Tool[..., Any]) -> None:
        self._job.stage(call, "started", key=self._job.key_for(call))
        self._job.report(Started(call=call.ref, is_deferred=tool.deferred or None))

    def _collect(self) -> None:
        for call, (take, task) in list(self._running.items()):
            if task.done():
                del self._running[call]
                take(
                    ToolResult("unknown", prompts.unknown("it was cancelled"))
                    if task.cancelled()
                    else task.result()
                )

    async def _ask(self, call: CallState, tool: Tool[..., Any]) -> None:
        """As with a transfer, the event is that of the return. The call outlives the job."""
        self._job.stage(call, "assigned")
        try:
            question = tool.parameters.parse(call.arguments or "{}")["question"]
        except ValueError as error:
            checks.refuse_arguments(self._job, call, error)
        else:
            await dialogue.pose(self._job, call, question)

    async def _transfer(self, call: CallState, edge: Edge) -> None:
        try:
            if self._job.session.run and isinstance(edge, Worker) and call.arguments.startswith('"'):
                input: transfers.Input | None = transfers.words(edge, json.loads(call.arguments))
            else:
                input = transfers.parse_input(edge, call.arguments, call.exact)
        except Exception as error:
            self._announce(call)
            checks.refuse_arguments(self._job, call, error)
            return
        if not isinstance(edge, Worker):
            self._job.stage(call, "chosen")
        elif call.session is None and checks.is_repeat(self._job, call):
            self._announce(call)
            checks.refuse(self._job, call, prompts.repeated("Name a session, in which the worker remembers."))
        elif not self._lacks_something(call, edge):
            assert input
            self._job.unsaved.assignments.append(await transfers.assignment(self._job, edge, call, input))
            self._job.stage(call, "assigned")

    def _lacks_something(self, call: CallState, edge: Worker) -> bool:
        """A result that the worker is to be given, or a file that the model has written just before."""
        if edge.share and any(sibling.call.name in edge.share for sibling in self._exchange.unanswered):
            return True
        return self._must_wait(call)

    async def _hand_over(self) -> HandOver | None:
        """The first handoff wins, whether the model called it or a tool asked for it."""
        winner: tuple[Handoff, transfers.Input | None] | None = None
        for call in self._exchange.calls:
            if call.result:
                edge = next(
                    (edge for edge in self._job.agent.handoffs if edge.target == call.result.handoff), None
                )
                winner = winner or ((edge, None) if edge else None)
            elif winner:
                self._job.answer(call, "not_run", prompts.SECOND_HANDOFF)
            elif isinstance(offered := self._job.toolset.get(call.call.name), Handoff):
                try:
                    winner = (offered, transfers.parse_input(offered, call.arguments))
                except ValidationError as error:  # The team was edited while the call waited.
                    checks.refuse_arguments(self._job, call, error)
            else:
                self._job.answer(
                    call, "error", prompts.no_such_tool(call.call.name, self._job.toolset.shown(self._job))
                )
        if not winner:
            return None
        if (winner[0].filters or self._job.role.hooks) and any(call.key for call in self._exchange.calls):
            await self._job.save()  # Results must not wait on the user's code.
        return HandOver(envelope=await transfers.handoff(self._job, *winner))


def _is_transfer(offered: Tool[..., Any] | Edge | None) -> bool:
    return isinstance(offered, Edge) or bool(offered and offered.function is built_in.message_worker)
