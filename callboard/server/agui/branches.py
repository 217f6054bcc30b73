"""Ending what an edit has abandoned, so that a request and its correction do not both take effect."""

import asyncio
from collections.abc import Container

from callboard.runtime.conversation import Conversation
from callboard.runtime.reading.stored_sessions import stored_records
from callboard.supervisor.routing.apply import replay
from callboard.supervisor.routing.state import State


async def abandon(chat: Conversation, dropped: Container[str], by: str | None) -> None:
    """Ends these turns, and the background work and timers that they led to.

    That of other turns goes on, since the fork's members are told that it does.
    """
    ended: set[str] = set()
    while True:  # What still ran may have begun more.
        state = await asyncio.to_thread(replay, chat.id, await stored_records(chat))
        if not (left := [id for id, cause in _open_work(state) if cause in dropped and id not in ended]):
            return
        for id in left:
            await chat.cancel(id, by=by)
        ended.update(left)


def _open_work(state: State) -> list[tuple[str, str | None]]:
    """Each with the turn that caused it. The open turn is last, or its end would begin the next."""
    found: list[tuple[str, str | None]] = [
        (one.turn, one.cause or one.turn) for one in (*state.timers.values(), *reversed(state.queue))
    ]
    trees = [*state.works.values(), *filter(None, [state.turn])]
    return found + [(tree.id, tree.cause) for tree in trees]
