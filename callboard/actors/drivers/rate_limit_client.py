"""The agent's side of a model's limits: each request waits for a slot from the shard that counts."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from callboard.messages.peers import Uplink, shard_of
from callboard.messages.steps import AcquireSlot, GrantSlot, ReleaseSlot
from callboard.messages.values import new_id
from callboard.team.model import Model

_MINUTE = 60.0


class RateLimitClient:
    def __init__(self) -> None:
        self.uplinks: Sequence[Uplink] = ()
        self._wishes: dict[str, tuple[Uplink, AcquireSlot, asyncio.Future[GrantSlot]]] = {}
        # The last minute's requests, which a shard that restarts must hear of again to keep its count.
        self._recent: deque[tuple[float, Uplink, AcquireSlot]] = deque()

    @asynccontextmanager
    async def __call__(self, url: str, model: Model) -> AsyncIterator[None]:
        endpoint = f"{model.name} at {url}"  # Vendors count for each model.
        uplink = self.uplinks[shard_of(endpoint, len(self.uplinks))]
        wish = AcquireSlot(
            slot=new_id("slot"),
            endpoint=endpoint,
            max_concurrent=model.max_concurrent,
            requests_per_minute=model.requests_per_minute,
        )
        granted: asyncio.Future[GrantSlot] = asyncio.get_running_loop().create_future()
        self._wishes[wish.slot] = (uplink, wish, granted)
        uplink.send(wish)
        try:
            if refusal := (await granted).refusal:
                raise refusal.error()
            yield
        finally:
            del self._wishes[wish.slot]
            uplink.send(ReleaseSlot(slot=wish.slot, endpoint=endpoint))

    def receive(self, grant: GrantSlot) -> None:
        if (wish := self._wishes.get(grant.slot)) and not wish[2].done():
            wish[2].set_result(grant)
            if not grant.refusal:
                now = asyncio.get_running_loop().time()
                self._recent.append((now, wish[0], wish[1]))
                while self._recent[0][0] <= now - _MINUTE:
                    self._recent.popleft()

    def repeat(self, uplink: Uplink) -> None:
        now = asyncio.get_running_loop().time()
        for granted_at, way, wish in self._recent:
            if way is uplink and wish.requests_per_minute:
                uplink.send(wish.model_copy(update={"held": True, "age": now - granted_at}))
                if wish.slot not in self._wishes:
                    uplink.send(ReleaseSlot(slot=wish.slot, endpoint=wish.endpoint))
        for way, wish, granted in self._wishes.values():
            if way is uplink:
                uplink.send(wish.model_copy(update={"held": granted.done()}))
