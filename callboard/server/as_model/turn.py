"""A turn's events as the text of one answer."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from starlette.requests import Request

from callboard.messages.errors import CallboardError
from callboard.messages.events import Event, Reply
from callboard.messages.waits import Pending
from callboard.requests import Place
from callboard.server.as_model.attempts import Attempts
from callboard.server.as_model.recognition import Recognition
from callboard.server.client_messages import BETWEEN_MESSAGES
from callboard.server.client_tools import calls_for_client
from callboard.server.context import notice_for
from callboard.server.errors import HttpRefusal, refusal_of
from callboard.server.requester import Requester
from callboard.server.sse import until_disconnect

TURN_PREFIX = "turn_"


@dataclass
class Turn:
    requester: Requester
    place: Place
    events: AsyncGenerator[Event]
    first: Event | None = None
    recognition: Recognition | None = None
    """Set if the client can come back with this turn in its history."""
    attempts: Attempts | None = None
    """Set if this turn is recorded among them."""
    results: set[str] = field(default_factory=set)
    """The pending calls that this request has answered. What was said before, the client has already."""
    said: list[str] = field(default_factory=list)
    reply: Reply | None = None

    @property
    def text(self) -> str:
        return BETWEEN_MESSAGES.join(self.said)

    @property
    def calls(self) -> list[Pending]:
        """For the client to answer."""
        return calls_for_client(self.reply) if self.reply else []

    @property
    def headers(self) -> dict[str, str]:
        return {"x-callboard-conversation": self.place.conversation}

    def details(self) -> dict[str, Any]:
        """What the OpenAI shapes have no field for."""
        assert self.reply
        reply = self.requester.view_of(self.reply)
        return {
            "conversation": self.place.conversation,
            **reply.model_dump(mode="json", include={"status", "agent", "approvals", "pending"}),
        }

    async def finish(self, request: Request) -> None:
        """Waits for the whole answer. A client that hangs up first is noted, as it is in a stream."""
        reading = asyncio.create_task(self._read_to_the_end())
        leaving = asyncio.create_task(until_disconnect(request.receive))
        try:
            await asyncio.wait([reading, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            reading.cancel()
            await asyncio.wait([reading])
        if reading.cancelled():
            raise HttpRefusal(499, "ClientClosedRequest", "The client hung up. The turn goes on.")
        reading.result()

    async def _read_to_the_end(self) -> None:
        try:
            async for _ in self.deltas(streamed=False):
                pass
        except (CallboardError, HttpRefusal) as error:
            raise replace(refusal_of(error, self.requester), headers=self.headers) from error

    async def deltas(self, *, streamed: bool = True) -> AsyncGenerator[str]:
        """The text of the agents in control. Afterwards, `text` and `reply` are set."""
        drafting, is_withdrawn, unseen, earlier = False, False, set(self.results), list[str]()
        async with self._noting_the_end():
            async with aclosing(self.events):
                async for event in self._all_events():
                    if event.type == "resolution" and event.pending and event.pending.id in unseen:
                        unseen.remove(event.pending.id)
                        earlier, self.said = [*earlier, *self.said], []
                    if event.assignment or event.is_progress:
                        continue
                    # A failure withdraws text too, so only what follows tells that the turn goes on.
                    if is_withdrawn and _goes_on(event):
                        raise HttpRefusal(
                            502, "TextWithdrawn", "The team withdrew text that was already sent."
                        )
                    if event.type == "text" and event.delta and not unseen:  # Reasoning has deltas too.
                        yield event.delta if drafting or not self.said else BETWEEN_MESSAGES + event.delta
                        drafting = True
                    elif event.type == "text_reset" and drafting and streamed:
                        is_withdrawn = True
                    elif event.type == "message" and event.text:
                        self.said.append(event.text)
                        drafting = False
                    elif event.reply:
                        self.reply = event.reply
            assert self.reply
            if self.reply.status == "cancelled":
                raise HttpRefusal(409, "Cancelled", "The turn was cancelled.")
            if is_waiting := self.reply.status == "waiting" and not self.calls:
                notice = notice_for(self.reply)
                yield BETWEEN_MESSAGES + notice if self.said else notice
                self.said.append(notice)
            await self._mark(BETWEEN_MESSAGES.join([*earlier, *self.said]), is_waiting)

    async def _mark(self, whole: str, is_waiting: bool) -> None:
        if self.recognition:
            await self.recognition.mark(self.place, whole, waiting=is_waiting)
            if self.calls and not whole:  # The client may write again with no answer in its history.
                await self.recognition.mark_unanswered(self.place)

    async def _all_events(self) -> AsyncIterator[Event]:
        if self.first:
            yield self.first
        async for event in self.events:
            yield event

    @asynccontextmanager
    async def _noting_the_end(self) -> AsyncIterator[None]:
        try:
            yield
            if self.attempts:
                await self.attempts.end(self.place, "over")
        except BaseException:
            if self.attempts:
                await self.attempts.end(self.place, "unanswered")
            if self.recognition:
                await self.recognition.mark_unanswered(self.place)
            raise


def _goes_on(event: Event) -> bool:
    return event.type in ("text", "message", "tool_call") or bool(
        event.reply and event.reply.status != "cancelled"
    )
