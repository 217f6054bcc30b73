"""Loads conversations for those who wait for them. What is asked for meanwhile is fetched in one query."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from itertools import islice
from typing import Any, Generic, TypeVar

from callboard.journal.base import Behind, Damaged, Fetched, Journal
from callboard.messages.errors import StoreError, described
from callboard.supervisor.storage import snapshots

W = TypeVar("W")
Outcome = snapshots.Loaded | StoreError
log = logging.getLogger("callboard")

_AT_ONCE = 100
_LARGE_BYTES = 100_000
"""A larger conversation is unpacked apart, so that the others need not wait for it."""


class Loader(Generic[W]):
    def __init__(
        self,
        read_quickly: Callable[[Callable[[Journal, list[str]], Any], list[str]], Awaitable[Any]],
        read: Callable[[Callable[[Journal, Fetched], Outcome], Fetched], Awaitable[Outcome]],
        spawn: Callable[[Coroutine[Any, Any, None]], None],
        on_loaded: Callable[[str, Outcome, list[W]], None],
    ) -> None:
        self._read_quickly, self._read, self._spawn, self._on_loaded = read_quickly, read, spawn, on_loaded
        self._waiters: dict[str, list[W]] = {}
        self._unfetched: dict[str, list[W]] = {}
        self._is_fetching = False
        self._progress = asyncio.Event()

    def load(self, conversation: str, waiter: W) -> None:
        if conversation not in self._waiters:
            self._waiters[conversation] = self._unfetched[conversation] = []
            if not self._is_fetching:
                self._is_fetching = True
                self._spawn(self._fetch_all())
        self._waiters[conversation].append(waiter)

    async def finished(self) -> None:
        """Wait for the conversations that are being loaded now."""
        for conversation in list(self._waiters):
            while conversation in self._waiters:
                self._progress.clear()
                await self._progress.wait()

    def abandon(self) -> None:
        """After a loss, what is being read may be gone, and the waiters' frames count for nothing."""
        self._waiters, self._unfetched = {}, {}
        self._progress.set()

    async def _fetch_all(self) -> None:
        while self._unfetched:
            wanted = {id: self._unfetched.pop(id) for id in list(islice(self._unfetched, _AT_ONCE))}
            try:
                found = await self._read_quickly(_fetch, list(wanted))
            except StoreError as error:
                found = dict.fromkeys(wanted, error)
            for id, one in found.items():
                if isinstance(one, Fetched):
                    self._spawn(self._unpack_apart(one, wanted[id]))
                else:
                    self._finish(id, one, wanted[id])
        self._is_fetching = False

    async def _unpack_apart(self, stored: Fetched, waiters: list[W]) -> None:
        try:
            outcome = await self._read(_unpack, stored)
        except StoreError as error:
            outcome = error
        self._finish(stored.conversation, outcome, waiters)

    def _finish(self, conversation: str, outcome: Outcome, waiters: list[W]) -> None:
        if self._waiters.get(conversation) is waiters:
            del self._waiters[conversation]
            self._progress.set()
            self._on_loaded(conversation, outcome, waiters)


def _fetch(journal: Journal, ids: list[str]) -> dict[str, Outcome | Fetched]:
    found = journal.fetch(ids, snapshots.VERSION).items()
    return {id: stored if stored.size > _LARGE_BYTES else _unpack(journal, stored) for id, stored in found}


def _unpack(journal: Journal, stored: Fetched) -> Outcome:
    try:
        return snapshots.unpack(journal, stored)
    except Behind:
        raise
    except StoreError as error:
        return error
    except Exception as bug:
        log.exception("Conversation %r met a bug in Callboard", stored.conversation)
        return because_of(stored.conversation, bug)


def because_of(conversation: str, bug: Exception) -> StoreError:
    return Damaged(f"Conversation {conversation!r} met {described(bug)}")
