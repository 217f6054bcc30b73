"""Going through a stored conversation with each agent's session as it stood at the time."""

from collections.abc import Iterable, Iterator
from itertools import chain

from callboard.actors.session.changes import CHANGES, Change
from callboard.actors.session.session import Session
from callboard.messages.blobs import with_urls
from callboard.messages.errors import NotFound
from callboard.supervisor.journal import records as r
from callboard.supervisor.journal.base import Journal
from callboard.supervisor.routing.apply import apply
from callboard.supervisor.routing.queries import blobs_of
from callboard.supervisor.routing.state import State


def whole_records(journal: Journal, conversation: str) -> list[r.Record]:
    records = list(chain.from_iterable(journal.read(conversation)))
    if not records:
        raise NotFound(f"There is no conversation {conversation!r}.")
    urls = {reference: journal.blob(conversation, {}, reference) for reference in blobs_of(records)}
    return with_attachments(records, urls)


def with_attachments(records: Iterable[r.Record], urls: dict[str, str]) -> list[r.Record]:
    """With each large attachment in place of its reference."""

    def whole(record: r.Record) -> r.Record:
        if isinstance(record, r.Stored):
            return record.model_copy(
                update={"entries": tuple(with_urls(one, urls) for one in record.entries)}
            )
        if isinstance(record, r.Queued):
            return record.model_copy(update={"entry": with_urls(record.entry, urls)})
        return record

    return list(map(whole, records) if urls else records)


class StoredSessions:
    def __init__(self, conversation: str) -> None:
        self.state = State(conversation)
        self._sessions: dict[str, Session] = {}

    def records(self, records: Iterable[r.Record]) -> Iterator[r.Record]:
        """Each is given before it is applied. The reader must take the `changes` of every step."""
        for record in records:
            yield record
            apply(self.state, record)

    def changes(self, step: r.Saved) -> Iterator[tuple[Session, Change]]:
        """Each is given before it is applied."""
        key = self.state.open_job(step.job).session
        if not (stored := self.state.session(key)).log:
            self._sessions[key] = Session(self.state.id, 0)
            self._sessions[key].entries = self.state.entries
            self._sessions[key].restore(stored.opening, ())
        for change in CHANGES.unpack(step.progress.log):
            yield self._sessions[key], change
            self._sessions[key].apply(change)
