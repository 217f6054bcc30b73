"""Resolving a pending call, for the route of a conversation and the one for webhooks alike."""

from contextlib import suppress

from starlette.responses import JSONResponse, Response

from callboard.messages.errors import NotFound
from callboard.messages.events import Reply
from callboard.runtime.conversation import Conversation, Resolving
from callboard.runtime.runtime import Runtime
from callboard.server.api.shapes import Resolution
from callboard.server.requester import Requester
from callboard.server.stored_events import events_after, newest_event_about


async def resolve(
    within: Conversation | Runtime, requester: Requester, id: str, body: Resolution
) -> Reply | Response:
    options = Resolving(error=body.error, handoff=body.handoff, by=requester.name, seen=body.seen)
    if body.wait:
        return requester.view_of(await within.resolve(id, body.result, **options))
    await within.resolve(id, body.result, wait=False, **options)
    return JSONResponse({"id": id}, 202)


async def as_the_person_has_it(chat: Conversation, pending: str, seen: str) -> str:
    """Staff read the whole chat, whose newest message a filter may have dropped or an agent followed."""
    with suppress(NotFound):  # Resolving will say what has become of it.
        sent = await chat.transcript(pending=pending)
        asked = await newest_event_about(chat, pending, "pending")
        later = [event async for event in events_after(chat, asked.seq or 0)]
        if sent and not any(event.type in ("input", "note") for event in later):
            return sent[-1].id
    return seen
