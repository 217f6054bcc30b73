"""Resolving a pending call, for the route of a conversation and the one for webhooks alike."""

from starlette.responses import JSONResponse, Response

from callboard.messages.events import Reply
from callboard.runtime.conversation import Conversation, Resolving
from callboard.runtime.runtime import Runtime
from callboard.server.api.shapes import Resolution
from callboard.server.requester import Requester


async def resolve(
    within: Conversation | Runtime, requester: Requester, id: str, body: Resolution
) -> Reply | Response:
    options = Resolving(error=body.error, handoff=body.handoff, by=requester.name, seen=body.seen)
    if body.wait:
        return requester.view_of(await within.resolve(id, body.result, **options))
    await within.resolve(id, body.result, wait=False, **options)
    return JSONResponse({"id": id}, 202)
