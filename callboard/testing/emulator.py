"""The emulator's life: a server on loopback, on a thread and an event loop of its own."""

import asyncio
import socket
import threading
from collections.abc import Collection
from concurrent.futures import Future
from types import TracebackType
from typing import Any, Self

from aiohttp import web

from callboard.team.model import Model
from callboard.team.names import suggestion
from callboard.testing.request import Refusal, Request
from callboard.testing.vendors import VENDORS
from callboard.testing.wire.routes import application
from callboard.testing.wire.service import Play, Service


class Emulator:
    """Serves the Responses, Conversations, Chat Completions and Messages APIs, with `play` as the model.

    Args:
        play: Takes a `Request` and gives the reply. May be async, and may block.
        reasoning: True starts every response with reasoning. False is a model that cannot reason, and
            refuses reasoning items. By default there is reasoning where an `Answer` has some.
        api_key: The only key accepted. By default any key will do, or none.
        models: The only model names known.
        context_window: In tokens, of about four characters each.
        vendor: Whose server to imitate.
    """

    def __init__(
        self,
        play: Play | None = None,
        *,
        reasoning: bool | None = None,
        api_key: str | None = None,
        models: Collection[str] | None = None,
        context_window: int | None = None,
        vendor: str = "openai",
    ) -> None:
        if vendor not in VENDORS:
            raise ValueError(f"The emulator knows no vendor {vendor!r}. {suggestion(vendor, VENDORS)}")
        known = [models] if isinstance(models, str) else models
        self._service = Service(VENDORS[vendor], reasoning, api_key, known, context_window)
        self._service.player.play = play
        self._port = 0
        self._thread: threading.Thread | None = None
        self._stopping: Future[None] = Future()

    @property
    def play(self) -> Play | None:
        return self._service.player.play

    @play.setter
    def play(self, play: Play | None) -> None:
        self._service.player.play = play

    @property
    def requests(self) -> list[Request]:
        """Every request for a model's response, in order of arrival, refused or not."""
        return self._service.requests

    @property
    def refusals(self) -> list[Refusal]:
        """What was refused for breaking a rule. Injected faults are not among these."""
        return self._service.refusals

    @property
    def errors(self) -> list[BaseException]:
        """What the play function raised. `stop` raises the first, unless the list has been cleared."""
        return self._service.player.errors

    @property
    def origin(self) -> str:
        """Scheme, host and port, without a path."""
        if not self._port:
            raise RuntimeError("The emulator has no address yet: use it in a `with` block, or call start().")
        return f"http://127.0.0.1:{self._port}"

    @property
    def base_url(self) -> str:
        return self.origin + self._service.vendor.prefix

    def model(self, name: str = "emulated", **options: Any) -> Model:
        """A `Model` that points here. It uses Chat Completions if the vendor lacks the Responses API."""
        api = "responses" if self._service.vendor.responses else "chat"
        return Model(name, **{"base_url": self.base_url, "api": api, **options})

    def forget(self) -> None:
        """Expire every stored response and conversation."""
        self._service.store.forget()

    def expire_containers(self) -> None:
        """Expire the code interpreter's containers, so that replaying its calls so far is refused."""
        self._service.store.expire_containers()

    def start(self) -> Self:
        """Listen on a free port, or on the same one as before if this emulator has been stopped."""
        if self._thread is not None:
            raise RuntimeError("The emulator is already running.")
        listener = socket.create_server(("127.0.0.1", self._port))
        self._port = listener.getsockname()[1]
        ready: Future[None] = Future()
        self._stopping = Future()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._serve(listener, ready)), name="callboard-emulator", daemon=True
        )
        self._thread.start()
        ready.result()
        return self

    def stop(self) -> None:
        """Close every connection, and raise what the play function raised."""
        self._halt()
        if self.errors:
            first = self.errors[0]
            self.errors.clear()
            raise first

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._halt()
        else:
            self.stop()

    def _halt(self) -> None:
        if self._thread is not None:
            self._stopping.set_result(None)
            self._thread.join()
            self._thread = None

    async def _serve(self, listener: socket.socket, ready: Future[None]) -> None:
        self._service.stopping = False
        try:
            # Cancelling a handler is how aiohttp tells it that its client has left.
            runner = web.AppRunner(
                application(self._service), handler_cancellation=True, access_log=None, shutdown_timeout=0.01
            )
            await runner.setup()
            await web.SockSite(runner, listener, backlog=4096).start()
        except Exception as error:
            listener.close()
            ready.set_exception(error)
            return
        ready.set_result(None)
        await asyncio.wrap_future(self._stopping)
        self._service.stopping = True
        await runner.cleanup()
