"""The events that can be found without knowing their conversation: in the feed, and by a reference."""

from collections.abc import Iterator

from callboard.journal.writes import FeedRow, PendingRow, Write
from callboard.messages.events import Event
from callboard.supervisor.routing.state import State


def index_rows(state: State, after: int) -> Iterator[Write]:
    for event in state.events.after(after):
        if event.type in ("approval", "pending") or _ends_turn(state, event):
            yield FeedRow(state.id, event.seq or 0, event.at or 0, state.tenant)
        if pending := event.pending:
            for name in filter(None, {pending.id, pending.reference}):
                yield PendingRow(name, state.id, pending.id, event.type == "pending", pending.created_at)


def _ends_turn(state: State, event: Event) -> bool:
    is_ending = event.type == "failed" or (event.reply is not None and event.reply.status != "waiting")
    return is_ending and event.turn in state.turns
