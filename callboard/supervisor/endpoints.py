"""Limits on a model endpoint. One shard counts for the whole team, so they hold over a cluster."""

import asyncio
from collections import deque
from dataclasses import dataclass, field

from callboard.messages.errors import Busy, Problem
from callboard.messages.peers import Peer
from callboard.messages.steps import Acquire, Grant, Release

QUEUED_CALLS = 1_000
_MINUTE = 60.0
_RECONNECT_SECONDS = 1.0
"""How long replicas get to declare the slots that they hold, after a restart or a broken link."""


@dataclass(slots=True)
class _Endpoint:
    granted: dict[str, Peer] = field(default_factory=dict)
    waiting: dict[str, tuple[Peer, Acquire]] = field(default_factory=dict)
    starts: deque[float] = field(default_factory=deque)
    timer: asyncio.TimerHandle | None = None


class Endpoints:
    def __init__(self, *, restarted: bool) -> None:
        self._endpoints: dict[str, _Endpoint] = {}
        self._loop = asyncio.get_running_loop()
        self._hold_until = self._loop.time() + _RECONNECT_SECONDS * restarted

    @property
    def queued(self) -> int:
        return sum(len(endpoint.waiting) for endpoint in self._endpoints.values())

    def receive(self, peer: Peer, frame: Acquire | Release) -> None:
        endpoint = self._endpoints.setdefault(frame.endpoint, _Endpoint())
        if isinstance(frame, Release):
            endpoint.granted.pop(frame.slot, None)
            endpoint.waiting.pop(frame.slot, None)
        elif frame.held:
            endpoint.granted[frame.slot] = peer
        elif len(endpoint.waiting) >= QUEUED_CALLS:
            error = Busy(f"{QUEUED_CALLS:,} model calls already wait for {frame.endpoint}. Try again later.")
            peer.send(Grant(slot=frame.slot, refusal=Problem.of(error)))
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
        while endpoint.starts and endpoint.starts[0] <= now - _MINUTE:
            endpoint.starts.popleft()
        while endpoint.waiting:
            peer, wish = next(iter(endpoint.waiting.values()))
            if wish.max_concurrent and len(endpoint.granted) >= wish.max_concurrent:
                return
            not_before = self._hold_until
            if wish.requests_per_minute and len(endpoint.starts) >= wish.requests_per_minute:
                not_before = max(not_before, endpoint.starts[-wish.requests_per_minute] + _MINUTE)
            if not_before > now:
                endpoint.timer = self._loop.call_at(not_before + 0.001, self._admit, endpoint)
                return
            del endpoint.waiting[wish.slot]
            endpoint.granted[wish.slot] = peer
            endpoint.starts.append(now)
            peer.send(Grant(slot=wish.slot))
