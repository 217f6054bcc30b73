"""Playing one recording to a team: its messages in order, and all else from outside as it came then."""

import asyncio
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeVar

from callboard import requests as q
from callboard.actors import prompts
from callboard.actors.job import JobContext, ToolResult
from callboard.actors.session.exchanges import CallState
from callboard.actors.tools.arguments import arguments_of
from callboard.messages.errors import Conflict, ConversationClosed, InvalidInput, NotFound, TurnFailed
from callboard.messages.steps import DataWrite
from callboard.messages.values import new_id
from callboard.messages.waits import Approval, Awaited
from callboard.replay.recorder import answer_to
from callboard.replay.recording import (
    RecordedAnswer,
    RecordedInput,
    RecordedResult,
    RecordedTurn,
    RecordedWork,
    Recording,
    call_text,
    canonical_json,
)
from callboard.runtime.conversation import Conversation

T = TypeVar("T", RecordedResult, RecordedAnswer)

_NOT_RECORDED = prompts.error("this call cannot be made now.")
_LOOK_SECONDS = 0.03
_IDLE_LOOKS = 2_000
"""A workflow that only ever sleeps is given up after so many."""


@dataclass(slots=True)
class Played:
    """What a replay learns of a turn besides what its records say."""

    id: str | None = None
    """None if the turn could not be begun."""
    unrecorded: list[str] = field(default_factory=list)
    """What the team asked for that the recording lacks."""


class Replayer:
    """One turn or piece of background work runs at a time. Other background work is held back."""

    def __init__(self, recording: Recording, chat: Conversation) -> None:
        self._recording, self._chat = recording, chat
        self._results = [(turn.id, result) for turn in recording.turns for result in turn.results]
        self._answers = [(turn.id, answer) for turn in recording.turns for answer in turn.answers]
        self._releases: dict[str, asyncio.Event] = {}
        self._turn_of_wait: dict[str, str] = {}
        self._calls = 0
        self._begin(RecordedTurn(id=""))

    def _begin(self, turn: RecordedTurn) -> None:
        self._turn, self._played = turn, Played()
        self._calls_left, self._calls_in_control = Counter(turn.calls), 0
        self._steering, self._times = list(turn.steering), iter(turn.times)
        self._is_at_the_cut = False

    async def play(self) -> list[Played]:
        played = []
        if history := self._recording.history:
            await self._ask(q.Import(entries=history))
        for turn in self._recording.turns:
            self._begin(turn)
            played.append(self._played)
            with suppress(ConversationClosed):
                await self._play_turn(turn)
        await self._chat.close()
        return played

    async def _play_turn(self, turn: RecordedTurn) -> None:
        if turn.data:
            await self._ask(q.SetData(id=new_id("data"), data=turn.data))
        id = await self._post(turn.input) if turn.input else await self._release(turn.work)
        if not id:
            return
        self._played.id = id
        for retries_left in reversed(range(turn.retries + 1)):
            try:
                await self._follow(id)
                return
            except TurnFailed as failure:
                if failure.code in ("auth", "quota"):  # Every conversation would seem to have changed.
                    raise
                if retries_left:
                    id = await self._chat.retry(wait=False)

    async def _ask(self, request: q.Request[Any]) -> None:
        await self._chat.ask(request, wait=False)

    async def _post(self, given: RecordedInput, when_busy: q.WhenBusy = "queue") -> str:
        turn, entry = given.turn, given.entry
        if entry.role == "note" and when_busy == "queue":
            await self._ask(q.Note(turn=turn, entry=entry, delay=0))
        else:
            extras = {"data": given.data, "client_tools": given.client_tools, "when_busy": when_busy}
            await self._ask(q.Send(turn=turn, entry=entry).model_copy(update=extras))
        return turn

    async def _release(self, work: RecordedWork | None) -> str | None:
        kind = work and (work.assigner, work.worker, work.tool)
        given = await self._chat.assignments()
        alike = [one.id for one in given if one.background and (one.assigner, one.worker, one.tool) == kind]
        if not work or work.nth >= len(alike):
            return None
        if work.was_cancelled:
            await self._chat.cancel(assignment=alike[work.nth])
        else:
            self._released(alike[work.nth]).set()
        return alike[work.nth]

    def _released(self, work: str) -> asyncio.Event:
        return self._releases.setdefault(work, asyncio.Event())

    async def _follow(self, turn: str) -> None:
        """Until the turn ends. Its waits get their recorded answers, and its timers ring at once."""
        unanswered: set[str] = set()
        idle, calls = count(), -1
        while True:
            is_waiting = False
            with suppress(TimeoutError):
                async with asyncio.timeout(_LOOK_SECONDS):
                    if not (is_waiting := (await self._chat.wait(turn)).status == "waiting"):
                        return
            summary = await self._chat.summary()
            waits: list[Awaited] = [*summary.approvals, *summary.pending]
            if own := await self._of_turn(turn, [one for one in waits if one.id not in unanswered]):
                unanswered |= {one.id for one in own if not await self._answer(turn, one)}
                continue
            is_quiet = summary.usage.model_calls >= self._calls
            if calls != self._calls or not is_quiet:
                idle, calls = count(), self._calls
            if is_waiting or (is_quiet and (self._is_at_the_cut or next(idle) > _IDLE_LOOKS)):
                await self._chat.cancel(turn)
            else:
                await self._ask(q.Skip(turn=turn, unanswered=tuple(unanswered)))

    async def _of_turn(self, turn: str, waits: list[Awaited]) -> list[Awaited]:
        if any(one.id not in self._turn_of_wait for one in waits):
            for event in await self._chat.ask(q.ListEvents()):
                if event.type in ("approval", "pending") and (awaited := event.approval or event.pending):
                    self._turn_of_wait[awaited.id] = event.turn
        return [one for one in waits if self._turn_of_wait[one.id] == turn]

    async def _answer(self, turn: str, awaited: Awaited) -> bool:
        """Says whether there was an answer to give."""
        wanted = answer_to(awaited)
        answer = self._take(self._answers, wanted)
        if not answer and self._turn.status != "cut_short":
            what = "an approval of" if isinstance(awaited, Approval) else "an answer from"
            self._played.unrecorded.append(f"{awaited.agent} waits for {what} {wanted.name}")
            if isinstance(awaited, Approval):  # No tool runs in any case, and the rest is still of interest.
                answer = wanted.model_copy(update={"outcome": "approved"})
        for message in answer.messages if answer else ():
            await self._post(message)
        if not (answer and answer.outcome):
            return False
        try:
            await self._ask(_request(turn, awaited.id, answer))
        except InvalidInput as refusal:
            self._played.unrecorded.append(
                f"the recorded answer from {wanted.name} no longer fits ({refusal})"
            )
            return False
        except (Conflict, NotFound):
            pass  # The team has stopped waiting for it.
        return True

    def _take(self, unused: list[tuple[str, T]], wanted: T) -> T | None:
        """Each is given once. One from the same turn is preferred."""
        key = _key(wanted)
        found = [n for n, (_, one) in enumerate(unused) if _key(one) == key]
        return unused.pop(min(found, key=lambda n: unused[n][0] != self._turn.id))[1] if found else None

    # What the agents call

    async def before_job(self, job: JobContext) -> None:
        is_background = job.id == job.frame.turn and not job.internal
        if is_background and not self._released(job.id).is_set():
            job.channel.queueing(True)
            await self._released(job.id).wait()
            job.channel.queueing(False)

    async def before_model_call(self, job: JobContext) -> None:
        if self._turn.status == "cut_short" and self._calls_left[job.agent.name] < 1:
            await self._stop_here()
        self._calls_left[job.agent.name] -= 1
        self._calls += 1
        self._calls_in_control += not job.assignment
        while self._steering and self._steering[0].after_calls <= self._calls_in_control:
            await self._post(self._steering.pop(0), "steer")

    async def result(self, job: JobContext, call: CallState) -> ToolResult:
        arguments = arguments_of(call.arguments)
        wanted = RecordedResult(tool=call.call.name, arguments=arguments, outcome="ok", text="")
        if not (found := self._take(self._results, wanted)):
            if self._turn.status == "cut_short":
                await self._stop_here()
            self._played.unrecorded.append(f"{job.agent.name} calls {call_text(wanted.tool, arguments)}")
            return ToolResult("error", _NOT_RECORDED)
        ctx = job.context()
        if found.handoff:
            with suppress(ValueError):  # The edge is gone, which the comparison will show.
                ctx.handoff(found.handoff)
        if found.close:
            ctx.close()
        has_written = found.written or found.erased
        write = DataWrite(call=call.ref, after=found.written, erased=found.erased) if has_written else None
        return ToolResult(found.outcome, found.text, ctx, write, found.attachments, found.form, found.exact)

    def now(self) -> float | None:
        return next(self._times, None)

    async def _stop_here(self) -> None:
        """The recorded turn got no further, so this one is to be cancelled."""
        self._is_at_the_cut = True
        await asyncio.Future()


class Replayers(dict[str, Replayer]):
    """By conversation. This is the team's `Playback`."""

    async def before_job(self, job: JobContext) -> None:
        await self[job.conversation].before_job(job)

    async def before_model_call(self, job: JobContext) -> None:
        await self[job.conversation].before_model_call(job)

    async def result(self, job: JobContext, call: CallState) -> ToolResult:
        return await self[job.conversation].result(job, call)

    def now(self, job: JobContext) -> float | None:
        return self[job.conversation].now()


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
