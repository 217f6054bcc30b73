"""Finding the conversation that a request continues, and the turn that it began if it has come before.

A request has a name, which is a hash of its content and its `Idempotency-Key`. The ids of its turn and of
any conversation that it makes come from that name, so every server finds them again in the store. A new
conversation without a key has a random id, which is found again through the request's `Attempts`.
"""

import os
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from itertools import count, dropwhile
from typing import Self

from starlette.requests import Request

from callboard.messages.bounds import NO_TOOLS
from callboard.messages.errors import Conflict, ConversationClosed, InvalidInput, NotFound
from callboard.messages.events import Event
from callboard.requests import Place, TurnOutline
from callboard.runtime import inputs
from callboard.runtime.conversation import Conversation
from callboard.runtime.runtime import Runtime
from callboard.server.as_model.attempts import Attempts
from callboard.server.as_model.missed import noting_a_cut, was_cut_off, with_missed
from callboard.server.as_model.recognition import Recognition
from callboard.server.as_model.turn import TURN_PREFIX, Turn
from callboard.server.client_messages import ClientMessages
from callboard.server.client_tools import ClientTools, stream_with
from callboard.server.context import context_of, requester_of
from callboard.server.errors import HttpRefusal
from callboard.server.requester import Requester
from callboard.server.retries import retries_of, with_retries
from callboard.server.stored_events import Outlines, check_ended, outlines

_FORKS_SEARCHED = 100


@dataclass(frozen=True)
class TurnRequest:
    runtime: Runtime
    requester: Requester
    prompt: ClientMessages
    scope: str
    name: str
    has_key: bool
    attempts: Attempts
    tools: ClientTools | None = None

    @classmethod
    async def read(
        cls,
        request: Request,
        prompt: ClientMessages,
        scope: str,
        tools: ClientTools | None,
        previous: str | None = None,
        *,
        is_streamed: bool,
    ) -> Self:
        requester, key = requester_of(request), request.headers.get("idempotency-key", "")
        # Others with the same token could guess a short key, and would then be given the conversation.
        key = key if requester.can_keep_apart(key) or requester.can_keep_apart(scope) else ""
        name = requester.digest("request", key, previous, prompt.question_digest(requester, scope))
        attempts = await Attempts.read(request, is_streamed=is_streamed)
        return cls(context_of(request).runtime, requester, prompt, scope, name, bool(key), attempts, tools)

    async def begin(self, *, with_tools: bool) -> Turn:
        if with_tools and not _is_open_webui_task(self.prompt):
            return await self._begin_with_history()
        if (chart := self.runtime.chart).first not in chart.with_model:
            kind = chart.agents[0].kind
            raise InvalidInput(f"This team begins with a {kind}, which cannot answer without its tools.")
        place = Place(self.requester.new_id(), self._new_turn_id())
        events = self._answer_without_tools(place)
        return Turn(self.requester, place, events, await anext(events))

    async def _answer_without_tools(self, place: Place) -> AsyncGenerator[Event]:
        """Nothing is kept, since such a prompt quotes a conversation and would outlive its deletion."""
        chat, prompt = self.requester.conversation(self.runtime, place.conversation), self.prompt
        events = chat.stream(
            prompt.text,
            id=place.turn,
            attachments=prompt.attachments,
            data={**(self.requester.data or {}), NO_TOOLS: True},
        )
        try:
            await chat.load(prompt.earlier)
            async with aclosing(events):
                async for event in events:
                    yield event
        finally:
            await chat.delete()

    async def _begin_with_history(self) -> Turn:
        """Goes on where this history was answered before, or else in a new conversation that holds it."""
        # Text can be guessed. A client is only recognised by it together with a secret of its own.
        recognition = at = None
        if self.requester.can_keep_apart(self.scope):
            recognition = Recognition(self.runtime, self.requester, self.prompt, self.scope)
            at = await recognition.find(self.name if self.has_key else None)
        turn = await (self._begin_with_key(at) if self.has_key else self._begin_without_key(at))
        return replace(turn, recognition=recognition)

    async def _begin_with_key(self, at: Place | None) -> Turn:
        chat = self.requester.conversation(self.runtime, self.requester.new_id(self.name))
        # The history may have become known only after this request's first attempt.
        if at and not await outlines(chat):
            with suppress(NotFound):
                return await self.begin_after(at)
        await self._load_history(chat)
        return await self._send(chat)

    async def _begin_without_key(self, at: Place | None) -> Turn:
        async with self.attempts.lock:
            if not (place := await self._first_attempt(at)):
                if at and (turn := await self._attempt_after(at)):
                    return turn
                place = await self._attempt_anew()
        try:
            turn = await self._send(
                self.requester.conversation(self.runtime, place.conversation), id=place.turn
            )
        except BaseException:
            await self.attempts.end(place, "unanswered")
            raise
        return replace(turn, attempts=self.attempts)

    async def _first_attempt(self, at: Place | None) -> Place | None:
        """Asked even where the history is known, since it may lead elsewhere than it did at first."""
        try:
            return await self.attempts.find(is_kept_apart=self.requester.can_keep_apart(self.scope))
        except HttpRefusal:
            if at and await self._has_begun_after(at):
                return None
            raise

    async def _has_begun_after(self, at: Place) -> bool:
        turns = await outlines(self.requester.conversation(self.runtime, at.conversation))
        return any(turn.startswith(self._turn_prefix) for turn in turns)

    async def _attempt_after(self, at: Place) -> Turn | None:
        try:
            turn = await self.begin_after(at)
        except NotFound:
            return None
        if self.attempts.retries is None:  # Its next request is judged by the conversation alone.
            return turn
        await self.attempts.add(turn.place)
        return replace(turn, attempts=self.attempts)

    async def _attempt_anew(self) -> Place:
        """Recorded before the message is sent, so that no crash leaves a turn that a retry cannot find."""
        chat = self.requester.conversation(self.runtime, self.requester.new_id())
        await self._load_history(chat)
        await chat.set_data(self.requester.data or {})  # This begins a conversation that has no history.
        await self.attempts.add(place := Place(chat.id, self._new_turn_id()))
        return place

    async def _load_history(self, chat: Conversation) -> None:
        # A message that will be refused must leave nothing in the store.
        declared = self.tools.declared if self.tools else ()
        inputs.message(self.prompt.text, attachments=self.prompt.attachments, client_tools=declared)
        if self.prompt.earlier:
            with suppress(Conflict, ConversationClosed):  # An earlier attempt has loaded it.
                await chat.load(self.prompt.earlier)

    async def begin_after(self, at: Place) -> Turn:
        """Goes on from a turn: in its conversation if it gave the newest answer, and otherwise in a fork."""
        chat, forks = self.requester.conversation(self.runtime, at.conversation), count()
        while True:
            with suppress(Conflict):
                return await self._send(chat, after=at.turn)
            turns = await outlines(chat)
            if begun := next(
                (one for one in reversed(turns.values()) if self._answers_this(turns, one)), None
            ):
                return await self._send(chat, id=begun.id)
            fork = self._fork(at, next(forks))
            if not await outlines(fork) and (turn := await self._go_on(chat, turns, at.turn, fork)):
                return turn
            chat = fork  # An earlier attempt made it.

    async def _go_on(self, chat: Conversation, turns: Outlines, last: str, fork: Conversation) -> Turn | None:
        # A client cannot name a turn that gave it no answer, and the model must know what its tools did.
        if unanswered := await self._unanswered_after(turns, last):
            with suppress(Conflict):
                return await self._send(chat, after=unanswered[-1].id)
            last = next((turn.id for turn in reversed(unanswered) if _can_fork_after(turn)), last)
        check_ended(turns, last)
        try:
            await chat.fork(fork.id, after=last)
        except Conflict:
            return None
        return await self._send(fork)

    async def _unanswered_after(self, turns: Outlines, last: str) -> list[TurnOutline]:
        unanswered = []
        for turn in list(dropwhile(lambda turn: turn.id != last, turns.values()))[1:]:
            # The notice that a turn waits is an answer.
            has_failed = turn.ending in ("failed", "cancelled") and not turn.waited
            if not (
                has_failed
                or turn.is_retry
                or turn.is_note
                or turn.waits_for_client
                or (_has_effects(turn) and await was_cut_off(self.runtime, turn.id))
            ):
                break
            unanswered.append(turn)
        return unanswered

    def _answers_this(self, turns: Outlines, turn: TurnOutline) -> bool:
        """Without a key, a retry looks like a request for another answer. That must not run tools again."""
        return turn.id.startswith(self._turn_prefix) and (
            _has_effects(turn)
            or (turn.called_tools and bool(self.attempts.retries))
            or any(retry.ending in (None, "done") for retry in retries_of(turns, turn.id))
        )

    def _fork(self, at: Place, number: int) -> Conversation:
        name = f"{self.name} {at.conversation} {number}" if number < _FORKS_SEARCHED else None
        return self.requester.conversation(self.runtime, self.requester.new_id(name))

    @property
    def _turn_prefix(self) -> str:
        return TURN_PREFIX + self.name[:8]

    def _new_turn_id(self) -> str:
        return self._turn_prefix + (self.name[8:16] if self.has_key else os.urandom(4).hex())

    async def _send(self, chat: Conversation, *, id: str | None = None, after: str | None = None) -> Turn:
        """Sending a known id again starts nothing, and gives that turn's events from its start."""
        place = Place(chat.id, id or self._new_turn_id())
        text, attachments = self.prompt.text, self.prompt.attachments
        events = stream_with(
            self.tools,
            chat,
            text,
            id=place.turn,
            after=after,
            attachments=attachments,
            data=self.requester.data,
        )
        events = with_missed(self.runtime, self.requester, place, with_retries(chat, events))
        events = noting_a_cut(self.runtime, place, events)
        # With the first event in hand, a refusal has had its chance to be an HTTP status.
        return Turn(self.requester, place, events, await anext(events))


def _can_fork_after(turn: TurnOutline) -> bool:
    return turn.began and (turn.ending is not None or not turn.is_note)


def _has_effects(turn: TurnOutline) -> bool:
    """Whether it succeeded with the help of tools, or still may."""
    return not turn.ending or (turn.ending == "done" and turn.called_tools)


def _is_open_webui_task(prompt: ClientMessages) -> bool:
    """Its default prompts for a title, tags, follow-ups and the like, which quote the user's requests."""
    return not prompt.history and prompt.text.startswith("### Task:") and "<chat_history>" in prompt.text
