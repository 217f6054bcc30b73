"""Answering every call that a driver makes: tools, approvals, assignments, and last the handoff."""

import asyncio
import inspect
import logging
from typing import Any

from pydantic import ValidationError

from callboard.actors import inbox, prompts, transfers, user_code
from callboard.actors.drivers.driver import Driver
from callboard.actors.job import JobContext
from callboard.actors.session.changes import Stage, Staged
from callboard.actors.session.exchanges import CallState, Exchange
from callboard.actors.session.run_record import SLEEP
from callboard.actors.tools import execution
from callboard.actors.tools.arguments import rewrite, shown
from callboard.actors.tools.execution import ToolResult, arguments_of
from callboard.messages.errors import Blocked
from callboard.messages.events import Approval
from callboard.messages.steps import Asked, Called, Dropped, HandOver, Park, Slept, Started
from callboard.messages.values import new_id
from callboard.team.context import ToolCall
from callboard.team.edges import Edge, Handoff, Worker
from callboard.team.signatures import complaints
from callboard.team.tools import Tool

log = logging.getLogger("callboard")

Start = tuple[CallState, Tool[..., Any], dict[str, Any]]


class CallRunner:
    def __init__(self, job: JobContext) -> None:
        self._job = job
        self._running: dict[CallState, tuple[Tool[..., Any], asyncio.Task[ToolResult]]] = {}

    @property
    def _exchange(self) -> Exchange:
        assert self._job.session.exchange
        return self._job.session.exchange

    async def answer(self, driver: Driver) -> Park | HandOver | None:
        """Go as far as this replica can. Gives None when the driver is to see the results."""
        job = self._job
        if not job.session.exchange or not job.session.exchange.calls:
            return None
        while True:
            job.wakeup.clear()
            self._collect()
            inbox.receive_arrivals(job)
            if driver.has_news(job):
                return None
            starts = await self._advance_all()
            if not (starts or self._running or driver.has_news(job)):
                break
            await self._start(starts)
            if not driver.has_news(job):
                await job.wakeup.wait()
        if job.session.run:
            return Park(calls=())
        if awaited := [
            call.ref for call in self._exchange.unanswered if call.stage in ("asked", "doubted", "assigned")
        ]:
            return Park(calls=tuple(awaited))
        return await self._hand_over()

    def cancel_running(self) -> None:
        for _, task in self._running.values():
            task.cancel()

    async def _start(self, starts: list[Start]) -> None:
        job = self._job
        if job.replica.stopping:
            # Nothing new starts, so nothing new can be left in doubt when the replica stops.
            starts = []
            if not self._running:
                await job.save()
                await asyncio.Future()
        for call, _, _ in starts:
            self._mark_started(call)
        await job.save()  # The start of a tool is durable before the tool runs.
        for call, tool, arguments in starts:
            task = asyncio.create_task(execution.run_tool(job, tool, call, arguments))
            task.add_done_callback(lambda _: job.wakeup.set())
            self._running[call] = (tool, task)

    async def _advance_all(self) -> list[Start]:
        # Transfers go last, as one may wait for a tool that is answered in this same pass.
        idle = [call for call in self._exchange.actionable if call.is_cancelled or call not in self._running]
        idle.sort(key=lambda call: isinstance(self._job.toolset.get(call.call.name), Edge))
        return [start for call in idle if (start := await self._advance(call))]

    def _cancel(self, call: CallState) -> None:
        """A workflow no longer waits for the call."""
        if running := self._running.get(call):
            if not running[1].cancelling():
                running[1].cancel()
        elif call.stage == "assigned":  # Its return answers it, and may yet say that it is done.
            self._job.report(Dropped(call=call.ref))
            self._stage(call, "cancelling")
        else:
            if call.stage in ("new", "sleeping"):
                self._job.report(Dropped(call=call.ref))
                self._stage(call, "cancelling")
            if call.key:
                self._job.answer(call, "unknown", prompts.unknown("it was cancelled"))
            else:
                self._job.answer(call, "not_run", prompts.CANCELLED)

    async def _advance(self, call: CallState) -> Start | None:
        offered = self._job.toolset.get(call.call.name)
        if call.is_cancelled:
            self._cancel(call)
            return None
        if call.call.name == SLEEP and self._job.session.run:
            self._job.report(Slept(call=call.ref, seconds=float(call.arguments)))
            self._stage(call, "sleeping")
            return None
        if isinstance(offered, Edge) and call.stage == "new":
            await self._transfer(call, offered)
            return None
        if call.stage == "new":
            self._announce(call)
            self._stage(call, call.begins_as)
        if call.stage == "started" and not (isinstance(offered, Tool) and offered.on_crash == "retry"):
            self._after_crash(call, offered)
        elif isinstance(offered, Tool):
            return await self._clear(call, offered)
        else:
            self._refuse(call, prompts.no_such_tool(call.call.name, self._job.toolset))
        return None

    def _announce(self, call: CallState) -> None:
        self._job.report(Called(call=call.ref, tool=call.call.name, arguments=arguments_of(call.arguments)))

    def _stage(
        self, call: CallState, stage: Stage, arguments: str | None = None, key: str | None = None
    ) -> None:
        self._job.change(Staged(ref=call.ref, stage=stage, arguments=arguments, key=key))

    def _refuse(self, call: CallState, text: str) -> None:
        if call.key:  # An earlier attempt did start.
            self._job.answer(
                call,
                "unknown",
                prompts.unknown(f"a crash interrupted it, and it was not tried again ({text})"),
            )
        else:
            self._job.answer(call, "error", text)

    def _refuse_arguments(self, call: CallState, error: Exception) -> None:
        self._refuse(call, prompts.error(f"invalid arguments: {_why(error)}"))

    def _after_crash(self, call: CallState, tool: Tool[..., Any] | Edge | None) -> None:
        if isinstance(tool, Tool) and tool.on_crash == "ask":
            self._ask(
                call,
                tool,
                "doubted",
                "A crash interrupted this call, and it may have taken effect. Approve to run it again.",
            )
        else:
            self._job.answer(call, "unknown", prompts.unknown("a crash interrupted it"))

    async def _clear(self, call: CallState, tool: Tool[..., Any]) -> Start | None:
        """Check a call's arguments, guardrails and approval."""
        try:
            arguments = tool.parameters.parse(call.arguments or "{}")
            if call.stage != "started" and self._job.agent.tool_guardrails:
                arguments = await self._guard(call, tool, arguments)
        except Blocked as block:
            self._refuse(call, prompts.error(str(block)))
        except Exception as error:  # A validator of the user's may raise anything.
            if call.stage == "approved" and (call.arguments or "{}") != call.asked_about:
                self._stage(call, "approved", arguments=call.asked_about)
                self._ask(
                    call, tool, "asked", f"The edited arguments were invalid ({_why(error)}), so nothing ran."
                )
            else:
                self._refuse_arguments(call, error)
        else:
            if call.stage != "announced" or not await self._needs_approval(tool, arguments):
                return call, tool, arguments
            self._ask(call, tool, "asked", None)
        return None

    async def _guard(
        self, call: CallState, tool: Tool[..., Any], arguments: dict[str, Any]
    ) -> dict[str, Any]:
        # Guardrails judge what the tool would get, with types coerced and defaults filled in.
        allowed = await user_code.guard(
            self._job.agent.tool_guardrails,
            self._job.context(),
            ToolCall(tool.name, shown(arguments)),
        )
        if allowed.arguments != shown(arguments):
            if call.stage == "approved":
                # What runs must be what the person saw.
                raise Blocked("A guardrail would change the arguments that a person approved.")
            self._stage(
                call,
                call.stage,
                rewrite(tool.parameters, call.arguments, arguments, allowed.arguments),
            )
        return tool.parameters.parse(call.arguments or "{}")

    async def _needs_approval(self, tool: Tool[..., Any], arguments: dict[str, Any]) -> bool:
        if isinstance(tool.approval, bool):
            return tool.approval
        parameters = inspect.signature(tool.approval).parameters
        takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
        given = {name: value for name, value in arguments.items() if takes_all or name in parameters}
        if "ctx" in parameters and "ctx" not in given:
            given["ctx"] = self._job.context()
        try:
            return bool(await user_code.call(tool.approval, **given))
        except Exception:
            log.exception("The approval function of tool %r raised, so a person is asked", tool.name)
            return True

    def _ask(self, call: CallState, tool: Tool[..., Any], stage: Stage, reason: str | None) -> None:
        self._stage(call, stage)
        approval = Approval(
            id=new_id("approval"),
            conversation=self._job.conversation,
            agent=self._job.agent.name,
            tool=tool.name,
            arguments=arguments_of(call.arguments),
            call=call.ref,
            reason=reason,
            approver=tool.approver,
        )
        self._job.report(Asked(approval=approval, expires=tool.expires))

    def _mark_started(self, call: CallState) -> None:
        doubts = self._job.session.doubts
        earlier = next((doubts[like] for like in call.likenesses if like in doubts), None) if doubts else None
        self._stage(call, "started", key=call.key or call.first_ref or earlier or call.ref)
        self._job.report(Started(call=call.ref))

    def _collect(self) -> None:
        for call, (tool, task) in list(self._running.items()):
            if task.done():
                del self._running[call]
                result = (
                    ToolResult("unknown", prompts.unknown("it was cancelled"))
                    if task.cancelled()
                    else task.result()
                )
                execution.record(self._job, tool, call, result)

    async def _transfer(self, call: CallState, edge: Edge) -> None:
        try:
            input = transfers.parse_input(edge, call.arguments)
        except Exception as error:
            self._announce(call)
            self._refuse_arguments(call, error)
            return
        if not isinstance(edge, Worker):
            self._stage(call, "chosen")
        elif not (
            edge.share and any(sibling.call.name in edge.share for sibling in self._exchange.unanswered)
        ):
            self._job.unsaved.assignments.append(
                await transfers.assignment(self._job, edge, call, input or "")
            )
            self._stage(call, "assigned")

    async def _hand_over(self) -> HandOver | None:
        """The first handoff wins, whether the model called it or a tool asked for it."""
        winner: tuple[Handoff, str | None] | None = None
        for call in self._exchange.calls:
            if call.result:
                edge = next(
                    (edge for edge in self._job.agent.handoffs if edge.target == call.result.handoff), None
                )
                winner = winner or ((edge, None) if edge else None)
            elif winner:
                self._job.answer(call, "not_run", prompts.SECOND_HANDOFF)
            elif edge := next(
                (edge for edge in self._job.agent.handoffs if edge.tool_name == call.call.name), None
            ):
                try:
                    winner = (edge, transfers.parse_input(edge, call.arguments))
                except ValidationError as error:  # The team was edited while the call waited.
                    self._refuse_arguments(call, error)
            else:
                self._job.answer(call, "error", prompts.no_such_tool(call.call.name, self._job.toolset))
        if not winner:
            return None
        if (winner[0].filters or self._job.role.hooks) and any(call.key for call in self._exchange.calls):
            await self._job.save()  # Results must not wait on the user's code.
        return HandOver(envelope=await transfers.handoff(self._job, *winner))


def _why(error: Exception) -> str:
    return complaints(error) if isinstance(error, ValidationError) else user_code.describe(error)
