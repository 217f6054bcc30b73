"""Messages whose task has no id in the journal yet. They outlive their job, so no task is left unknown."""

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from callboard.actors.a2a.client import A2AClient, TaskView
from callboard.messages.errors import TurnFailed

log = logging.getLogger("callboard")

CLAIM_SECONDS = 90.0
"""For so long the session's next job, be it a retry or a clean-up, can take such a message over."""


class OpenSends:
    def __init__(self, client: A2AClient) -> None:
        self._client = client
        self._sends: dict[str, asyncio.Task[TaskView]] = {}
        self._waits: dict[str, asyncio.Task[None]] = {}

    def begin(self, message: str, send: Coroutine[Any, Any, TaskView]) -> None:
        self._sends[message] = task = asyncio.create_task(send)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())

    async def outcome(self, message: str) -> TaskView | None:
        """None if this replica did not send it. Call `settle` or `leave` afterwards."""
        if wait := self._waits.pop(message, None):
            wait.cancel()
        if not (send := self._sends.get(message)):
            return None
        await asyncio.wait([send])  # From Python 3.14, `shield` logs a failure that the next job will take.
        return send.result()

    def settle(self, message: str) -> None:
        self._sends.pop(message, None)

    def leave(self, message: str, *, may_be_journaled: bool) -> None:
        if message in self._sends:
            self._waits[message] = asyncio.create_task(self._give_up(message, may_be_journaled))

    async def _give_up(self, message: str, may_be_journaled: bool) -> None:
        await asyncio.sleep(CLAIM_SECONDS)
        send = self._sends.pop(message)
        try:
            if send.cancel() or send.exception() or may_be_journaled:
                return
            if task := send.result().id:
                with suppress(TimeoutError):
                    async with asyncio.timeout(CLAIM_SECONDS):
                        await self._client.cancel(task)
        except TurnFailed as failure:
            log.warning("%s", failure)
        finally:
            self._waits.pop(message, None)

    def close(self) -> None:
        for task in (*self._sends.values(), *self._waits.values()):
            task.cancel()
