"""The agent's side of a model's limits: each request waits for a slot from the shard that counts.

A model without declared limits needs no slot, until that shard says that its endpoint answers 429.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from callboard.messages.peers import Uplink, shard_of
from callboard.messages.quotas import quota_endpoint
from callboard.messages.slot_frames import (
    AcquireSlot,
    GrantSlot,
    ReleaseSlot,
    SlotsDeclared,
    Throttle,
    Throttled,
)
from callboard.messages.values import new_id
from callboard.models.view import Prompt, SlowDown
from callboard.team.model import Model

_MINUTE = 60.0
_NOTICEABLE_WAIT = 0.05
"""Seconds. Stopping a job's time takes two records, which a shorter wait is not worth."""


class QuotaChanged(Exception):
    """A call that waited for a slot is to begin again."""


@dataclass(slots=True, eq=False)
class _Request:
    wanted: Callable[..., AcquireSlot]
    """Given a slot's id. Most requests never need one."""
    endpoint: str
    acquire: AcquireSlot | None = None
    """None while the shard has not heard of the request."""
    granted: "asyncio.Future[GrantSlot] | None" = None

    @classmethod
    def to(cls, endpoint: str, prompt: Prompt, **terms: Any) -> "_Request":
        whose: dict[str, Any] = {"rank": prompt.rank, "tenant": prompt.tenant, "group": prompt.group}
        return cls(partial(AcquireSlot, endpoint=endpoint, **whose, **terms), endpoint)


class RateLimitClient:
    def __init__(self) -> None:
        self.uplinks: Sequence[Uplink] = ()
        self._requests: dict[_Request, None] = {}
        self._grants: dict[str, tuple[AcquireSlot, asyncio.Future[GrantSlot]]] = {}
        self._throttled: set[str] = set()
        # The last minute's requests, which a shard that restarts must hear of again to keep its count.
        self._recent: deque[tuple[float, AcquireSlot]] = deque()
        # Calls under a quota that have ended. A shard that restarts finds their cost only once it is stored.
        self._unsaved: dict[str, AcquireSlot] = {}

    @asynccontextmanager
    async def quota(
        self,
        prompt: Prompt,
        may_cost: float | None,
        cost: Callable[[], float],
        when_saved: Callable[[Callable[[], None]], None],
    ) -> AsyncIterator[None]:
        """Around a whole model call of a tenant that has a quota. `cost` says what it has cost so far."""
        request = _Request.to(quota_endpoint(prompt.tenant), prompt, is_quota=True, may_cost=may_cost)
        self._requests[request] = None
        try:
            await self._wait_for_slot(request, prompt)
            yield
        finally:
            del self._requests[request]
            assert request.acquire
            slot, spent = request.acquire.slot, cost()
            self._send(ReleaseSlot(slot=slot, endpoint=request.endpoint, cost=spent))
            if spent:
                self._unsaved[slot] = request.acquire.model_copy(update={"held": True, "may_cost": spent})
                when_saved(partial(self._saved, slot))

    def _saved(self, slot: str) -> None:
        self._send(ReleaseSlot(slot=slot, endpoint=self._unsaved.pop(slot).endpoint, is_stored=True))

    @asynccontextmanager
    async def __call__(
        self, url: str, model: Model, prompt: Prompt, credential: str = ""
    ) -> AsyncIterator[SlowDown]:
        # Vendors count for each model and key.
        request = _Request.to(
            f"{model.name} at {url} (key {credential})" if credential else f"{model.name} at {url}",
            prompt,
            max_concurrent=model.max_concurrent,
            requests_per_minute=model.requests_per_minute,
            is_under_quota=prompt.is_under_quota,
        )
        self._requests[request] = None
        succeeded, throttle = False, None

        def slow_down(retry_after: float | None) -> None:
            nonlocal throttle
            self._throttled.add(request.endpoint)
            throttle = Throttle(
                first_wait=model.retries.first_wait,
                longest_wait=model.retries.longest_wait,
                retry_after=retry_after,
                gives_way=prompt.rank != "live",
            )

        try:
            if model.max_concurrent or model.requests_per_minute or request.endpoint in self._throttled:
                await self._wait_for_slot(request, prompt)
            yield slow_down
            succeeded = True
        finally:
            del self._requests[request]
            if request.acquire or throttle:
                slot = request.acquire.slot if request.acquire else ""
                self._send(
                    ReleaseSlot(slot=slot, endpoint=request.endpoint, succeeded=succeeded, throttle=throttle)
                )

    async def _wait_for_slot(self, request: _Request, prompt: Prompt) -> None:
        loop, acquire = asyncio.get_running_loop(), _acquire(request)
        granted = request.granted = loop.create_future()
        self._grants[acquire.slot] = (acquire, granted)
        self._send(acquire)
        is_told = False

        def tell(is_waiting: bool) -> None:
            nonlocal is_told
            is_told = True
            if prompt.on_queue:
                prompt.on_queue(is_waiting)

        began = loop.time()
        timer = loop.call_later(_NOTICEABLE_WAIT, partial(tell, True))
        try:
            grant = await granted
        finally:
            timer.cancel()
            del self._grants[acquire.slot]
        if prompt.on_waited:
            prompt.on_waited(loop.time() - began)
        if is_told:
            tell(False)
        if grant.has_new_quota:
            raise QuotaChanged
        if grant.refusal:
            raise grant.refusal.error()

    def _uplink(self, endpoint: str) -> Uplink:
        return self.uplinks[shard_of(endpoint, len(self.uplinks))]

    def _send(self, frame: AcquireSlot | ReleaseSlot) -> None:
        self._uplink(frame.endpoint).send(frame)

    def receive(self, frame: GrantSlot | Throttled) -> None:
        if isinstance(frame, Throttled):
            (self._throttled.add if frame.is_on else self._throttled.discard)(frame.endpoint)
            for request in self._requests if frame.is_on else ():
                if request.endpoint == frame.endpoint and not request.acquire:
                    self._send(_acquire(request).model_copy(update={"held": True}))
        elif (found := self._grants.get(frame.slot)) and not found[1].done():
            found[1].set_result(frame)
            if found[0].requests_per_minute and not (frame.refusal or frame.has_new_quota):
                now = asyncio.get_running_loop().time()
                self._recent.append((now, found[0]))
                while self._recent[0][0] <= now - _MINUTE:
                    self._recent.popleft()

    def repeat(self, uplink: Uplink) -> None:
        # The shard says again which of its endpoints are throttled.
        self._throttled = {endpoint for endpoint in self._throttled if self._uplink(endpoint) is not uplink}
        now = asyncio.get_running_loop().time()
        open_slots = {request.acquire.slot for request in self._requests if request.acquire}
        for granted_at, acquire in self._recent:
            if self._uplink(acquire.endpoint) is uplink:
                uplink.send(acquire.model_copy(update={"held": True, "age": now - granted_at}))
                if acquire.slot not in open_slots:
                    uplink.send(ReleaseSlot(slot=acquire.slot, endpoint=acquire.endpoint))
        for request in self._requests:
            if request.acquire and self._uplink(request.endpoint) is uplink:
                is_held = not request.granted or request.granted.done()
                uplink.send(request.acquire.model_copy(update={"held": is_held, "is_under_quota": False}))
        for held in self._unsaved.values():
            if self._uplink(held.endpoint) is uplink:
                uplink.send(held)
                # Only its cost still counts. A guardrail may put off the saving for long.
                uplink.send(ReleaseSlot(slot=held.slot, endpoint=held.endpoint, cost=held.may_cost or 0))
        uplink.send(SlotsDeclared())


def _acquire(request: _Request) -> AcquireSlot:
    request.acquire = request.wanted(slot=new_id("slot"))
    return request.acquire
