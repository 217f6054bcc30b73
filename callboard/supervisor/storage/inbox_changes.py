"""Lets a caller wait until a commit has changed what waits for staff, so that nobody polls for it."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress

from callboard.journal.writes import Erasure, RecordsRow, Write


class InboxChanges:
    def __init__(self) -> None:
        self._start = time.time_ns()
        """So that a restarted shard repeats no mark."""
        self._counts = Counter[str | None]()
        """By tenant, since one must not learn when another is busy. None counts for all."""
        self._erased: dict[str, str | None] = {}
        self._changed = asyncio.Event()

    def mark(self, tenant: str | None) -> int:
        return self._start + self._counts[tenant]

    def before_erasure(self, conversation: str, tenant: str | None) -> None:
        self._erased[conversation] = tenant

    def after_commit(self, writes: Iterable[Write]) -> None:
        if tenants := set(self._tenants_of(writes)):
            self._counts.update(tenants | {None})
            self._changed.set()
            self._changed = asyncio.Event()

    def _tenants_of(self, writes: Iterable[Write]) -> Iterator[str | None]:
        for write in writes:
            if isinstance(write, RecordsRow) and (summary := write.summary):
                if summary.approvals or summary.pending or any(write.waiting_before):
                    yield summary.tenant
            elif isinstance(write, Erasure) and write.conversation in self._erased:
                yield self._erased.pop(write.conversation)

    async def wait(self, tenant: str | None, seconds: float) -> None:
        mark = self.mark(tenant)
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.mark(tenant) == mark:
                    await self._changed.wait()
