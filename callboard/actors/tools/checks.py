"""What stands between a call and its tool: valid arguments, guardrails, an approval, and an earlier crash."""

import inspect
import logging
import re
from typing import Any

from pydantic import ValidationError

from callboard.actors import prompts, transfers, user_code
from callboard.actors.credentials import masked
from callboard.actors.job import JobContext
from callboard.actors.session.changes import Detached, Stage
from callboard.actors.session.exchanges import CallState
from callboard.actors.tools import built_in
from callboard.actors.tools.arguments import rewrite, shown
from callboard.actors.tools.execution import arguments_of
from callboard.messages.envelopes import BackgroundCall
from callboard.messages.errors import Blocked
from callboard.messages.steps import Asked, Queried
from callboard.messages.values import new_id
from callboard.messages.waits import Approval
from callboard.team.context import ToolCall
from callboard.team.edges import Edge
from callboard.team.signatures import complaints
from callboard.team.tools import Tool

log = logging.getLogger("callboard")

_LONG_DECIMAL = re.compile(r"[\d.]{17}")

Start = tuple[CallState, Tool[..., Any], dict[str, Any]]


def refuse(job: JobContext, call: CallState, text: str) -> None:
    if call.key:  # An earlier attempt did start.
        job.answer(
            call,
            "unknown",
            prompts.unknown(f"a crash interrupted it, and it was not tried again ({text})"),
        )
    else:
        job.answer(call, "error", text)


def refuse_arguments(job: JobContext, call: CallState, error: Exception) -> None:
    refuse(job, call, prompts.error(f"invalid arguments: {_why(error)}"))


def after_crash(job: JobContext, call: CallState, tool: Tool[..., Any] | Edge | None) -> None:
    if isinstance(tool, Tool) and tool.on_crash == "ask":
        _ask(
            job,
            call,
            tool,
            "doubted",
            "A crash interrupted this call, and it may have taken effect. Approve to run it again.",
        )
    else:
        job.answer(call, "unknown", prompts.unknown("a crash interrupted it"))


async def check(job: JobContext, call: CallState, tool: Tool[..., Any]) -> Start | None:
    """Check a call's arguments, guardrails and approval. Gives it if it is to start here and now."""
    try:
        arguments = tool.parameters.parse(call.arguments or "{}")
        if call.stage not in ("started", "cleared") and job.agent.tool_guardrails:
            arguments = await _guard(job, call, tool, arguments)
    except Blocked as block:
        refuse(job, call, prompts.error(str(block)))
    except Exception as error:  # A validator of the user's may raise anything.
        if call.stage == "approved" and (call.arguments or "{}") != call.asked_about:
            job.stage(call, "approved", arguments=call.asked_about)
            _ask(
                job,
                call,
                tool,
                "asked",
                f"The edited arguments were invalid ({_why(error)}), so nothing ran.",
            )
        else:
            refuse_arguments(job, call, error)
    else:
        needs_approval = call.stage == "announced" and await _needs_approval(job, tool, arguments)
        if tool.background and call.stage == "announced":
            _detach(job, call, tool, _approval(job, call, tool, None) if needs_approval else None)
        elif needs_approval:
            _ask(job, call, tool, "asked", None)
        elif tool.function in built_in.QUERIES:
            job.report(Queried(call=call.ref, cancel=arguments.get("id")))
            job.stage(call, "assigned")
        else:
            return call, tool, arguments
    return None


def _detach(job: JobContext, call: CallState, tool: Tool[..., Any], approval: Approval | None) -> None:
    detached = BackgroundCall(
        tool=tool.name,
        key=job.key_for(call),
        input=job.session.input,
        original=call.call.arguments if call.call.arguments != call.arguments else None,
        approval=approval,
        expires=tool.expires,
    )
    job.unsaved.assignments.append(transfers.background_call(job, call, detached))
    job.change(Detached(ref=call.ref, key=detached.key))
    job.stage(call, "assigned")


async def _guard(
    job: JobContext, call: CallState, tool: Tool[..., Any], arguments: dict[str, Any]
) -> dict[str, Any]:
    # Guardrails judge what the tool would get, with types coerced and defaults filled in.
    allowed = await user_code.guard(
        job.agent.tool_guardrails,
        job.context(),
        ToolCall(tool.name, shown(arguments)),
    )
    if allowed.arguments != shown(arguments):
        if call.stage == "approved":
            # What runs must be what the person saw.
            raise Blocked("A guardrail would change the arguments that a person approved.")
        job.stage(
            call,
            call.stage,
            rewrite(tool.parameters, call.arguments, arguments, allowed.arguments),
        )
    return tool.parameters.parse(call.arguments or "{}")


async def _needs_approval(job: JobContext, tool: Tool[..., Any], arguments: dict[str, Any]) -> bool:
    if isinstance(tool.approval, bool):
        return tool.approval
    parameters = inspect.signature(tool.approval).parameters
    takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    given = {name: value for name, value in arguments.items() if takes_all or name in parameters}
    if "ctx" in parameters and "ctx" not in given:
        given["ctx"] = job.context()
    try:
        return bool(await user_code.call(tool.approval, **given))
    except Exception:
        log.exception("The approval function of tool %r raised, so a person is asked", tool.name)
        return True


def _ask(job: JobContext, call: CallState, tool: Tool[..., Any], stage: Stage, reason: str | None) -> None:
    job.stage(call, stage)
    job.report(Asked(approval=_approval(job, call, tool, reason), expires=tool.expires))


def _approval(job: JobContext, call: CallState, tool: Tool[..., Any], reason: str | None) -> Approval:
    return Approval(
        id=new_id("approval"),
        conversation=job.conversation,
        agent=job.agent.name,
        tool=tool.name,
        arguments=arguments_of(call.arguments),
        exact_arguments=call.arguments if _LONG_DECIMAL.search(call.arguments) else None,
        call=call.ref,
        reason=reason,
        approver=tool.approver,
    )


def _why(error: Exception) -> str:
    return masked(complaints(error)) if isinstance(error, ValidationError) else user_code.describe(error)
