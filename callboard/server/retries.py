"""`/v1` and AG-UI know a turn by the client's message. A retry has none, so it counts as that turn's rest."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from itertools import takewhile

from callboard.messages.events import Event
from callboard.requests import TurnOutline
from callboard.runtime.conversation import Conversation
from callboard.server.stored_events import Outlines, outlines, unprompted_after


def retries_of(turns: Outlines, turn: str) -> list[TurnOutline]:
    return list(takewhile(lambda one: one.is_retry, unprompted_after(turns, turn)))


async def with_retries(chat: Conversation, events: AsyncGenerator[Event]) -> AsyncGenerator[Event]:
    """A turn's events. If it has been retried, those of the retry take the place of its failure."""
    while True:
        async with aclosing(events):
            async for event in events:
                if event.type == "failed" and (retries := retries_of(await outlines(chat), event.turn)):
                    break
                yield event
            else:
                return
        events = chat.follow(retries[0].id)
