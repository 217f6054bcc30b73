"""The caller's half of `max_cost`: it starts no item that the rest of the budget is unlikely to finish.

The shards hold the other half, and refuse a running item's next model call once the budget is spent.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from callboard.messages.errors import TeamError, batch_spent
from callboard.messages.requests import GetSpending
from callboard.messages.usage import BatchTag, Spending
from callboard.runtime.asking import Asker


class BatchBudget:
    def __init__(self, caller: Asker, name: str, max_cost: float | None, tenant: str | None) -> None:
        self._total = GetSpending(batch=name, tenant=tenant or "")
        self._caller = caller
        self._name = name
        self._max_cost = max_cost
        self._at_start: Spending | None = None
        self._running = self._finished = 0
        self._admission = asyncio.Lock()
        self._item_ended = asyncio.Event()

    @asynccontextmanager
    async def admitted(self) -> AsyncIterator[BatchTag]:
        """Around the part of an item that may call a model."""
        spent = 0.0
        if self._max_cost:
            async with self._admission:
                spent = await self._wait_for_room(self._max_cost)
        self._running += 1
        try:
            yield BatchTag(name=self._name, max_cost=self._max_cost, spent=spent)
        finally:
            self._running, self._finished = self._running - 1, self._finished + 1
            self._item_ended.set()

    async def _wait_for_room(self, max_cost: float) -> float:
        while True:
            self._item_ended.clear()
            running, finished = self._running, self._finished
            (total,) = await self._caller.ask("", self._total)
            self._at_start = self._at_start or total
            if total.unpriced_calls > self._at_start.unpriced_calls:
                raise TeamError(
                    "max_cost cannot hold, because the price of one of the team's models is unknown. "
                    "Give it with Model(price=Price(...)), or Remote(cost_per_message=...)."
                )
            if total.known_cost >= max_cost:
                raise batch_spent(self._name, max_cost)
            # No more run at once than have finished, so the mean rests on enough of them.
            mean = (total.known_cost - self._at_start.known_cost) / max(finished, 1)
            if not running or (running <= finished and total.known_cost + (running + 1) * mean <= max_cost):
                return total.known_cost
            await self._item_ended.wait()
