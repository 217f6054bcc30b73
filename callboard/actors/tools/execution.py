"""Running one tool, and turning whatever happens into a result."""

import asyncio
import json
import logging
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_json

from callboard.actors import prompts, spans, transfers, user_code
from callboard.actors.job import JobContext
from callboard.actors.session.exchanges import CallState
from callboard.messages import bounds
from callboard.messages.steps import Data, Outcome
from callboard.messages.values import well_formed, well_formed_json
from callboard.team.context import Context, ToolCall, wishes_of
from callboard.team.tools import OutcomeUnknown, Tool

log = logging.getLogger("callboard")


@dataclass(frozen=True, slots=True)
class ToolResult:
    outcome: Outcome
    text: str
    ctx: Context | None = None
    """Set on success: what the tool asked for through it is stored with the result."""
    written: Data = field(default_factory=dict)
    erased: frozenset[str] = frozenset()


async def run_tool(
    job: JobContext, tool: Tool[..., Any], call: CallState, arguments: dict[str, Any]
) -> ToolResult:
    with spans.tool_call(job, call) as describe:
        result = await _run(job, tool, call, arguments)
        describe(result.outcome, result.text)
    return result


async def _run(
    job: JobContext, tool: Tool[..., Any], call: CallState, arguments: dict[str, Any]
) -> ToolResult:
    ctx, before = job.context(call.key or ""), dict(job.data)
    given = {**arguments, tool.parameters.context: ctx} if tool.parameters.context else arguments
    timeout = asyncio.timeout(tool.timeout)
    try:
        async with timeout:
            action = ToolCall(tool.name, arguments)
            value = await user_code.around(
                job.role.hooks, ctx, action, lambda: user_code.call(tool.function, **given)
            )
    except OutcomeUnknown as error:
        return ToolResult("unknown", prompts.unknown(well_formed(str(error))))
    except Exception as error:
        if timeout.expired():
            log.warning("Tool %r of agent %r timed out after %g seconds", tool.name, ctx.agent, tool.timeout)
            return ToolResult("unknown", prompts.unknown(f"it timed out after {tool.timeout:g} seconds"))
        log.exception("Tool %r of agent %r raised", tool.name, ctx.agent)
        return ToolResult("error", prompts.error(user_code.describe(error)))
    try:
        text = _as_text(value)
        bounds.check_size("Its result", len(text), bounds.RESULT_CHARACTERS)
        # Parallel writes may together have passed the limit. That is no fault of a tool that adds nothing.
        after = bounds.encode_data(ctx.data, max(bounds.DATA_CHARACTERS, bounds.size_of(before)))
    except Exception as error:
        log.error("Tool %r of agent %r ran, but what it gave cannot be kept. %s", tool.name, ctx.agent, error)
        return ToolResult("error", prompts.error(f"the tool ran, but what it gave cannot be kept. {error}"))
    written = {key: value for key, value in after.items() if before.get(key) != value}
    return ToolResult("ok", text, ctx, written, frozenset(before.keys() - after.keys()))


def _as_text(value: object) -> str:
    if isinstance(value, str):
        return well_formed(value)
    return "Done." if value is None else to_json(well_formed_json(value), fallback=str).decode()


def record(job: JobContext, tool: Tool[..., Any], call: CallState, result: ToolResult) -> None:
    note = (
        job.keep(transfers.shared_note(job, call, result.text))
        if tool.share and result.outcome == "ok"
        else None
    )
    changed = call.arguments != call.call.arguments and len(set(call.likenesses)) > 1
    text = prompts.with_changed_arguments(call.arguments, result.text) if changed else result.text
    handoff, close = wishes_of(result.ctx)
    if handoff and job.session.exchange and job.session.exchange.has_handoff_before(call):
        text, handoff = f"{text} {prompts.SECOND_HANDOFF}", None
    job.answer(call, result.outcome, text, note, handoff)
    unsaved = job.unsaved
    unsaved.close |= close
    unsaved.data |= result.written
    unsaved.erased = (unsaved.erased - result.written.keys()) | result.erased
    job.data = {key: value for key, value in (job.data | result.written).items() if key not in result.erased}


def arguments_of(text: str) -> dict[str, Any]:
    """Arguments as callers are shown them, whatever the model wrote."""
    try:
        value = well_formed_json(json.loads(text or "{}", parse_constant=str))
        to_json(value)  # Refuses nesting too deep to be stored.
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
