"""Questions about a conversation's past, answered by applying its records up to a point."""

from collections.abc import Iterable

from callboard.journal import records as r
from callboard.messages.blobs import references_in
from callboard.messages.entry_store import result_id
from callboard.messages.errors import NotFound
from callboard.messages.events import Assignment, Event
from callboard.messages.ownership import Ownership
from callboard.messages.transcript import Entry
from callboard.messages.values import shortened
from callboard.supervisor.routing.apply import apply
from callboard.supervisor.routing.state import State

_LAST_MESSAGES = 3
_PREVIEW = 1_000


def up_to_end_of_turn(
    conversation: str, records: Iterable[r.Record], turn: str | None, whose: Ownership
) -> list[r.Record]:
    state, seen, end = State(conversation), [], 0
    for record in records:
        seen.append(record)
        if isinstance(record, r.Ended) and (turn is None or state.joined.get(turn, turn) == state.current.id):
            end = len(seen)
        apply(state, record)
    state.check_owner(whose)
    if not end:
        which = "" if turn is None else f" {turn!r}"
        raise NotFound(f"Conversation {conversation!r} has no finished turn{which} to fork after.")
    return seen[:end]


def assignments(state: State) -> tuple[Assignment, ...]:
    """One is waiting if something in it needs an answer from outside, and nothing is with a replica."""
    asking = [tree.lineage(tree.jobs[asker]) for tree in state.trees for _, asker in tree.waits.values()]
    waiting = {job.id for lineage in asking for job in lineage if not job.held}
    return tuple(
        one.model_copy(update={"status": "waiting"}) if one.id in waiting else one
        for one in state.assignments.values()
    )


def result(state: State, id: str) -> Entry:
    """By the id of a call or of an assignment. Of a background call, the real one and not the receipt."""
    is_call = id not in state.assignments or state.assignments[id].tool
    for event in reversed(state.events.after(0)):
        if event.type == ("tool_result" if is_call else "return") and id in (event.call, event.assignment):
            if event.omitted:
                # A worker's return is stored as what it said, and a tool's result under its call.
                said = (one.entry for one in state.events if one.entry and one.entry.text == event.text)
                return next(said, None) or state.entries[result_id(event.call or "")]
            return Entry(role="note", author=event.agent, text=event.text or "")
    raise NotFound(f"Conversation {state.id!r} has no call or assignment {id!r} that has ended.")


def shown_to_person(state: State, pending: str) -> tuple[Entry, ...]:
    """What they were sent, and then the messages that have joined the turn."""
    if not (job := state.waiting_for(pending)):
        raise NotFound(f"Conversation {state.id!r} has no open pending call {pending!r}.")
    session = state.session(job.session)
    joined = (id for envelope in session.inbox for id in envelope.transcript)
    return tuple(state.entries[id] for id in (*session.shown, *joined))


def around_call(state: State, awaited: str) -> tuple[tuple[Entry, ...], tuple[Event, ...]]:
    """For staff, beside what waits: the last and the queued messages, and the events of its call."""
    asked = (one for event in state.events if (one := event.approval or event.pending) and one.id == awaited)
    if not (found := next(asked, None)):
        raise NotFound(f"Conversation {state.id!r} has no approval or pending call {awaited!r}.")
    if found.tool:
        said = [state.entries[id] for id in state.transcript_ids[-_LAST_MESSAGES:]]
    else:
        said = list(shown_to_person(state, awaited)[-_LAST_MESSAGES:]) if state.waiting_for(awaited) else []
    entries = (*said, *(queued.entry for queued in state.queue if queued.entry.role == "user"))
    events = (
        e for e in state.events if ((e.approval or e.pending or e).call == found.call) and not e.envelope
    )
    return (
        tuple(
            one.model_copy(update={"text": shortened(one.text, _PREVIEW), "attachments": ()})
            for one in entries
        ),
        tuple(one.model_copy(update={"text": one.text and shortened(one.text, _PREVIEW)}) for one in events),
    )


def blobs_of(records: Iterable[r.Record]) -> set[str]:
    entries: list[Entry] = []
    for record in records:
        if isinstance(record, r.Stored):
            entries += record.entries
        elif isinstance(record, r.Queued):
            entries.append(record.entry)
    return {reference for entry in entries for reference in references_in(entry)}
