"""Limits on a model for one credential, and tenants' quotas. One shard counts each, for the whole team.

Live calls go first. Those of lesser rank, from timers and batches, also leave them a share of each limit.
"""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from callboard.messages.errors import Busy, CallboardError, Problem, TurnFailed
from callboard.messages.peers import Peer
from callboard.messages.slot_frames import (
    AboutSlots,
    AcquireSlot,
    GrantSlot,
    ReleaseSlot,
    SlotsDeclared,
    Throttle,
    Throttled,
)
from callboard.messages.timings import Queue, WaitsFor
from callboard.supervisor.fair_queue import FairQueue
from callboard.supervisor.quotas import Account, Quotas

CALM_SECONDS = 60.0
"""So long after the last pause, the endpoint is taken to be well again."""
HOPELESS_SECONDS = 900.0
"""After so long with nothing but 429, the requests that wait are refused."""
_STEADY_PAUSES = 10
_STEADY_SECONDS = 5.0
"""The window stays as it is for so many times the pause, but no longer than this."""

QUEUED_CALLS = 1_000
"""Of one tenant's live conversations, at a declared limit. The number of running turns bounds the others."""
MINUTE = 60.0
_LIVE_SHARE = 0.1
_FEW_SLOTS = 4
_LIVE_SECONDS = 3_600.0
"""One of few slots is dear, so it is kept free only for so long after a live call."""


@dataclass(slots=True)
class Backoff:
    """How hard an endpoint that answers 429 may be pressed: a pause, and then a window of requests at once.

    The window shrinks to what the server has been seen to take, stays there for a while, and then grows.
    """

    window: int = 1
    paused_until: float = 0.0
    """For calls of lesser rank."""
    live_paused_until: float = 0.0
    """Their 429 holds up no live conversation. One that meets a 429 itself holds up all."""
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
        if not throttle.gives_way:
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


class _Waiting(NamedTuple):
    peer: Peer
    request: AcquireSlot
    since: float


@dataclass(slots=True)
class _Endpoint:
    name: str
    granted: dict[str, Peer] = field(default_factory=dict)
    unsaved: dict[str, Peer] = field(default_factory=dict)
    """Of a quota: the slots whose call has ended, and whose cost is not yet known to be stored."""
    lesser_slots: set[str] = field(default_factory=set)
    queue: FairQueue[_Waiting] = field(default_factory=FairQueue)
    starts: dict[str, float] = field(default_factory=dict)
    """When each slot of the last minute was granted, oldest first."""
    is_sorted: bool = True
    last_live: float = -math.inf
    last_lesser: float = -math.inf
    backoff: Backoff | None = None
    timer: asyncio.TimerHandle | None = None
    live_calls: Counter[str | None] = field(default_factory=Counter)
    """In the queue, by tenant."""
    account: Account | None = None
    """Set if this stands for a tenant's quota."""

    def forget_before(self, time: float) -> None:
        if not self.is_sorted:
            self.starts, self.is_sorted = dict(sorted(self.starts.items(), key=lambda start: start[1])), True
        for slot in list(takewhile(lambda slot: self.starts[slot] <= time, self.starts)):
            del self.starts[slot]

    def hold(self, peer: Peer, request: AcquireSlot) -> None:
        self.granted[request.slot] = peer
        if self.account:
            self.account.hold(request)
        if request.rank != "live":
            self.lesser_slots.add(request.slot)

    def drop(self, slot: str, cost: float = 0) -> None:
        self.lesser_slots.discard(slot)
        self.granted.pop(slot, None)
        self.unsaved.pop(slot, None)
        if self.account:
            self.account.drop(slot, cost)
        if waiting := self.queue.remove(slot):
            self._count(waiting.request, -1)

    def enqueue(self, peer: Peer, request: AcquireSlot, now: float) -> None:
        self.drop(request.slot)
        self.queue.put(request.rank, request.slot, _Waiting(peer, request, now), request.group)
        self._count(request, 1)

    def take(self) -> None:
        self._count(self.queue.take().request, -1)

    def _count(self, request: AcquireSlot, change: int) -> None:
        if request.rank == "live":
            self.live_calls[request.tenant] += change
            if not self.live_calls[request.tenant]:
                del self.live_calls[request.tenant]

    @property
    def is_idle(self) -> bool:
        return not (self.granted or self.unsaved or self.queue or self.backoff)

    @property
    def remembered_until(self) -> float:
        is_limit = not self.account
        return max(self.last_live + (_LIVE_SECONDS if is_limit else MINUTE), self.last_lesser + MINUTE)

    def has_room(self, request: AcquireSlot, now: float) -> bool:
        if self.account and not self.account.has_room:
            return False
        declared = self.account.quota.concurrent if self.account else request.max_concurrent
        for most in filter(None, (declared, self.backoff.window if self.backoff else None)):
            is_shared = most > _FEW_SLOTS or now - self.last_live < _LIVE_SECONDS
            share = _lesser_share(most) if is_shared else most
            if len(self.granted) >= most or (request.rank != "live" and len(self.lesser_slots) >= share):
                return False
        return True

    def not_before(self, request: AcquireSlot) -> float:
        times = [-math.inf]
        if self.backoff:
            times.append(
                self.backoff.paused_until if request.rank != "live" else self.backoff.live_paused_until
            )
        if most := request.requests_per_minute:
            if len(self.starts) >= most:
                times.append(next(iter(self.starts.values())) + MINUTE)
            if (
                request.rank != "live"
            ):  # Evenly, since a burst would leave nothing for the rest of the minute.
                times.append(self.last_lesser + MINUTE / _lesser_share(most))
        return max(times)


def _lesser_share(most: int) -> int:
    return max(most - math.ceil(most * _LIVE_SHARE), 1)


class RateLimiter:
    """A replica's calls go on without a link, so its slots count until it declares them anew or dies."""

    def __init__(
        self,
        replicas: Mapping[str, Peer],
        quotas: Quotas,
        *,
        earlier: Collection[str],
        is_alive: Callable[[str], bool],
    ) -> None:
        self._replicas, self._quotas, self._is_alive = replicas, quotas, is_alive
        self._undeclared = set(earlier)
        """The replicas from before this shard's restart. They may hold any slot, so none is given out."""
        self._endpoints: dict[str, _Endpoint] = {}
        self._loop = asyncio.get_running_loop()

    @property
    def queued(self) -> int:
        return sum(len(endpoint.queue) for endpoint in self._endpoints.values())

    def queues(self) -> Iterator[Queue]:
        now = self._loop.time()
        for endpoint in self._endpoints.values():
            cause: WaitsFor = "quota" if endpoint.account else "rate_limit" if endpoint.backoff else "limit"
            for _, request, since in endpoint.queue:
                yield Queue(
                    waits_for=cause, what=endpoint.name, whom=request.group, count=1, seconds=now - since
                )

    def receive(self, peer: Peer, frame: AboutSlots) -> None:
        if isinstance(frame, SlotsDeclared):
            self._free(lambda holder: holder.id == peer.id and holder is not peer)
            self._stop_waiting_for({peer.id})
            return
        if frame.endpoint not in self._endpoints:
            self._endpoints[frame.endpoint] = _Endpoint(frame.endpoint)
        endpoint, now = self._endpoints[frame.endpoint], self._loop.time()
        if isinstance(frame, ReleaseSlot):
            self._release(endpoint, peer, frame, now)
        else:
            self._acquire(endpoint, peer, frame, now)
        self._admit(endpoint)

    def _acquire(self, endpoint: _Endpoint, peer: Peer, request: AcquireSlot, now: float) -> None:
        if request.is_quota and request.tenant:
            endpoint.account = endpoint.account or self._quotas.open(
                request.tenant, partial(self._admit, endpoint)
            )
            self._quotas.use(endpoint.account)
        is_declared = request.max_concurrent or request.requests_per_minute
        endpoint.last_live = now if request.rank == "live" else endpoint.last_live
        if request.held:
            endpoint.hold(peer, request)
            if endpoint.backoff:  # The server has taken this one too.
                endpoint.backoff.window = max(endpoint.backoff.window, len(endpoint.granted))
            if request.slot not in endpoint.starts:  # It was granted by an earlier incarnation of this shard.
                endpoint.starts[request.slot], endpoint.is_sorted = now - request.age, False
        elif not (request.is_quota or request.is_under_quota) and self._quotas.applies_to(request.tenant):
            peer.send(GrantSlot(slot=request.slot, has_new_quota=True))
        elif is_declared and request.rank == "live" and endpoint.live_calls[request.tenant] >= QUEUED_CALLS:
            error = Busy(
                f"{QUEUED_CALLS:,} model calls already wait for {request.endpoint}. Try again later."
            )
            peer.send(GrantSlot(slot=request.slot, refusal=Problem.of(error)))
        else:
            endpoint.enqueue(peer, request, now)

    def _release(self, endpoint: _Endpoint, peer: Peer, release: ReleaseSlot, now: float) -> None:
        is_uncounted = release.is_stored and release.slot not in endpoint.unsaved
        endpoint.drop(release.slot, release.cost)
        if endpoint.account:
            if release.cost:
                endpoint.unsaved[release.slot] = peer
            self._quotas.use(endpoint.account, is_stale=is_uncounted)
        if release.throttle:
            if not endpoint.backoff:
                endpoint.backoff = Backoff()
                self._announce(endpoint)
            endpoint.backoff.refused(release.throttle, now, len(endpoint.granted))
        elif endpoint.backoff and release.succeeded:
            is_pressed = len(endpoint.granted) + 1 >= _lesser_share(endpoint.backoff.window)
            endpoint.backoff.succeeded(now, is_full=is_pressed)

    def send_back(self, tenant: str) -> None:
        """Its quota has changed, and that also holds for the calls that already wait at a model."""
        for endpoint in [one for one in self._endpoints.values() if not one.account]:
            for peer, request, _ in [one for one in endpoint.queue if one.request.tenant == tenant]:
                endpoint.drop(request.slot)
                peer.send(GrantSlot(slot=request.slot, has_new_quota=True))

    def _announce(self, endpoint: _Endpoint) -> None:
        for peer in self._replicas.values():
            peer.send(Throttled(endpoint=endpoint.name, is_on=endpoint.backoff is not None))

    def join(self, peer: Peer) -> None:
        for endpoint in self._endpoints.values():
            if endpoint.backoff:
                peer.send(Throttled(endpoint=endpoint.name, is_on=True))

    def leave(self, peer: Peer) -> None:
        for endpoint in list(self._endpoints.values()):
            for waiting in [one for one in endpoint.queue if one.peer is peer]:
                endpoint.drop(waiting.request.slot)
            self._admit(endpoint)

    def forget_dead_replicas(self) -> None:
        self._free(lambda holder: holder.id not in self._replicas and not self._is_alive(holder.id))
        self._stop_waiting_for({id for id in self._undeclared if not self._is_alive(id)})

    def _free(self, is_gone: Callable[[Peer], bool]) -> None:
        for endpoint in [one for one in self._endpoints.values() if one.granted or one.unsaved]:
            holders = endpoint.unsaved | endpoint.granted
            if slots := [slot for slot, holder in holders.items() if is_gone(holder)]:
                for slot in slots:
                    endpoint.drop(slot)
                if endpoint.account:  # Only the store can tell what those calls have cost.
                    self._quotas.use(endpoint.account, is_stale=True)
                self._admit(endpoint)

    def _stop_waiting_for(self, replicas: set[str]) -> None:
        if self._undeclared & replicas:
            self._undeclared -= replicas
            for endpoint in [] if self._undeclared else list(self._endpoints.values()):
                if endpoint.account:  # A call that was saved since the store was read is declared by nobody.
                    self._quotas.use(endpoint.account, is_stale=True)
                self._admit(endpoint)

    def _admit(self, endpoint: _Endpoint) -> None:
        if endpoint.timer:
            endpoint.timer.cancel()
        if self._undeclared:
            return
        now = self._loop.time()
        endpoint.forget_before(now - MINUTE)
        if endpoint.backoff and now >= endpoint.backoff.calm_at:
            endpoint.backoff = None
            self._announce(endpoint)
        wake = endpoint.backoff.calm_at if endpoint.backoff else math.inf
        while endpoint.queue:
            peer, request, _ = endpoint.queue.first()
            not_before = endpoint.not_before(request)
            is_hopeless = not_before > now and endpoint.backoff and endpoint.backoff.is_hopeless(now)
            if (
                refusal := _hopeless(endpoint)
                if is_hopeless
                else endpoint.account and endpoint.account.refusal(request)
            ):
                endpoint.take()
                peer.send(GrantSlot(slot=request.slot, refusal=Problem.of(refusal)))
                continue
            if not endpoint.has_room(request, now):
                break
            if not_before > now:
                wake = min(wake, not_before)
                break
            endpoint.take()
            endpoint.hold(peer, request)
            endpoint.starts.pop(request.slot, None)  # A grant that was lost on its way counts once.
            endpoint.starts[request.slot] = now
            if request.rank != "live":  # A timer that is a little late must not lower the rate.
                endpoint.last_lesser = max(not_before, now - 0.01)
            peer.send(GrantSlot(slot=request.slot))
        if endpoint.is_idle:  # Credentials come and go.
            wake = endpoint.remembered_until
            if wake <= now and not endpoint.starts:
                self._forget(endpoint)
                return
            wake = max(wake, now + MINUTE)
        if wake < math.inf:
            endpoint.timer = self._loop.call_at(wake + 0.001, self._admit, endpoint)

    def _forget(self, endpoint: _Endpoint) -> None:
        if self._endpoints.get(endpoint.name) is endpoint:
            del self._endpoints[endpoint.name]
            if endpoint.account:
                self._quotas.close(endpoint.account)


def _hopeless(endpoint: _Endpoint) -> CallboardError:
    return TurnFailed(
        f"Model {endpoint.name} has answered nothing but 429 for {HOPELESS_SECONDS:g} seconds. "
        "Try later, or give the model a fallback.",
        code="rate_limit",
    )
