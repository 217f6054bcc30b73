"""The agent's side of an endpoint's limits: each request waits for a slot from the shard that counts."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from callboard.messages.peers import Uplink, shard_of
from callboard.messages.steps import Acquire, Grant, Release
from callboard.messages.values import new_id
from callboard.team.model import Model


class Slots:
    def __init__(self) -> None:
        self.uplinks: Sequence[Uplink] = ()
        self._wishes: dict[str, tuple[Uplink, Acquire, asyncio.Future[Grant]]] = {}

    @asynccontextmanager
    async def __call__(self, endpoint: str, model: Model) -> AsyncIterator[None]:
        uplink = self.uplinks[shard_of(endpoint, len(self.uplinks))]
        wish = Acquire(
            slot=new_id("slot"),
            endpoint=endpoint,
            max_concurrent=model.max_concurrent,
            requests_per_minute=model.requests_per_minute,
        )
        granted: asyncio.Future[Grant] = asyncio.get_running_loop().create_future()
        self._wishes[wish.slot] = (uplink, wish, granted)
        uplink.send(wish)
        try:
            if refusal := (await granted).refusal:
                raise refusal.error()
            yield
        finally:
            del self._wishes[wish.slot]
            uplink.send(Release(slot=wish.slot, endpoint=endpoint))

    def receive(self, grant: Grant) -> None:
        if (wish := self._wishes.get(grant.slot)) and not wish[2].done():
            wish[2].set_result(grant)

    def repeat(self, uplink: Uplink) -> None:
        for way, wish, granted in self._wishes.values():
            if way is uplink:
                uplink.send(wish.model_copy(update={"held": granted.done()}))
