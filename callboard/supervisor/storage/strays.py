"""The ids that may have blobs and no conversation: an upload's message or a fork has yet to follow.

To find them in the store takes a pass over all its blobs. So a shard does that once, and then keeps track.
"""

import asyncio

from callboard.journal.base import Journal
from callboard.messages.ownership import Ownership
from callboard.supervisor.storage.cache import ConversationCache

_MOST = 1_000


class Strays:
    def __init__(self, cache: ConversationCache) -> None:
        self._cache = cache
        self._uploaders: dict[str, Ownership | None] = {}
        """None where no message is on its way."""
        self._is_complete = False
        self._searching = asyncio.Lock()

    def add(self, id: str, uploader: Ownership | None = None) -> None:
        self._uploaders[id] = uploader if self._uploaders.get(id, uploader) == uploader else None
        if len(self._uploaders) > _MOST:
            self.remove(next(iter(self._uploaders)))
            self.lose_track()

    def found(self, id: str) -> None:
        self.add(id, self._uploaders.pop(id, None))

    def is_anothers(self, id: str, whose: Ownership) -> bool:
        return self._uploaders.get(id, whose) != whose

    def remove(self, id: str) -> None:
        self._uploaders.pop(id, None)

    def lose_track(self) -> None:
        self._is_complete = False

    async def find(self, whose: Ownership | None) -> list[str]:
        """Those that are nobody's, and what was uploaded for `whose`."""
        async with self._searching:
            if not self._is_complete:
                await self._search()
        return [id for id, uploader in self._uploaders.items() if _is_for(uploader, whose)]

    async def _search(self) -> None:
        self._is_complete = True  # First, since it may lose track again meanwhile.
        try:
            found = await self._cache.read(Journal.with_only_blobs)
        except BaseException:
            self.lose_track()
            raise
        self._uploaders = dict.fromkeys(found) | self._uploaders


def _is_for(uploader: Ownership | None, whose: Ownership | None) -> bool:
    if uploader is None or whose is None:
        return uploader is None
    return whose.owner in (None, uploader.owner) and whose.tenant in (None, uploader.tenant)
