"""A token bucket for each caller. Each server counts for itself."""

import math
from collections.abc import Hashable

_BURST_SECONDS = 10
_CALLERS = 50_000


class RequestThrottle:
    def __init__(self, per_minute: int) -> None:
        self._per_second = per_minute / 60
        self._burst = max(self._per_second * _BURST_SECONDS, 1)
        self._buckets: dict[Hashable, tuple[float, float]] = {}

    def wait(self, caller: Hashable, now: float) -> int:
        """0 if the request may go ahead, and otherwise the seconds until one may."""
        left, then = self._buckets.pop(caller, (self._burst, now))
        left = min(left + (now - then) * self._per_second, self._burst)
        self._buckets[caller] = (left - 1 if left >= 1 else left, now)
        if len(self._buckets) > _CALLERS:
            del self._buckets[next(iter(self._buckets))]  # The one that has been quiet for longest.
        return 0 if left >= 1 else math.ceil((1 - left) / self._per_second)
