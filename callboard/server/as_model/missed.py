"""What the team said while no request was open comes in front of the next answer."""

import asyncio
import hashlib
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from callboard.messages.errors import CallboardError
from callboard.messages.events import Event
from callboard.requests import Place
from callboard.runtime.runtime import Runtime
from callboard.server import bookmarks
from callboard.server.requester import Requester
from callboard.server.stored_events import missed_before


async def with_missed(
    runtime: Runtime, requester: Requester, place: Place, events: AsyncGenerator[Event]
) -> AsyncGenerator[Event]:
    """The turn's events, and once it has left the queue, the missed messages in front of them."""
    has_begun = has_waited = False
    async with aclosing(events):
        async for event in events:
            if not has_begun and event.type != "queued":
                has_begun = True
                if event.seq != 1:
                    for message in await _missed(runtime, requester, place):
                        yield message.model_copy(update={"type": "text", "delta": message.text, "seq": None})
                        yield message
            has_waited |= event.type in ("queued", "resolution")
            if has_waited and event.reply and event.reply.status == "done":
                await bookmarks.mark(runtime, _heard(requester, place, event.turn), place)
            yield event


async def _missed(runtime: Runtime, requester: Requester, place: Place) -> list[Event]:
    messages = await missed_before(requester.conversation(runtime, place.conversation), place.turn)
    turns = {message.turn for message in messages}
    heard = {turn for turn in turns if await bookmarks.find(runtime, _heard(requester, place, turn))}
    return [message for message in messages if message.turn not in heard]


def _heard(requester: Requester, place: Place, turn: str) -> str:
    """Marks a turn that waited, and whose end the client has fetched since."""
    return requester.digest("heard", place.conversation, turn)


async def noting_a_cut(
    runtime: Runtime, place: Place, events: AsyncGenerator[Event]
) -> AsyncGenerator[Event]:
    try:
        async with aclosing(events):
            async for event in events:
                yield event
    except (GeneratorExit, asyncio.CancelledError):
        with suppress(CallboardError):
            await bookmarks.mark(runtime, _digest(place.turn), place)
        raise


async def was_cut_off(runtime: Runtime, turn: str) -> bool:
    return await bookmarks.find(runtime, _digest(turn)) is not None


def _digest(turn: str) -> str:
    """Of the turn alone, so that it is found from a fork too."""
    return hashlib.sha256(f"cut {turn}".encode()).hexdigest()
