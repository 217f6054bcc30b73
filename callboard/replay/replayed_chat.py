"""The conversation that a recording is played to, and how far it has come."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from callboard import requests as q
from callboard.actors.job import JobContext
from callboard.messages.errors import Conflict, InvalidInput
from callboard.replay.cues import names_of
from callboard.replay.recording import RecordedInput, RecordedTurn
from callboard.runtime.conversation import Conversation


@dataclass(slots=True)
class Played:
    """What a replay learns of a turn besides what its records say."""

    id: str | None = None
    """None if the turn could not be begun."""
    unrecorded: list[str] = field(default_factory=list)
    """What the team asked for that the recording lacks."""


class ReplayedChat:
    def __init__(self, chat: Conversation) -> None:
        self._chat = chat
        self.turn, self.played = RecordedTurn(id=""), Played()
        self.calls = 0
        """How many model calls have begun."""
        self._names: dict[str, str] = {}

    async def ask(self, request: q.Request[Any]) -> None:
        await self._chat.ask(request, wait=False)

    async def post(self, given: RecordedInput, when_busy: q.WhenBusy = "queue") -> str:
        turn, entry = given.turn, given.entry
        if given.takeover:
            with suppress(Conflict, InvalidInput):  # The edited team is elsewhere, or lacks that person.
                await self.ask(q.TakeOver(turn=turn, **dict(given.takeover)))
                return turn
            self.played.unrecorded.append(f"the takeover by {given.takeover.person} no longer fits")
            return ""
        if entry.role == "note" and when_busy == "queue":
            if any(timer.id == turn for timer in await self._chat.timers()):  # The note takes its place.
                await self._chat.cancel(turn)
                entry = entry.model_copy(update={"id": f"{entry.id}.replayed"})
            await self.ask(q.Note(turn=turn, entry=entry, delay=0))
        else:
            extras = {"data": given.data, "client_tools": given.client_tools, "when_busy": when_busy}
            await self.ask(q.Send(turn=turn, entry=entry).model_copy(update=extras))
        return turn

    async def member(self, job: JobContext) -> str:
        return (await self.name(job.id) or "") if job.assignment else self.turn.id

    async def name(self, assignment: str | None) -> str | None:
        if assignment and assignment not in self._names:
            self._names = names_of(await self._chat.assignments())
        return self._names.get(assignment or "")
