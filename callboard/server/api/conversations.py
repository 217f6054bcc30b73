"""The routes that a client may use in its own conversations, and staff in any."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated

from fastapi import APIRouter, Depends, Header, Query, Request
from pydantic_core import to_json
from starlette.responses import JSONResponse, Response

from callboard.messages import bounds
from callboard.messages.errors import CallboardError, FailureCode
from callboard.messages.events import Event, Reply, Summary
from callboard.messages.transcript import Entry
from callboard.messages.values import new_id
from callboard.requests import Cancel
from callboard.runtime.conversation import Sending
from callboard.runtime.reading.listing import Standing
from callboard.server.api import shapes
from callboard.server.api.shapes import (
    Cancellation,
    Chat,
    Decision,
    Named,
    NewMessage,
    PathId,
    Resolution,
    Retrying,
    given,
)
from callboard.server.context import context_of, requester_of
from callboard.server.errors import refusal_of
from callboard.server.json_body import ExactRoute
from callboard.server.markdown import html_of
from callboard.server.middleware import address_of
from callboard.server.requester import Requester
from callboard.server.sse import EventStream, frame
from callboard.server.stored_events import events_after, newest_event_about

router = APIRouter(
    prefix="/api/conversations",
    tags=["talk"],
    dependencies=[shapes.TOKEN],
    responses=shapes.FAILURES,
    route_class=ExactRoute,
)

_LAST_SEQ = 2**31


async def _wants_html(request: Request) -> bool:
    """The console asks for each agent's message to have `html` too. This is no part of the public API."""
    return request.query_params.get("html") == "true" and requester_of(request).is_staff


WantsHtml = Annotated[bool, Depends(_wants_html)]


@router.post(
    "/{conversation}/messages",
    response_model=Reply,
    responses={200: {"content": shapes.EVENTS}, 202: {"model": Named}},
)
async def send_message(request: Request, chat: Chat, message: NewMessage) -> Reply | Response:
    """Take a turn. It goes on if the client disconnects."""
    requester = requester_of(request)
    requester.check_attachments(message.attachments)
    if message.data is not None:
        requester.need_staff("Setting data, which tools trust,")
    if message.owner is not None or message.tenant is not None:
        requester.need_staff("Naming an owner" if message.owner else "Naming a tenant")
        runtime = context_of(request).runtime
        chat = runtime.conversation(chat.id, owner=given(message.owner), tenant=given(message.tenant))
    options = Sending(
        id=message.id,
        when_busy=message.when_busy,
        after=message.after,
        attachments=message.attachments,
        data=requester.data or message.data,
        client_tools=[dict(one) for one in message.client_tools],
    )
    if message.stream:
        events = chat.stream(message.text, **options)
        # With the first event in hand, a refusal has had its chance to be an HTTP status.
        return EventStream(_frames(requester, events, await anext(events)))
    if message.wait:
        return requester.view_of(await chat.send(message.text, **options))
    return JSONResponse({"id": await chat.post(message.text, **options)}, 202)


@router.post("", status_code=201)
async def start_conversation(request: Request) -> Named:
    """An id for a new conversation, which is stored with its first message. Keep a client's id secret."""
    return Named(id=requester_of(request).new_id())


@router.get("")
async def list_conversations(
    request: Request,
    status: Standing | None = None,
    before: Annotated[float | None, Query(allow_inf_nan=False)] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    owner: str | None = None,
    search: Annotated[str | None, Query(description="Words in its messages, its id or its owner.")] = None,
    tenant: str | None = None,
    failed: Annotated[bool, Query(description="Only those whose newest turn has failed.")] = False,
    error: Annotated[FailureCode | None, Query(description="Only those that failed with this code.")] = None,
    since: Annotated[float | None, Query(allow_inf_nan=False, description="The oldest `updated_at`.")] = None,
) -> list[Summary]:
    """Newest first. For the next page, pass the last one's `updated_at` as `before`.

    A client who has signed in gets their own. A client token has none to list.
    """
    requester = requester_of(request)
    if not requester.owner or owner not in (None, requester.owner):
        requester.need_staff("Listing these conversations")
    owner = requester.owner or owner
    found = await context_of(request).runtime.conversations(
        status=status,
        before=before,
        limit=limit,
        search=search,
        owner=given(owner),
        tenant=given(tenant),
        failed=failed,
        error=error,
        since=since,
    )
    return [requester.view_of(summary) for summary in found]


@router.get("/{conversation}")
async def get_conversation(request: Request, chat: Chat) -> Summary:
    return requester_of(request).view_of(await chat.summary())


@router.get("/{conversation}/transcript", response_model=list[Entry])
async def get_transcript(chat: Chat, html: WantsHtml) -> list[Entry] | Response:
    entries = list(await chat.transcript())
    if html:
        return JSONResponse([one.model_dump(mode="json") | {"html": await html_of(one)} for one in entries])
    return entries


@router.get("/{conversation}/turns/{turn}")
async def wait_for_turn(request: Request, chat: Chat, turn: PathId) -> Reply:
    """The turn's reply, once it ends or waits for a person."""
    return requester_of(request).view_of(await chat.wait(shapes.unescaped(turn)))


@router.get("/{conversation}/events", response_class=Response, responses={200: {"content": shapes.EVENTS}})
async def stream_events(
    request: Request,
    chat: Chat,
    html: WantsHtml,
    after: Annotated[int, Query(ge=0, le=_LAST_SEQ)] = 0,
    follow: Annotated[bool, Query(description="Stay open when no turn runs.")] = False,
    live: Annotated[bool, Query(description="If false, end after the stored events.")] = True,
    last_event_id: Annotated[int, Header(ge=0, le=_LAST_SEQ)] = 0,
) -> Response:
    """Stored events past `after` or `Last-Event-ID`, then live ones. Unfinished text comes from its start."""
    after = max(after, last_event_id)
    events = chat.events(after, follow=follow) if live else events_after(chat, after)
    context, requester = context_of(request), requester_of(request)
    if requester.is_staff and requester.tenant:
        await (
            chat.summary()
        )  # In a stream, another tenant's would be told apart from one that does not exist.
    held = context.stream_limit.admitting(requester, address_of(request.scope)) if follow else None
    return EventStream(_frames(requester, events, html=html), until=context.draining, holding=held)


@router.post("/{conversation}/approvals/{approval}", response_model=Reply, responses={202: {"model": Named}})
async def decide_approval(
    request: Request, chat: Chat, approval: PathId, decision: Decision
) -> Reply | Response:
    """Repeating a decision is harmless. Contradicting it is a 409."""
    requester = requester_of(request)
    if not requester.is_staff:
        # From the past and not the summary, so that a decision can be repeated.
        asked = (await newest_event_about(chat, approval, "approval")).approval
        if not (asked and requester.may_decide(asked)):
            requester.need_staff("Deciding this approval")
        if decision.arguments is not None:
            requester.need_staff("Editing a call's arguments")
    approve, reason, arguments, by = decision.approve, decision.reason, decision.arguments, requester.name
    if decision.wait:
        reply = await chat.decide(approval, approve=approve, reason=reason, arguments=arguments, by=by)
        return requester.view_of(reply)
    await chat.decide(approval, approve=approve, reason=reason, arguments=arguments, by=by, wait=False)
    return JSONResponse({"id": approval}, 202)


@router.post("/{conversation}/pending/{pending}", response_model=Reply, responses={202: {"model": Named}})
async def resolve_call(
    request: Request, chat: Chat, pending: PathId, resolution: Resolution
) -> Reply | Response:
    """Repeating a result is harmless, and another is a 409. A client may answer only its own tools' calls."""
    requester, id = requester_of(request), shapes.unescaped(pending)
    if not requester.is_staff:
        asked = (await newest_event_about(chat, id, "pending")).pending
        if not (asked and requester.may_resolve(asked)):
            requester.need_staff("Resolving this call")
    return await shapes.resolve(chat, requester, id, resolution)


@router.post("/{conversation}/retry", response_model=Reply, responses={202: {"model": Named}})
async def retry_turn(request: Request, chat: Chat, how: Retrying | None = None) -> Reply | Response:
    """Go on from where the newest turn failed, in a new turn. If it has not failed, the answer is 409."""
    how = how or Retrying()
    if how.wait:
        return requester_of(request).view_of(await chat.retry(id=how.id))
    return JSONResponse({"id": await chat.retry(id=how.id, wait=False)}, 202)


@router.post("/{conversation}/cancel", status_code=204)
async def cancel_turn(request: Request, chat: Chat, which: Cancellation | None = None) -> None:
    turn, requester = which.turn if which else None, requester_of(request)
    if turn and not requester.is_staff:
        await chat.ask(
            Cancel(
                id=new_id("cancel"), turn=bounds.check_id("turn", turn), only_messages=True, by=requester.name
            )
        )
    else:
        await chat.cancel(turn, by=requester.name)


@router.post("/{conversation}/close", status_code=204)
async def close_conversation(request: Request, chat: Chat) -> None:
    """End the turn, background work and timers, and refuse all further input."""
    await chat.close(by=requester_of(request).name)


async def _frames(
    requester: Requester, events: AsyncGenerator[Event], last: Event | None = None, *, html: bool = False
) -> AsyncGenerator[bytes]:
    async with aclosing(events):
        try:
            if last and (seen := requester.view(last)):
                yield _frame(seen)
            async for last in events:
                if seen := requester.view(last):
                    yield _frame(seen, await html_of(seen.entry) if html and seen.entry else None)
        except CallboardError as error:
            if not (last and last.error and last.text == str(error)):  # `failed` has said it all.
                yield frame(refusal_of(error, requester).for_api(), "error")


def _frame(event: Event, html: str | None = None) -> bytes:
    shown = event if html is None else {**event.model_dump(exclude_none=True), "html": html}
    data = to_json(shown, exclude_none=True, inf_nan_mode="null")
    return b"id: %d\ndata: %s\n\n" % (event.seq, data) if event.seq else b"data: %s\n\n" % data
