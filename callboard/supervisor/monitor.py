"""Collects a shard's timings. They are stored every few seconds, so that no step pays for them."""

from collections.abc import Callable, Iterable

from callboard.journal.writes import TimingExpiry, TimingRow
from callboard.messages.releases import name_of_release
from callboard.messages.timings import KEPT_SECONDS, Timed, bucket_of
from callboard.supervisor.storage.cache import ConversationCache

_STORE_SECONDS = 5
_EXPIRE_SECONDS = 3_600


class Monitor:
    def __init__(self, cache: ConversationCache, clock: Callable[[], float]) -> None:
        self._cache, self._clock = cache, clock
        self._sums: dict[tuple[int, str, str, str, str, str, int], tuple[int, float, float]] = {}
        self._stored_at, self._expired_at = clock(), 0.0

    def add(self, release: str, agent: str, measured: Iterable[Timed]) -> None:
        minute = int(self._clock() // 60)
        for kind, name, seconds, error, cost in measured:
            key = (minute, kind, release, agent, name, error, bucket_of(seconds))
            before = self._sums.get(key, (0, 0, 0))
            self._sums[key] = (before[0] + 1, before[1] + seconds, before[2] + cost)

    def store_if_due(self) -> None:
        if abs(self._clock() - self._stored_at) >= _STORE_SECONDS:
            self.store()

    def store(self) -> bool:
        """With the next commit. Says whether there was anything."""
        self._stored_at = now = self._clock()
        if not self._sums or self._cache.failure:
            return False
        for (minute, kind, release, agent, name, error, bucket), (count, *amounts) in self._sums.items():
            sums = (count, *map(float, amounts))
            self._cache.write(
                TimingRow((minute, kind, name_of_release(release), agent, name, error, bucket), sums)
            )
            self._cache.write(TimingRow((0, kind, "", agent, "", error, bucket), sums))
        self._sums = {}
        if now >= self._expired_at + _EXPIRE_SECONDS:
            self._expired_at = now
            self._cache.write(TimingExpiry(int((now - KEPT_SECONDS) // 60)))
        return True
