"""Telling when a worker has come as far as it can, so that it is cut off where it waited in the recording."""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Sequence

from callboard.actors.job import JobContext
from callboard.messages.envelopes import AlarmBody
from callboard.messages.events import Assignment


class Stalls:
    def __init__(self) -> None:
        self._jobs: dict[str, JobContext] = {}
        """The newest dispatch of each assignment."""
        self._alarms: defaultdict[str, set[str]] = defaultdict(set)
        self._held: set[JobContext] = set()

    def dispatched(self, job: JobContext) -> None:
        self._jobs[job.id] = job
        self._alarms[job.id].update(one.id for one in job.frame.inbox if isinstance(one.body, AlarmBody))

    def alarms_of(self, assignment: str) -> int:
        return len(self._alarms[assignment])

    async def hold(self, job: JobContext) -> None:
        """Until it is cancelled with its assigner."""
        job.channel.queueing(True)  # Its clock stands still meanwhile.
        self._held.add(job)
        await asyncio.Future()

    def is_stalled(self, worker: Assignment, running: Sequence[Assignment], asking: Collection[str]) -> bool:
        """`asking` are the assignments that wait for an answer that never came."""
        job = self._jobs.get(worker.id)
        if job in self._held or worker.status == "queued":
            return True
        below = [one for one in running if one.parent == worker.id and not one.background]
        is_waiting = bool(job and job.channel.finished and (below or worker.id in asking))
        return is_waiting and all(self.is_stalled(one, running, asking) for one in below)
