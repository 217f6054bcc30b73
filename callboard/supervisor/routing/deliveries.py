"""What an envelope carried, what stayed behind, and what its recipient's guardrails made of it."""

from collections.abc import Iterable, Sequence

from callboard.journal import records as r
from callboard.messages.envelopes import AssignmentBody, CorrectionBody, HandoffBody, MessageBody, ReturnBody
from callboard.messages.errors import NotFound
from callboard.messages.events import Delivery, Received
from callboard.messages.steps import Screened
from callboard.supervisor.routing.apply import apply
from callboard.supervisor.routing.state import State, edge_of

_Shown = MessageBody | HandoffBody | AssignmentBody | CorrectionBody | ReturnBody


def delivery(conversation: str, records: Iterable[r.Record], id: str) -> Delivery:
    state, found = State(conversation), None
    screenings: dict[str, list[Screened]] = {}
    sessions: dict[str, str] = {}
    for record in records:
        if (
            isinstance(record, r.Posted)
            and record.envelope.id == id
            and isinstance(record.envelope.body, _Shown)
        ):
            found = _describe(state, record)
            if isinstance(record.envelope.body, CorrectionBody):
                sessions[id] = state.open_job(record.job).session
        elif isinstance(record, r.Saved):
            session = sessions[record.job] = state.open_job(record.job).session
            reports = (one for one in record.progress.reports if isinstance(one, Screened))
            screenings.setdefault(session, []).extend(reports)
        apply(state, record)
    if not found:
        raise NotFound(f"Conversation {conversation!r} has no transfer {id!r}.")
    session = sessions.get(id, "") if found.kind in ("assignment", "correction") else found.recipient
    return found.model_copy(update={"received": _received(state, found, screenings.get(session, ()))})


def _received(state: State, sent: Delivery, screenings: Sequence[Screened]) -> Received | None:
    """An entry is screened once in a session, which may have been at an earlier delivery."""
    rewrites = {old: new for one in screenings for old, new in one.entries.items()}
    ids = (rewrites.get(entry.id, entry.id) for entry in sent.entries)
    entries, text = tuple(state.entries[id] for id in ids if id), sent.text
    for one in screenings:
        if one.envelope == sent.id and (one.is_text_blocked or one.text is not None):
            text = one.text
    return None if (entries, text) == (sent.entries, sent.text) else Received(text=text, entries=entries)


def _describe(state: State, posted: r.Posted) -> Delivery:
    envelope, body = posted.envelope, posted.envelope.body
    ends = {"id": envelope.id, "kind": body.kind, "sender": envelope.sender, "recipient": envelope.recipient}
    if isinstance(body, ReturnBody):
        return Delivery.model_validate({**ends, "text": body.text})
    if isinstance(body, CorrectionBody):
        return Delivery.model_validate({**ends, "text": body.text, "is_text_redacted": bool(body.redacted)})
    if isinstance(body, MessageBody):
        return Delivery.model_validate({**ends, "entries": [state.entries[id] for id in body.transcript]})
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
        "is_text_redacted": bool(body.redacted),
        "entries": [state.entries[id] for id in sent],
        "withheld": sorted(left, key=lambda entry: (entry.position, entry.id)) if body.filter else (),
        "cleaned": body.cleaned,
    }
    return Delivery.model_validate(ends | contents)
