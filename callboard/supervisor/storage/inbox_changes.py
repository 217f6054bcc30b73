"""Lets a caller wait until a commit has changed what waits for staff, so that nobody polls for it."""

import asyncio
import time
from collections.abc import Iterable
from contextlib import suppress

from callboard.journal.writes import Erasure, RecordsRow, Write


class InboxChanges:
    def __init__(self) -> None:
        self.mark = time.time_ns()
        """Rises with each change. It starts from the time, so that a restarted shard repeats none."""
        self._changed = asyncio.Event()

    def after_commit(self, writes: Iterable[Write]) -> None:
        if any(map(_concerns_inbox, writes)):
            self.mark += 1
            self._changed.set()
            self._changed = asyncio.Event()

    async def wait(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), seconds)


def _concerns_inbox(write: Write) -> bool:
    if isinstance(write, RecordsRow) and write.summary:
        return bool(write.summary.approvals or write.summary.pending or any(write.waiting_before))
    return isinstance(write, Erasure)
