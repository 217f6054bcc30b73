"""Finding a thread's conversation, and what is new in the messages that a client sends back."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from ag_ui import core

from callboard.messages.errors import Conflict, InvalidInput
from callboard.messages.events import Event
from callboard.messages.waits import Approval
from callboard.requests import Place
from callboard.runtime.conversation import Conversation
from callboard.runtime.runtime import Runtime
from callboard.server import bookmarks
from callboard.server.agui.branches import abandon
from callboard.server.requester import SECRET_CHARACTERS, Requester
from callboard.server.retries import retries_of
from callboard.server.stored_events import Outlines, check_ended, outlines, stored_events, unprompted_after

_TURN_PREFIX = "agui_"
PROGRESS_SUFFIX = ":progress"
"""Ends the id of a message that is no part of the history."""


@dataclass(frozen=True)
class Thread:
    chat: Conversation
    outlines: Outlines
    interrupted: Sequence[Event]
    """The events of the turns that waited, asked for an approval or had no message. A run needs no others."""
    sent: Sequence[str]
    """For each of the user's messages in the request, the id of the turn that it began or will begin."""
    move: Place | None = None
    """Set if this run is to move the thread. Its `question` is the conversation that is left."""

    @classmethod
    async def find(cls, runtime: Runtime, requester: Requester, run: core.RunAgentInput) -> Self:
        """A client that has dropped turns, as when a message is edited, goes on in a fork."""
        if not requester.can_keep_apart(run.thread_id):
            raise InvalidInput(
                f"threadId must be a secret of at least {SECRET_CHARACTERS} characters, such as a UUID."
            )
        name = requester.digest("thread", run.thread_id)
        moved = await bookmarks.find(runtime, name)
        chat = requester.conversation(runtime, moved.conversation if moved else requester.new_id(name))
        if moved and moved.question and not await finish_move(runtime, requester, moved):
            chat = requester.conversation(runtime, moved.question)
        sent = [turn_of(requester, message) for message in run.messages if message.role == "user"]
        thread = await cls.read(chat, sent)
        if run.resume or not thread.turns:
            return thread
        fork = requester.conversation(runtime, requester.new_id(requester.digest("edit", chat.id, sent)))
        if last := thread._last_shared():
            if last in (sent[-1], next(reversed(thread.turns))):
                return thread
            later = unprompted_after(thread.outlines, last)
            last = [last, *(one.id for one in later if one.began and (one.is_retry or one.ending))][-1]
            check_ended(thread.outlines, last)
            with suppress(Conflict):  # An earlier attempt has made it.
                await chat.fork(fork.id, after=last)
        elif len(sent) > 1 and any(message.role == "assistant" for message in run.messages):
            # The edit is in history that was loaded, or just after it, so no turn is left to fork from.
            await fork.set_data({})  # This begins it, without which it can have no bookmark.
        else:
            return thread
        await bookmarks.mark(runtime, name, move := Place(fork.id, sent[-1], chat.id))
        return replace(await cls.read(fork, sent), move=move)

    @classmethod
    async def read(cls, chat: Conversation, sent: Sequence[str]) -> Self:
        turns = await outlines(chat)
        interrupted = (
            turn.id
            for turn in turns.values()
            if turn.waited or turn.asked_approval or turn.is_retry or turn.is_note
        )
        return cls(chat, turns, await stored_events(chat, interrupted), sent)

    @property
    def last_seq(self) -> int:
        return max((turn.last_seq for turn in self.outlines.values()), default=0)

    def missed(self, current: str) -> list[Event]:
        """The events that came with no run open: after a wait, in a retry, or in a turn that a note began."""
        own = self.outlines.get(current)
        ours = {current, own and own.joined, *(retry.id for retry in retries_of(self.outlines, current))}
        sent, turns, is_held = set(self.sent), set(), False
        for turn in self.outlines.values():
            is_held = turn.id in sent or (is_held and (turn.is_retry or turn.is_note))
            if is_held and (turn.is_retry or turn.is_note or (turn.waited and turn.id in sent)):
                turns.add(turn.id)
        return [
            event
            for event in self.interrupted
            if event.turn in turns
            and event.type not in ("done", "failed")
            and not (own and event.turn in ours and (event.seq or 0) > own.accepted_seq)
        ]

    def _last_shared(self) -> str | None:
        """The end of the first stretch of turns that the client still has. It may leave out the oldest."""
        sent, last = set(self.sent), None
        for turn in self.turns:
            if turn in sent:
                last = turn
            elif last:
                break
        return last

    @cached_property
    def turns(self) -> Outlines:
        """Those that came over AG-UI, in order. Staff may have added others from the console."""
        return {id: turn for id, turn in self.outlines.items() if id.startswith(_TURN_PREFIX)}

    @property
    def approvals(self) -> dict[str, Event]:
        return {event.approval.id: event for event in self.interrupted if event.approval}

    @property
    def undecided(self) -> list[Approval]:
        return [
            event.approval for event in self.approvals.values() if event.approval and event.type == "approval"
        ]


async def finish_move(runtime: Runtime, requester: Requester, move: Place) -> bool:
    """A thread has moved only once the fork has taken the new message. Then what it has left is ended."""
    if await bookmarks.find(runtime, finished := requester.digest("moved", move.conversation)):
        return True
    kept = await outlines(requester.conversation(runtime, move.conversation))
    if not kept.pop(move.turn, None):  # The branch that is left may have the same message.
        return False
    step: Place | None = move
    while step:  # A dropped turn's work may go on in a branch that was left long before.
        turns = await outlines(left := requester.conversation(runtime, step.question or ""))
        if dropped := {
            id
            for turn in turns.values()
            if turn.id.startswith(_TURN_PREFIX) and turn.id not in kept
            for id in (turn.joined or turn.id, *(retry.id for retry in retries_of(turns, turn.id)))
        }:
            await abandon(left, dropped, requester.name)
        step = await bookmarks.find(runtime, requester.digest("moved", left.id))
    await bookmarks.mark(runtime, finished, move)
    return True


def turn_of(requester: Requester, message: core.UserMessage) -> str:
    """From the content too, since a client may keep the id of a message that it edits."""
    return _TURN_PREFIX + requester.digest("turn", message.id, message.content)[:24]


def as_openai(messages: Sequence[core.Message]) -> list[dict[str, Any]]:
    """What the user and the agents in control said, in the form that history is loaded from."""
    return [
        {"role": message.role, "content": _content(message.content or "")}
        for message in messages
        if isinstance(message, core.UserMessage | core.AssistantMessage)
        and not message.subagent_run_id
        and not (message.role == "assistant" and message.id.endswith(PROGRESS_SUFFIX))
    ]


def _content(content: str | Sequence[core.ContentPart]) -> str | list[dict[str, Any]]:
    return content if isinstance(content, str) else [_part(part) for part in content]


def _part(part: core.ContentPart) -> dict[str, Any]:
    if isinstance(part, core.TextPart):
        return {"type": "input_text", "text": part.text}
    if not isinstance(part, core.ImagePart | core.DocumentPart):
        raise InvalidInput(f"A message may hold text, images and documents, but no {part.type}.")
    kind, source = "image" if isinstance(part, core.ImagePart) else "file", part.source
    if isinstance(source, core.FileSource):
        return {"type": f"input_{kind}", "file_id": source.value}
    url = f"data:{source.mime_type};base64,{source.value}" if source.type == "data" else source.value
    name = part.metadata.get("filename") if isinstance(part.metadata, dict) else None
    return {"type": f"input_{kind}", f"{kind}_url": url, "filename": name}
