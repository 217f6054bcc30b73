"""Giving a replay what came from outside: the results of its calls, and the answers to its waits."""

from typing import Any, TypeVar

from callboard import requests as q
from callboard.messages.errors import Conflict, InvalidInput, NotFound
from callboard.messages.events import Event, Summary
from callboard.messages.waits import Approval, Awaited
from callboard.replay.recorder import answer_to
from callboard.replay.recording import RecordedAnswer, RecordedResult, Recording, canonical_json
from callboard.replay.replayed_chat import ReplayedChat
from callboard.runtime.conversation import Conversation

T = TypeVar("T", RecordedResult, RecordedAnswer)


class Answers:
    def __init__(self, recording: Recording, chat: Conversation, replayed: ReplayedChat) -> None:
        self._chat, self._replayed = chat, replayed
        self._results = [(turn.id, result) for turn in recording.turns for result in turn.results]
        self._answers = [(turn.id, answer) for turn in recording.turns for answer in turn.answers]
        self._events_of_waits: dict[str, Event] = {}

    def take_result(self, wanted: RecordedResult) -> RecordedResult | None:
        return self._take(self._results, wanted)

    async def answer_all(self, turn: str, summary: Summary, unanswered: set[str]) -> bool:
        """Says whether the turn had a new wait. Those without an answer are added to `unanswered`."""
        waits: list[Awaited] = [*summary.approvals, *summary.pending]
        own = await self._of_turn(turn, [one for one in waits if one.id not in unanswered])
        unanswered |= {one.id for one in own if not await self._answer(turn, one)}
        return bool(own)

    async def _of_turn(self, turn: str, waits: list[Awaited]) -> list[Awaited]:
        if any(one.id not in self._events_of_waits for one in waits):
            for event in await self._chat.ask(q.ListEvents()):
                if event.type in ("approval", "pending") and (awaited := event.approval or event.pending):
                    self._events_of_waits[awaited.id] = event
        return [one for one in waits if self._events_of_waits[one.id].turn == turn]

    async def _answer(self, turn: str, awaited: Awaited) -> bool:
        """Says whether there was an answer to give."""
        wanted = answer_to(awaited, await self._replayed.name(self._events_of_waits[awaited.id].assignment))
        answer = self._take(self._answers, wanted)
        if not answer and self._replayed.turn.status != "cut_short":
            what = "an approval of" if isinstance(awaited, Approval) else "an answer from"
            self._replayed.played.unrecorded.append(f"{awaited.agent} waits for {what} {wanted.name}")
            if isinstance(awaited, Approval):  # No tool runs in any case, and the rest is still of interest.
                answer = wanted.model_copy(update={"outcome": "approved"})
        for message in answer.messages if answer else ():
            await self._replayed.post(message)
        if not (answer and answer.outcome):
            return False
        try:
            await self._replayed.ask(_request(turn, awaited.id, answer))
        except InvalidInput as refusal:
            self._replayed.played.unrecorded.append(
                f"the recorded answer from {wanted.name} no longer fits ({refusal})"
            )
            return False
        except (Conflict, NotFound):
            pass  # The team has stopped waiting for it.
        return True

    def _take(self, unused: list[tuple[str, T]], wanted: T) -> T | None:
        """Each is given once. One for the same worker is preferred, and then one from the same turn."""
        key = _key(wanted)
        found = [n for n, (_, one) in enumerate(unused) if _key(one) == key]
        found.sort(key=lambda n: (unused[n][1].asker != wanted.asker, unused[n][0] != self._replayed.turn.id))
        return unused.pop(found[0])[1] if found else None


def _key(one: RecordedResult | RecordedAnswer) -> tuple[str, ...]:
    names = (one.to, one.name) if isinstance(one, RecordedAnswer) else (one.tool,)
    return (*names, canonical_json(one.arguments))


def _request(turn: str, id: str, answer: RecordedAnswer) -> q.Request[Any]:
    if answer.outcome == "expired":
        return q.Skip(turn=turn, expire=id)
    if answer.to == "approval":
        approve = answer.outcome == "approved"
        return q.Decide(
            approval=id, approve=approve, reason=answer.text, arguments=answer.edited, by=answer.by
        )
    result, error = (answer.text or "null", None) if answer.outcome == "ok" else ("null", answer.text)
    return q.Resolve(
        pending=id, result=result, exact=answer.exact, error=error, handoff=answer.handoff, by=answer.by
    )
