"""One emulator's settings, player and records, and the checks that come before any API's own."""

import asyncio
import inspect
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass, field

from aiohttp import web

from callboard.testing.answers import Answer, as_answer
from callboard.testing.faults import BadEnding, Fault, HttpError
from callboard.testing.request import Refusal, Request
from callboard.testing.vendors import VendorProfile
from callboard.testing.wire.errors import Refused, error_object, refused
from callboard.testing.wire.store import HistoryStore

Play = Callable[[Request], object]


class Player:
    def __init__(self) -> None:
        self.play: Play | None = None
        self.errors: list[BaseException] = []

    async def reply(self, request: Request) -> Answer | Fault:
        try:
            play = self.play
            if play is None:
                raise RuntimeError("The emulator has no play function: pass one, or set `emulator.play`.")
            reply = play(request) if inspect.iscoroutinefunction(play) else await self._aside(play, request)
            if inspect.isawaitable(reply):
                reply = await reply
            return reply if isinstance(reply, HttpError | BadEnding) else as_answer(reply)
        except (asyncio.CancelledError, GeneratorExit):
            raise
        except BaseException as error:  # `pytest.fail` raises something that is not an Exception.
            return self.blame(error)

    def blame(self, error: BaseException) -> HttpError:
        """Keep the error for the test, and give the client one that it will not retry."""
        self.errors.append(error)
        message = f"The emulator's play function raised {type(error).__name__}: {error}"
        return HttpError(400, message, "play_function_failed")

    async def _aside(self, play: Play, request: Request) -> object:
        # Not a pool: any number of plays may wait on each other, and one that never returns must not
        # keep the process alive.
        outcome: Future[object] = Future()
        outcome.set_running_or_notify_cancel()

        def run() -> None:
            try:
                outcome.set_result(play(request))
            except BaseException as error:
                # Blamed here, since nobody awaits the outcome once the client has left.
                outcome.set_result(self.blame(error))

        threading.Thread(target=run, name="callboard-emulator-play", daemon=True).start()
        return await asyncio.wrap_future(outcome)


@dataclass
class Service:
    vendor: VendorProfile
    reasoning: bool | None
    api_key: str | None
    models: Collection[str] | None
    context_window: int | None
    player: Player = field(default_factory=Player)
    store: HistoryStore = field(default_factory=HistoryStore)
    requests: list[Request] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    stopping: bool = False

    def record(self, refusal: Refused, request: Request | None = None) -> None:
        self.refusals.append(
            Refusal(refusal.rule, refusal.error.status, error_object(refusal.error), request)
        )

    def admit(self, http: web.Request) -> None:
        """Check the address and the key."""
        dated = self.vendor.deployments and not http.path.startswith(f"{self.vendor.prefix}/")
        if dated and "api-version" not in http.query:
            raise refused("missing_api_version", "Resource not found", code="404", status=404)
        # At Azure's dated addresses a bearer token is an Entra token, never a key.
        keys = [] if dated else [http.headers.get("Authorization", "").removeprefix("Bearer ")]
        if self.vendor.deployments:
            keys.append(http.headers.get("api-key", ""))
        if http.path.endswith("/messages"):
            keys.append(http.headers.get("x-api-key", ""))
        if self.api_key is not None and self.api_key not in keys:
            raise refused("wrong_api_key", "Incorrect API key provided.", code="invalid_api_key", status=401)

    def check_model(self, name: str) -> None:
        if self.models is None or name in self.models:
            return
        if self.vendor.deployments:
            message = "The API deployment for this resource does not exist."
            raise refused("unknown_model", message, code="DeploymentNotFound", status=404)
        message = f"The model `{name}` does not exist or you do not have access to it."
        raise refused("unknown_model", message, code="model_not_found", status=404)
