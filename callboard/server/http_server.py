"""Running the app under uvicorn, and stopping it without cutting a turn short."""

import asyncio
import signal
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import uvicorn

from callboard.cluster.interpreter import tune_interpreter
from callboard.messages.errors import CallboardError
from callboard.runtime.runtime import Runtime
from callboard.server.access import Access
from callboard.server.admission import check_listening
from callboard.server.app import create_app


def listen(host: str, port: int, access: Access) -> socket.socket:
    """Takes the port. Done before the team starts, so that a refusal comes at once."""
    check_listening(access, host)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise CallboardError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another with --host or --port."
        ) from None
    # Accepted sockets inherit this. Without it, each small frame waits for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    def __init__(
        self, runtime: Runtime, access: Access, drain: int = 30, suggestions: Sequence[str] = ()
    ) -> None:
        self._app = create_app(runtime, access, suggestions=suggestions)
        self._runtime = runtime
        self._drain = drain
        config = uvicorn.Config(
            self._app,
            lifespan="off",
            ws="none",
            log_level="warning",
            access_log=False,
            server_header=False,
            # Longer than clients and balancers keep a connection, so that it is they who close it.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=drain,
        )
        super().__init__(config)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own raises the signal again at the end, before the runtime could close."""
        yield

    def stop(self) -> None:
        """The first call drains. A second stops at once."""
        self.force_exit, self.should_exit = self.should_exit, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        deadline = asyncio.get_running_loop().time() + self._drain
        self._app.state.context.draining.set()
        await super().shutdown(sockets)
        # Turns whose clients have left. An attached server's go on without it.
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                while self._runtime.team and not self.force_exit and (await self._runtime.status()).running:
                    await asyncio.sleep(0.1)


async def serve(
    runtime: Runtime,
    listener: socket.socket,
    access: Access,
    drain: int,
    on_ready: Callable[[str], object],
    suggestions: Sequence[str] = (),
) -> None:
    """Opens the runtime and serves it until SIGTERM or SIGINT, in a process that does nothing else."""
    async with runtime:
        server, loop = Server(runtime, access, drain, suggestions), asyncio.get_running_loop()
        # Only now, because Ray sets a handler of its own as it starts.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(server.stop))
        tune_interpreter()
        on_ready(url_of(listener))
        await server.serve([listener])
