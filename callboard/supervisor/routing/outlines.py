"""A conversation's turns as a protocol's client needs them: how far each has come, and what it has missed."""

from collections import defaultdict
from collections.abc import Container
from itertools import dropwhile

from callboard.messages.events import Event
from callboard.messages.requests import TurnOutline
from callboard.messages.waits import Pending
from callboard.supervisor.routing.state import State

_BEGINNINGS = ("input", "note", "retry", "takeover")


def outlines(state: State) -> tuple[TurnOutline, ...]:
    seen: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for event in events_of_turns(state, state.turns):
        kind = "tool_call" if event.outcome == "background" else event.type
        seen[event.turn][event.reply.status if event.reply else kind] = event.seq or 0
    return tuple(_outline(state, turn, seen[state.joined.get(turn, turn)]) for turn in state.turns)


def _outline(state: State, turn: str, seen: dict[str, int]) -> TurnOutline:
    awaited = (one for one, _ in state.turn.waits.values()) if state.turn and state.turn.id == turn else ()
    return TurnOutline(
        id=turn,
        began=not seen.keys().isdisjoint(_BEGINNINGS),
        called_tools="tool_call" in seen,
        asked_approval="approval" in seen,
        waited="waiting" in seen,
        waits_for_client=any(isinstance(one, Pending) and one.resolver == "client" for one in awaited),
        ending=next((ending for ending in ("done", "cancelled", "failed") if ending in seen), None),
        last_seq=max(seen.values(), default=0),
        is_retry=turn in state.retries,
        is_note=turn in state.notes,
        joined=state.joined.get(turn),
        accepted_seq=state.turns[turn],
        finished_by=state.finished_by.get(turn),
    )


def began(state: State, turn: str) -> bool:
    return any(one.turn == turn and one.type in _BEGINNINGS for one in state.events.after(state.turns[turn]))


def events_of_turns(state: State, turns: Container[str]) -> list[Event]:
    """Without those of the timer or the background work that led to a turn, which have its id too."""
    return [
        event
        for event in state.events
        if event.turn in turns and (event.seq or 0) > state.turns.get(event.turn, len(state.events))
    ]


def missed_before(state: State, turn: str) -> list[Event]:
    """What a note or an answer from outside made the team say since the user was last answered."""
    own = _own_events(state, turn)
    end = next((event.seq or 0 for event in own if event.type != "queued"), len(state.events) + 1)
    earlier = list(dropwhile(lambda id: id != turn, reversed(state.turns)))[1:]
    start = next(filter(None, (_answered_at(state, id, end) for id in earlier)), 0)
    between = [state.events.at(seq) for seq in range(start + 1, end)]
    if not any(event.type == "resolution" or event.turn in state.notes for event in between):
        return []
    return [one for one in between if one.type == "message" and not (one.assignment or one.is_progress)]


def _own_events(state: State, turn: str) -> list[Event]:
    ids = (turn, state.joined.get(turn))
    return [event for event in state.events.after(state.turns.get(turn, 0)) if event.turn in ids]


def _answered_at(state: State, turn: str, before: int) -> int | None:
    """The `seq` at which the user got their answer, if they got one. A client's tools split it in parts."""
    answered = None
    for event in () if turn in state.notes or turn in state.retries else _own_events(state, turn):
        if event.reply and event.reply.status != "cancelled" and (event.seq or 0) < before:
            answered = event.seq
            if all(one.resolver == "staff" for one in event.reply.pending):
                break
    return answered
