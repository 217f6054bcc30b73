"""Remembering that a turn's stream ended early, so that its client cannot have the answer."""

import asyncio
import hashlib
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from callboard.messages.errors import CallboardError
from callboard.messages.events import Event
from callboard.requests import Place
from callboard.runtime.runtime import Runtime
from callboard.server import bookmarks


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
