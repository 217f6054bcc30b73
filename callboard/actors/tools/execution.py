"""Running one tool, and turning whatever happens into a result."""

import asyncio
import inspect
import json
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from callboard.actors import prompts, spans, user_code
from callboard.actors.credentials import HIDDEN, masked
from callboard.actors.files.tool_files import CallWorkspaces
from callboard.actors.job import JobContext, ToolResult
from callboard.actors.session.changes import ResultForm
from callboard.actors.session.exchanges import CallState
from callboard.actors.tools.attachments import separate
from callboard.actors.tools.input_request import InputNeeded
from callboard.actors.tools.results import as_text, is_larger, listed
from callboard.actors.tools.schema_parameters import SchemaParameters
from callboard.messages import bounds, exact_json, large_texts
from callboard.messages.errors import CallboardError, Conflict, InvalidInput, NotFound
from callboard.messages.steps import DataWrite
from callboard.messages.typed import data_values
from callboard.messages.typed.carrying import readable
from callboard.messages.typed.exact_form import exact_form, form_of_data, is_json_data
from callboard.messages.values import Data, well_formed
from callboard.team.context import Context, ToolCall
from callboard.team.signatures import underlying
from callboard.team.tools import OutcomeUnknown, Tool

log = logging.getLogger("callboard")

_SMALL_CHARACTERS = 20_000
_EXACT_CHARACTERS = 16_000_000
_BLOCKING_SECONDS = 0.2
_BLOCKED = (
    "The async tool %r of agent %r blocked the event loop for %.1f seconds, which stalled every conversation "
    "on its replica. Write it as a plain `def`, which gets a thread, or await an async client."
)


async def run_tool(
    job: JobContext, tool: Tool[..., Any], call: CallState, arguments: dict[str, Any]
) -> ToolResult:
    if job.playback and not tool.reads_team:
        result = await job.playback.result(job, call)
    else:
        with spans.tool_call(job, call) as describe:
            workspaces, began = job.workspaces(is_tool=True), time.monotonic()
            try:
                result = await _run(job, tool, call, arguments, workspaces)
            finally:
                workspaces.end()
            seconds = time.monotonic() - began
            job.tool_ms[call.ref] = round(seconds * 1_000)
            job.unsaved.timings.append(
                ("tool", tool.name, seconds, "" if result.outcome == "ok" else result.outcome, 0)
            )
            if result.outcome != "ok":
                await workspaces.discard()
            describe(result.outcome, result.text)
    text, omitted = await large_texts.shortened(result.text, job.ask, job.id)
    return replace(result, text=text, omitted=omitted) if omitted else result


async def _run(
    job: JobContext,
    tool: Tool[..., Any],
    call: CallState,
    arguments: dict[str, Any],
    workspaces: CallWorkspaces,
) -> ToolResult:
    ctx, before = job.context(call.key or ""), dict(job.data)
    ctx._input = call.resume
    ctx._workspaces, memo = workspaces, job.with_memo(ctx)
    ctx.data, ctx._on_progress = WatchedData(ctx.data), partial(job.channel.progress, call.ref)
    if isinstance(tool.parameters, SchemaParameters):
        arguments = tool.parameters.to_send(arguments, call.arguments)
    given = {**arguments, tool.parameters.context: ctx} if tool.parameters.context else arguments
    timeout, hooks = asyncio.timeout(tool.timeout), () if job.playback else job.role.hooks
    try:
        async with timeout:
            action = ToolCall(tool.name, arguments)
            value = await user_code.around(hooks, ctx, action, lambda: _call(ctx.agent, tool, given))
    except InputNeeded as needed:
        return ToolResult("not_run", "It waits for input.", needs=needed)
    except OutcomeUnknown as error:
        return ToolResult("unknown", prompts.unknown(well_formed(masked(str(error)))))
    except Exception as error:
        if timeout.expired():
            log.warning("Tool %r of agent %r timed out after %g seconds", tool.name, ctx.agent, tool.timeout)
            return ToolResult("unknown", prompts.unknown(f"it timed out after {tool.timeout:g} seconds"))
        if tool.on_files and isinstance(error, Conflict | InvalidInput | NotFound):  # The model's mistake.
            return ToolResult("error", prompts.error(well_formed(str(error))))
        log.exception("Tool %r of agent %r raised", tool.name, ctx.agent)
        return ToolResult("error", prompts.error(user_code.describe(error)))
    try:
        result = await _content_of(value, tool.timeout, for_code=bool(job.session.run) and not tool.deferred)
        limit = bounds.MESSAGE_CHARACTERS if tool.deferred else bounds.RESULT_CHARACTERS
        bounds.check_size("Its result", len(result.text), limit)
        bounds.check_size(
            "Its result, with the types of its values,", len(result.exact or ""), _EXACT_CHARACTERS
        )
    except Exception as error:
        return _lost(tool, ctx, "its result could not be sent", error)
    try:
        write = write_of(call.ref, before, ctx.data)
    except Exception as error:
        return _lost(tool, ctx, "what it wrote to ctx.data cannot be kept", error)
    try:
        return replace(result, ctx=ctx, write=write, memo=checked_memo(memo), files=await workspaces.finish())
    except CallboardError as error:
        return _lost(tool, ctx, "what it wrote cannot be kept", error)


def checked_memo(memo: dict[str, str]) -> dict[str, str] | None:
    if not all(isinstance(text, str) for pair in memo.items() for text in pair):
        raise InvalidInput("The keys and values of ctx.memo must be text.")
    bounds.check_size("What it wrote to ctx.memo", bounds.size_of(memo), bounds.DATA_CHARACTERS)
    return {well_formed(key): well_formed(value) for key, value in memo.items()} or None


def _lost(tool: Tool[..., Any], ctx: Context, what: str, error: Exception) -> ToolResult:
    why = str(error) if isinstance(error, InvalidInput) else user_code.describe(error)
    log.error("Tool %r of agent %r ran, but %s. %s", tool.name, ctx.agent, what, why)
    return ToolResult("error", prompts.error(f"the tool ran, but {what}. {why}"), form="lost")


async def _call(agent: str, tool: Tool[..., Any], arguments: dict[str, Any]) -> Any:
    if not inspect.iscoroutinefunction(underlying(tool.function)):
        return await user_code.call(tool.function, **arguments)
    warned = False

    def check(seconds: float) -> None:
        nonlocal warned
        if seconds > _BLOCKING_SECONDS and not warned:
            warned = True
            log.warning(_BLOCKED, tool.name, agent, seconds)

    return await user_code.timing_steps(user_code.call(tool.function, **arguments), check)


async def _content_of(value: object, seconds: float, *, for_code: bool) -> ToolResult:
    if isinstance(value, str):
        bounds.check_size("Its result", len(value), bounds.RESULT_CHARACTERS)
    if not is_larger(value, _SMALL_CHARACTERS) and is_json_data(value):
        return ToolResult("ok", as_text(value), form=_form_of(value))
    # On a thread, since a table takes time, and a lazy query is only run now.
    async with asyncio.timeout(seconds):
        result: ToolResult = await user_code.call(_converted, value, for_code)
        return result


def _converted(value: object, for_code: bool) -> ToolResult:
    if is_larger(value, bounds.RESULT_CHARACTERS):
        raise InvalidInput(
            f"Its result has more than {bounds.RESULT_CHARACTERS:,} characters, which is the limit."
        )
    if is_json_data(value):
        return ToolResult("ok", as_text(value), form=_form_of(value))
    value = listed(value) if isinstance(value, Iterator) else value
    rest, attachments = separate(value, for_code)
    text = as_text(rest)
    if not isinstance(rest, str) and (for_code or exact_json.has_number(rest)):
        text = exact_json.dumps(readable(rest, json.loads(text)), separators=(",", ":"))
    bounds.check_size("Its result", len(text), bounds.RESULT_CHARACTERS)
    exact = exact_form(value, attachments, _unhidden) if for_code else None
    if for_code and not (exact or attachments) and HIDDEN in text:
        exact = form_of_data(_unhidden(rest))
    return ToolResult("ok", text, attachments=attachments, form=_form_of(rest), exact=exact)


def _unhidden(value: object) -> Any:
    """As JSON data for code, which needs the columns that a model is not shown."""
    return json.loads(as_text([value], hide=False))[0]


def _form_of(value: object) -> ResultForm | None:
    return None if isinstance(value, str) else "none" if value is None else "json"


def _noting_key(method: Callable[..., Any]) -> Any:
    def read(self: "WatchedData", key: str, *default: Any) -> Any:
        self.read.add(key)
        return method(self, key, *default)

    return read


def _noting_all(method: Callable[..., Any]) -> Any:
    def read(self: "WatchedData", *args: Any) -> Any:
        self.read.update(dict.keys(self))
        return method(self, *args)

    return read


class WatchedData(dict[str, Any]):
    """Notes which keys are read, since only a value that was made from the old one can be merged."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.read: set[str] = set()

    __getitem__, __contains__ = _noting_key(dict.__getitem__), _noting_key(dict.__contains__)
    get, setdefault, pop = _noting_key(dict.get), _noting_key(dict.setdefault), _noting_key(dict.pop)
    __iter__, __or__, copy = _noting_all(dict.__iter__), _noting_all(dict.__or__), _noting_all(dict.copy)
    items, values = _noting_all(dict.items), _noting_all(dict.values)


def write_of(call: str, before: Data, data: Mapping[str, Any]) -> DataWrite | None:
    """None if nothing has changed. Raises `InvalidInput` for what cannot be stored."""
    read = {*data.read} if isinstance(data, WatchedData) else {*before}
    # Parallel writes may together have passed the limit. That is no fault of a tool that adds nothing.
    after = bounds.encode_data(data, max(bounds.DATA_CHARACTERS, bounds.size_of(before)))
    if not (keys := {key for key in before | after if _has_changed(before.get(key), after.get(key))}):
        return None
    return DataWrite(
        call=call,
        before={key: before[key] for key in keys & before.keys()},
        after={key: value for key, value in after.items() if key in keys},
        erased=tuple(sorted(keys - after.keys())),
        read=tuple(keys & read),
    )


def _has_changed(before: str | None, after: str | None) -> bool:
    """An object whose class is missing here, or has been edited, reads back in another form, untouched."""
    if before is None or before == after or data_values.TAG not in before:
        return before != after
    return data_values.dumps(data_values.loads(before)) != after
