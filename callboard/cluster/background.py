"""An event loop on a thread of its own."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class Background:
    def __init__(self, name: str) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name=name, daemon=True)
        self._thread.start()
        self._pid = os.getpid()

    @property
    def is_inherited(self) -> bool:
        """Whether this is a copy in a forked process, which lacks the thread."""
        return self._pid != os.getpid()

    @property
    def is_closed(self) -> bool:
        return self._loop.is_closed()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        tasks: list[asyncio.Task[Any] | None] = []

        async def tracked() -> T:
            tasks.append(asyncio.current_task())
            return await work

        async def unwind() -> None:
            for task in filter(None, tasks):
                task.cancel()
                await asyncio.wait([task])

        future = self.submit(tracked())
        try:
            return future.result()
        finally:
            if not future.done():  # Ctrl-C: let the work clean up before the interruption goes on.
                self.submit(unwind()).result()

    def close(self) -> None:
        self.submit(self._loop.shutdown_asyncgens()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
