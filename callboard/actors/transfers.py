"""Making the envelopes that an agent sends. An edge's filter runs here, once, in the sender."""

import logging
from collections.abc import Awaitable, Callable
from functools import reduce
from typing import Any, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from callboard.actors import prompts, user_code
from callboard.actors.job import JobContext
from callboard.actors.session.exchanges import CallState
from callboard.messages import cleaning, envelopes, exact_json, large_texts
from callboard.messages.entry_store import note_id
from callboard.messages.envelopes import Envelope
from callboard.messages.errors import TurnFailed
from callboard.messages.filters import redacted_text
from callboard.messages.transcript import Entry, Omitted
from callboard.messages.typed.carrying import adapter_of, parse, read, readable
from callboard.messages.typed.editing import edited, in_full
from callboard.messages.typed.exact_form import form_of_parsed
from callboard.messages.values import new_id, well_formed
from callboard.team.context import Transfer
from callboard.team.edges import Edge, Handoff, Worker
from callboard.team.signatures import name_of

log = logging.getLogger("callboard")


class Task(BaseModel):
    task: str = Field(description="What the worker should do.")


class FilterFailed(TurnFailed):
    """Ends the whole turn, even from a worker: a filter's failure is nothing for a model to work around."""


class Input(NamedTuple):
    text: str
    """The task, or the typed input as JSON, as the receiver gets it."""
    is_redacted: bool
    exact: str | None = None
    is_typed: bool = True


def words(edge: Edge, text: str) -> Input:
    sent = redacted_text(edge.redactions, text)
    return Input(well_formed(sent), sent != text, is_typed=False)


def parse_input(edge: Edge, arguments: str, exact: str | None = None) -> Input | None:
    """Raises `ValidationError`."""
    if isinstance(edge, Handoff) and not edge.input:
        return None
    adapter = adapter_of(edge.input or Task)
    value = read(adapter, arguments, exact) if exact else parse(adapter, arguments or "{}")
    if not edge.input:
        return words(edge, value.task)
    redactions = edge.redactions

    def redacted(data: Any) -> Any:
        return reduce(lambda data, redaction: redaction.json(data), redactions, data)

    given = readable(value, value.model_dump(mode="json", by_alias=True), by_name=True)
    if (sent := redacted(given)) != given:
        try:
            value = edited(value, given, sent)
        except ValidationError:  # As with "[redacted]" for a number. The receiver has the text.
            return Input(exact_json.dumps(sent), True)
    # A field that the text leaves out must not carry anything past the filter.
    is_clean = not redactions or redacted(whole := in_full(value, None)) == whole
    return Input(exact_json.dumps(sent), sent != given, form_of_parsed(value) if is_clean else None)


async def handoff(job: JobContext, edge: Handoff, input: Input | None) -> Envelope:
    async def body() -> envelopes.Body:
        return envelopes.HandoffBody(
            transcript=await cross(job, edge, tuple(job.session.transcript)),
            filter=edge.filter_name,
            files=edge.files,
            input=input.text if input else None,
            exact=input.exact if input else None,
            redacted=(input and input.is_redacted) or None,
            cleaned=job.session.cleaned(),
        )

    return await _address(job, Transfer("handoff", edge.target), body)


async def assignment(
    job: JobContext, edge: Worker, call: CallState, task: Input, handle: str | None = None
) -> Envelope:
    """With `handle`, it is a message to that worker."""
    is_workflow = job.session.run is not None

    async def body() -> envelopes.Body:
        entries = list(job.session.transcript)
        for earlier in job.session.calls() if edge.share else ():
            if (
                earlier.call.name in edge.share
                and earlier.result
                and earlier.result.outcome == "ok"
                and not earlier.result.note
            ):
                cleaning.insert_in_place(
                    entries, shared_note(job, earlier, earlier.result.text, earlier.omitted)
                )
        return envelopes.AssignmentBody(
            transcript=await cross(job, edge, tuple(entries)),
            call=call.ref,
            task=task.text,
            exact=task.exact,
            redacted=task.is_redacted or None,
            typed=task.is_typed,
            filter=edge.filter_name,
            files=edge.files,
            timeout=edge.timeout,
            retries=edge.retries or None,
            limits=envelopes.AssignmentLimits.of(edge.limits) if edge.limits else None,
            task_id=(call.first_ref or call.ref) if is_workflow and not edge.background else None,
            background=edge.background or None,
            session=call.session_name if edge.supervise else call.session,
            cleaned=job.session.cleaned(),
            supervised_by=("workflow" if is_workflow else "model") if edge.supervise else None,
            handle=handle,
            only_corrects=job.toolset.get(edge.tool_name) is not edge or None,
        )

    return await _address(job, Transfer("assignment", edge.target), body)


async def message(job: JobContext, call: CallState, handle: str, text: str) -> Envelope | None:
    """Only the supervisor knows whether it is a correction or a follow-up, so it is made fit for both."""
    for edge in job.agent.workers:
        if edge.supervise and edge.target == handle.rpartition("-")[0]:
            return await assignment(job, edge, call, words(edge, text), handle)
    return None


def background_call(job: JobContext, call: CallState, tool_call: envelopes.BackgroundCall) -> Envelope:
    """The agent assigns the call to itself. No edge is crossed, so no filter or hook runs."""
    body = envelopes.AssignmentBody(
        transcript=tuple(entry.id for entry in job.session.transcript),
        call=call.ref,
        task=call.arguments,
        background=True,
        tool_call=tool_call,
        files="write",
    )
    return _envelope(job, "assignment", job.agent.name, body)


def shared_note(job: JobContext, call: CallState, result: str, omitted: Omitted | None) -> Entry:
    note = note_of(job, call, prompts.shared_result(call.call.name, call.arguments, result))
    return note.model_copy(update={"omitted": omitted}) if omitted else note


def note_of(job: JobContext, call: CallState, text: str) -> Entry:
    return Entry(id=note_id(call.ref), role="note", author=job.agent.name, text=text, position=call.position)


async def _address(
    job: JobContext, transfer: Transfer, body: Callable[[], Awaitable[envelopes.Body]]
) -> Envelope:
    async def envelope() -> Envelope:
        return _envelope(job, transfer.kind, transfer.target, await body())

    return await (
        user_code.observed(job.role.hooks, job.context(), transfer, envelope)
        if job.role.hooks
        else envelope()
    )


def _envelope(job: JobContext, kind: str, recipient: str, body: envelopes.Body) -> Envelope:
    return Envelope(
        id=new_id(kind),
        cause=job.id,
        conversation=job.conversation,
        sender=job.agent.name,
        recipient=recipient,
        body=body,
    )


async def cross(job: JobContext, edge: Edge, entries: tuple[Entry, ...]) -> tuple[str, ...]:
    if edge.filters and any(entry.omitted for entry in entries):
        entries = tuple([await large_texts.whole(entry, job.ask) for entry in entries])
    for filter in edge.filters:
        try:
            entries = cleaning.seal(entries, await user_code.call(filter, entries))
        except Exception as error:
            named = f"The filter {name_of(filter)} on the edge from {job.agent.name!r} to {edge.target!r}"
            log.exception("%s failed", named)
            raise FilterFailed(f"{named} failed, so nothing was sent: {user_code.describe(error)}") from None
    known = job.session.entries
    return tuple(
        [entry.id if entry.id in known else job.store(await job.shortened(entry)) for entry in entries]
    )
