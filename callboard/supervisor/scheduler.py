"""Starts the work that nobody waits for, a little at a time, so that it does not hold up live turns.

The next portion starts once the store and the replicas have taken in the last. So a flood waits here, where a
live turn can pass it, and not in a commit or a link. How many turns run at once is not limited.
"""

import asyncio
from collections.abc import Callable, Hashable
from contextlib import suppress
from itertools import count

from callboard.messages.agent_frames import Ping
from callboard.messages.peers import Peer
from callboard.messages.steps import Rank
from callboard.supervisor.dispatch import Dispatcher
from callboard.supervisor.fair_queue import FairQueue
from callboard.supervisor.storage.cache import ConversationCache

SLIGHT = 0.125
"""To load a conversation or let one go, against a turn."""

_PORTION = 8
_PORTION_BESIDE_LIVE = 3
_LIVE_SECONDS = 1.0
"""For so long after a live turn's step, portions are smaller."""
_LONGEST_WAIT = 0.5
"""A replica may be frozen."""


class Scheduler:
    def __init__(self, cache: ConversationCache, dispatcher: Dispatcher) -> None:
        self.queue: FairQueue[tuple[Callable[[], object], float]] = FairQueue()
        self._cache, self._dispatcher = cache, dispatcher
        self._loop = asyncio.get_running_loop()
        self._has_work, self._answered = asyncio.Event(), asyncio.Event()
        self._pings = count()
        self._unanswered: set[int] = set()
        self._live_until = 0.0

    def submit(
        self, rank: Rank, key: Hashable, work: Callable[[], object], turns: float = 1, group: Hashable = None
    ) -> None:
        """`turns` is about how many turns' worth of work it sets going."""
        self.queue.put(rank, key, (work, turns), group)
        self._has_work.set()

    async def turn(self, rank: Rank) -> None:
        self.submit(rank, given := asyncio.Event(), given.set)
        await given.wait()

    def note_live_work(self) -> None:
        self._live_until = self._loop.time() + _LIVE_SECONDS

    async def run_forever(self) -> None:
        while await self._has_work.wait():
            self._dispatcher.given_jobs.clear()
            room: float = _PORTION_BESIDE_LIVE if self._loop.time() < self._live_until else _PORTION
            while self.queue and room > 0:
                work, turns = self.queue.take()
                room -= turns
                work()
            with suppress(TimeoutError):
                async with asyncio.timeout(_LONGEST_WAIT):
                    await self._cache.loaded()
                    await self._ping(list(self._dispatcher.given_jobs))
            if not self.queue:
                self._has_work.clear()

    async def _ping(self, replicas: list[Peer]) -> None:
        self._unanswered.clear()
        self._answered.clear()
        for replica in replicas:
            self._unanswered.add(number := next(self._pings))
            self._cache.send(replica, Ping(number=number))
        await (self._answered.wait() if replicas else self._cache.settled())

    def answered(self, ping: Ping) -> None:
        self._unanswered.discard(ping.number)
        if not self._unanswered:
            self._answered.set()
