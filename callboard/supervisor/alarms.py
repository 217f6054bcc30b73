"""Wakes a conversation when something in it falls due: a timer, an expiry, or a limit on its time."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from itertools import count, islice

from callboard.journal.base import Journal
from callboard.messages.bounds import RUNNING_TURNS
from callboard.supervisor.dispatch import Dispatcher
from callboard.supervisor.routing import budgets, timers
from callboard.supervisor.routing.state import State
from callboard.supervisor.scheduler import SLIGHT, Scheduler
from callboard.supervisor.storage.cache import ConversationCache
from callboard.supervisor.storage.cached_conversation import CachedConversation

log = logging.getLogger("callboard")

_LOOK_AHEAD = 2
"""Seconds. A conversation is loaded so long before something in it is due, for an alarm of its own."""
_DUE_AT_ONCE = 2_000
_MOST_RUNNING = RUNNING_TURNS - RUNNING_TURNS // 10
"""The rest is for live turns."""


class Alarms:
    def __init__(
        self,
        cache: ConversationCache,
        dispatcher: Dispatcher,
        scheduler: Scheduler,
        clock: Callable[[], float],
        on_due: Callable[[CachedConversation], None],
    ) -> None:
        self._cache, self._dispatcher, self._scheduler = cache, dispatcher, scheduler
        self._clock, self._on_due = clock, on_due
        self._armed: dict[str, tuple[float, asyncio.TimerHandle]] = {}
        self._is_behind = False
        """Whether more than a page was due at the last look."""

    def _due(self, state: State) -> float | None:
        deadline = budgets.deadline(state, self._dispatcher.chart(state, state.turn).limits)
        timer = timers.next_due(state)
        return timer if deadline is None else deadline if timer is None else min(deadline, timer)

    def arm(self, cached: CachedConversation) -> None:
        id, due = cached.state.id, self._due(cached.state)
        if due is not None and id in self._armed and self._armed[id][0] <= due + 0.01:
            return
        self.disarm(id)
        if due is not None:
            delay = max(due - self._clock(), 0) + 0.001
            self._armed[id] = (due, asyncio.get_running_loop().call_later(delay, self._ring, cached))

    def disarm(self, conversation: str) -> None:
        if armed := self._armed.pop(conversation, None):
            armed[1].cancel()

    def disarm_all(self) -> None:
        for conversation in list(self._armed):
            self.disarm(conversation)

    def _ring(self, cached: CachedConversation) -> None:
        """A turn that runs does not wait with its deadlines. Any number of others may fall due at once."""
        del self._armed[cached.state.id]
        if cached.state.is_active:
            self._wake(cached)
        else:
            self._scheduler.submit("timer", cached, partial(self._wake, cached), group=cached.state.tenant)

    def _wake(self, cached: CachedConversation) -> None:
        self.catch_up(cached)
        self._cache.guard(cached, self.arm)

    def catch_up(self, cached: CachedConversation) -> None:
        """Let deadlines that have passed take effect."""
        self._cache.guard(cached, self._tell_if_due)

    def _tell_if_due(self, cached: CachedConversation) -> None:
        if (due := self._due(cached.state)) is not None and due <= self._clock():
            self._on_due(cached)

    async def load_due(self, owns: Callable[[str], bool], running: int) -> None:
        """From each tenant in turn, and no more than can run, as a long outage may leave very many."""
        waiting = self._scheduler.queue.count("timer")
        if waiting > _DUE_AT_ONCE // 2:  # To put them in turn, the store has to look at all that are due.
            return
        room, until = min(_MOST_RUNNING - running, _DUE_AT_ONCE) - waiting, self._clock() + _LOOK_AHEAD
        for skip in count(0, _DUE_AT_ONCE):
            if room <= 0:
                return
            page = await self._cache.read(
                Journal.due, until, skip, _DUE_AT_ONCE, is_quick=not self._is_behind
            )
            self._is_behind = skip + len(page) >= _DUE_AT_ONCE
            absent = (row for row in page if row[0] not in self._cache.conversations and owns(row[0]))
            for id, tenant in islice(absent, room):
                load = partial(self._cache.open, id, lambda _: None, partial(log.error, "%s"))
                self._scheduler.submit("timer", id, load, SLIGHT, tenant)
                room -= 1
            if len(page) < _DUE_AT_ONCE:
                return
