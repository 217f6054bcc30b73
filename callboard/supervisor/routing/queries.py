"""Questions about a conversation's past, answered by applying its records up to a point."""

from collections.abc import Iterable

from callboard.messages.blobs import references_in
from callboard.messages.envelopes import AssignmentBody, HandoffBody, ReturnBody
from callboard.messages.errors import NotFound
from callboard.messages.events import Assignment, Delivery
from callboard.messages.transcript import Entry
from callboard.supervisor.journal import records as r
from callboard.supervisor.routing.apply import apply
from callboard.supervisor.routing.state import State, edge_of


def up_to_end_of_turn(conversation: str, records: Iterable[r.Record], turn: str | None) -> list[r.Record]:
    state, seen, end = State(conversation), [], 0
    for record in records:
        seen.append(record)
        if isinstance(record, r.Ended) and (turn is None or state.joined.get(turn, turn) == state.current.id):
            end = len(seen)
        apply(state, record)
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


def shown_to_person(state: State, pending: str) -> tuple[Entry, ...]:
    """What they were sent, and then the messages that have joined the turn."""
    if not (job := state.waiting_for(pending)):
        raise NotFound(f"Conversation {state.id!r} has no open pending call {pending!r}.")
    session = state.session(job.session)
    joined = (id for envelope in session.inbox for id in envelope.transcript)
    return tuple(state.entries[id] for id in (*session.shown, *joined))


def blobs_of(records: Iterable[r.Record]) -> set[str]:
    entries: list[Entry] = []
    for record in records:
        if isinstance(record, r.Stored):
            entries += record.entries
        elif isinstance(record, r.Queued):
            entries.append(record.entry)
    return {reference for entry in entries for reference in references_in(entry)}


def delivery(conversation: str, records: Iterable[r.Record], id: str) -> Delivery:
    state = State(conversation)
    for record in records:
        if isinstance(record, r.Posted) and record.envelope.id == id and _is_transfer(record):
            return _describe(state, record)
        apply(state, record)
    raise NotFound(f"Conversation {conversation!r} has no transfer {id!r}.")


def _is_transfer(posted: r.Posted) -> bool:
    return bool(posted.job) and isinstance(posted.envelope.body, HandoffBody | AssignmentBody | ReturnBody)


def _describe(state: State, posted: r.Posted) -> Delivery:
    envelope, body = posted.envelope, posted.envelope.body
    ends = {"id": envelope.id, "kind": body.kind, "sender": envelope.sender, "recipient": envelope.recipient}
    if isinstance(body, ReturnBody):
        return Delivery.model_validate({**ends, "text": body.text})
    assert isinstance(body, HandoffBody | AssignmentBody)
    sent = state.edges.get(edge_of(envelope), ())[: posted.keep] + body.transcript
    seen = state.sessions[state.open_job(posted.job).session].held
    # What the sender's own filters made on other occasions is no news.
    left = [
        state.entries[id] for id in seen.difference(sent) if not seen.intersection(state.entries[id].replaces)
    ]
    contents = {
        "text": body.input if isinstance(body, HandoffBody) else body.task,
        "filter": body.filter,
        "entries": [state.entries[id] for id in sent],
        "withheld": sorted(left, key=lambda entry: (entry.position, entry.id)) if body.filter else (),
        "cleaned": body.cleaned,
    }
    return Delivery.model_validate(ends | contents)
