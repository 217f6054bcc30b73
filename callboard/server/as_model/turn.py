"""A turn's events as the text of one answer."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from callboard.messages.errors import CallboardError
from callboard.messages.events import Event, Reply
from callboard.messages.requests import Place
from callboard.server.as_model.recognition import Recognition
from callboard.server.client_messages import BETWEEN_MESSAGES
from callboard.server.context import WAITING_NOTICE
from callboard.server.errors import HttpRefusal, refusal_of
from callboard.server.requester import Requester

TURN_PREFIX = "turn_"


@dataclass
class Turn:
    requester: Requester
    place: Place
    events: AsyncGenerator[Event]
    first: Event | None = None
    recognition: Recognition | None = None
    """Set if the client can come back with this turn in its history."""
    said: list[str] = field(default_factory=list)
    reply: Reply | None = None

    @property
    def text(self) -> str:
        return BETWEEN_MESSAGES.join(self.said)

    @property
    def headers(self) -> dict[str, str]:
        return {"x-callboard-conversation": self.place.conversation}

    def details(self) -> dict[str, Any]:
        """What the OpenAI shapes have no field for."""
        assert self.reply
        reply = self.requester.view_of(self.reply)
        return {
            "conversation": self.place.conversation,
            **reply.model_dump(mode="json", include={"status", "agent", "approvals"}),
        }

    async def finish(self) -> None:
        try:
            async for _ in self.deltas(streamed=False):
                pass
        except (CallboardError, HttpRefusal) as error:
            raise replace(refusal_of(error, self.requester), headers=self.headers) from error

    async def deltas(self, *, streamed: bool = True) -> AsyncGenerator[str]:
        """The text of the agents in control. Afterwards, `text` and `reply` are set."""
        drafting = False
        self.reply = self.first.reply if self.first else None
        async with self._noting_a_failure(), aclosing(self.events):
            async for event in self.events:
                if event.assignment or event.is_progress:
                    continue
                if event.delta:
                    yield event.delta if drafting or not self.said else BETWEEN_MESSAGES + event.delta
                    drafting = True
                elif event.type == "text_reset" and drafting and streamed:
                    raise HttpRefusal(502, "TextWithdrawn", "The team withdrew text that was already sent.")
                elif event.type == "message" and event.text:
                    self.said.append(event.text)
                    drafting = False
                elif event.reply:
                    self.reply = event.reply
            assert self.reply
            if self.reply.status == "cancelled":
                raise HttpRefusal(409, "Cancelled", "The turn was cancelled.")
        if self.reply.status == "waiting":
            yield BETWEEN_MESSAGES + WAITING_NOTICE if self.said else WAITING_NOTICE
            self.said.append(WAITING_NOTICE)
        if self.recognition:
            await self.recognition.mark(self.place, self.text, waiting=self.reply.status == "waiting")

    @asynccontextmanager
    async def _noting_a_failure(self) -> AsyncIterator[None]:
        try:
            yield
        except BaseException:
            if self.recognition:
                await self.recognition.mark_unanswered(self.place)
            raise
