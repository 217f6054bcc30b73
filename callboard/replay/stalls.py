"""Cutting off a worker where it was cut off in the recording. One that waits reaches no cue by itself."""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from callboard import requests as q
from callboard.actors.job import JobContext
from callboard.messages.envelopes import AlarmBody
from callboard.messages.errors import Busy, Conflict
from callboard.messages.events import Assignment
from callboard.messages.values import new_id
from callboard.replay.cues import OpenCues, names_of
from callboard.replay.recording import RecordedCue
from callboard.replay.standstill import Dispatch, Standstill
from callboard.runtime.conversation import Conversation


class Stalls:
    """`unanswered` are the ids of the approvals and pending calls for which the recording has no answer."""

    def __init__(self, chat: Conversation, cues: OpenCues) -> None:
        self._chat, self._cues = chat, cues
        self._alarms: defaultdict[str, set[str]] = defaultdict(set)
        self._held: set[Dispatch] = set()
        self._stuck: set[tuple[Dispatch, str]] = set()
        self._cutting = asyncio.Lock()

    def dispatched(self, job: JobContext) -> None:
        self._alarms[job.id].update(one.id for one in job.frame.inbox if isinstance(one.body, AlarmBody))

    def is_overdue(self, job: JobContext, member: str) -> bool:
        """Whether it has been woken from the wait in which it was cut off."""
        cue = self._cues.next_ending(member)
        return bool(cue and cue.alarms is not None and len(self._alarms[job.id]) > cue.alarms)

    @contextmanager
    def stuck_in(self, job: JobContext, call: str) -> Iterator[None]:
        """While this call waits to be cut off. The job's other calls may still have some way to go."""
        self._stuck.add(place := (_dispatch(job), call))
        try:
            yield
        finally:
            self._stuck.discard(place)

    def is_stuck(self, job: JobContext) -> bool:
        return any(dispatch == _dispatch(job) for dispatch, _ in self._stuck)

    async def has_news(self, job: JobContext) -> bool:
        waits = (await self._chat.ask(q.GetWorkerWaits())).waits.get(job.id)
        return bool(waits and waits.can_go_on)

    async def end(self, worker: JobContext, cue: RecordedCue) -> None:
        """From within its own job. It does not return."""
        if cue.stop != "drop":  # That stays open, in case its assigner no longer gives up.
            self._cues.drop(cue)
        if cue.failure:
            raise cue.failure.error()
        if cue.stop == "cancel":
            await self._chat.cancel(assignment=worker.id)
        self._held.add(_dispatch(worker))
        await _wait_for_cut(worker)

    async def end_in_call(self, worker: JobContext, call: str) -> None:
        """It does not return."""
        with self.stuck_in(worker, call):
            await _wait_for_cut(worker)

    async def cut_off_one(self, unanswered: Collection[str]) -> bool:
        """Says whether there was one."""
        if not self._cues.has_endings:
            return False
        async with self._cutting:  # Or a second look would take the first attempt's stall for the next one's.
            now = await self._look(unanswered, {})
            names = names_of(now.assignments)
            endings = [
                (worker, cue)
                for worker in reversed(now.assignments)  # A worker's own workers come first.
                if (cue := self._cues.next_ending(names[worker.id])) and now.has_stalled(worker.id)
            ]
            due = [(worker, cue) for worker, cue in endings if cue.stop not in ("hold", "drop")]
            # Last, those that an edited workflow no longer gives up on.
            due += [
                (worker, cue) for worker, cue in endings if cue.stop == "drop" and now.holds_up(worker.id)
            ]
            if due:
                await self._cut_off(*due[0])
            return bool(due)

    async def urge_on(self, work: str, unanswered: Collection[str], alarms: int | None) -> bool:
        """Says whether background work can go further. `alarms` is how many of its own timers are to ring."""
        if await self.cut_off_one(unanswered):
            return True
        now = await self._look(unanswered, {} if alarms is None else {work: alarms})
        if now.has_ended(work) or now.has_stalled(work):
            return False
        if now.needs_alarm(work):
            await self._chat.ask(q.Skip(turn=work, unanswered=tuple(unanswered)), wait=False)
        return True

    async def cancel(self, assignment: str) -> None:
        """After what staff wrote to it meanwhile, since its assigner is told how much it left unread."""
        for cue in self._cues.take_messages(names_of(await self._chat.assignments())[assignment]):
            with suppress(Busy, Conflict):
                await self._chat.ask(
                    q.Tell(id=new_id("tell"), assignment=assignment, text=cue.text or "", by=cue.by)
                )
        await self._chat.cancel(assignment=assignment)

    async def _cut_off(self, worker: Assignment, cue: RecordedCue) -> None:
        self._cues.drop(cue)
        if cue.failure:
            await self._chat.ask(q.Skip(turn=worker.turn, fail=(worker.id, cue.failure)), wait=False)
        else:
            await self.cancel(worker.id)

    async def _look(self, unanswered: Collection[str], alarms: dict[str, int]) -> Standstill:
        # Noted first: a call that sticks later may have been started beside others that the answer lacks.
        held, stuck = set(self._held), set(self._stuck)
        found = await self._chat.ask(q.GetWorkerWaits())
        for id, name in names_of(found.assignments).items():
            if (cue := self._cues.next_ending(name)) and cue.alarms is not None:
                alarms.setdefault(id, cue.alarms)
        alarms_left = {id: count - len(self._alarms[id]) for id, count in alarms.items()}
        return Standstill(found, unanswered, held, stuck, alarms_left)


def _dispatch(job: JobContext) -> Dispatch:
    return job.id, job.frame.epoch


async def _wait_for_cut(worker: JobContext) -> None:
    worker.channel.queueing(True)  # Its clock stands still meanwhile.
    await asyncio.Future()
