"""When a conversation with nothing to do leaves the shard's memory, and its sessions their replicas."""

from collections.abc import Callable, Iterator

from callboard.supervisor.routing import timers
from callboard.supervisor.routing.state import State
from callboard.supervisor.storage.cache import ConversationCache
from callboard.supervisor.storage.search_updates import index_on_leaving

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
        if not state.exists or state.is_active or (state.status == "running" and self._is_due_soon(state)):
            return False
        self._until[state.id] = self._clock() + (IDLE_SECONDS if state.status == "idle" else WAITING_SECONDS)
        return state.status != "idle"

    def _is_due_soon(self, state: State) -> bool:
        """Otherwise the sweep of what is due loads it again in time."""
        due = timers.next_due(state)
        return due is not None and due <= self._clock() + WAITING_SECONDS

    def due(self) -> Iterator[str]:
        """The conversations that are to leave now. Each gets a snapshot first, if that is worth it."""
        now, allowance = self._clock(), _SNAPSHOT_ROWS_A_SECOND
        for id, until in list(self._until.items()):
            cached = self._cache.conversations[id]
            is_over = until <= now or len(self._until) > IDLE_CONVERSATIONS
            if is_over and self._cache.is_clean(cached) and not self._is_due_soon(cached.state):
                if allowance > 0 and self._cache.snapshot(cached):
                    allowance -= cached.rows
                if cached.is_unindexed:
                    index_on_leaving(self._cache, cached.state)
                del self._until[id]
                yield id

    def forget(self, conversation: str) -> None:
        self._until.pop(conversation, None)

    def reset(self) -> None:
        self._until.clear()
