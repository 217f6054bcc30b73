"""Cutting off a worker where it was cut off in the recording. One that waits reaches no cue by itself."""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress

from callboard import requests as q
from callboard.actors.job import JobContext
from callboard.messages.envelopes import AlarmBody
from callboard.messages.errors import Busy, Conflict
from callboard.messages.events import Assignment
from callboard.messages.values import new_id
from callboard.replay.cues import OpenCues, names_of
from callboard.replay.recording import RecordedCue
from callboard.runtime.conversation import Conversation

Asking = Collection[str | None]
"""The assignments that wait for an answer that never came."""

_SETTLING_SECONDS = 0.03


class Stalls:
    """A worker has stalled when it waits, and nothing that it waits for can go on."""

    def __init__(self, chat: Conversation, cues: OpenCues) -> None:
        self._chat, self._cues = chat, cues
        self._jobs: dict[str, JobContext] = {}
        """The newest dispatch of each assignment."""
        self._alarms: defaultdict[str, set[str]] = defaultdict(set)
        self._held: set[JobContext] = set()

    def dispatched(self, job: JobContext) -> None:
        self._jobs[job.id] = job
        self._alarms[job.id].update(one.id for one in job.frame.inbox if isinstance(one.body, AlarmBody))

    def alarms_of(self, assignment: str) -> int:
        return len(self._alarms[assignment])

    def is_overdue(self, job: JobContext, member: str) -> bool:
        """Whether it has been woken from the wait in which it was cut off."""
        cue = self._cues.next_ending(member)
        return bool(cue and cue.alarms is not None and self.alarms_of(job.id) > cue.alarms)

    async def end(self, worker: JobContext, cue: RecordedCue) -> None:
        """From within its own job. It does not return."""
        if cue.failure:
            raise cue.failure.error()
        if cue.stop != "hold":
            await self._chat.cancel(assignment=worker.id)
        worker.channel.queueing(True)  # Its clock stands still until it is cancelled with its assigner.
        self._held.add(worker)
        await asyncio.Future()

    async def cut_off_one(self, asking: Asking) -> bool:
        """Says whether the work has moved, by that or by itself, so that it needs another look."""
        if not self._cues.has_endings:
            return False
        given = await self._chat.assignments()
        names = names_of(given)
        for worker in reversed(given):  # A worker's own workers come first.
            cue = self._cues.next_ending(names[worker.id])
            if not cue or cue.stop == "hold" or worker.ended_at or worker.status == "queued":
                continue
            if self.alarms_of(worker.id) < (cue.alarms or 0):  # A timer is to end this wait.
                continue
            if self._seems_stalled(worker, given, asking):
                if await self._stays_so(worker, given):
                    await self._cut_off(worker, cue)
                return True
        return False

    async def has_stalled(self, work: str, asking: Asking) -> bool:
        given = await self._chat.assignments()
        (worker,) = (one for one in given if one.id == work)
        if worker.status == "queued" or not (asking or self._held):  # It only waits for a free place.
            return False
        return self._seems_stalled(worker, given, asking) and await self._stays_so(worker, given)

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

    def _seems_stalled(self, worker: Assignment, given: Sequence[Assignment], asking: Asking) -> bool:
        job = self._jobs.get(worker.id)
        if job in self._held or worker.status == "queued":
            return True
        below = awaited_by(worker.id, given)
        is_waiting = (not job or job.channel.finished) and (bool(below) or worker.id in asking)
        return is_waiting and all(self._seems_stalled(one, given, asking) for one in below)

    async def _stays_so(self, worker: Assignment, given: Sequence[Assignment]) -> bool:
        """It looks just the same while its last step, or its next dispatch, is on the way."""
        before = self._standing(worker, given)
        await asyncio.sleep(_SETTLING_SECONDS)
        return self._standing(worker, await self._chat.assignments()) == before

    def _standing(self, worker: Assignment, given: Sequence[Assignment]) -> list[object]:
        """Of it and all below it."""
        below = [
            self._standing(one, given) for one in given if one.parent == worker.id and not one.background
        ]
        return [self._jobs.get(worker.id), next(one.status for one in given if one.id == worker.id), below]


def awaited_by(worker: str, given: Sequence[Assignment]) -> list[Assignment]:
    return [one for one in given if one.parent == worker and not (one.background or one.ended_at)]
