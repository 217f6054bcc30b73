"""An open turn: its tree of jobs, which of them need a replica, and how long each has run.

The indexes here keep the cost of a step the same however many jobs there are. Only `apply` calls the
methods that change anything.
"""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field

from callboard.messages.envelopes import AssignmentBody, Envelope
from callboard.messages.events import Approval
from callboard.messages.steps import Outcome
from callboard.messages.usage import Usage

SUSPECT_CRASHES = 2
"""After so many crashes a job runs apart from other suspects, so that the next crash has one culprit."""

Ids = dict[str, None]
"""An ordered set."""


@dataclass(slots=True)
class OpenCall:
    tool: str
    started: bool = False


@dataclass(slots=True)
class JobState:
    id: str
    agent: str
    began: float
    assignment: Envelope | None = None
    parent: str | None = None
    children: Ids = field(default_factory=dict)
    holder: str | None = None
    epoch: int = 0
    permit: bool = False
    awaited: set[str] = field(default_factory=set)
    """While it is parked: the calls that have yet to return."""
    calls: dict[str, OpenCall] = field(default_factory=dict)
    ran: list[tuple[str, Outcome]] = field(default_factory=list)
    """The tools that this assignment and those below it have run, and how each ended."""
    crashes: int = 0
    stepped: bool = False
    """Whether the present holder has saved a step."""
    held: int = 0
    """How many of this job and those below it are with a replica. Its time runs while any is."""
    seconds_left: float | None = None
    """Of its timeout, when its time last stopped."""
    deadline: float | None = None
    """While its time runs: the turn's `seconds` at which it times out."""

    @property
    def session(self) -> str:
        return self.id if self.assignment else self.agent

    @property
    def task(self) -> AssignmentBody | None:
        body = self.assignment and self.assignment.body
        return body if isinstance(body, AssignmentBody) else None

    @property
    def assignment_id(self) -> str | None:
        return self.id if self.assignment else None

    @property
    def suspect(self) -> bool:
        return self.crashes >= SUSPECT_CRASHES


@dataclass(slots=True)
class TurnState:
    id: str
    began: float
    origin: str
    """Names the turn's trace: the caller's traceparent, or else the id of the user's entry."""
    jobs: dict[str, JobState] = field(default_factory=dict)
    ready: dict[str, Ids] = field(default_factory=dict)
    """The jobs that need a replica now, by agent."""
    held: int = 0
    """How many jobs are with a replica. The turn's time runs while any is."""
    seconds: float = 0.0
    deadlines: list[tuple[float, str]] = field(default_factory=list)
    """A heap of jobs' deadlines. Those below the first may be out of date."""
    approvals: dict[str, tuple[Approval, str]] = field(default_factory=dict)
    """Each undecided approval, with the id of the job that asked."""
    permits: int = 0
    handoffs: int = 0
    usage: dict[str, Usage] = field(default_factory=dict)
    paused: bool = False

    @property
    def pending(self) -> tuple[Approval, ...]:
        return tuple(approval for approval, _ in self.approvals.values())

    def lineage(self, job: JobState) -> Iterator[JobState]:
        yield job
        while job.parent:
            yield (job := self.jobs[job.parent])

    def add(self, job: JobState) -> None:
        self.jobs[job.id] = job
        if job.parent:
            self.jobs[job.parent].children[job.id] = None
        self.make_ready(job)

    def remove(self, job: JobState) -> None:
        self.release(job)
        self._leave_ready(job)
        if job.parent:
            del self.jobs[job.parent].children[job.id]
        del self.jobs[job.id]

    def make_ready(self, job: JobState) -> None:
        if not job.holder:
            self.ready.setdefault(job.agent, {})[job.id] = None

    def _leave_ready(self, job: JobState) -> None:
        if job.id in (ids := self.ready.get(job.agent, {})):
            del ids[job.id]
            if not ids:
                del self.ready[job.agent]

    def hold(self, job: JobState, holder: str) -> None:
        self._leave_ready(job)
        job.holder, self.held = holder, self.held + 1
        for above in self.lineage(job):
            above.held += 1
            if above.held == 1 and above.seconds_left is not None:
                above.deadline = self.seconds + above.seconds_left
                heapq.heappush(self.deadlines, (above.deadline, above.id))

    def release(self, job: JobState) -> None:
        if not job.holder:
            return
        job.holder, self.held = None, self.held - 1
        for above in self.lineage(job):
            above.held -= 1
            if not above.held and above.deadline is not None:
                above.seconds_left, above.deadline = above.deadline - self.seconds, None
        while self.deadlines and not self._is_current(*self.deadlines[0]):
            heapq.heappop(self.deadlines)

    def _is_current(self, deadline: float, job: str) -> bool:
        return job in self.jobs and self.jobs[job].deadline == deadline
