"""Whether a worker has stalled: it waits, and nothing that it waits for can go on.

It rests on one answer of the supervisor's, so a step or a dispatch that is on its way never looks like that.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from callboard import requests as q
from callboard.messages.events import Assignment

Dispatch = tuple[str, int | None]
"""A job and its epoch."""


@dataclass(frozen=True, slots=True)
class Standstill:
    found: q.WorkerWaits
    unanswered: Collection[str]
    held: Collection[Dispatch]
    stuck: Collection[tuple[Dispatch, str]]
    """The calls that wait to be cut off."""
    alarms_left: Mapping[str, int]
    """For each worker that was cut off: how many more of its timers had rung by then."""

    @property
    def assignments(self) -> tuple[Assignment, ...]:
        return self.found.assignments

    def has_ended(self, worker: str) -> bool:
        return any(one.id == worker and one.ended_at for one in self.assignments)

    def has_stalled(self, worker: str) -> bool:
        if not (waits := self.found.waits.get(worker)):
            return False
        if not all(self.has_stalled(one) for one in waits.workers):
            return False
        dispatch = (worker, waits.epoch)
        if dispatch in self.held:
            return True
        if waits.can_go_on or waits.is_paused or any(id not in self.unanswered for id in waits.answers):
            return False
        if self._is_to_wake(worker):
            return False
        if waits.epoch is not None:
            stuck = {call for where, call in self.stuck if where == dispatch}
            return bool(stuck) and stuck.issuperset(waits.tools)
        return bool(waits.workers or waits.answers or waits.sleeps)

    def holds_up(self, worker: str) -> bool:
        """Whether its assigner has stalled too."""
        return any(worker in waits.workers and self.has_stalled(id) for id, waits in self.found.waits.items())

    def needs_alarm(self, worker: str) -> bool:
        """Whether it, or a worker below it, waits for a timer that is to ring."""
        if not (waits := self.found.waits.get(worker)):
            return False
        return waits.is_paused or self._is_to_wake(worker) or any(map(self.needs_alarm, waits.workers))

    def _is_to_wake(self, worker: str) -> bool:
        """All timers ring, except those that had not when their worker was cut off."""
        return self.found.waits[worker].sleeps and self.alarms_left.get(worker, 1) > 0
