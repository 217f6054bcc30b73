"""One request as one turn: finding the conversation that it continues, and giving the turn's text."""

import os
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from itertools import dropwhile, takewhile
from typing import Any

from callboard.messages.errors import CallboardError, Conflict, NotFound
from callboard.messages.events import Event, Reply
from callboard.runtime import inputs
from callboard.runtime.bookmarks import Place
from callboard.runtime.conversation import Conversation
from callboard.runtime.runtime import Runtime
from callboard.server.as_model.recognition import Recognition
from callboard.server.client_messages import BETWEEN_MESSAGES, ClientMessages
from callboard.server.context import WAITING_NOTICE
from callboard.server.errors import HttpRefusal, refusal_of
from callboard.server.requester import Requester
from callboard.server.stored_events import check_ended, courses, stored_events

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
        async with aclosing(self.events):
            async for event in self.events:
                if event.assignment:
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


async def begin_with_history(
    runtime: Runtime, requester: Requester, prompt: ClientMessages, scope: str
) -> Turn:
    """Goes on where this history was answered before, or else in a new conversation that starts with it."""
    # Text can be guessed. A client is only recognised by it together with a secret of its own.
    recognition = Recognition(runtime, requester, prompt, scope) if requester.can_keep_apart(scope) else None
    turn = None
    if recognition and (at := await recognition.find()):
        with suppress(NotFound):
            turn = await begin_after(runtime, requester, prompt, at)
    if not turn:
        chat = runtime.conversation(requester.new_id())
        if prompt.earlier:
            # A message that will be refused must not leave its history in the store.
            inputs.message(prompt.text, attachments=prompt.attachments)
            await chat.load(prompt.earlier)
        turn = await _begin(requester, chat, prompt, None)
    turn.recognition = recognition
    return turn


async def begin_after(runtime: Runtime, requester: Requester, prompt: ClientMessages, at: Place) -> Turn:
    """Goes on from a turn: in its conversation if it gave the newest answer, and otherwise in a fork."""
    chat = runtime.conversation(at.conversation)
    with suppress(Conflict):
        return await _begin(requester, chat, prompt, at.turn)
    turns, last = courses(await stored_events(chat)), at.turn
    # A client cannot name a turn that gave it no answer, and the model must know what its tools did.
    if unanswered := _unanswered_after(turns, at.turn):
        with suppress(Conflict):
            return await _begin(requester, chat, prompt, unanswered[-1])
        last = next((turn for turn in reversed(unanswered) if "began" in turns[turn]), last)
    check_ended(turns, last)
    return await _begin(requester, await chat.fork(requester.new_id(), after=last), prompt, None)


def _unanswered_after(turns: dict[str, set[str]], turn: str) -> list[str]:
    """Those straight after it that failed or were cancelled. The notice that one waits is an answer."""
    later = list(dropwhile(lambda one: one != turn, turns))[1:]
    return list(takewhile(lambda one: turns[one] - {"began"} in ({"failed"}, {"cancelled"}), later))


async def _begin(requester: Requester, chat: Conversation, prompt: ClientMessages, after: str | None) -> Turn:
    id = TURN_PREFIX + os.urandom(8).hex()
    events = chat.stream(prompt.text, id=id, after=after, attachments=prompt.attachments)
    # With the first event in hand, a refusal has had its chance to be an HTTP status.
    return Turn(requester, Place(chat.id, id), events, await anext(events))
