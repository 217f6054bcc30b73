"""Runs the play function so that neither its blocking nor its exceptions harm the server."""

import asyncio
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future

from callboard.testing.answers import Answer, as_answer
from callboard.testing.faults import BadEnding, Fault, HttpError
from callboard.testing.request import Request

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
