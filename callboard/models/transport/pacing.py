"""Reads many trickling streams together. Waking for a token costs several times as much as handling it.

The tokens wait in the kernel meanwhile. What one pass reads also travels on as one batch, so the
supervisor and the caller wake less often too.
"""

import asyncio

TICK_SECONDS = 0.035
_STREAMS_PER_PASS = 200
_BUSY_STREAMS = 4
"""Fewer than this are read as their tokens come."""
_CROWDED_STREAMS = 50
"""With so many streams, a tick that comes late shows a machine that is behind. It then reads less often."""
_STREAMS_PER_LATENESS = 6
"""The more streams there are, the more a skipped tick saves."""
_LONGEST_PAUSE = 0.25


class ReadPacer:
    def __init__(self) -> None:
        self.streams = 0
        """How many responses are being read."""
        self._due = self._lateness = 0.0
        self._paused: list[asyncio.Transport] = []

    def pause(self, transport: asyncio.Transport) -> None:
        """If many streams are open, read no more of this one until the next tick."""
        if self.streams < _BUSY_STREAMS or transport.is_closing():
            return
        if not self._paused:
            loop = asyncio.get_running_loop()
            # By the clock, so that all replicas on a machine wake their supervisor at one time.
            pause = TICK_SECONDS - loop.time() % TICK_SECONDS
            if self.streams >= _CROWDED_STREAMS:
                longer = self._lateness * self.streams / _STREAMS_PER_LATENESS
                pause += min(longer, _LONGEST_PAUSE) // TICK_SECONDS * TICK_SECONDS
            self._due = loop.time() + pause
            loop.call_later(pause, self._resume)
        self._paused.append(transport)
        transport.pause_reading()

    def _resume(self) -> None:
        self._lateness += (max(asyncio.get_running_loop().time() - self._due, 0) - self._lateness) / 4
        paused, self._paused = self._paused, []
        _resume_in_slices(paused)


def _resume_in_slices(paused: list[asyncio.Transport]) -> None:
    """Thousands read in one pass of the event loop would hold up the replica's heartbeat."""
    for transport in paused[:_STREAMS_PER_PASS]:
        if not transport.is_closing():
            transport.resume_reading()
    if rest := paused[_STREAMS_PER_PASS:]:
        asyncio.get_running_loop().call_soon(_resume_in_slices, rest)
