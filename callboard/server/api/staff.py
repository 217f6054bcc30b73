"""The routes that need the staff token."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from datetime import date
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Query, Request
from pydantic_core import to_json
from starlette.responses import JSONResponse, Response

from callboard.cluster.lifecycle.status import Status
from callboard.messages import bounds, exact_json
from callboard.messages.errors import CallboardError, NotFound
from callboard.messages.events import Assignment, Delivery, Event, Reply, Summary
from callboard.messages.schedules import Timer, When
from callboard.messages.transcript import Entry
from callboard.messages.usage import Grouping, Spending, Usage
from callboard.messages.waits import Approval, Pending
from callboard.requests import GetExcerpt, GetUsageByAgent, ListWaiting
from callboard.runtime import inputs
from callboard.runtime.reading.feed import CURSOR
from callboard.server.api import model_calls, operations, overview, shapes, workspaces
from callboard.server.api.shapes import (
    CallContext,
    Chat,
    Correction,
    Forking,
    Identity,
    Named,
    NewNote,
    PathId,
    Purged,
    PurgePreview,
    Purging,
    ResolutionByName,
    ResultPage,
    TakingOver,
    given,
)
from callboard.server.context import context_of, requester_of
from callboard.server.errors import refusal_of
from callboard.server.json_body import ExactRoute
from callboard.server.middleware import address_of
from callboard.server.sse import EventStream, frame
from callboard.server.stored_events import around_call, newest_event_about
from callboard.team.chart import Chart

_PAGE = 250
_BETWEEN_PUSHES = 0.25
"""Seconds. The changes of a busy inbox are told together."""
_RESULT_PAGE = 1_000_000
_NAMED_IN_A_PURGE = 20


async def _only_staff(request: Request) -> None:
    requester_of(request).need_staff()


router = APIRouter(
    prefix="/api",
    tags=["staff"],
    dependencies=[shapes.TOKEN, Depends(_only_staff)],
    responses=shapes.FAILURES,
    route_class=ExactRoute,
)
router.include_router(model_calls.router)
router.include_router(operations.router)
router.include_router(overview.router)
router.include_router(workspaces.router)


@router.get("/me")
async def get_identity(request: Request) -> Identity:
    requester = requester_of(request)
    return Identity(name=requester.name, tenant=requester.tenant, signed_in=True)


@router.get("/team")
async def get_team(request: Request) -> Chart:
    return context_of(request).runtime.chart


@router.get("/suggestions")
async def list_suggestions(request: Request) -> list[str]:
    """Messages that the console offers in a new conversation."""
    return list(context_of(request).suggestions)


@router.get("/status")
async def get_status(request: Request) -> Status:
    return await context_of(request).runtime.status()


@router.get("/usage")
async def get_usage(
    request: Request,
    by: Annotated[list[Grouping] | None, Query(description="By default: day, agent and model.")] = None,
    since: date | None = None,
    until: date | None = None,
    batch: str | None = None,
    tenant: str | None = None,
) -> list[Spending]:
    """What all conversations have spent, deleted ones too. Days are in UTC, and both count."""
    runtime = context_of(request).runtime
    return await runtime.usage(
        by=by or ("day", "agent", "model"), since=since, until=until, batch=batch, tenant=given(tenant)
    )


@router.get("/approvals")
async def list_approvals(request: Request) -> list[Approval]:
    """Every undecided approval, oldest conversation first."""
    return await context_of(request).runtime.approvals()


@router.get("/pending")
async def list_pending(request: Request) -> list[Pending]:
    """Every call that waits for a result or for a person, oldest first."""
    return await context_of(request).runtime.pending()


@router.post("/resolve", response_model=Reply, responses={202: {"model": Named}})
async def resolve_by_name(request: Request, resolution: ResolutionByName) -> Reply | Response:
    """For a webhook that knows only a pending call's reference."""
    return await shapes.resolve(context_of(request).runtime, requester_of(request), resolution.id, resolution)


@router.get("/events", response_class=Response, responses={200: {"content": shapes.EVENTS}})
async def stream_all_events(
    request: Request,
    after: Annotated[str | None, Query(pattern=CURSOR)] = None,
    follow: Annotated[bool, Query(description="Stay open for those to come.")] = False,
    last_event_id: Annotated[str | None, Header(pattern=CURSOR)] = None,
) -> Response:
    """The approvals, pending calls and ended turns of all conversations, past a cursor."""
    context, requester = context_of(request), requester_of(request)

    async def frames() -> AsyncGenerator[bytes]:
        try:
            async with aclosing(context.runtime.events(last_event_id or after, follow=follow)) as events:
                async for event in events:
                    data = to_json(event, exclude_none=True, inf_nan_mode="null")
                    yield b"id: %s\ndata: %s\n\n" % ((event.cursor or "").encode(), data)
        except CallboardError as error:
            yield frame(refusal_of(error, requester).for_api(), "error")

    held = context.stream_limit.admitting(requester, address_of(request.scope)) if follow else None
    return EventStream(frames(), until=context.draining, holding=held)


@router.get("/inbox")
async def list_waiting(
    request: Request,
    limit: Annotated[int | None, Query(ge=1, le=10_000, description="By default, all.")] = None,
    after_time: Annotated[float, Query(allow_inf_nan=False, description="The last one's `updated_at`.")] = -1,
    after_id: Annotated[str, Query(pattern=r"^[^\x00]*$", description="The last one's `id`.")] = "",
) -> list[Summary]:
    """The conversations that wait for staff, the longest unchanged first."""
    runtime, after = context_of(request).runtime, (after_time, after_id)
    found = await runtime.ask(ListWaiting(waits_for="staff", after=after, limit=limit or _PAGE))
    while not limit and found and (page := await runtime.inbox(after=found[-1], limit=_PAGE)):
        found += page
    return list({one.id: one for one in found}.values())


@router.get("/inbox/events", response_class=Response, responses={200: {"content": shapes.EVENTS}})
async def stream_inbox_changes(
    request: Request, follow: Annotated[bool, Query(description="Stay open for the changes.")] = False
) -> Response:
    """What `/waiting` gives: now, and again whenever a conversation in which a call waits has changed."""
    context, requester = context_of(request), requester_of(request)

    async def frames() -> AsyncGenerator[bytes]:
        try:
            async with aclosing(context.runtime.watch_inbox()) as changes:
                async for counts in changes:
                    yield frame(counts._asdict())
                    if not follow:
                        return
                    await asyncio.sleep(_BETWEEN_PUSHES)
        except CallboardError as error:
            yield frame(refusal_of(error, requester).for_api(), "error")

    held = context.stream_limit.admitting(requester, address_of(request.scope)) if follow else None
    return EventStream(frames(), until=context.draining, holding=held)


@router.get("/waiting")
async def count_waiting(request: Request) -> dict[str, int]:
    """How many `approvals` and `pending` calls are open. `for_clients` of the latter are not for staff."""
    return (await context_of(request).runtime.waiting())._asdict()


@router.get("/purge")
async def preview_purge(
    request: Request, owner: Annotated[shapes.Id, Query()], tenant: str | None = None
) -> PurgePreview:
    """What erasing this owner would take now. Nothing is erased."""
    found = await context_of(request).runtime.conversations(owner=owner, tenant=given(tenant), limit=None)
    return PurgePreview(
        count=len(found),
        newest=found[:_NAMED_IN_A_PURGE],
        open_turns=sum(one.status in ("running", "waiting") for one in found),
        background=sum(one.background for one in found),
        timers=sum(one.timers for one in found),
    )


@router.post("/purge")
async def purge_conversations(request: Request, which: Purging) -> Purged:
    """Erase an owner's or a tenant's conversations, or those that are old."""
    runtime = context_of(request).runtime
    return Purged(
        count=await runtime.purge(
            owner=given(which.owner), tenant=given(which.tenant), older_than=which.older_than
        )
    )


@router.post(
    "/conversations/{conversation}/takeover", response_model=Reply, responses={202: {"model": Named}}
)
async def take_over(request: Request, chat: Chat, how: TakingOver | None = None) -> Reply | Response:
    """Give control to a person, in a new turn that cancels any open one. They may write and hand back.

    If that person owes an answer already, the answer is 409: resolve that.
    """
    how, by = how or TakingOver(), requester_of(request).name
    if how.wait:
        return await chat.take_over(how.text, person=how.person, handoff=how.handoff, id=how.id, by=by)
    await chat.ask(takeover := inputs.takeover(how.text, how.person, how.handoff, how.id, by), wait=False)
    return JSONResponse({"id": takeover.turn}, 202)


@router.get("/conversations/{conversation}/usage")
async def get_usage_by_agent(chat: Chat) -> dict[str, Usage]:
    """What each agent has spent in it, background work included. A fork starts from nothing."""
    return await chat.ask(GetUsageByAgent())


@router.get("/conversations/{conversation}/excerpt")
async def get_excerpt(
    chat: Chat, search: Annotated[str, Query(min_length=1, max_length=bounds.SEARCH_CHARACTERS)]
) -> list[str]:
    """The text around what a search has found in it. Every second part is a match."""
    return list(await chat.ask(GetExcerpt(search=search)))


@router.get("/conversations/{conversation}/assignments")
async def list_assignments(
    chat: Chat,
    longest: Annotated[int | None, Query(ge=1, description="Cut tasks and results to this length.")] = None,
) -> list[Assignment]:
    """Those of all turns, in the order in which they were given. A text that is cut ends with "…"."""

    def cut(text: str) -> str:
        return f"{text[:longest]}…" if longest and len(text) > longest else text

    return [
        one.model_copy(update={"task": cut(one.task), "result": one.result and cut(one.result)})
        for one in await chat.assignments()
    ]


@router.post("/conversations/{conversation}/assignments/{assignment}/cancel", status_code=204)
async def cancel_assignment(request: Request, chat: Chat, assignment: PathId) -> None:
    """Ends it and those below it. Its assigner is told, and the turn goes on."""
    await chat.cancel(assignment=shapes.unescaped(assignment), by=requester_of(request).name)


@router.post("/conversations/{conversation}/assignments/{assignment}/tell", status_code=202)
async def tell_worker(request: Request, chat: Chat, assignment: PathId, correction: Correction) -> Named:
    """Corrects a worker, named by its assignment's id or its handle, and gives the envelope's id.

    It reads the text once, before its next model call. If it has ended, the answer is 409.
    """
    by = requester_of(request).name
    return Named(id=await chat.tell(shapes.unescaped(assignment), correction.text, id=correction.id, by=by))


@router.get("/conversations/{conversation}/results/{result}")
async def read_result(
    chat: Chat,
    result: PathId,
    offset: Annotated[int, Query(ge=0, description="The number of characters to pass over.")] = 0,
    limit: Annotated[int, Query(ge=1, le=_RESULT_PAGE, description="In characters.")] = 100_000,
) -> ResultPage:
    """A page of a result, however large, by the id of its call or of its assignment."""
    text = await chat.result(shapes.unescaped(result), offset=offset, limit=limit + 1)
    return ResultPage(text=text[:limit], next_offset=offset + limit if len(text) > limit else None)


@router.get("/conversations/{conversation}/deliveries/{envelope}")
async def get_delivery(chat: Chat, envelope: PathId) -> Delivery:
    """What a transfer carried, and what cleaning or a filter kept back."""
    return await chat.delivery(shapes.unescaped(envelope))


@router.get("/conversations/{conversation}/approvals/{approval}")
async def get_approval(chat: Chat, approval: PathId) -> Event:
    """The approval's `decision` event, or while it is undecided, its `approval` event."""
    return await newest_event_about(chat, approval, "approval")


@router.get("/conversations/{conversation}/pending/{pending}")
async def get_pending(chat: Chat, pending: PathId) -> Event:
    """The call's `resolution` event, or while it is open, its `pending` event."""
    return await newest_event_about(chat, pending, "pending")


@router.get("/conversations/{conversation}/pending/{pending}/transcript")
async def get_pending_transcript(chat: Chat, pending: PathId) -> list[Entry]:
    """What a person was sent, and the messages that have come since."""
    return list(await chat.transcript(pending=pending))


@router.get("/conversations/{conversation}/context/{awaited}")
async def get_context(chat: Chat, awaited: PathId) -> CallContext:
    """What to read before answering an approval or a pending call, and what came of it."""
    entries, events = await around_call(chat, awaited)
    # An entry gets its position when its turn takes it.
    said, queued = [one for one in entries if one.position], [one for one in entries if not one.position]
    if (asked := events[-1].pending) and asked.tool is None and events[-1].type == "pending":
        with suppress(NotFound):  # It has just been answered.
            said = _with_all_unanswered(await chat.transcript(pending=awaited), len(said))
    return CallContext(messages=said, queued=queued, events=list(events))


def _with_all_unanswered(entries: Sequence[Entry], least: int) -> list[Entry]:
    """A person's answer counts for all that has come since the last, so none of it is left out or cut."""
    answered = max((n + 1 for n, one in enumerate(entries) if one.role == "assistant"), default=0)
    return [shapes.without_content(one) for one in entries[max(min(answered, len(entries) - least), 0) :]]


@router.post("/conversations/{conversation}/notes", status_code=202)
async def add_note(chat: Chat, note: NewNote) -> Named:
    """Tell the team something that is not the user's words. It starts a turn when it is due."""
    when = When(at=note.at, every=note.every, cron=note.cron, tz=note.tz)
    return Named(id=await chat.note(note.text, delay=note.delay, id=note.id, **when))


@router.get("/conversations/{conversation}/timers")
async def list_timers(chat: Chat) -> list[Timer]:
    """The notes that are yet to come, schedules too, the earliest first."""
    return list(await chat.timers())


@router.delete("/conversations/{conversation}/timers/{timer}", status_code=204)
async def cancel_timer(request: Request, chat: Chat, timer: PathId) -> None:
    """Ends a timer or a schedule. One that has rung meanwhile is a 404, and its turn goes on."""
    if (id := shapes.unescaped(timer)) not in (one.id for one in await chat.timers()):
        raise NotFound(f"Conversation {chat.id!r} has no timer {id!r}. It may have rung, or been cancelled.")
    await chat.cancel(id, by=requester_of(request).name)


@router.get("/conversations/{conversation}/export", response_model=dict[str, Any])
async def export_conversation(chat: Chat) -> Response:
    """The summary, transcript, data, events and assignments."""
    return Response(exact_json.dumps(await chat.export()), media_type="application/json")


@router.post("/conversations/{conversation}/fork", status_code=201)
async def fork_conversation(chat: Chat, how: Forking | None = None) -> Named:
    how = how or Forking()
    return Named(id=(await chat.fork(how.id and shapes.unreserved(how.id), after=how.after)).id)


@router.delete("/conversations/{conversation}", status_code=204)
async def delete_conversation(chat: Chat) -> None:
    await chat.delete()
