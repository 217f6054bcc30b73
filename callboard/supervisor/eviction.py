"""When a conversation with nothing to do leaves the shard's memory, and its sessions their replicas."""

from collections.abc import Callable, Iterator

from callboard.supervisor.cache import ConversationCache
from callboard.supervisor.routing import timers
from callboard.supervisor.routing.state import State

IDLE_CONVERSATIONS = 1_000
IDLE_SECONDS = 120
WAITING_SECONDS = 5
"""A waiting, sleeping or closed conversation stays in memory only long enough for a burst of requests."""
_SNAPSHOT_ROWS_A_SECOND = 5_000
"""Bounds the pause when many conversations leave memory at once. The rest get a snapshot when next loaded."""


class Eviction:
    def __init__(self, cache: ConversationCache, clock: Callable[[], float]) -> None:
        self._cache = cache
        self._clock = clock
        self._until: dict[str, float] = {}
        """When each is to leave, the least recently used first."""

    def used(self, state: State) -> bool:
        """Says whether the replicas should forget its sessions at once."""
        self._until.pop(state.id, None)
        if not state.exists or (state.status == "running" and not self._is_asleep(state)):
            return False
        self._until[state.id] = self._clock() + (IDLE_SECONDS if state.status == "idle" else WAITING_SECONDS)
        return state.status != "idle"

    def _is_asleep(self, state: State) -> bool:
        """The sweep of what is due will load it again."""
        is_soon = (timers.next_due(state) or 0) <= self._clock() + WAITING_SECONDS
        return not (state.current.held or state.current.ready or is_soon)

    def due(self) -> Iterator[str]:
        """The conversations that are to leave now. Each gets a snapshot first, if that is worth it."""
        now, allowance = self._clock(), _SNAPSHOT_ROWS_A_SECOND
        for id, until in list(self._until.items()):
            cached = self._cache.conversations[id]
            if (until <= now or len(self._until) > IDLE_CONVERSATIONS) and self._cache.is_clean(cached):
                if allowance > 0 and self._cache.snapshot(cached):
                    allowance -= cached.rows
                del self._until[id]
                yield id

    def reset(self) -> None:
        self._until.clear()
