"""An agent's or a caller's end of its link to one supervisor shard.

Ray gives async actors no ordering, so each direction has one numbered batch in flight. Any doubt
breaks the connection; the link makes a new one, and its owner repeats whatever was not answered.
"""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack
from itertools import count
from typing import Any

from callboard.cluster.hosts import Handle, Unreachable
from callboard.cluster.shortcut import Call, quickest_way
from callboard.cluster.wire import DOWN, UP, Outbox, Party, pace
from callboard.messages.values import Value

_CALL_SECONDS = 20.0
_LONGEST_PAUSE = 0.25


class Link:
    def __init__(
        self,
        shard: Handle,
        id: str,
        party: Party,
        *,
        on_connect: Callable[["Link"], None],
        on_frame: Callable[["Link", Any], None],
    ) -> None:
        self._shard = shard
        self._way: Call = shard.call
        self._id = id
        self._party = party
        self._on_connect, self._on_frame = on_connect, on_frame
        self._outbox: Outbox | None = None
        self.task = asyncio.create_task(self._keep_connected())
        """Ends by itself only if the owner's code raises."""

    @property
    def is_up(self) -> bool:
        return self._outbox is not None

    def send(self, frame: Value) -> None:
        if self._outbox:
            self._outbox.put(UP[self._party].pack(frame))

    async def close(self) -> None:
        self.task.cancel()
        await asyncio.wait([self.task])

    async def _keep_connected(self) -> None:
        pause = 0.0
        for attempt in count():
            pause = min(pause + 0.025, _LONGEST_PAUSE)
            try:
                self._way = self._shard.call
                await self._call("connect", attempt, self._party)
                pause = 0.0
                async with AsyncExitStack() as exits:
                    async with asyncio.timeout(_CALL_SECONDS):
                        self._way = await exits.enter_async_context(quickest_way(self._shard))
                    await self._exchange(attempt)
            except (Unreachable, TimeoutError):
                await asyncio.sleep(pause)

    async def _exchange(self, attempt: int) -> None:
        self._outbox = Outbox()
        directions = [
            asyncio.create_task(self._push(attempt, self._outbox)),
            asyncio.create_task(self._pull(attempt)),
        ]
        try:
            self._on_connect(self)
            await asyncio.gather(*directions)
        finally:
            self._outbox = None
            for direction in directions:
                direction.cancel()

    async def _push(self, attempt: int, outbox: Outbox) -> None:
        for number in count():
            await outbox.ready.wait()
            batch, frames = outbox.take()
            await self._call("push", attempt, number, batch)
            await pace(batch, frames)

    async def _pull(self, attempt: int) -> None:
        for number in count():
            batch = await self._call("pull", attempt, number)
            frames = DOWN[self._party].unpack_all(batch)
            for frame in frames:
                self._on_frame(self, frame)
            # Those who were just woken answer before the next poll takes the processor.
            await asyncio.sleep(0)
            await pace(batch, len(frames))

    async def _call(self, method: str, *args: Any) -> Any:
        async with asyncio.timeout(_CALL_SECONDS):
            answer = await self._way(method, self._id, *args)
        if answer is None:
            raise Unreachable
        return answer
