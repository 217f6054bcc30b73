"""An agent's or a caller's end of its link to one supervisor shard.

Ray gives async actors no ordering, so each direction has one numbered batch in flight. Any doubt
breaks the connection; the link makes a new one, and its owner repeats whatever was not answered.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from itertools import count
from typing import Any

from callboard.cluster.hosts import LOOPBACK, Handle, SocketAddress, Unreachable
from callboard.cluster.links.batches import DOWN, UP, Outbox, Party, Position, pace
from callboard.cluster.links.sockets import SocketClient
from callboard.messages.peers import Frame

log = logging.getLogger("callboard")

_CALL_SECONDS = 20.0
_TICKS = 10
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
        on_loss: Callable[["Link"], None] = lambda _: None,
    ) -> None:
        """`on_loss` comes before `on_connect` if frames have rested on commits that the store has lost."""
        self.position: int | None = None
        """The newest of the shard's commits that the frames so far may rest on."""
        self._lost: list[range] = []
        self._shard = shard
        self._id = id
        self._party = party
        self._on_connect, self._on_frame, self._on_loss = on_connect, on_frame, on_loss
        self._outbox: Outbox | None = None
        self._attempts = count()
        self._call_ages: dict[str, int] = {}
        """Of this connection's open calls, in ticks."""
        self.restart()

    def restart(self) -> None:
        self._task = asyncio.create_task(self._keep_connected())

    @property
    def bug(self) -> BaseException | None:
        """What the owner's code raised. The link then stays down until it is restarted."""
        return self._task.exception() if self._task.done() and not self._task.cancelled() else None

    @property
    def is_up(self) -> bool:
        return self._outbox is not None

    def has_lost(self, position: int | None) -> bool:
        return position is not None and any(position in lost for lost in self._lost)

    def send(self, frame: Frame) -> None:
        if self._outbox:
            self._outbox.put(frame)

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _keep_connected(self) -> None:
        pause = 0.0
        for attempt in self._attempts:
            pause, self._call_ages = min(pause + 0.025, _LONGEST_PAUSE), {}
            try:
                async with asyncio.timeout(_CALL_SECONDS):
                    await self._connect(attempt)
                    address = await self._shard.socket_address()
                pause = 0.0
                await self._exchange(attempt, address)
            except (Unreachable, TimeoutError):
                await asyncio.sleep(pause)

    async def _connect(self, attempt: int) -> None:
        seen = () if self.position is None else (self.position,)
        if (welcome := await self._call("connect", attempt, self._party, *seen)) is not True:
            self._lost.append(lost := range(*welcome))
            self.position = lost.start - 1
            self._on_loss(self)

    async def _exchange(self, attempt: int, address: SocketAddress | None) -> None:
        self._outbox = Outbox(UP[self._party])
        try:
            self._on_connect(self)
            client = SocketClient(self._deliver)
            if address and await client.connect(address):
                return await client.run(address.secret, self._id, attempt, self._outbox)
            if address:
                await self._check_port(address)
            is_paced = address is not None  # Without one, the shard is in this process and calls are cheap.
            await _together(
                self._push(attempt, self._outbox, is_paced), self._pull(attempt, is_paced), self._time_calls()
            )
        finally:
            self._outbox = None

    async def _check_port(self, address: SocketAddress) -> None:
        """A port that cannot be reached belongs to a shard that has died, or lies behind a firewall."""
        async with asyncio.timeout(_CALL_SECONDS):
            if address.host == LOOPBACK or await self._shard.socket_address() != address:
                raise Unreachable
        log.warning(
            "A supervisor's port %d at %s cannot be reached, so Ray's calls are used, which cost more.",
            address.port,
            address.host,
        )

    async def _push(self, attempt: int, outbox: Outbox, is_paced: bool) -> None:
        for number in count():
            await outbox.ready.wait()
            batch, frames = outbox.take()
            await self._call("push", attempt, number, batch)
            if outbox.size:  # A backlog is spread over passes of the event loop.
                await asyncio.sleep(0)
            if is_paced:
                await pace(batch, frames)

    async def _pull(self, attempt: int, is_paced: bool) -> None:
        for number in count():
            batch = await self._call("pull", attempt, number)
            frames = self._deliver(batch)
            # Those who were just woken answer before the next poll takes the processor.
            await asyncio.sleep(0)
            if is_paced:
                await pace(batch, frames)

    def _deliver(self, batch: bytes) -> int:
        frames = DOWN[self._party].unpack_all(batch)
        for frame in frames:
            if type(frame) is Position:
                self.position = frame.at
            else:
                self._on_frame(self, frame)
        return len(frames)

    async def _call(self, method: str, *args: Any) -> Any:
        ages = self._call_ages
        ages[method] = 0
        if (answer := await self._shard.call(method, self._id, *args)) is None:
            raise Unreachable
        del ages[method]
        return answer

    async def _time_calls(self) -> None:
        """A timer for each call would cost more than a call in this process does."""
        while True:
            await asyncio.sleep(_CALL_SECONDS / _TICKS)
            for method in self._call_ages:
                self._call_ages[method] += 1
                if self._call_ages[method] > _TICKS:
                    raise TimeoutError


async def _together(*work: Coroutine[Any, Any, None]) -> None:
    """Like `gather`, but the first failure ends the rest."""
    tasks = [asyncio.create_task(one) for one in work]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
