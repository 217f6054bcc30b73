"""When an actor counts as frozen, how often it may be brought back, and when it needs company."""

from collections import deque
from dataclasses import dataclass

from callboard.team.checks import check_count, check_seconds

_STEADY_SECONDS = 5.0
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 5.0


@dataclass(frozen=True, kw_only=True)
class Supervision:
    frozen_after: float = 15.0
    """Seconds for which an actor's event loop may stand still before the actor is replaced."""
    restarts: int = 30
    within: float = 300.0
    """An actor that needs more than `restarts` in so many seconds stays down until these have passed."""
    jobs_per_replica: int = 20
    """An agent with `replicas=(low, high)` gets a replica for every so many jobs that it has at once."""
    shrink_after: float = 60.0
    """Seconds for which such an agent must have had a replica too many before that is drained."""

    def __post_init__(self) -> None:
        check_seconds("Supervision: frozen_after", self.frozen_after)
        check_count("Supervision: restarts", self.restarts, least=1)
        check_seconds("Supervision: within", self.within)
        check_count("Supervision: jobs_per_replica", self.jobs_per_replica, least=1)
        check_seconds("Supervision: shrink_after", self.shrink_after)


class Restarts:
    """One actor's record."""

    def __init__(self, policy: Supervision) -> None:
        self.count = 0
        self._policy = policy
        self._times: deque[float] = deque()
        self._short_incarnations = 0

    def after_death(self, now: float, lived: float) -> tuple[float, bool]:
        """How long to wait before the next incarnation, and whether that is because the bound is reached."""
        self.count += 1
        while self._times and self._times[0] <= now - self._policy.within:
            self._times.popleft()
        self._times.append(now)
        if len(self._times) > self._policy.restarts:
            return self._times[0] + self._policy.within - now, True
        self._short_incarnations = self._short_incarnations + 1 if lived < _STEADY_SECONDS else 0
        return min(_FIRST_PAUSE * (2**self._short_incarnations - 1), _LONGEST_PAUSE), False
