"""Reading again the part of a conversation that a request needs. No read here waits for a running turn."""

from collections.abc import AsyncGenerator, Iterable

from callboard.messages.errors import Conflict, NotFound
from callboard.messages.events import Event
from callboard.messages.requests import Read, TurnOutline
from callboard.runtime.conversation import Conversation

Outlines = dict[str, TurnOutline]


async def outlines(chat: Conversation) -> Outlines:
    """By turn, in order of arrival. Empty if there is no such conversation."""
    return {turn.id: turn for turn in (await chat._caller.ask(chat.id, Read(part="outlines"))).outlines or ()}


async def stored_events(chat: Conversation, turns: Iterable[str]) -> tuple[Event, ...]:
    if not (wanted := tuple(turns)):
        return ()
    return (await chat._caller.ask(chat.id, Read(part="events", turns=wanted))).events or ()


async def approval_event(chat: Conversation, id: str) -> Event:
    """The approval's `decision`, or while it has none, the event that asked for it."""
    turns = (turn.id for turn in (await outlines(chat)).values() if turn.asked_approval)
    for event in reversed(await stored_events(chat, turns)):
        if event.approval and event.approval.id == id:
            return event
    raise NotFound(f"Conversation {chat.id!r} has no approval {id!r}.")


def replay(chat: Conversation, turn: str) -> AsyncGenerator[Event]:
    # A known id replays its turn, and `after` keeps an unknown one from starting anything.
    return chat.stream("(replay)", id=turn, after=turn)


def check_ended(turns: Outlines, turn: str) -> None:
    """Before a fork, which would answer for an open turn as for one that does not exist."""
    if turn in turns and not turns[turn].ending:
        raise Conflict(
            "The turn to go on from is still waiting for an approval or running, and another message is "
            "queued behind it. Go on from the newest message, or try again when the turn has ended."
        )
