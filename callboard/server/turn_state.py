"""Where a turn stands for a program that has called the team. A2A and MCP read it anew from the journal."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any, Literal, Self

import anyio

from callboard.messages import bounds, exact_json
from callboard.messages.errors import InvalidInput, NotFound, TurnFailed
from callboard.messages.events import Event, Reply
from callboard.messages.values import new_id
from callboard.messages.waits import Approval
from callboard.requests import Cancel, TurnOutline
from callboard.runtime.conversation import Conversation
from callboard.runtime.runtime import Runtime
from callboard.server.context import notice_for
from callboard.server.requester import SECRET_CHARACTERS, Requester
from callboard.server.stored_events import outlines, stored_events

Status = Literal["queued", "working", "waiting", "asking", "done", "cancelled", "failed"]
"""A turn is `asking` if the user can decide something, and `waiting` for anyone else."""


@dataclass(frozen=True)
class TurnState:
    chat: Conversation
    outline: TurnOutline
    events: tuple[Event, ...]
    """As they are stored, and not as a requester may see them."""
    question: Approval | None = None

    @classmethod
    async def read(cls, chat: Conversation, turn: str) -> Self:
        if not (outline := (await outlines(chat)).get(turn)):
            raise NotFound(f"Conversation {chat.id!r} has no turn {turn!r}.")
        events = await stored_events(chat, filter(None, (turn, outline.joined)))
        return await cls.of(chat, outline, events)

    @classmethod
    async def of(cls, chat: Conversation, outline: TurnOutline, events: tuple[Event, ...]) -> Self:
        state = cls(chat, outline, events)
        asked = {one.approval.id for one in events if one.approval and one.approval.approver == "user"}
        if not asked or state.ending:
            return state
        still_open = (one for one in (await chat.summary()).approvals if one.id in asked)
        return cls(chat, outline, events, next(still_open, None))

    @property
    def id(self) -> str:
        return self.outline.id

    @property
    def ending(self) -> Event | None:
        ends = (one for one in reversed(self.events) if one.type in ("done", "failed"))
        return next((one for one in ends if not (one.reply and one.reply.status == "waiting")), None)

    @property
    def reply(self) -> Reply | None:
        last = self.ending or (self.events[-1] if self.events else None)
        return last.reply if last else None

    @property
    def status(self) -> Status:
        if self.question:
            return "asking"
        if self.reply:
            return self.reply.status
        return "failed" if self.ending else "working" if self.outline.began else "queued"

    @property
    def last_seq(self) -> int:
        return (self.events[-1].seq if self.events else None) or self.outline.accepted_seq

    def remark(self, requester: Requester) -> str | None:
        """In place of an answer: the question, what is waited for, or what went wrong."""
        if asked := self.question:
            arguments = asked.exact_arguments or exact_json.dumps(asked.arguments)
            return " ".join(filter(None, [asked.reason, f"May I run {asked.tool} with {arguments}?"]))
        if self.ending and self.ending.error:
            return requester.view_problem(self.ending.error).message + self._doubts(requester)
        if self.status == "cancelled":
            return f"The turn was cancelled. Part of its work may be done.{self._doubts(requester)}"
        return notice_for(self.reply) if self.reply and self.status == "waiting" else None

    def _doubts(self, requester: Requester) -> str:
        """The calls are named only to those who may see them."""
        calls = [one for one in self.events if one.type == "tool_result" and one.outcome == "unknown"]
        if not calls:
            return ""
        names = [one.tool or "" for one in calls if requester.view(one)]
        hidden = [f"{len(calls) - len(names)} of the team's calls"] if len(names) < len(calls) else []
        return (
            f" The outcome of {', '.join([*dict.fromkeys(names), *hidden])} is unknown. "
            "It may have taken effect, so check before you ask again."
        )

    async def updates(
        self, requester: Requester, draining: asyncio.Event
    ) -> "AsyncGenerator[Event | TurnState]":
        """Its events from here on, as the requester may see them, and each new state until its end.

        A server that is `draining` waits for a turn that runs, but not for a person.
        """
        state = self
        async with aclosing(self.chat.events(self.last_seq, follow=True)) as events:
            while event := await (
                _unless(draining, anext(events, None))
                if state.status in ("waiting", "asking")
                else anext(events, None)
            ):
                if event.type in ("done", "failed", "input", "decision", "resolution"):
                    if (event.seq or 0) > state.last_seq:
                        yield (state := await TurnState.read(self.chat, self.id))
                        if state.ending:
                            return
                elif event.turn in (self.id, state.outline.joined) and (seen := requester.view(event)):
                    yield seen


async def _unless(stop: asyncio.Event, work: Awaitable[Event | None]) -> Event | None:
    working, stopping = asyncio.ensure_future(work), asyncio.create_task(stop.wait())
    try:
        await asyncio.wait([working, stopping], return_when=asyncio.FIRST_COMPLETED)
        return working.result() if working.done() else None
    finally:
        stopping.cancel()
        if working.cancel():
            with anyio.CancelScope(shield=True):  # Its generator cannot be closed while it runs.
                await asyncio.wait([working])


def output_of(reply: Reply) -> Any:
    """A typed answer as JSON data. The model's own words have every digit."""
    try:
        return None if reply.output is None else exact_json.loads(reply.text)
    except ValueError:
        return reply.output


async def at_rest(chat: Conversation, turn: str) -> TurnState:
    """Once it ends, or waits for a person."""
    with suppress(TurnFailed):
        await chat.wait(turn)
    return await TurnState.read(chat, turn)


async def cancel(chat: Conversation, turn: str, requester: Requester) -> None:
    only_messages = not requester.is_staff or None
    await chat.ask(Cancel(id=new_id("cancel"), turn=turn, only_messages=only_messages, by=requester.name))


async def named_conversation(runtime: Runtime, requester: Requester, id: str) -> Conversation:
    if id.startswith(bounds.UNLISTED):
        raise NotFound(f"There is no conversation {id!r}.")
    chat = requester.conversation(runtime, id)
    if requester.owner and not requester.was_given(id):
        await (
            chat.summary()
        )  # It must be theirs already, or they could take an id that the application needs.
    return chat


def new_conversation(runtime: Runtime, requester: Requester, message: str | None) -> Conversation:
    """A repeat of the message with this id leads to the same one."""
    if message and not requester.can_keep_apart(message):
        raise InvalidInput(
            f"Others may use the same token, so the id of a first message needs {SECRET_CHARACTERS} "
            "characters or more. Use a UUID."
        )
    return requester.conversation(runtime, requester.new_id(message and f"first message {message}"))


def progress_in(event: Event) -> str | None:
    """A line for someone who waits."""
    if event.type == "progress" or (event.type == "message" and event.is_progress):
        return event.text
    if event.type == "handoff":
        return f"{event.target} has taken over."
    if event.type == "assignment":
        return f"{event.target} has been given a task."
    return f"{event.agent} calls {event.tool}." if event.type == "tool_call" else None
