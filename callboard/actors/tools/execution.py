"""Running one tool, and turning whatever happens into a result."""

import asyncio
import json
import logging
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_json

from callboard.actors import prompts, spans, transfers, user_code
from callboard.actors.job import Desk
from callboard.actors.session.exchanges import Pending
from callboard.messages import bounds
from callboard.messages.steps import Data, Outcome
from callboard.messages.values import well_formed, well_formed_json
from callboard.team.context import Context, ToolCall, wishes_of
from callboard.team.tools import OutcomeUnknown, Tool

log = logging.getLogger("callboard")


@dataclass(frozen=True, slots=True)
class Ran:
    outcome: Outcome
    text: str
    ctx: Context | None = None
    """Set on success: what the tool asked for through it is stored with the result."""
    written: Data = field(default_factory=dict)
    erased: frozenset[str] = frozenset()


async def run_tool(desk: Desk, tool: Tool[..., Any], call: Pending, arguments: dict[str, Any]) -> Ran:
    return await spans.tool_call(desk, call, _run(desk, tool, call, arguments))


async def _run(desk: Desk, tool: Tool[..., Any], call: Pending, arguments: dict[str, Any]) -> Ran:
    ctx, before = desk.context(call.key or ""), dict(desk.data)
    given = {**arguments, tool.parameters.context: ctx} if tool.parameters.context else arguments
    timeout = asyncio.timeout(tool.timeout)
    try:
        async with timeout:
            action = ToolCall(tool.name, arguments)
            value = await user_code.around(
                desk.role.hooks, ctx, action, lambda: user_code.call(tool.function, **given)
            )
    except OutcomeUnknown as error:
        return Ran("unknown", prompts.unknown(well_formed(str(error))))
    except Exception as error:
        if timeout.expired():
            log.warning("Tool %r of agent %r timed out after %g seconds", tool.name, ctx.agent, tool.timeout)
            return Ran("unknown", prompts.unknown(f"it timed out after {tool.timeout:g} seconds"))
        log.exception("Tool %r of agent %r raised", tool.name, ctx.agent)
        return Ran("error", prompts.error(user_code.describe(error)))
    try:
        text = _as_text(value)
        bounds.check_size("Its result", len(text), bounds.RESULT_CHARACTERS)
        # Parallel writes may together have passed the limit. That is no fault of a tool that adds nothing.
        after = bounds.encode_data(ctx.data, max(bounds.DATA_CHARACTERS, bounds.size_of(before)))
    except Exception as error:
        log.error("Tool %r of agent %r ran, but what it gave cannot be kept. %s", tool.name, ctx.agent, error)
        return Ran("error", prompts.error(f"the tool ran, but what it gave cannot be kept. {error}"))
    written = {key: value for key, value in after.items() if before.get(key) != value}
    return Ran("ok", text, ctx, written, frozenset(before.keys() - after.keys()))


def _as_text(value: object) -> str:
    if isinstance(value, str):
        return well_formed(value)
    return "Done." if value is None else to_json(well_formed_json(value), fallback=str).decode()


def record(desk: Desk, tool: Tool[..., Any], call: Pending, ran: Ran) -> None:
    note = (
        desk.keep(transfers.shared_note(desk, call, ran.text)) if tool.share and ran.outcome == "ok" else None
    )
    changed = call.arguments != call.call.arguments and len(set(call.likenesses)) > 1
    text = prompts.with_changed_arguments(call.arguments, ran.text) if changed else ran.text
    handoff, close = wishes_of(ran.ctx)
    if handoff and desk.session.exchange and desk.session.exchange.has_handoff_before(call):
        text, handoff = f"{text} {prompts.SECOND_HANDOFF}", None
    desk.answer(call, ran.outcome, text, note, handoff)
    unsaved = desk.unsaved
    unsaved.close |= close
    unsaved.data |= ran.written
    unsaved.erased = (unsaved.erased - ran.written.keys()) | ran.erased
    desk.data = {key: value for key, value in (desk.data | ran.written).items() if key not in ran.erased}


def arguments_of(text: str) -> dict[str, Any]:
    """Arguments as callers are shown them, whatever the model wrote."""
    try:
        value = well_formed_json(json.loads(text or "{}", parse_constant=str))
        to_json(value)  # Refuses nesting too deep to be stored.
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
