"""Updates the search index away from the turns: when a conversation leaves memory, and before a search."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import islice

from callboard.journal.base import Behind, Journal, SearchRow, Unavailable
from callboard.journal.search_terms import terms
from callboard.messages.errors import StoreError
from callboard.supervisor.routing.state import State
from callboard.supervisor.storage import snapshots
from callboard.supervisor.storage.cache import ConversationCache

log = logging.getLogger("callboard")

_AT_ONCE = 20
_TRIES = 5
"""For a conversation that changes while it is indexed. After them, the next search takes it up."""
_HELD = 5_000
"""Beyond so many, a conversation that leaves memory is read again before the next search."""


@dataclass(frozen=True, slots=True)
class _Document:
    at: float
    texts: list[str]
    owner: str | None = None
    status: str | None = None


def search_texts(state: State) -> list[str]:
    entries = (*state.transcript, *(queued.entry for queued in state.queue if queued.entry.role == "user"))
    files = (one.filename for entry in entries for one in entry.attachments if one.filename)
    return [*(entry.text for entry in entries), *files]


def _document(state: State) -> _Document:
    try:
        texts = search_texts(state)
    except Exception:  # One conversation must not fail every search.
        log.exception("Conversation %r could not be indexed", state.id)
        texts = []
    return _Document(state.now, [state.id, state.owner or "", *texts], state.owner, state.status)


class SearchUpdater:
    def __init__(self, cache: ConversationCache, turn: Callable[[], Awaitable[None]]) -> None:
        """`turn` waits until live work leaves room."""
        self._cache, self._turn = cache, turn
        self._waiting: dict[str, _Document | None] = {}
        """None for one that has to be read from the store."""
        self._working = asyncio.Lock()

    def on_leaving(self, state: State) -> None:
        if len(self._waiting) < _HELD:
            is_idle, self._waiting[state.id] = not self._waiting, _document(state)
            if is_idle:
                self._cache.spawn(self._index_quietly())

    async def _index_quietly(self) -> None:
        try:
            await self._index_all(0)
        except StoreError as error:
            log.error("%s", error)
            self._waiting.clear()  # The store still has them flagged.

    async def before_search(self, owns: Callable[[str], bool], now: float) -> None:
        for id in filter(owns, await self._cache.read(Journal.unindexed)):
            self._waiting.setdefault(id, None)
        # The store flags one only when its summary changes, which a message in mid-turn does not do.
        for id, cached in self._cache.conversations.items():
            if cached.is_unindexed:
                self._waiting.setdefault(id, None)
        await self._index_all(now)

    async def _index_all(self, now: float) -> None:
        async with self._working:
            misses: Counter[str] = Counter()
            while self._waiting:
                await self._turn()
                part = {id: self._take(id) for id in list(islice(self._waiting, _AT_ONCE))}
                await self._cache.committed()
                for id in await self._cache.read(_index, part, now):
                    misses[id] += 1
                    if misses[id] < _TRIES:
                        self._waiting.setdefault(id, None)

    def _take(self, id: str) -> _Document | None:
        document = self._waiting.pop(id)
        if cached := self._cache.conversations.get(id):
            cached.is_unindexed = False
            return _document(cached.state)
        return document


def _index(journal: Journal, documents: dict[str, _Document | None], now: float) -> list[str]:
    stored = journal.fetch([id for id, document in documents.items() if not document], snapshots.VERSION)
    rows = []
    for id, document in documents.items():
        try:
            document = document or _document(snapshots.unpack(journal, stored[id]).state)
        except (Unavailable, Behind):
            raise
        except Exception:
            log.exception("Conversation %r could not be indexed", id)
            document = _Document(now, [id])
        found = terms(document.texts, owner=document.owner, status=document.status, is_stored=True)
        rows.append(SearchRow(id, document.at, found))
    return journal.index(rows)
