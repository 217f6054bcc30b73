"""Answering requests from a store that no team runs on. No agent starts, so no key is needed."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from typing import Any

from callboard.journal.base import Claimant, Journal
from callboard.journal.store import Store
from callboard.messages.errors import CallboardError, StoreError
from callboard.messages.ownership import Ownership
from callboard.messages.requests import Change, Request
from callboard.messages.values import new_id
from callboard.supervisor.requests.table import HANDLERS, Call, OpenStore
from callboard.supervisor.storage.blob_store import BlobStore
from callboard.supervisor.storage.cache import ConversationCache


class UncachedStore:
    """Keeps a conversation only while it is asked about, since somebody else may be writing to it."""

    def __init__(self, cache: ConversationCache) -> None:
        self.cache = cache
        self._open = OpenStore(cache, BlobStore(cache), None)
        self._asked: Counter[str] = Counter()
        self._changed: set[str] = set()
        """These stay, since the store may not have their records yet. Nobody else writes then."""

    def answer(
        self, conversation: str, request: Request[Any], whose: Ownership, respond: Callable[[Any], None]
    ) -> None:
        def finish(outcome: Any) -> None:
            respond(outcome)
            self._asked -= Counter([conversation])
            if conversation not in self._asked and conversation not in self._changed:
                self.cache.conversations.pop(conversation, None)

        self._asked[conversation] += 1
        if isinstance(request, Change):
            self._changed.add(conversation)
        Call(self._open, conversation, whose, finish).answer(request)


class StoreAnswerer:
    """It only reads, unless it is told to write. Then it takes the store over."""

    def __init__(self, store: Store, *, write: bool) -> None:
        self._store, self._may_write = store, write
        self._open: UncachedStore

    async def open(self, exits: AsyncExitStack, *, may_create: bool) -> None:
        if not may_create:  # For reading first, so that a mistyped path does not become a new store.
            journal = await asyncio.to_thread(self._store.open, read_only=True)
            if self._may_write:
                journal.close()
        if self._may_write:
            exits.enter_context(self._store.owned())
            journal = await asyncio.to_thread(self._claimed)
        cache = ConversationCache(journal, ThreadPoolExecutor(1), is_read_only=not self._may_write)
        exits.push_async_callback(cache.close)
        if self._may_write:
            cache.spawn(cache.commit_forever())
        self._open = UncachedStore(cache)

    def _claimed(self) -> Journal:
        journal = self._store.open()
        try:
            journal.claim(
                Claimant(shard=0, run=new_id("purge"), attempt=0, began=time.time()),
                take_over=True,
            )
        except StoreError:
            journal.close()
            raise
        return journal

    async def answer(self, conversation: str, request: Request[Any], whose: Ownership) -> Any:
        needs, cache = HANDLERS[type(request)].needs, self._open.cache
        if needs == "team":
            raise CallboardError("That needs a team that runs. This runtime has only opened its store.")
        if needs == "writing" and not self._may_write:
            raise StoreError(
                "The store was opened for reading. To change it, pass write=True or take_over=True."
            )
        done: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._open.answer(conversation, request, whose, done.set_result)
        if isinstance(outcome := await asyncio.shield(done), CallboardError):
            raise outcome
        if needs == "writing":
            await cache.committed()
        return outcome
