"""The rows of the next commit, and how a conversation's new records become such rows."""

from functools import partial

from callboard.journal.records import RECORDS, ContentsRemoved
from callboard.journal.writes import BlobRemoval, BlobRow, RecordsRow, Write
from callboard.messages import blobs
from callboard.messages.events import Waiting
from callboard.messages.files.values import reference_of
from callboard.supervisor.routing.timers import next_due
from callboard.supervisor.storage.cached_conversation import CachedConversation
from callboard.supervisor.storage.indexes import index_rows


class NextCommit:
    def __init__(self) -> None:
        self._writes: list[Write] = []

    def add(self, write: Write) -> None:
        self._writes.append(write)

    def drop(self, conversation: str) -> None:
        self._writes = [write for write in self._writes if write.conversation != conversation]

    def take(self) -> list[Write]:
        writes, self._writes = self._writes, []
        return writes

    def add_records(self, cached: CachedConversation) -> None:
        state, data = cached.state, RECORDS.pack(cached.unwritten, partial(self.refer, cached))
        listed_as = (
            state.status,
            state.control,
            len(state.turns),
            len(state.endings),
            [(tree.id, *tree.waits) for tree in state.trees],
            len(state.timers),
            len(state.handled),
            is_active := state.is_active,
            due := next_due(state),
        )
        summary = None if listed_as == cached.listed_as else state.summary()
        self._writes.append(RecordsRow(state.id, cached.rows, data, summary, due, is_active, cached.waiting))
        cached.waiting = Waiting.of(summary) if summary else cached.waiting
        self._writes += index_rows(state, cached.fed)
        if removed := [one for one in cached.unwritten if isinstance(one, ContentsRemoved)]:
            # One that was uploaded again since is known by now.
            digests = {digest for one in removed for digest in one.digests} - state.files.contents.keys()
            self._remove_blobs(state.id, set(map(reference_of, digests)))
        cached.fed, cached.is_unindexed = len(state.events), True
        cached.rows, cached.unwritten, cached.listed_as = cached.rows + 1, [], listed_as

    def refer(self, cached: CachedConversation, text: str) -> str:
        if not (reference := cached.references.get(text)):
            parts = list(blobs.parts_of(text))
            reference = cached.references[text] = blobs.Digest(parts).reference
            self._writes += (BlobRow(cached.state.id, reference, *part) for part in enumerate(parts))
        return reference

    def remove_unused_blobs(self, cached: CachedConversation) -> None:
        state = cached.state
        used = {*state.blobs, *map(reference_of, state.files.contents), *cached.references.values()}
        self._remove_blobs(state.id, used, all_but=True)

    def _remove_blobs(self, conversation: str, references: set[str], *, all_but: bool = False) -> None:
        """Also those that came in this same commit, whose rows would be added after the removal."""
        self._writes = [
            one
            for one in self._writes
            if not (isinstance(one, BlobRow) and one.conversation == conversation)
            or (one.reference in references) == all_but
        ]
        self._writes.append(BlobRemoval(conversation, tuple(references), all_but))
