"""How hard an endpoint that answers 429 may be pressed: a pause, and then a window of requests at once.

The window shrinks to what the server has been seen to take, stays there for a while, and then grows.
"""

from dataclasses import dataclass

from callboard.messages.steps import Throttle

CALM_SECONDS = 60.0
"""So long after the last pause, the endpoint is taken to be well again."""
HOPELESS_SECONDS = 900.0
"""After so long with nothing but 429, the requests that wait are refused."""
_STEADY_PAUSES = 10
_STEADY_SECONDS = 5.0
"""The window stays as it is for so many times the pause, but no longer than this."""


@dataclass(slots=True)
class Backoff:
    window: int = 1
    paused_until: float = 0.0
    """For batches."""
    live_paused_until: float = 0.0
    """A batch's 429 holds up no live conversation. One that meets a 429 itself holds up all."""
    _steady_until: float = 0.0
    _rounds: int = 0
    """The pauses since the last success."""
    _failing_since: float | None = None

    def refused(self, throttle: Throttle, now: float, under_way: int) -> None:
        """`under_way` counts the requests that the server has not refused so far."""
        self.window = max(under_way, 1)
        self._rounds += now >= self.paused_until
        growing = throttle.first_wait * 2.0 ** min(max(self._rounds - 1, 0), 32)
        pause = min(max(throttle.retry_after or 0, growing), throttle.longest_wait)
        self.paused_until = max(self.paused_until, now + pause)
        if not throttle.is_batch:
            self.live_paused_until = self.paused_until
        self._steady_until = self.paused_until + min(pause * _STEADY_PAUSES, _STEADY_SECONDS)
        self._failing_since = self._failing_since or now

    def succeeded(self, now: float, *, is_full: bool) -> None:
        self._rounds, self._failing_since = 0, None
        self.window += is_full and now >= self._steady_until

    def is_hopeless(self, now: float) -> bool:
        return self._failing_since is not None and now - self._failing_since >= HOPELESS_SECONDS

    @property
    def calm_at(self) -> float:
        return self.paused_until + CALM_SECONDS
