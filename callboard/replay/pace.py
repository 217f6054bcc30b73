"""Holding a piece of background work at a place, so that others meet it where they did in the recording."""

import asyncio
import math

from callboard.actors.job import JobContext


class Pace:
    def __init__(self) -> None:
        self.limit: float = 0
        """The first place that it may not pass."""
        self.held: JobContext | None = None
        """The job that stands there."""
        self._moved = asyncio.Event()

    @property
    def is_free(self) -> bool:
        return self.limit == math.inf

    def allow(self, limit: float = math.inf) -> None:
        if limit > self.limit:
            self.limit, self.held = limit, None
            self._moved.set()

    async def reach(self, job: JobContext, place: float) -> None:
        if place < self.limit:
            return
        job.channel.queueing(True)  # Its clock stands still meanwhile.
        while place >= self.limit:
            self.held = job
            self._moved.clear()
            await self._moved.wait()
        job.channel.queueing(False)

    async def wait_until_free(self, job: JobContext) -> None:
        while not self.is_free:
            await self.reach(job, self.limit)
