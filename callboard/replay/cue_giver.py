"""Giving a recording's cues, so that members meet one another where they met then."""

import asyncio
import math
from collections import defaultdict
from contextlib import suppress
from itertools import count

from callboard import requests as q
from callboard.actors.job import JobContext
from callboard.messages.errors import Busy, Conflict
from callboard.messages.values import new_id
from callboard.replay.answers import Answers
from callboard.replay.cues import BEFORE_START, OpenCues, names_of
from callboard.replay.pace import Pace
from callboard.replay.recording import RecordedCue, RecordedWork, Recording
from callboard.replay.replayed_chat import ReplayedChat
from callboard.replay.stalls import Stalls
from callboard.runtime.conversation import Conversation

LOOK_SECONDS = 0.03
IDLE_LOOKS = 2_000
"""A workflow that only ever sleeps is given up after so many."""


class CueGiver:
    def __init__(
        self, recording: Recording, chat: Conversation, replayed: ReplayedChat, answers: Answers
    ) -> None:
        self._recording, self._chat, self._replayed, self._answers = recording, chat, replayed, answers
        self._cues = OpenCues(recording.cues)
        self.stalls = Stalls(chat, self._cues)
        self._paces: defaultdict[str, Pace] = defaultdict(Pace)
        self._steps: defaultdict[str, set[tuple[str, int]]] = defaultdict(set)
        self._early: dict[str, asyncio.Event] = {}
        """The turns that a cue has put into the queue. Each waits for its place in the recording."""

    async def release(self, work: RecordedWork | None) -> str | None:
        if not (work and (id := await self._find(work))):
            return None
        if work.was_cancelled:
            await self._advance(id, work.reached, work.alarms)
            if held := self._paces[id].held:
                await self._give_cues(held, work.reached, in_order=False)
            await self.stalls.cancel(id)
        else:
            self._paces[id].allow()
        return id

    async def _find(self, work: RecordedWork) -> str | None:
        kind = (work.assigner, work.worker, work.tool)
        given = await self._chat.assignments()
        alike = [one.id for one in given if one.background and (one.assigner, one.worker, one.tool) == kind]
        return alike[work.nth] if work.nth < len(alike) else None

    def take_up(self, turn: str) -> None:
        """Its place in the recording has come."""
        if turn in self._early:
            self._early[turn].set()

    async def before_job(self, job: JobContext) -> None:
        if job.assignment:
            self.stalls.dispatched(job)
        elif job.frame.turn in self._early:
            await self._early[job.frame.turn].wait()

    async def start(self, job: JobContext) -> None:
        await self._reach(job, BEFORE_START)
        if job.assignment and self._cues and self.stalls.is_overdue(job, await self._replayed.member(job)):
            await self._give_cues(job, math.inf, in_order=False)

    async def before_step(self, job: JobContext) -> None:
        await self._reach(job, self._place(job))

    async def before_model_call(self, job: JobContext) -> None:
        await self._reach(job, self._place(job) + 1)

    async def _reach(self, job: JobContext, place: int) -> None:
        await self._give_cues(job, place, in_order=True)
        if job.id == job.frame.turn and job.assignment and not job.internal:
            await self._paces[job.id].reach(job, max(place, 0))
        await self._give_cues(job, place, in_order=False)

    def _place(self, job: JobContext) -> int:
        steps = self._steps[job.id if job.assignment else f"turn {self._replayed.turn.id}"]
        steps.add((job.agent.name, job.session.responses))
        return 2 * (len(steps) - 1)

    async def _give_cues(
        self, job: JobContext, place: float, *, in_order: bool, call: str | None = None
    ) -> None:
        """With `in_order`, none overtakes an earlier cue at which its assigner meets this job."""
        if not self._cues:
            return
        member = await self._replayed.member(job)
        for cue in self._cues:
            if in_order and cue.work == member:
                return
            if cue.member != member or cue.at > place:
                continue
            if cue.is_ending and call:
                await self.stalls.end_in_call(job, call)
            elif cue.is_ending:
                await self.stalls.end(job, cue)
            elif cue.text is not None:
                self._cues.drop(cue)  # First, since each of the job's calls may come here.
                await self._tell(job, cue, is_in_tool=bool(call) or self.stalls.is_stuck(job))
            elif await self._give(cue):
                self._cues.drop(cue)

    async def _tell(self, job: JobContext, cue: RecordedCue, *, is_in_tool: bool) -> None:
        """Until it has arrived. While a tool runs, the job takes it in at once, and that is waited for."""
        with suppress(Busy, Conflict):
            await self._replayed.ask(
                q.Tell(id=(id := new_id("tell")), assignment=job.id, text=cue.text or "", by=cue.by)
            )
            while await self.stalls.has_news(job) if is_in_tool else not _has_arrived(job, id):
                await asyncio.sleep(LOOK_SECONDS)

    async def _give(self, cue: RecordedCue) -> bool:
        """Not if it is about work that has yet to be assigned."""
        names = names_of(await self._chat.assignments())
        if not (work := next((id for id, name in names.items() if name == cue.work), None)):
            return False
        if held := self._paces[work].held:
            await self._give_cues(held, self._paces[work].limit, in_order=True)
        if cue.turn:
            await self._queue_turns_before(cue.turn)
        if cue.turn or cue.until is None or cue.stop:
            self._early.setdefault(work, asyncio.Event())
        await self._advance(work, cue.until, cue.alarms)
        if cue.stop == "cancel":
            await self.stalls.cancel(work)
        elif cue.stop:
            await self._chat.cancel(work)
        return True

    async def _queue_turns_before(self, id: str) -> None:
        """Those that were ahead of this outcome in the queue."""
        ids = [turn.id for turn in self._recording.turns]
        between = slice(ids.index(self._replayed.turn.id) + 1, ids.index(id) if id in ids else 0)
        for turn in self._recording.turns[between]:
            if turn.input:
                self._early.setdefault(turn.input.turn, asyncio.Event())
                await self._replayed.post(turn.input)
            elif turn.work and (work := await self._find(turn.work)):
                self._early.setdefault(work, asyncio.Event())
                await self.release(turn.work)
                await self._advance(work, None)

    async def _advance(self, work: str, until: int | None, alarms: int | None = None) -> None:
        """Until it is held at that place, has ended, has stalled, or sleeps after so many alarms."""
        pace, unanswered = self._paces[work], set[str]()
        pace.allow(math.inf if until is None else until)
        idle, calls = count(), self._replayed.calls
        while pace.limit and (not pace.held or self.stalls.is_stuck(pace.held)) and next(idle) < IDLE_LOOKS:
            await self._answers.answer_all(work, await self._chat.summary(), unanswered)
            if not await self.stalls.urge_on(work, unanswered, alarms):
                return
            await asyncio.sleep(LOOK_SECONDS)
            if calls != self._replayed.calls:
                idle, calls = count(), self._replayed.calls

    def is_early(self, job: JobContext) -> bool:
        """Whether it is part of background work that a cue has moved, ahead of its own turn."""
        return job.frame.turn in self._paces and job.frame.turn != self._replayed.played.id

    async def wait_if_cut(self, job: JobContext, call: str, *, was_cut: bool) -> None:
        """A call that is not recorded at all may have been about to start when its worker was stopped."""
        place, ending = self._place(job) + 1, self._cues.next_ending(await self._replayed.member(job))
        if was_cut and ending:  # The model may have come here in fewer responses.
            place = max(place, ending.at)
        if job.frame.turn in self._paces and not (ending and ending.at <= place):
            with self.stalls.stuck_in(job, call):
                await self._paces[job.frame.turn].wait_until_free(job)
        await self._give_cues(job, place, in_order=False, call=call)


def _has_arrived(job: JobContext, envelope: str) -> bool:
    return any(one.id == envelope for one in job.arrivals)
