"""Reading again the part of a conversation that a request needs. No read here waits for a running turn."""

from collections.abc import AsyncGenerator, Iterable
from itertools import dropwhile, islice, takewhile
from typing import Literal

from callboard.messages.errors import Conflict, NotFound
from callboard.messages.events import Event
from callboard.messages.transcript import Entry
from callboard.requests import GetCallContext, ListEvents, ListMissed, ListTurns, TurnOutline
from callboard.runtime.conversation import Conversation

Outlines = dict[str, TurnOutline]


async def outlines(chat: Conversation) -> Outlines:
    """By turn, in order of arrival. Empty if there is no such conversation."""
    return {turn.id: turn for turn in await chat.ask(ListTurns())}


async def stored_events(chat: Conversation, turns: Iterable[str]) -> tuple[Event, ...]:
    if not (wanted := tuple(turns)):
        return ()
    return await chat.ask(ListEvents(turns=wanted))


async def newest_event_about(chat: Conversation, id: str, kind: Literal["approval", "pending"]) -> Event:
    """How the approval or the pending call ended, or while it is open, the event that began it."""
    events = await chat.ask(ListEvents(about=id))
    if not events or not getattr(events[-1], kind):
        what = "pending call" if kind == "pending" else kind
        raise NotFound(f"Conversation {chat.id!r} has no {what} {id!r}.")
    return events[-1]


async def events_after(chat: Conversation, seq: int) -> AsyncGenerator[Event]:
    for event in await chat.ask(ListEvents(after=seq)):
        yield event


async def around_call(chat: Conversation, awaited: str) -> tuple[tuple[Entry, ...], tuple[Event, ...]]:
    return await chat.ask(GetCallContext(awaited=awaited))


async def missed_before(chat: Conversation, turn: str) -> tuple[Event, ...]:
    return await chat.ask(ListMissed(turn=turn))


def unprompted_after(turns: Outlines, turn: str) -> list[TurnOutline]:
    """The retries and the notes' turns that come between this turn and the user's next."""
    later = islice(dropwhile(lambda one: one.id != turn, turns.values()), 1, None)
    return list(takewhile(lambda one: one.is_retry or one.is_note, later))


def check_ended(turns: Outlines, turn: str) -> None:
    """Before a fork, which would answer for an open turn as for one that does not exist."""
    if turn in turns and not turns[turn].ending:
        raise Conflict(
            "The turn to go on from is still waiting or running, and another message is "
            "queued behind it. Go on from the newest message, or try again when the turn has ended."
        )
