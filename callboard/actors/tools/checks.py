"""What stands between a call and its tool: valid arguments, guardrails, an approval, and an earlier crash."""

import inspect
import logging
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from callboard.actors import prompts, transfers, user_code
from callboard.actors.credentials import masked
from callboard.actors.job import JobContext
from callboard.actors.session.changes import Detached
from callboard.actors.session.exchanges import CallState
from callboard.actors.tools import arguments, built_in, result_reader
from callboard.actors.tools.arguments import Pin, Values, arguments_of
from callboard.actors.tools.on_demand import search_tools
from callboard.actors.user_code import GuardrailFailed
from callboard.messages.envelopes import BackgroundCall
from callboard.messages.errors import Blocked
from callboard.messages.steps import Asked, Queried
from callboard.messages.typed.editing import agrees, in_full, is_same
from callboard.messages.values import new_id
from callboard.messages.waits import Approval
from callboard.team.context import ToolCall
from callboard.team.edges import Edge
from callboard.team.signatures import mismatches
from callboard.team.tools import Tool

log = logging.getLogger("callboard")


Start = tuple[CallState, Tool[..., Any], dict[str, Any]]
_IN_DOUBT = "This call has begun before, and it may have taken effect. Approve to run it again."
_WHO = {"staff": "staff", "user": "the user"}


def refuse(job: JobContext, call: CallState, text: str) -> None:
    if call.key:  # An earlier attempt did start.
        cause = "it stopped to ask for input" if call.stage == "cleared" else "a crash interrupted it"
        job.answer(call, "unknown", prompts.unknown(f"{cause}, and it was not tried again ({text})"))
    else:
        job.answer(call, "error", text)


def refuse_arguments(job: JobContext, call: CallState, error: Exception) -> None:
    refuse(job, call, prompts.error(f"invalid arguments: {_why(error)}"))


def after_crash(job: JobContext, call: CallState, tool: Tool[..., Any] | Edge | None) -> None:
    if isinstance(tool, Tool) and tool.on_crash == "ask":
        _ask(job, call, tool)
    else:
        job.answer(call, "unknown", prompts.unknown("a crash interrupted it"))


async def check(job: JobContext, call: CallState, tool: Tool[..., Any]) -> Start | None:
    """Check a call's arguments, guardrails and approval. Gives it if it is to start here and now."""
    is_edited = call.stage == "approved" and (call.arguments or "{}") != call.asked_about
    if tool.on_crash != "retry" and is_repeat(job, call):
        refuse(job, call, prompts.repeated('If that is harmless, declare the tool with on_crash="retry".'))
        return None
    try:
        values, is_as_seen = _take_edit(job, call, tool) if is_edited else _load(call, tool)
    except Exception as error:  # A validator of the user's may raise anything.
        if is_edited:
            job.stage(call, "approved", call.asked_about, pinned=arguments.approved_by(call, None))
            _ask(job, call, tool, f"The edited arguments were invalid ({_why(error)})")
        else:
            refuse_arguments(job, call, error)
        return None
    if not is_as_seen:
        _pin(job, call, values)
        _ask(job, call, tool, "Validation changed the approved arguments to these")
        return None
    try:
        if job.agent.tool_guardrails and not _is_just_checked(job, call):
            values = await _guard(job, call, tool, values)
    except GuardrailFailed:
        raise
    except Blocked as block:
        refuse(job, call, prompts.error(str(block)))
    except Exception as error:
        refuse_arguments(job, call, error)
    else:
        return await _clear(job, call, tool, values)
    return None


def is_repeat(job: JobContext, call: CallState) -> bool:
    done = job.session.run and job.session.run.done_before
    return bool(done and not done.isdisjoint(call.signatures))


def _is_just_checked(job: JobContext, call: CallState) -> bool:
    """By the job that sent it to the background, under the same declaration."""
    detached = job.background_call
    return bool(call.stage == "cleared" and not call.key and detached and detached.checked_by == job.role.id)


def begin(job: JobContext, call: CallState) -> None:
    """A workflow's repeat has the key of the call before it, and so the values that a person left that."""
    earlier = call.earlier
    if earlier and Pin.of(earlier).approver and earlier.arguments != call.arguments:
        job.stage(call, call.begins_as, earlier.arguments, pinned=earlier.pinned)
    else:
        job.stage(call, call.begins_as)


def _approver(call: CallState) -> str | None:
    """Who has approved the call. An approval that was stored without saying so counts as that of staff."""
    return Pin.of(call).approver or ("staff" if call.stage == "approved" else None)


def _load(call: CallState, tool: Tool[..., Any]) -> tuple[Values, bool]:
    """The values, and whether they are the ones that a person saw, if one has approved the call."""
    values = arguments.load(tool.parameters, call, call.arguments)
    return values, not _approver(call) or arguments.is_as_approved(call, values)


def _take_edit(job: JobContext, call: CallState, tool: Tool[..., Any]) -> tuple[Values, bool]:
    before, text, wanted = call.asked_about or "{}", call.arguments, arguments_of(call.arguments)
    pin, seen = Pin.of(call), arguments.for_approver(call, before)
    try:
        old = arguments.load(tool.parameters, call, before)
    except ValueError:  # The tool has been edited too.
        values = tool.parameters.parse(text)
    else:
        lean, values = arguments.rewrite(tool.parameters, before, old, seen, wanted)
        text = text if is_same(arguments_of(lean), wanted) else lean
    if call.key and not agrees(seen, values):
        raise ValueError("a call that has begun keeps its arguments, as it keeps its key")
    job.stage(call, "approved", text, pinned=arguments.pin(values, text, pin.approver))
    has_unseen = pin.shown is not None and arguments.has_unseen(in_full(values, wanted), seen, wanted)
    return values, agrees(wanted, values) and not has_unseen


async def _clear(job: JobContext, call: CallState, tool: Tool[..., Any], values: Values) -> Start | None:
    is_new = call.stage == "announced"
    needs_approval = await _lacks_approval(job, call, tool, values)
    if needs_approval or (is_new and (tool.background or tool.on_crash != "report")):
        _pin(job, call, values)
    if tool.background and is_new:
        _detach(job, call, tool, _approval(job, call, tool) if needs_approval else None)
    elif needs_approval:
        _ask(job, call, tool, None if is_new else f"It now needs the approval of {_WHO[tool.approver]}")
    elif tool.function in built_in.QUERIES:
        job.report(Queried(call=call.ref, cancel=values.get("id"), check=values.get("worker")))
        job.stage(call, "assigned")
    elif tool.function is built_in.read_result:
        await result_reader.read(job, call, **values)
    elif tool.function is search_tools and job.toolset.catalog:
        names = await job.toolset.catalog.search(values["query"])
        job.answer(call, "ok", prompts.tools_found(names), finds=names or None)
    elif tool.function is built_in.message_worker:
        if envelope := await transfers.message(job, call, values["worker"], values["text"]):
            job.unsaved.assignments.append(envelope)
        else:  # The supervisor says which handles there are.
            job.report(Queried(call=call.ref, check=values["worker"], is_message=True))
        job.stage(call, "assigned")
    else:
        return call, tool, values
    return None


def _pin(job: JobContext, call: CallState, values: Values) -> None:
    job.stage(call, call.stage, pinned=arguments.pin(values, call.arguments))


def _detach(job: JobContext, call: CallState, tool: Tool[..., Any], approval: Approval | None) -> None:
    detached = BackgroundCall(
        tool=tool.name,
        key=job.key_for(call),
        input=job.session.input,
        original=call.call.arguments if call.call.arguments != call.arguments else None,
        pinned=call.pinned,
        approval=approval,
        expires=tool.expires,
        checked_by=job.role.id,
    )
    job.unsaved.assignments.append(transfers.background_call(job, call, detached))
    job.change(Detached(ref=call.ref, key=detached.key))
    job.stage(call, "assigned")


async def _guard(job: JobContext, call: CallState, tool: Tool[..., Any], values: Values) -> Values:
    # Guardrails judge what the tool would get, with types coerced and defaults filled in.
    wanted = await _judged(job, tool, values)
    seen = arguments.for_guardrails(values)
    if wanted == seen or arguments.filled(tool.parameters, dict(wanted)) == seen:
        return values
    if call.stage == "approved":
        # What runs must be what the person saw.
        raise Blocked("A guardrail would change the arguments that a person approved.")
    if call.key or call.stage == "cleared":
        # One key must stand for one set of values. These may be the guardrails' own rewrite.
        first = tool.parameters.parse(call.call.arguments or "{}", call.exact)
        written = arguments_of(call.call.arguments) | arguments_of(call.arguments)
        defaults = {name: one for name, one in values.items() if name not in written}  # One may be the time.
        if await _judged(job, tool, first | defaults) == seen:
            return values
        raise Blocked("A guardrail would change the arguments that it began with.")
    text, values = arguments.rewrite(
        tool.parameters, call.arguments, values, seen, wanted, must_be_faithful=not call.exact
    )
    job.stage(call, call.stage, text, pinned=arguments.pin(values, text))
    return values


async def _judged(job: JobContext, tool: Tool[..., Any], values: Values) -> Mapping[str, Any]:
    given = ToolCall(tool.name, arguments.for_guardrails(values))
    return (await user_code.guard(job.agent.tool_guardrails, job.context(), given)).arguments


async def _lacks_approval(job: JobContext, call: CallState, tool: Tool[..., Any], values: Values) -> bool:
    """By the tool as it is now, which may ask for more than when the call was made."""
    is_approved = call.stage != "announced" and _approver(call) in ("staff", tool.approver)
    if is_approved or _is_just_checked(job, call):
        return False
    is_doubted = call.stage == "approved" and call.key is not None and tool.on_crash == "ask"
    return is_doubted or await _needs_approval(job, tool, values)


async def _needs_approval(job: JobContext, tool: Tool[..., Any], values: Values) -> bool:
    if isinstance(tool.approval, bool):
        return tool.approval
    parameters = inspect.signature(tool.approval).parameters
    takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    given = {name: value for name, value in values.items() if takes_all or name in parameters}
    if "ctx" in parameters and "ctx" not in given:
        given["ctx"] = job.context()
    try:
        return bool(await user_code.call(tool.approval, **given))
    except Exception:
        log.exception("The approval function of tool %r raised, so a person is asked", tool.name)
        return True


def _ask(job: JobContext, call: CallState, tool: Tool[..., Any], why: str | None = None) -> None:
    reason = why and f"{why}, so nothing ran."
    if call.key:
        doubt = "It has begun, and stopped to ask for input." if call.stage == "cleared" else _IN_DOUBT
        reason = f"{why}. {doubt}" if why else doubt
    job.stage(call, "doubted" if call.key else "asked")
    job.report(Asked(approval=_approval(job, call, tool, reason), expires=tool.expires))


def _approval(job: JobContext, call: CallState, tool: Tool[..., Any], reason: str | None = None) -> Approval:
    return Approval(
        id=new_id("approval"),
        conversation=job.conversation,
        agent=job.agent.name,
        tool=tool.name,
        **arguments.with_exact(arguments.for_approver(call, call.arguments)),
        call=call.ref,
        reason=reason,
        approver=tool.approver,
    )


def _why(error: Exception) -> str:
    return masked(mismatches(error)) if isinstance(error, ValidationError) else user_code.describe(error)
