"""A link's batches over a plain socket. A Ray call costs ten times as much.

The shard listens where its Ray node does. Its port and its secret are learnt through Ray, so only those
whom Ray lets in can use it. A socket keeps order and tells of a break, so no batch is asked for or
acknowledged.
"""

import asyncio
import hmac
import secrets
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import count
from typing import Any

import msgpack

from callboard.cluster.hosts import LOOPBACK, SocketAddress, Unreachable
from callboard.cluster.links.batches import Outbox

_CONNECT_SECONDS = 5.0
_GREETING_SECONDS = 60.0
_SECRET_BYTES = 32
_BYTES_PER_PASS = 8_000
_TICK = 1.0
_SILENT_TICKS = 20
"""A shard that is well sends a batch every `POLL_SECONDS`, if only an empty one."""

Push = Callable[[str, int, int, bytes], object]
Pull = Callable[[str, int, int], Awaitable[bytes | None]]


class _BatchProtocol(asyncio.Protocol):
    def connection_made(self, transport: Any) -> None:
        self.transport: asyncio.Transport = transport
        self._unpacker = msgpack.Unpacker(max_buffer_size=0)
        self._writable = asyncio.Event()
        self._writable.set()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def data_received(self, data: bytes) -> None:
        self._unpacker.feed(data)
        self._take_some()

    def _take_some(self) -> None:
        """A backlog is spread over passes of the event loop, or a busy actor would pass for a frozen one."""
        enough = self._unpacker.tell() + _BYTES_PER_PASS
        for message in self._unpacker:
            self.receive(message)
            if self._unpacker.tell() > enough and not self.transport.is_closing():
                self.transport.pause_reading()
                asyncio.get_running_loop().call_soon(self._take_more)
                return

    def _take_more(self) -> None:
        if not self.transport.is_closing():
            self.transport.resume_reading()
            self._take_some()

    def receive(self, message: Any) -> None: ...

    async def send(self, message: Any) -> None:
        if not self.transport.is_closing():
            self.transport.write(msgpack.packb(message))
        await self._writable.wait()


class SocketServer:
    """The shard's end. It pushes and pulls in its peers' place."""

    def __init__(self, push: Push, pull: Pull) -> None:
        self.push, self.pull = push, pull
        self.secret = secrets.token_bytes(_SECRET_BYTES)
        self.host, self.port = LOOPBACK, 0

    async def open(self, host: str) -> None:
        """It lasts as long as the actor's process."""
        listen = partial(asyncio.get_running_loop().create_server, lambda: _AcceptedSocket(self), port=0)
        try:
            self._server, self.host = await listen(host), host
        except OSError:  # The node is known by an address that is not its own, as behind NAT.
            self._server = await listen(LOOPBACK)
        self.port = self._server.sockets[0].getsockname()[1]


class _AcceptedSocket(_BatchProtocol):
    """Hears the secret, then the connection's id and attempt, then batches."""

    def __init__(self, socket_server: SocketServer) -> None:
        self._socket_server = socket_server
        self._offered = b""
        self._pushes = count()
        self._pulling: asyncio.Task[None] | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._ungreeted = asyncio.get_running_loop().call_later(_GREETING_SECONDS, transport.abort)

    def data_received(self, data: bytes) -> None:
        if missing := _SECRET_BYTES - len(self._offered):
            self._offered, data = self._offered + data[:missing], data[missing:]
            if len(self._offered) == _SECRET_BYTES and not hmac.compare_digest(
                self._offered, self._socket_server.secret
            ):
                return self.transport.abort()
        return super().data_received(data)

    def receive(self, message: Any) -> None:
        if not self._pulling:
            self._ungreeted.cancel()
            self._id, self._attempt = message
            self._pulling = asyncio.create_task(self._pull())
        elif not self._socket_server.push(self._id, self._attempt, next(self._pushes), message):
            self.transport.abort()

    async def _pull(self) -> None:
        try:
            for number in count():
                if (batch := await self._socket_server.pull(self._id, self._attempt, number)) is None:
                    return
                await self.send(batch)
        finally:
            self.transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        self._ungreeted.cancel()
        if self._pulling:
            self._pulling.cancel()


class SocketClient(_BatchProtocol):
    """An agent's or a caller's end."""

    def __init__(self, on_batch: Callable[[bytes], object]) -> None:
        self._on_batch = on_batch
        self._silence = 0
        self._ending: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()

    async def connect(self, address: SocketAddress) -> bool:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                await asyncio.get_running_loop().create_connection(lambda: self, address.host, address.port)
        except OSError:
            return False
        return True

    async def run(self, secret: bytes, id: str, attempt: int, outbox: Outbox) -> None:
        """Raises `Unreachable` when the socket breaks or falls silent, or else what `on_batch` raised."""
        if not self.transport.is_closing():
            self.transport.write(secret + msgpack.packb((id, attempt)))
        pushing = asyncio.create_task(self._push(outbox))
        try:
            while not (await asyncio.wait([self._ending], timeout=_TICK))[0]:
                self._silence += 1
                if self._silence > _SILENT_TICKS:
                    raise Unreachable
            raise self._ending.result()
        finally:
            pushing.cancel()
            self.transport.abort()

    async def _push(self, outbox: Outbox) -> None:
        while await outbox.ready.wait():
            await self.send(outbox.take()[0])

    def receive(self, message: Any) -> None:
        self._silence = 0
        try:
            if not self._ending.done():
                self._on_batch(message)
        except Exception as error:
            self._ending.set_result(error)

    def connection_lost(self, error: Exception | None) -> None:
        if not self._ending.done():
            self._ending.set_result(Unreachable())
