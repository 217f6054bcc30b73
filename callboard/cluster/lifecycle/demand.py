"""How many replicas an agent should have, given the jobs that it has had."""

import math
from collections import deque

from callboard.cluster.lifecycle.supervision import Supervision

_BURST_SECONDS = 2.0
"""Load that passes sooner is gone before a new replica would serve."""


class Demand:
    def __init__(self, policy: Supervision, least: int, most: int) -> None:
        self.least = least
        self.most = most
        self.is_elastic = least < most
        self._policy = policy
        self._needs: deque[tuple[float, int]] = deque()

    def set(self, replicas: int) -> None:
        """A person's word: the count itself, or for an agent that follows the load, its floor."""
        self.least = replicas
        self._needs.clear()

    def note(self, now: float, jobs: int) -> None:
        need = max(self.least, min(math.ceil(jobs / self._policy.jobs_per_replica), self.most))
        self._needs.append((now, need))

    def replicas(self, now: float, jobs: int, present: int) -> int:
        """Grows once the load has lasted a moment, and shrinks once it has been lower for a long while."""
        self.note(now, jobs)
        longest = max(_BURST_SECONDS, self._policy.shrink_after)
        while len(self._needs) > 1 and self._needs[1][0] <= now - longest:
            self._needs.popleft()
        if lately := self._since(now - _BURST_SECONDS):
            present = max(present, min(lately))
        if for_long := self._since(now - self._policy.shrink_after):
            present = min(present, max(for_long))
        return present

    def _since(self, start: float) -> list[int]:
        """Empty unless the record goes back that far."""
        return [need for time, need in self._needs if time >= start] if self._needs[0][0] <= start else []
