"""A link's calls over a plain socket, when both ends are on one node. A Ray call costs ten times as much.

The shard listens on loopback. Its port and its secret are learnt through Ray, so only those whom Ray
lets in can use it.
"""

import asyncio
import hmac
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from itertools import count
from typing import Any

import msgpack

from callboard.cluster.hosts import Handle, Unreachable

_HOST = "127.0.0.1"
_SECRET_BYTES = 32

Call = Callable[..., Awaitable[Any]]


class _Messages(asyncio.Protocol):
    def connection_made(self, transport: Any) -> None:
        self.transport: asyncio.Transport = transport
        self._unpacker = msgpack.Unpacker(max_buffer_size=0)

    def data_received(self, data: bytes) -> None:
        self._unpacker.feed(data)
        for message in self._unpacker:
            self.receive(*message)

    def receive(self, number: int, *content: Any) -> None: ...

    def send(self, *message: Any) -> None:
        if not self.transport.is_closing():
            self.transport.write(msgpack.packb(message))


class Door:
    """The shard's end."""

    def __init__(self, methods: Mapping[str, Call]) -> None:
        self.methods = methods
        self.secret = secrets.token_bytes(_SECRET_BYTES)
        self.port = 0
        self.answering: set[asyncio.Task[None]] = set()

    async def open(self) -> None:
        # It lasts as long as the actor's process.
        self._server = await asyncio.get_running_loop().create_server(lambda: _Answering(self), _HOST, 0)
        self.port = self._server.sockets[0].getsockname()[1]


class _Answering(_Messages):
    def __init__(self, door: Door) -> None:
        self._door = door
        self._offered = b""

    def data_received(self, data: bytes) -> None:
        if missing := _SECRET_BYTES - len(self._offered):
            self._offered, data = self._offered + data[:missing], data[missing:]
            if len(self._offered) == _SECRET_BYTES and not hmac.compare_digest(
                self._offered, self._door.secret
            ):
                return self.transport.abort()
        return super().data_received(data)

    def receive(self, number: int, *content: Any) -> None:
        task = asyncio.create_task(self._answer(number, *content))
        self._door.answering.add(task)
        task.add_done_callback(self._door.answering.discard)

    async def _answer(self, number: int, method: str, *args: Any) -> None:
        self.send(number, await self._door.methods[method](*args))


class _Asking(_Messages):
    def __init__(self) -> None:
        self._numbers = count()
        self._answers: dict[int, asyncio.Future[Any]] = {}

    async def call(self, method: str, *args: Any) -> Any:
        if self.transport.is_closing():
            raise Unreachable
        number = next(self._numbers)
        answer = self._answers[number] = asyncio.get_running_loop().create_future()
        self.send(number, method, *args)
        return await answer

    def receive(self, number: int, *content: Any) -> None:
        if not (answer := self._answers.pop(number)).done():
            answer.set_result(content[0])

    def connection_lost(self, error: Exception | None) -> None:
        for answer in self._answers.values():
            if not answer.done():
                answer.set_exception(Unreachable())


@asynccontextmanager
async def quickest_way(shard: Handle) -> AsyncIterator[Call]:
    if not (door := await shard.door()):
        yield shard.call
        return
    port, secret = door
    try:
        transport, asking = await asyncio.get_running_loop().create_connection(_Asking, _HOST, port)
    except OSError:
        raise Unreachable from None
    try:
        transport.write(secret)
        yield asking.call
    finally:
        transport.abort()
