"""Reading again what a conversation has stored."""

from collections.abc import AsyncGenerator, Iterable

from callboard.messages.errors import NotFound
from callboard.messages.events import Event
from callboard.runtime.conversation import Conversation


async def stored_events(chat: Conversation) -> list[Event]:
    """Unlike `chat.events()`, this does not wait for a running turn."""
    try:
        return [Event.model_validate(event) for event in (await chat.export())["events"]]
    except NotFound:
        return []


def replay(chat: Conversation, turn: str) -> AsyncGenerator[Event]:
    # A known id replays its turn, and `after` keeps an unknown one from starting anything.
    return chat.stream("(replay)", id=turn, after=turn)


def courses(events: Iterable[Event]) -> dict[str, set[str]]:
    """For each turn, in order, which of `began`, `waiting`, `done`, `cancelled` and `failed` it has been."""
    found: dict[str, set[str]] = {}
    for event in events:
        course = found.setdefault(event.turn, set())
        if event.reply:
            course.add(event.reply.status)
        elif event.type in ("input", "failed"):
            course.add("began" if event.type == "input" else "failed")
    return found
