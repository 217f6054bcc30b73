"""A thread and a connection for reading, so that no commit waits for a read."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from typing import Any, TypeVar

from callboard.journal.base import Behind, Damaged, Journal

T = TypeVar("T")


class Reader:
    def __init__(self, writer: Journal, thread: Executor, as_writer: Callable[..., Awaitable[Any]]) -> None:
        """`as_writer` runs a function on the thread that commits."""
        self._writer, self._thread, self._as_writer = writer, thread, as_writer
        self._journal: Journal | None = None

    async def __call__(self, function: Callable[..., T], *args: Any) -> T:
        """Calls `function` with a journal and the arguments. It sees every commit that has ended."""
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, self._call, function, args)
        except (Behind, Damaged):  # A delete between two of its queries looks like damage.
            result: T = await self._as_writer(function, self._writer, *args)
            return result

    def _call(self, function: Callable[..., T], args: tuple[Any, ...]) -> T:
        self._journal = self._journal or self._writer.reader()
        return function(self._journal, *args)

    async def close(self) -> None:
        await asyncio.get_running_loop().run_in_executor(self._thread, self._close)
        self._thread.shutdown(wait=False)

    def _close(self) -> None:
        if self._journal:
            self._journal.close()
