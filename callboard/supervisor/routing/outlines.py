"""How far each of a conversation's turns has come, without what was said in it."""

from collections import defaultdict

from callboard.messages.requests import TurnOutline
from callboard.supervisor.routing.state import State


def outlines(state: State) -> tuple[TurnOutline, ...]:
    seen: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for event in state.events:
        if (event.seq or 0) > state.turns.get(event.turn, 0):  # Earlier ones are of its timer or its work.
            kind = "tool_call" if event.outcome == "background" else event.type
            seen[event.turn][event.reply.status if event.reply else kind] = event.seq or 0
    return tuple(
        _outline(turn, seen[state.joined.get(turn, turn)], turn in state.notes) for turn in state.turns
    )


def _outline(turn: str, seen: dict[str, int], is_note: bool) -> TurnOutline:
    return TurnOutline(
        id=turn,
        began=not seen.keys().isdisjoint(("input", "note", "retry")),
        called_tools="tool_call" in seen,
        asked_approval="approval" in seen,
        waited="waiting" in seen,
        ending=next((ending for ending in ("done", "cancelled", "failed") if ending in seen), None),
        last_seq=max(seen.values(), default=0),
        is_retry="retry" in seen and "input" not in seen and "note" not in seen,
        is_note=is_note,
    )
