"""Putting what came of a call into the session: its result, or that it now waits for one from outside."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from callboard.actors import prompts, transfers
from callboard.actors.job import LONG_RESULT, JobContext, ToolResult
from callboard.actors.session.changes import Noted, ResultForm, Returned
from callboard.actors.session.exchanges import CallState
from callboard.actors.tools import built_in
from callboard.actors.tools.arguments import arguments_of, with_exact
from callboard.actors.tools.input_request import InputGiven
from callboard.actors.tools.results import as_text
from callboard.messages.envelopes import ResolutionBody
from callboard.messages.steps import Deferred, Scheduled
from callboard.messages.transcript import Entry
from callboard.messages.values import new_id
from callboard.messages.waits import Pending
from callboard.team.context import requests_of
from callboard.team.signatures import schema_of
from callboard.team.tools import Tool


def record(job: JobContext, tool: Tool[..., Any], call: CallState, result: ToolResult) -> None:
    """The tool's function has ended. If it wrote to files or data, its result waits for that to stand."""
    if needed := result.needs:
        job.stage(call, "eliciting", resume=needed.state)
        asked = {"message": needed.message, "result_schema": needed.schema, "handoffs": ()}
        job.report(
            Deferred(pending=_pending(job, tool, call, None).model_copy(update=asked), expires=tool.expires)
        )
        return
    handoff, close, notes = requests_of(result.ctx)
    job.timers += len(notes)
    if not (result.write or result.files):
        _conclude(job, tool, call, result, handoff, close, notes)
        return
    text, entry = result.text, None
    if result.attachments or len(text) >= LONG_RESULT:
        held = {"text": text, "attachments": result.attachments, "omitted": result.omitted}
        text, entry = "", job.store(Entry.model_validate({"role": "note", "author": job.agent.name, **held}))
        job.unsaved.results.append(entry)
    job.unsaved.writes += [result.write] if result.write and not result.files else []
    job.change(
        Returned(
            ref=call.ref,
            text=text,
            entry=entry,
            form=result.form,
            exact=result.exact,
            handoff=handoff,
            close=close,
            notes=tuple(notes),
            memo=result.memo,
            files=result.files or None,
            write=result.write if result.files else None,
        )
    )


def held_result(job: JobContext, call: CallState) -> ToolResult:
    held = call.returned
    assert held
    entry = job.session.entries[held.entry] if held.entry else Entry(role="note", text="")
    result = ToolResult("ok", held.text or entry.text, form=held.form, exact=held.exact, memo=held.memo)
    return replace(result, attachments=entry.attachments, omitted=entry.omitted)


def after_files(job: JobContext, call: CallState) -> None:
    if call.returned and call.returned.write:
        job.unsaved.writes.append(call.returned.write)
        job.stage(call, "merging")
    else:
        merged(job, call, None)


def merged(job: JobContext, call: CallState, collision: str | None) -> None:
    held, result = call.returned, held_result(job, call)
    assert held
    if collision is not None:
        job.answer(
            call, "error", prompts.collided(collision, result.text), omitted=result.omitted, form="lost"
        )
        return
    tool = next((tool for tool in job.agent.tools if tool.name == call.call.name), None)
    _conclude(job, tool, call, result, held.handoff, held.close, held.notes)


def _conclude(
    job: JobContext,
    tool: Tool[..., Any] | None,
    call: CallState,
    result: ToolResult,
    handoff: str | None,
    close: bool,
    notes: Sequence[Scheduled],
) -> None:
    if result.memo:
        job.change(Noted(memo=result.memo))
    if tool and tool.deferred and result.outcome == "ok":
        job.stage(call, "deferred", handoff=handoff)
        reference = None if result.form == "none" else result.text
        if result.form == "json" and isinstance(written := json.loads(result.text), str):
            reference = written  # Such as a UUID.
        job.report(Deferred(pending=_pending(job, tool, call, reference), expires=tool.expires))
    else:
        _answer(job, call, result, handoff, is_shared=bool(tool and tool.share))
    job.unsaved.reports += notes
    job.unsaved.close |= close


def _pending(job: JobContext, tool: Tool[..., Any], call: CallState, reference: str | None) -> Pending:
    is_clients = tool.function is built_in.ask_client
    return Pending(
        id=new_id("pending"),
        reference=reference or None,
        conversation=job.conversation,
        agent=job.agent.name,
        tool=tool.name,
        **with_exact(arguments_of(call.arguments)),
        call=call.ref,
        handoffs=() if job.assignment or is_clients else tuple(edge.target for edge in job.agent.handoffs),
        result_schema=schema_of(tool.result) if tool.result else None,
        resolver="client" if is_clients else "staff",
    )


def resolve(job: JobContext, call: CallState, resolution: ResolutionBody) -> None:
    if call.stage == "eliciting":
        job.stage(call, "cleared", resume=InputGiven.packed(call.resume or "null", resolution))
        return
    if resolution.outcome == "expired":
        result = ToolResult("unknown", prompts.unknown("no result came in time"))
    elif resolution.outcome == "error":
        result = ToolResult("error", prompts.error(resolution.text))
    elif isinstance(value := json.loads(resolution.text), str | None):
        form: ResultForm | None = "none" if value is None else None
        result = ToolResult("ok", as_text(value), form=form)
    else:
        result = ToolResult("ok", resolution.text, form="json")
    result = replace(result, exact=resolution.exact)
    handoff = resolution.handoff or (call.handoff if result.outcome == "ok" else None)
    is_shared = any(tool.share for tool in job.agent.tools if tool.name == call.call.name)
    _answer(job, call, result, handoff, is_shared=is_shared)


def _answer(
    job: JobContext, call: CallState, result: ToolResult, handoff: str | None, *, is_shared: bool
) -> None:
    note = (
        job.keep(transfers.shared_note(job, call, result.text, result.omitted))
        if is_shared and result.outcome == "ok"
        else None
    )
    if job.session.run:  # Code takes the result as it is. A model is told what else happened.
        job.answer(
            call,
            result.outcome,
            result.text,
            note,
            handoff,
            result.attachments,
            result.omitted,
            form=result.form,
            exact=result.exact,
        )
        return
    changed = call.arguments != call.call.arguments and len(set(call.signatures)) > 1
    text = prompts.with_changed_arguments(call.arguments, result.text) if changed else result.text
    if handoff and job.session.exchange and job.session.exchange.has_handoff_before(call):
        text, handoff = f"{text} {prompts.SECOND_HANDOFF}", None
    tool, details = job.toolset.get(call.call.name), dict[str, Any]()
    if isinstance(tool, Tool) and result.outcome == "ok":
        version = tool.versions.get(arguments_of(call.arguments).get("name", "")) if tool.versions else None
        details = {"is_kept": tool.keep or None, "version": version}
    job.answer(call, result.outcome, text, note, handoff, result.attachments, result.omitted, **details)
