"""Answering every call of a model's response: tools, approvals, assignments, and last the handoff."""

import asyncio
import inspect
import logging
from typing import Any

from pydantic import ValidationError

from callboard.actors import inbox, prompts, transfers, user_code
from callboard.actors.job import JobContext
from callboard.actors.session.changes import Stage, Staged
from callboard.actors.session.exchanges import CallState, Exchange
from callboard.actors.tools import execution
from callboard.actors.tools.arguments import rewrite, shown
from callboard.actors.tools.execution import ToolResult, arguments_of
from callboard.messages.errors import Blocked
from callboard.messages.events import Approval
from callboard.messages.steps import Asked, Called, HandOver, Park, Started
from callboard.messages.values import new_id
from callboard.team.context import ToolCall
from callboard.team.edges import Edge, Handoff, Worker
from callboard.team.signatures import complaints
from callboard.team.tools import Tool

log = logging.getLogger("callboard")

Start = tuple[CallState, Tool[..., Any], dict[str, Any]]


class CallRunner:
    def __init__(self, job: JobContext, exchange: Exchange) -> None:
        self._job = job
        self._exchange = exchange
        self._toolset = job.toolset
        self._running: dict[CallState, tuple[Tool[..., Any], asyncio.Task[ToolResult]]] = {}
        self._verdict: asyncio.Task[object] | None = None

    async def answer(self) -> Park | HandOver | None:
        """Go as far as this replica can. Gives None when the model is to see the results."""
        try:
            while (starts := await self._advance_all()) or self._running:
                if self._job.replica.stopping:
                    # Nothing new starts, so nothing new can be left in doubt when the replica stops.
                    starts = []
                    if not self._running:
                        await self._job.save()
                        await asyncio.Future()
                for call, _, _ in starts:
                    self._mark_started(call)
                await self._job.save()  # The start of a tool is durable before the tool runs.
                for call, tool, arguments in starts:
                    self._running[call] = (
                        tool,
                        asyncio.create_task(execution.run_tool(self._job, tool, call, arguments)),
                    )
                await self._collect()
        finally:
            if self._verdict:
                self._verdict.cancel()
            for _, task in self._running.values():
                task.cancel()
        if awaited := [
            call.ref for call in self._exchange.unanswered if call.stage in ("asked", "doubted", "assigned")
        ]:
            return Park(calls=tuple(awaited))
        return await self._hand_over()

    async def _advance_all(self) -> list[Start]:
        inbox.receive_arrivals(self._job)
        # Transfers go last, as one may wait for a tool that is answered in this same pass.
        idle = [call for call in self._exchange.unanswered if call not in self._running]
        idle.sort(key=lambda call: isinstance(self._toolset.get(call.call.name), Edge))
        return [start for call in idle if (start := await self._advance(call))]

    async def _advance(self, call: CallState) -> Start | None:
        offered = self._toolset.get(call.call.name)
        if call.stage in ("asked", "doubted", "assigned", "chosen"):
            return None
        if isinstance(offered, Edge) and call.stage == "new":
            await self._transfer(call, offered)
            return None
        if call.stage == "new":
            self._announce(call)
            self._stage(call, "announced")
        if call.stage == "started" and not (isinstance(offered, Tool) and offered.on_crash == "retry"):
            self._after_crash(call, offered)
        elif isinstance(offered, Tool):
            return await self._clear(call, offered)
        else:
            self._refuse(call, prompts.no_such_tool(call.call.name, self._toolset))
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
        self._stage(call, "started", key=call.key or earlier or call.ref)
        self._job.report(Started(call=call.ref))

    async def _collect(self) -> None:
        """Wait for a tool to end, or for a person's decision on another call."""
        awaited: list[asyncio.Task[Any]] = [task for _, task in self._running.values()]
        if any(call.stage in ("asked", "doubted") for call in self._exchange.unanswered):
            self._verdict = self._verdict or asyncio.create_task(self._job.has_verdict.wait())
            awaited.append(self._verdict)
        await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
        if self._verdict and self._verdict.done():
            self._verdict = None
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
                self._job.answer(call, "error", prompts.no_such_tool(call.call.name, self._toolset))
        if not winner:
            return None
        if (winner[0].filters or self._job.role.hooks) and any(call.key for call in self._exchange.calls):
            await self._job.save()  # Results must not wait on the user's code.
        return HandOver(envelope=await transfers.handoff(self._job, *winner))


def _why(error: Exception) -> str:
    return complaints(error) if isinstance(error, ValidationError) else user_code.describe(error)
