"""Going through a stored conversation with each agent's session as it stood at the time."""

import asyncio
from collections.abc import Iterable, Iterator

from callboard.actors.session.changes import CHANGES, Change
from callboard.actors.session.session import Session
from callboard.journal import records as r
from callboard.messages import large_texts
from callboard.messages.blobs import BlobClient, Held
from callboard.messages.codec import long_texts_in
from callboard.messages.entry_store import result_id
from callboard.messages.errors import StoreError
from callboard.messages.requests import GetRecords, GetTexts
from callboard.runtime.conversation import Conversation
from callboard.runtime.entry_swap import with_entries
from callboard.supervisor.routing.apply import apply
from callboard.supervisor.routing.queries import blobs_of
from callboard.supervisor.routing.state import State


async def stored_records(chat: Conversation) -> list[r.Record]:
    records: list[r.Record] = []
    texts: dict[str, str] = {}
    start = 0
    while rows := await chat.ask(GetRecords(start=start)):
        start += len(rows)
        references = await asyncio.to_thread(long_texts_in, rows)
        while lacking := tuple(one for one in references if one not in texts):
            texts |= await chat.ask(GetTexts(references=lacking))
        records += await asyncio.to_thread(_unpack, chat.id, rows, texts)
    return records


def _unpack(conversation: str, rows: list[bytes], texts: dict[str, str]) -> list[r.Record]:
    try:
        return [record for row in rows for record in r.RECORDS.unpack(row, texts.__getitem__)]
    except (ValueError, TypeError):
        raise StoreError(
            f"The store is corrupt in conversation {conversation!r}. Restore it from a backup."
        ) from None


async def whole_records(chat: Conversation) -> list[r.Record]:
    """With each large attachment in place of its reference."""
    records = await stored_records(chat)
    if not blobs_of(records):
        return records
    blobs, held = BlobClient(lambda _, request: chat.ask(request)), Held()
    return await with_entries(records, lambda entry: blobs.whole(chat.id, entry, held))


async def with_whole_results(chat: Conversation, records: list[r.Record]) -> list[r.Record]:
    async def whole(record: r.Record) -> r.Record:
        if not (isinstance(record, r.Stored) and any(entry.omitted for entry in record.entries)):
            return record
        entries = [
            await large_texts.whole(entry, chat.ask) if entry.id.endswith(result_id("")) else entry
            for entry in record.entries
        ]
        return record.model_copy(update={"entries": tuple(entries)})

    return [await whole(record) for record in records]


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
