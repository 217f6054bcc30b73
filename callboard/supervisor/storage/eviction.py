"""When a conversation with nothing to do leaves the shard's memory, and its sessions their replicas."""

from collections.abc import Callable

from callboard.supervisor.routing import timers
from callboard.supervisor.routing.state import State
from callboard.supervisor.storage.cache import ConversationCache
from callboard.supervisor.storage.cached_conversation import CachedConversation

IDLE_CONVERSATIONS = 1_000
IDLE_SECONDS = 120
WAITING_SECONDS = 5
"""A waiting, sleeping or closed conversation stays in memory only long enough for a burst of requests."""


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

    def due(self) -> list[str]:
        now, surplus = self._clock(), len(self._until) - IDLE_CONVERSATIONS
        return [
            id for place, (id, until) in enumerate(self._until.items()) if until <= now or place < surplus
        ]

    def may_leave(self, conversation: str) -> CachedConversation | None:
        """One that was `due`, unless it is in use again. It gets a snapshot first, if that is worth it."""
        until, cached = self._until.get(conversation), self._cache.conversations.get(conversation)
        if until is None or not cached or (until > self._clock() and len(self._until) <= IDLE_CONVERSATIONS):
            return None
        if not self._cache.is_clean(cached) or self._is_due_soon(cached.state):
            return None
        self._cache.snapshot(cached)
        del self._until[conversation]
        return cached

    def forget(self, conversation: str) -> None:
        self._until.pop(conversation, None)

    def reset(self) -> None:
        self._until.clear()
