"""A conversation, as its caller holds it: only an id. Everything else is in the journal."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping
from contextlib import aclosing
from datetime import timedelta
from functools import partial
from typing import Any, Literal, TypedDict, Unpack, overload

from callboard.messages import bounds, large_texts
from callboard.messages import requests as q
from callboard.messages.errors import InvalidInput, NotFound
from callboard.messages.events import Assignment, Delivery, Event, Reply, Summary
from callboard.messages.files.files import Files
from callboard.messages.model_calls import RecordedCall
from callboard.messages.ownership import UNCONFINED, Ownership
from callboard.messages.schedules import Timer, When
from callboard.messages.transcript import Attachment, Entry
from callboard.messages.typed.data_values import as_plain_json
from callboard.messages.values import new_id
from callboard.runtime import inputs
from callboard.runtime.asking import Asker
from callboard.runtime.files import export_files, files_of
from callboard.runtime.reading.drafts import Drafts
from callboard.runtime.reading.views import View, viewer_for, with_typed_output
from callboard.team.agent import as_model
from callboard.team.chart import Chart
from callboard.team.model import Model
from callboard.team.team import Team, role_of
from callboard.telemetry.switch import current_traceparent

_MANY_EVENTS = 500


class Sending(TypedDict, total=False):
    id: str | None
    """Names the turn. The same message under it gives that turn's reply, and another raises `Conflict`."""
    when_busy: q.WhenBusy
    after: str | None
    """The id of the turn that must be the newest. If it is not, nothing is sent and `Conflict` is raised."""
    attachments: Iterable[inputs.Attachable]
    data: Mapping[str, Any] | None
    """Merged into the conversation's data when the turn begins."""
    client_tools: Iterable[Mapping[str, Any]]
    """For this turn: each has a `name`, a `description` and `parameters`. Their calls become pending."""


class Resolving(TypedDict, total=False):
    error: str | None
    """In place of a result."""
    handoff: str | None
    """Gives control to one of the member's `handoffs`."""
    by: str | None
    seen: str | None
    """For a person: the id of the newest entry that they have read. `Conflict` if another has come since."""


class Conversation:
    def __init__(
        self, id: str, caller: Asker, chart: Chart, team: Team | None, whose: Ownership = UNCONFINED
    ) -> None:
        self.id = bounds.check_id("conversation", id)
        self._caller = caller
        self._chart = chart
        self._team = team
        self._whose = whose

    def __repr__(self) -> str:
        return f"Conversation({self.id!r})"

    @property
    def files(self) -> Files:
        """The default workspace of the member in control. It can be used before the first message."""
        return self.workspace()

    def workspace(self, name: str | None = None, *, holder: str | None = None) -> Files:
        """As the member in control has it, or else a `holder`'s own files, even if it has left the team.

        The empty name stands for the files with which the conversation began.
        """
        if holder not in (None, ""):
            bounds.check_name("A holder", holder)
        return files_of(self._caller, self._chart, self.id, self._whose, name, holder)

    # Turns

    async def send(self, message: str, **options: Unpack[Sending]) -> Reply:
        """Take a turn. Returns when it ends or waits for a person, and raises if it fails."""
        return self._reply(await self.ask(await _send(message, options)))

    def stream(
        self, message: str, *, view: View = "staff", **options: Unpack[Sending]
    ) -> AsyncGenerator[Event]:
        """Like `send`, as events. The last is `done`, or else `failed`, after which this raises.

        The message is sent when iteration begins. Leaving the loop early does not end the turn.
        With `view="user"` it gives only what is fit to show the user.
        """
        return self._turn_events(partial(_send, message, options), view)

    def follow(self, id: str, *, view: View = "staff") -> AsyncGenerator[Event]:
        """A turn's events from its start, as `stream` gave them or is giving them."""
        return self._turn_events(q.Wait(turn=bounds.check_id("turn", id)), view)

    async def _turn_events(
        self, source: q.Wait | Callable[[], Awaitable[q.Send]], view: View
    ) -> AsyncGenerator[Event]:
        request = await source() if callable(source) else source
        viewer, ending = viewer_for(view), None
        events = self._caller.follow(self.id, request, 0, Drafts(always_text=True), self._whose)
        async with aclosing(events):
            async for event in events:
                ending = event if event.type in ("done", "failed") else None
                if seen := viewer.view(self._typed(event) if ending else event):
                    yield seen
        self._reply(ending)

    async def post(self, message: str, **options: Unpack[Sending]) -> str:
        """Start or queue a turn, and give its id as soon as the message is stored."""
        send = await _send(message, options)
        await self.ask(send, wait=False)
        return send.turn

    async def note(
        self, text: str, *, delay: float | timedelta = 0, id: str | None = None, **when: Unpack[When]
    ) -> str:
        """Tell the team something that is not the user's words. It starts a turn whenever it falls due.

        Gives an id for `wait` and `cancel`, once it is stored. The same note under its `id` sets nothing.
        """
        await self.ask(note := inputs.note(text, delay, id, when))
        return note.turn

    async def timers(self) -> tuple[Timer, ...]:
        """The notes that are yet to come, the earliest first."""
        return await self.ask(q.ListTimers())

    async def wait(self, id: str | None = None) -> Reply:
        """A turn's reply, the newest by default, once it ends or waits for a person."""
        return self._reply(await self.ask(q.Wait(turn=_turn(id))))

    @overload
    async def decide(
        self,
        id: str,
        *,
        approve: bool,
        reason: str | None = None,
        arguments: Mapping[str, Any] | str | None = None,
        by: str | None = None,
        wait: Literal[True] = True,
    ) -> Reply: ...
    @overload
    async def decide(
        self,
        id: str,
        *,
        approve: bool,
        reason: str | None = None,
        arguments: Mapping[str, Any] | str | None = None,
        by: str | None = None,
        wait: Literal[False],
    ) -> None: ...
    async def decide(
        self,
        id: str,
        *,
        approve: bool,
        reason: str | None = None,
        arguments: Mapping[str, Any] | str | None = None,
        by: str | None = None,
        wait: bool = True,
    ) -> Reply | None:
        """Decide an approval, and give the reply of its turn. `arguments` replace all of the call's."""
        ending = await self.ask(inputs.decision(id, approve, reason, arguments, by), wait=wait)
        return self._reply(ending) if wait else None

    @overload
    async def resolve(
        self, id: str, result: Any = None, *, wait: Literal[True] = True, **options: Unpack[Resolving]
    ) -> Reply: ...
    @overload
    async def resolve(
        self, id: str, result: Any = None, *, wait: Literal[False], **options: Unpack[Resolving]
    ) -> None: ...
    async def resolve(
        self, id: str, result: Any = None, *, wait: bool = True, **options: Unpack[Resolving]
    ) -> Reply | None:
        """Answer a pending call, named by its id or its reference, and give the reply of its turn."""
        resolve = inputs.resolution(id, result, **options)
        ending = await self.ask(resolve, wait=wait)
        return self._reply(ending) if wait else None

    @overload
    async def retry(self, *, id: str | None = None, wait: Literal[True] = True) -> Reply: ...
    @overload
    async def retry(self, *, id: str | None = None, wait: Literal[False]) -> str: ...
    async def retry(self, *, id: str | None = None, wait: bool = True) -> Reply | str:
        """If the newest turn failed, go on from there in a new turn, with a new budget and no new message.

        Gives that turn's reply, or without `wait`, its id. Repeating an `id` starts nothing.
        """
        retry = q.Retry(
            turn=_turn(id) or new_id("turn"), job=new_id("retry"), traceparent=current_traceparent()
        )
        ending = await self.ask(retry, wait=wait)
        return self._reply(ending) if wait else retry.turn

    async def cancel(
        self, id: str | None = None, *, assignment: str | None = None, by: str | None = None
    ) -> None:
        """End the current turn, or the named one, with all its workers. Queued messages go on.

        The id of a note or of background work withdraws that, and no turn follows.
        With `assignment`, end only that and those below it. Its assigner is told, and the turn goes on.
        """
        if assignment is not None:
            if id is not None:
                raise InvalidInput("Name a turn or an assignment to cancel, not both.")
            bounds.check_id("assignment", assignment)
        await self.ask(
            q.Cancel(id=new_id("cancel"), turn=_turn(id), assignment=assignment, by=inputs.name_of_person(by))
        )

    async def tell(self, assignment: str, text: str, *, id: str | None = None, by: str | None = None) -> str:
        """Correct a worker, named by its assignment's id or its handle. `Conflict` if it has ended.

        It reads the text once, before its next model call. Gives the envelope's id, for `delivery`.
        The same correction under its `id` sends nothing, also once the worker has ended.
        """
        await self.ask(correction := inputs.correction(assignment, text, id, by))
        return correction.id

    async def take_over(
        self,
        text: str | None = None,
        *,
        person: str | None = None,
        handoff: str | None = None,
        id: str | None = None,
        by: str | None = None,
    ) -> Reply:
        """Give control to a `Person`, in a new turn that cancels any open one.

        The person says `text`, and hands back with `handoff`. With neither, the turn waits for their answer.
        """
        return self._reply(await self.ask(inputs.takeover(text, person, handoff, id, by)))

    async def close(self, *, by: str | None = None) -> None:
        """End the turn, background work and timers, and refuse further input. It can still be read."""
        await self.ask(q.Close(by=inputs.name_of_person(by)))

    # Reading

    async def events(
        self, after: int = 0, *, follow: bool = False, view: View = "staff"
    ) -> AsyncGenerator[Event]:
        """The stored events past `after`, then live ones while a turn runs, or with `follow`, for good."""
        if isinstance(after, bool) or not isinstance(after, int) or after < 0:
            raise InvalidInput(f"after must be an event's seq, or 0 for all events, not {after!r}.")
        viewer, watch = viewer_for(view), q.Watch(forever=follow)
        events = self._caller.follow(self.id, watch, after, Drafts(always_text=False), self._whose)
        async with aclosing(events):
            async for event in events:
                if seen := viewer.view(self._typed(event)):
                    yield seen

    async def transcript(self, *, pending: str | None = None) -> tuple[Entry, ...]:
        """All that the user and the agents in control have said.

        With the id of a person's `pending` answer, only what that person was sent.
        """
        named = None if pending is None else bounds.check_id("pending", pending)
        return await self.ask(q.GetTranscript(pending=named))

    async def summary(self) -> Summary:
        return await self.ask(q.GetSummary())

    async def assignments(self) -> tuple[Assignment, ...]:
        """Those of all turns, in the order in which they were given."""
        return await self.ask(q.ListAssignments())

    async def model_calls(self, *, start: int = 0, limit: int | None = None) -> tuple[RecordedCall, ...]:
        """What each model was shown, and what it answered, in the order in which the calls ended."""
        from callboard.runtime.reading.model_calls import fetch_calls

        return await fetch_calls(self, start, limit)

    async def result(self, id: str, *, offset: int = 0, limit: int | None = None) -> str:
        """The whole text of a result, however large, by the id of its call or of its assignment.

        With `offset` and `limit`, only those characters are fetched.
        """
        for name, count in (("offset", offset), ("limit", 0 if limit is None else limit)):
            if isinstance(count, bool) or not isinstance(count, int) or count < 0:
                raise InvalidInput(f"{name} must be a number of characters, not {count!r:.80}.")
        found = await self.ask(q.GetResult(call=bounds.check_id("call", id)))
        return await large_texts.page(found.text, found.omitted, self.ask, offset, limit)

    async def data(self) -> dict[str, Any]:
        return bounds.decode_data(await self.ask(q.GetData()))

    async def delivery(self, envelope: str) -> Delivery:
        """What a transfer carried and what it left behind. Its event has the envelope's id."""
        return await self.ask(q.GetDelivery(envelope=bounds.check_id("envelope", envelope)))

    async def export(self, *, brief: bool = False) -> dict[str, Any]:
        """The summary, transcript, data, events, assignments and files, ready for `json.dump`.

        With `brief`, it has no files, and only the ends of very large results.
        """
        whole = await self.ask(q.Export())
        if not brief and any(one.omitted for one in whole.events):
            whole = whole.model_copy(
                update={"events": tuple([await self._whole(one) for one in whole.events])}
            )
        is_long = len(whole.events) > _MANY_EVENTS
        plain = await asyncio.to_thread(_as_plain_data, whole) if is_long else _as_plain_data(whole)
        found = [] if brief else await export_files(self._caller, self.id, self._whose)
        return plain | {"files": found} if found else plain

    async def _whole(self, event: Event) -> Event:
        if not (event.omitted and (key := event.call or event.assignment)):
            return event
        return event.model_copy(update={"text": await self.result(key), "omitted": None})

    # The conversation as a whole

    async def set_data(self, data: Mapping[str, Any]) -> None:
        """Merge keys into the data that tools and instructions see. The model does not see it."""
        await self.ask(q.SetData(id=new_id("data"), data=bounds.encode_data(data)))

    async def load(
        self,
        messages: Iterable[Any] | None = None,
        *,
        conversation_id: str | None = None,
        previous_response_id: str | None = None,
        model: Model | str | None = None,
    ) -> None:
        """Begin with history: OpenAI messages, or what the first agent's server holds under an id."""
        from callboard.models.openai import history

        if [messages, conversation_id, previous_response_id].count(None) != 2:
            raise InvalidInput("Give exactly one of messages, conversation_id and previous_response_id.")
        author = self._chart.first
        if messages is not None:
            entries = history.entries_from_messages(messages, author)
        elif model := as_model("load", model) or (role_of(self._team, author).model if self._team else None):
            entries = await history.read_history(
                model,
                conversation_id=conversation_id,
                previous_response_id=previous_response_id,
                author=author,
            )
        else:
            why = f"{author!r} has no fixed model" if self._team else "An attached runtime has no models"
            raise InvalidInput(f"{why}, so the endpoint is not known. Name it with model=Model(...).")
        for entry in entries:
            bounds.check_entry(entry)
        if entries:
            await self.ask(q.Import(entries=tuple(entries)))

    async def fork(self, id: str | None = None, *, after: str | None = None) -> "Conversation":
        """A new conversation that is this one as it stood after a finished turn, the newest by default."""
        fork = Conversation(inputs.conversation_id(id), self._caller, self._chart, self._team, self._whose)
        await fork.ask(q.Fork(id=new_id("fork"), source=self.id, turn=_turn(after)))
        return fork

    async def delete(self) -> None:
        """Erase the conversation from the store. Its forks and a provider's copies stay."""
        await self.ask(q.Delete())

    async def ask(self, request: q.Request[q.R], *, wait: bool = True) -> q.R:
        """Any of `callboard.requests`, for what has no method. Without `wait`, no turn is waited for."""
        return await self._caller.ask(self.id, request, wait=wait, whose=self._whose)

    def _reply(self, ending: Event | None) -> Reply:
        if ending is None:
            raise NotFound(f"Conversation {self.id!r} was deleted.")
        if ending.error:
            raise ending.error.error(ending.turn, ending.usage)
        reply = self._typed(ending).reply
        assert reply
        return reply

    def _typed(self, event: Event) -> Event:
        return with_typed_output(event, self._team, self.id)


async def _send(message: str, options: Sending) -> q.Send:
    given = options.get("attachments") or ()
    # Reading and encoding a file would hold up the caller's event loop.
    if not (isinstance(given, list | tuple) and all(isinstance(one, Attachment) for one in given)):
        return await asyncio.to_thread(inputs.message, message, **options)
    return inputs.message(message, **options)


def _turn(id: str | None) -> str | None:
    return None if id is None else bounds.check_id("turn", id)


def _as_plain_data(whole: q.Exported) -> dict[str, Any]:
    return {
        **whole.summary.model_dump(mode="json"),
        "transcript": [entry.model_dump(mode="json", exclude_none=True) for entry in whole.transcript],
        "data": {key: as_plain_json(text) for key, text in whole.data.items()},
        "events": [
            one.model_dump(mode="json", exclude_none=True, exclude={"exact_output"}) for one in whole.events
        ],
        "assignments": [assignment.model_dump(mode="json") for assignment in whole.assignments],
    }
