"""Reading again what a conversation has stored."""

from collections.abc import AsyncGenerator, Iterable
from itertools import dropwhile

from callboard.messages.errors import Conflict, NotFound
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
    # A fork drops the messages that were queued, but keeps the events which said that they wait.
    open_or_queued = set(dropwhile(lambda turn: found[turn] - {"waiting"} != {"began"}, found))
    return {turn: course for turn, course in found.items() if course != {"waiting"} or turn in open_or_queued}


def check_ended(turns: dict[str, set[str]], turn: str) -> None:
    """Before a fork, which would answer for an open turn as for one that does not exist."""
    if turn in turns and turns[turn] <= {"began", "waiting"}:
        raise Conflict(
            "The turn to go on from is still waiting for an approval or running, and another message is "
            "queued behind it. Go on from the newest message, or try again when the turn has ended."
        )
