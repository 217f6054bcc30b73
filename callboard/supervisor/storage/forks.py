"""A fork is made whole on a reader's thread, since its history may take long to apply and to pack."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain

from callboard.journal import records as r
from callboard.journal.base import Journal
from callboard.journal.writes import RecordsRow, Write
from callboard.messages.ownership import Ownership
from callboard.messages.requests import Fork
from callboard.supervisor.routing import background, queries
from callboard.supervisor.routing.apply import apply
from callboard.supervisor.routing.state import State
from callboard.supervisor.storage.cache import ConversationCache
from callboard.supervisor.storage.cached_conversation import CachedConversation
from callboard.supervisor.storage.next_commit import NextCommit

RECORDS_A_ROW = 500
"""No other thread runs while a row is packed or unpacked."""


@dataclass(frozen=True, slots=True)
class Copy:
    """Nothing else knows of it until it is put in place."""

    made: CachedConversation
    writes: list[Write]
    attachments: set[str]

    @property
    def contents(self) -> dict[str, int]:
        """The size of each that its files need."""
        return {digest: content.size for digest, content in self.made.state.files.contents.items()}

    def put_in_place(self, cache: ConversationCache, blank: CachedConversation, request: Fork) -> None:
        blank.state, blank.rows, blank.references = self.made.state, self.made.rows, self.made.references
        for write in self.writes:
            cache.write(write)
        cache.fill(blank, [r.Handled(request=request.id)])


class RunningForks:
    """No list shows a fork before it is whole, so a purge has to wait for these."""

    def __init__(self) -> None:
        self._endings: set[asyncio.Event] = set()

    @contextmanager
    def one_more(self) -> Iterator[None]:
        self._endings.add(ended := asyncio.Event())
        try:
            yield
        finally:
            self._endings.remove(ended)
            ended.set()

    async def wait(self) -> None:
        """Not for those that begin meanwhile, so a stream of forks cannot keep it waiting."""
        for ended in list(self._endings):
            await ended.wait()


def make_copy(journal: Journal, id: str, request: Fork, whose: Ownership, now: float) -> Copy:
    source = request.source
    copied = queries.up_to_end_of_turn(source, chain(*journal.read(source)), request.turn, whose)
    made, commit, records = CachedConversation(State(id), 0), NextCommit(), []
    forked = r.Forked(source=source, resets_usage=True)
    for record in chain(copied, [r.Clock(at=now)], background.leave_to_original(made.state), [forked]):
        apply(made.state, record)
        records.append(record)
    for start in range(0, len(records), RECORDS_A_ROW):
        data = r.RECORDS.pack(records[start : start + RECORDS_A_ROW], partial(commit.refer, made))
        commit.add(RecordsRow(id, made.rows, data))
        made.rows += 1
    return Copy(made, commit.take(), queries.blobs_of(copied))
