"""Limits on a model at a server. One shard counts for the whole team, so they hold over a cluster."""

import asyncio
from dataclasses import dataclass, field
from itertools import takewhile

from callboard.messages.errors import Busy, Problem
from callboard.messages.peers import Peer
from callboard.messages.steps import AcquireSlot, GrantSlot, ReleaseSlot

QUEUED_CALLS = 1_000
MINUTE = 60.0
_RECONNECT_SECONDS = 1.0
"""How long replicas get to declare the slots that they hold, after a restart or a broken link."""


@dataclass(slots=True)
class _Endpoint:
    granted: dict[str, Peer] = field(default_factory=dict)
    waiting: dict[str, tuple[Peer, AcquireSlot]] = field(default_factory=dict)
    starts: dict[str, float] = field(default_factory=dict)
    """When each slot of the last minute was granted, oldest first."""
    is_sorted: bool = True
    timer: asyncio.TimerHandle | None = None

    def forget_before(self, time: float) -> None:
        if not self.is_sorted:
            self.starts, self.is_sorted = dict(sorted(self.starts.items(), key=lambda start: start[1])), True
        for slot in list(takewhile(lambda slot: self.starts[slot] <= time, self.starts)):
            del self.starts[slot]


class RateLimiter:
    def __init__(self, *, restarted: bool) -> None:
        self._endpoints: dict[str, _Endpoint] = {}
        self._loop = asyncio.get_running_loop()
        self._hold_until = self._loop.time() + _RECONNECT_SECONDS * restarted

    @property
    def queued(self) -> int:
        return sum(len(endpoint.waiting) for endpoint in self._endpoints.values())

    def receive(self, peer: Peer, frame: AcquireSlot | ReleaseSlot) -> None:
        endpoint = self._endpoints.setdefault(frame.endpoint, _Endpoint())
        if isinstance(frame, ReleaseSlot):
            endpoint.granted.pop(frame.slot, None)
            endpoint.waiting.pop(frame.slot, None)
        elif frame.held:
            endpoint.granted[frame.slot] = peer
            if frame.slot not in endpoint.starts:  # It was granted by an earlier incarnation of this shard.
                endpoint.starts[frame.slot], endpoint.is_sorted = self._loop.time() - frame.age, False
        elif len(endpoint.waiting) >= QUEUED_CALLS:
            error = Busy(f"{QUEUED_CALLS:,} model calls already wait for {frame.endpoint}. Try again later.")
            peer.send(GrantSlot(slot=frame.slot, refusal=Problem.of(error)))
        else:
            endpoint.waiting[frame.slot] = (peer, frame)
        self._admit(endpoint)

    def leave(self, peer: Peer) -> None:
        self._hold_until = self._loop.time() + _RECONNECT_SECONDS
        for endpoint in self._endpoints.values():
            endpoint.granted = {
                slot: holder for slot, holder in endpoint.granted.items() if holder is not peer
            }
            endpoint.waiting = {slot: wish for slot, wish in endpoint.waiting.items() if wish[0] is not peer}
            self._admit(endpoint)

    def _admit(self, endpoint: _Endpoint) -> None:
        if endpoint.timer:
            endpoint.timer.cancel()
        now = self._loop.time()
        if now >= self._hold_until:
            endpoint.forget_before(now - MINUTE)
        while endpoint.waiting:
            peer, wish = next(iter(endpoint.waiting.values()))
            if wish.max_concurrent and len(endpoint.granted) >= wish.max_concurrent:
                return
            not_before = self._hold_until
            is_spent = wish.requests_per_minute and len(endpoint.starts) >= wish.requests_per_minute
            if is_spent and not_before <= now:
                not_before = next(iter(endpoint.starts.values())) + MINUTE
            if not_before > now:
                endpoint.timer = self._loop.call_at(not_before + 0.001, self._admit, endpoint)
                return
            del endpoint.waiting[wish.slot]
            endpoint.granted[wish.slot] = peer
            endpoint.starts.pop(wish.slot, None)  # A grant that was lost on its way counts once.
            endpoint.starts[wish.slot] = now
            peer.send(GrantSlot(slot=wish.slot))
