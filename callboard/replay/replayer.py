"""Playing one recording to a team: its messages in order, and all else from outside as it came then."""

import asyncio
import math
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeVar

from callboard import requests as q
from callboard.actors import prompts
from callboard.actors.job import JobContext, ToolResult
from callboard.actors.session.exchanges import CallState
from callboard.messages.errors import Busy, Conflict, ConversationClosed, InvalidInput, NotFound, TurnFailed
from callboard.messages.events import Event, Summary
from callboard.messages.files.client import FileClient
from callboard.messages.steps import DataWrite
from callboard.messages.values import new_id
from callboard.messages.waits import Approval, Awaited
from callboard.replay.cues import BEFORE_START, OpenCues, names_of
from callboard.replay.pace import Pace
from callboard.replay.reads import PlayedReads, ReadPlayer
from callboard.replay.recorder import answer_to, result_of
from callboard.replay.recording import (
    RecordedAnswer,
    RecordedCue,
    RecordedInput,
    RecordedResult,
    RecordedTurn,
    RecordedWork,
    Recording,
    call_text,
    canonical_json,
)
from callboard.replay.stalls import Stalls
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
    """One turn or piece of background work runs at a time. Other work moves only on a cue."""

    def __init__(self, recording: Recording, chat: Conversation) -> None:
        self._recording, self._chat = recording, chat
        self._results = [(turn.id, result) for turn in recording.turns for result in turn.results]
        self._answers = [(turn.id, answer) for turn in recording.turns for answer in turn.answers]
        self._openings: defaultdict[str, list[str]] = defaultdict(list)
        for turn in recording.turns:
            for agent, notes in turn.openings.items():
                self._openings[agent] += notes
        self._paces: defaultdict[str, Pace] = defaultdict(Pace)
        self._cues = OpenCues(recording.cues)
        self._names: dict[str, str] = {}
        self._steps: defaultdict[str, set[tuple[str, int]]] = defaultdict(set)
        self._early: dict[str, asyncio.Event] = {}
        """The turns that a cue has put into the queue. Each waits for its place in the recording."""
        self._early_calls: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._events_of_waits: dict[str, Event] = {}
        self.reads = ReadPlayer(recording, lambda what: self._played.unrecorded.append(what))
        self._stalls = Stalls(chat, self._cues)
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
        self._calls_left -= self._early_calls[id]
        if id in self._early:
            self._early[id].set()
        for retries_left in reversed(range(turn.retries + 1)):
            try:
                await self._follow(id)
                return
            except TurnFailed as failure:
                recorded = {cue.failure.code for cue in self._recording.cues if cue.failure}
                if failure.code in {"auth", "quota"} - recorded:
                    raise  # Every conversation would seem to have changed.
                if not retries_left:
                    return
            try:
                id = await self._chat.retry(wait=False)
            except Conflict:  # It has failed after a cue, and the next turn has begun.
                return

    async def _ask(self, request: q.Request[Any]) -> None:
        await self._chat.ask(request, wait=False)

    async def _post(self, given: RecordedInput, when_busy: q.WhenBusy = "queue") -> str:
        turn, entry = given.turn, given.entry
        if given.takeover:
            with suppress(Conflict, InvalidInput):  # The edited team is elsewhere, or lacks that person.
                await self._ask(q.TakeOver(turn=turn, **dict(given.takeover)))
                return turn
            self._played.unrecorded.append(f"the takeover by {given.takeover.person} no longer fits")
            return ""
        if entry.role == "note" and when_busy == "queue":
            if any(timer.id == turn for timer in await self._chat.timers()):  # The note takes its place.
                await self._chat.cancel(turn)
                entry = entry.model_copy(update={"id": f"{entry.id}.replayed"})
            await self._ask(q.Note(turn=turn, entry=entry, delay=0))
        else:
            extras = {"data": given.data, "client_tools": given.client_tools, "when_busy": when_busy}
            await self._ask(q.Send(turn=turn, entry=entry).model_copy(update=extras))
        return turn

    async def _release(self, work: RecordedWork | None) -> str | None:
        if not (work and (id := await self._find(work))):
            return None
        if work.was_cancelled:
            await self._advance(id, work.reached, work.alarms)
            if held := self._paces[id].held:
                await self._give_cues(held, work.reached, in_order=False)
            await self._stalls.cancel(id)
        else:
            self._paces[id].allow()
        return id

    async def _find(self, work: RecordedWork) -> str | None:
        kind = (work.assigner, work.worker, work.tool)
        given = await self._chat.assignments()
        alike = [one.id for one in given if one.background and (one.assigner, one.worker, one.tool) == kind]
        return alike[work.nth] if work.nth < len(alike) else None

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
            if await self._answer_all(turn, summary, unanswered):
                continue
            if await self._stalls.cut_off_one(unanswered):
                continue
            is_quiet = summary.usage.model_calls >= self._calls
            if calls != self._calls or not is_quiet:
                idle, calls = count(), self._calls
            if is_waiting or (is_quiet and (self._is_at_the_cut or next(idle) > _IDLE_LOOKS)):
                await self._chat.cancel(turn)
            else:
                await self._ask(q.Skip(turn=turn, unanswered=tuple(unanswered)))

    async def _answer_all(self, turn: str, summary: Summary, unanswered: set[str]) -> bool:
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
        wanted = answer_to(awaited, await self._name(self._events_of_waits[awaited.id].assignment))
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
        """Each is given once. One for the same worker is preferred, and then one from the same turn."""
        key = _key(wanted)
        found = [n for n, (_, one) in enumerate(unused) if _key(one) == key]
        found.sort(key=lambda n: (unused[n][1].asker != wanted.asker, unused[n][0] != self._turn.id))
        return unused.pop(found[0])[1] if found else None

    # Cues

    async def _reach(self, job: JobContext, place: int) -> None:
        await self._give_cues(job, place, in_order=True)
        if job.id == job.frame.turn and job.assignment and not job.internal:
            await self._paces[job.id].reach(job, max(place, 0))
        await self._give_cues(job, place, in_order=False)

    def _place(self, job: JobContext) -> int:
        steps = self._steps[job.id if job.assignment else f"turn {self._turn.id}"]
        steps.add((job.agent.name, job.session.responses))
        return 2 * (len(steps) - 1)

    async def _give_cues(
        self, job: JobContext, place: float, *, in_order: bool, call: str | None = None
    ) -> None:
        """With `in_order`, none overtakes an earlier cue at which its assigner meets this job."""
        if not self._cues:
            return
        member = await self._member(job)
        for cue in self._cues:
            if in_order and cue.work == member:
                return
            if cue.member != member or cue.at > place:
                continue
            if cue.is_ending and call:
                await self._stalls.end_in_call(job, call)
            elif cue.is_ending:
                await self._stalls.end(job, cue)
            elif cue.text is not None:
                self._cues.drop(cue)  # First, since each of the job's calls may come here.
                await self._tell(job, cue, is_in_tool=bool(call) or self._stalls.is_stuck(job))
            elif await self._give(cue):
                self._cues.drop(cue)

    async def _member(self, job: JobContext) -> str:
        return (await self._name(job.id) or "") if job.assignment else self._turn.id

    async def _name(self, assignment: str | None) -> str | None:
        if assignment and assignment not in self._names:
            self._names = names_of(await self._chat.assignments())
        return self._names.get(assignment or "")

    async def _tell(self, job: JobContext, cue: RecordedCue, *, is_in_tool: bool) -> None:
        """Until it has arrived. While a tool runs, the job takes it in at once, and that is waited for."""
        with suppress(Busy, Conflict):
            await self._ask(
                q.Tell(id=(id := new_id("tell")), assignment=job.id, text=cue.text or "", by=cue.by)
            )
            while await self._stalls.has_news(job) if is_in_tool else not _has_arrived(job, id):
                await asyncio.sleep(_LOOK_SECONDS)

    async def _give(self, cue: RecordedCue) -> bool:
        """Not if it is about work that has yet to be assigned."""
        self._names = names_of(await self._chat.assignments())
        if not (work := next((id for id, name in self._names.items() if name == cue.work), None)):
            return False
        if held := self._paces[work].held:
            await self._give_cues(held, self._paces[work].limit, in_order=True)
        if cue.turn:
            await self._queue_turns_before(cue.turn)
        if cue.turn or cue.until is None or cue.stop:
            self._early.setdefault(work, asyncio.Event())
        await self._advance(work, cue.until, cue.alarms)
        if cue.stop == "cancel":
            await self._stalls.cancel(work)
        elif cue.stop:
            await self._chat.cancel(work)
        return True

    async def _queue_turns_before(self, id: str) -> None:
        """Those that were ahead of this outcome in the queue."""
        ids = [turn.id for turn in self._recording.turns]
        between = slice(ids.index(self._turn.id) + 1, ids.index(id) if id in ids else 0)
        for turn in self._recording.turns[between]:
            if turn.input:
                self._early.setdefault(turn.input.turn, asyncio.Event())
                await self._post(turn.input)
            elif turn.work and (work := await self._find(turn.work)):
                self._early.setdefault(work, asyncio.Event())
                await self._release(turn.work)
                await self._advance(work, None)

    async def _advance(self, work: str, until: int | None, alarms: int | None = None) -> None:
        """Until it is held at that place, has ended, has stalled, or sleeps after so many alarms."""
        pace, unanswered = self._paces[work], set[str]()
        pace.allow(math.inf if until is None else until)
        idle, calls = count(), self._calls
        while pace.limit and (not pace.held or self._stalls.is_stuck(pace.held)) and next(idle) < _IDLE_LOOKS:
            await self._answer_all(work, await self._chat.summary(), unanswered)
            if not await self._stalls.urge_on(work, unanswered, alarms):
                return
            await asyncio.sleep(_LOOK_SECONDS)
            if calls != self._calls:
                idle, calls = count(), self._calls

    def _is_early(self, job: JobContext) -> bool:
        """Whether it is part of background work that a cue has moved, ahead of its own turn."""
        return job.frame.turn in self._paces and job.frame.turn != self._played.id

    # What the agents call

    async def before_job(self, job: JobContext) -> None:
        if job.assignment:
            self._stalls.dispatched(job)
        elif job.frame.turn in self._early:
            await self._early[job.frame.turn].wait()
        if self._recording.reads:
            self.reads.dispatched(await self._member(job), job)
        await self._reach(job, BEFORE_START)
        if job.assignment and self._cues and self._stalls.is_overdue(job, await self._member(job)):
            await self._give_cues(job, math.inf, in_order=False)

    async def before_step(self, job: JobContext) -> None:
        await self._reach(job, self._place(job))

    async def before_model_call(self, job: JobContext) -> None:
        await self._reach(job, self._place(job) + 1)
        if self._is_early(job):
            self._early_calls[job.frame.turn][job.agent.name] += 1
        elif self._turn.status == "cut_short" and self._calls_left[job.agent.name] < 1:
            await self._stop_here()
        else:
            self._calls_left[job.agent.name] -= 1
        self._calls += 1
        self._calls_in_control += not job.assignment
        while self._steering and self._steering[0].after_calls <= self._calls_in_control:
            await self._post(self._steering.pop(0), "steer")

    async def result(self, job: JobContext, call: CallState) -> ToolResult:
        wanted = result_of(call, await self._name(job.id if job.assignment else None))
        found = self._take(self._results, wanted)
        if not found or found.was_cut:
            if job.assignment:
                await self._wait_if_cut(job, call.ref, was_cut=bool(found))
            if self._turn.status == "cut_short" and not self._is_early(job):
                await self._stop_here()
        if not found:
            what = call_text(wanted.tool, wanted.arguments)
            self._played.unrecorded.append(f"{job.agent.name} calls {what}")
            return ToolResult("error", _NOT_RECORDED)
        ctx = job.context()
        if found.handoff:
            with suppress(ValueError):  # The edge is gone, which the comparison will show.
                ctx.handoff(found.handoff)
        if found.close:
            ctx.close()
        ctx._scheduled += (
            note.model_copy(update={"is_held": True}) for note in found.notes if note.delay or note.schedule
        )
        has_written = found.written or found.erased
        write = DataWrite(call=call.ref, after=found.written, erased=found.erased) if has_written else None
        return ToolResult(found.outcome, found.text, ctx, write, found.attachments, found.form, found.exact)

    async def _wait_if_cut(self, job: JobContext, call: str, *, was_cut: bool) -> None:
        """A call that is not recorded at all may have been about to start when its worker was stopped."""
        place, ending = self._place(job) + 1, self._cues.next_ending(await self._member(job))
        if was_cut and ending:  # The model may have come here in fewer responses.
            place = max(place, ending.at)
        if job.frame.turn in self._paces and not (ending and ending.at <= place):
            with self._stalls.stuck_in(job, call):
                await self._paces[job.frame.turn].wait_until_free(job)
        await self._give_cues(job, place, in_order=False, call=call)

    def opening(self, agent: str) -> str | None:
        """The last also serves any further session. Without one, the toolkits are asked."""
        notes = self._openings[agent]
        return (notes.pop(0) if len(notes) > 1 else "".join(notes)) or None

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

    async def before_step(self, job: JobContext) -> None:
        await self[job.conversation].before_step(job)

    async def before_model_call(self, job: JobContext) -> None:
        await self[job.conversation].before_model_call(job)

    async def result(self, job: JobContext, call: CallState) -> ToolResult:
        return await self[job.conversation].result(job, call)

    def opening(self, job: JobContext) -> str | None:
        return self[job.conversation].opening(job.agent.name)

    def files(self, job: JobContext, *args: Any) -> FileClient:
        return PlayedReads(self[job.conversation].reads, job, *args)

    def now(self, job: JobContext) -> float | None:
        return self[job.conversation].now()


def _has_arrived(job: JobContext, envelope: str) -> bool:
    return any(one.id == envelope for one in job.arrivals)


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
