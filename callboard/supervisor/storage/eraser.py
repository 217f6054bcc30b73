"""Making sure that the store's files keep nothing of the conversations that were erased."""

import asyncio

from callboard.journal.writes import OwnerErasure
from callboard.messages.errors import StoreError
from callboard.supervisor.storage.cache import ConversationCache

_SCRUB_TRIES = 40
_SCRUB_PAUSE = 0.25


class Eraser:
    def __init__(self, cache: ConversationCache) -> None:
        self._cache = cache
        self._compacting = asyncio.Lock()
        self._begun = self._finished = 0

    async def end_purge(self, owner: str | None) -> None:
        self._cache.write(OwnerErasure(owner))  # For names that an earlier release has left behind.
        await self._cache.committed()
        await self.scrub()

    async def _compact_search(self) -> None:
        """An older SQLite rewrites the whole index, so the deletes during one pass share the next."""
        needed = self._begun + 1
        async with self._compacting:
            if self._finished >= needed:
                return
            self._begun += 1
            is_first = True
            while await self._cache.blocking(self._cache.journal.compact_search, is_first):
                is_first = False  # In small pieces, between which other conversations commit.
            self._finished = self._begun

    async def scrub(self) -> None:
        await self._compact_search()
        for _ in range(_SCRUB_TRIES):
            if await self._cache.blocking(self._cache.journal.scrub):
                return
            await asyncio.sleep(_SCRUB_PAUSE)
        raise StoreError(
            f"The conversation is deleted, but a reader of {self._cache.journal.name} keeps its write-ahead "
            "log from being emptied. Close the reader and delete again."
        )
