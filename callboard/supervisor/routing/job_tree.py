"""The jobs of an open turn, or of one piece of background work, which share a budget and a clock.

The indexes here keep the cost of a step the same however many jobs there are. Only `apply` calls the
methods that change anything.
"""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from callboard.messages.envelopes import AssignmentBody, Envelope, Outcome
from callboard.messages.usage import Usage
from callboard.messages.waits import Awaited, Takeover

SUSPECT_CRASHES = 2
"""After so many crashes a job runs apart from other suspects, so that the next crash has one culprit."""

Ids = dict[str, None]
"""An ordered set."""


@dataclass(slots=True)
class OpenCall:
    tool: str
    is_private: bool | None = None
    started: bool = False
    started_at: float | None = None
    is_deferring: bool = False
    """A deferred tool runs, and has yet to give its reference."""


Unit = Literal["tokens", "cost"]
UNITS: tuple[Unit, ...] = ("tokens", "cost")


@dataclass(frozen=True, slots=True)
class Allowance:
    """A limit on tokens or cost that a job counts against, together with others."""

    unit: Unit
    owner: str
    """The turn of a message, or an assignment that states a limit of its own."""
    limit: float | None = None
    """None for the team's."""

    @property
    def key(self) -> str:
        return f"{self.unit} {self.owner}"


def team_allowances(cause: str) -> tuple[Allowance, ...]:
    return tuple(Allowance(unit, cause) for unit in UNITS)


@dataclass(slots=True)
class JobState:
    id: str
    agent: str
    began: float
    session: str
    assignment: Envelope | None = None
    parent: str | None = None
    background: str | None = None
    """The id of the background work that it is part of."""
    assigner_session: str | None = None
    early_corrections: list[Envelope] = field(default_factory=list)
    """Those that came while it waited for room. Its session may be another's meanwhile."""
    children: dict[str, str] = field(default_factory=dict)
    """The jobs of its open assignments, by call."""
    queue: dict[str, Ids] = field(default_factory=dict)
    """Those of them that wait for room, by the session that they will run in."""
    queued: int = 0
    attempt: int = 1
    permits: int = 0
    """Given to this job and those below it."""
    allowances: tuple[Allowance, ...] = ()
    has_open_run: bool = False
    timers: Ids = field(default_factory=dict)
    holder: str | None = None
    moved_at: float | None = None
    """When it was last dispatched, saved a step, or ended a wait for a model's limits."""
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
    is_stalled: bool = False
    """It is with a replica, but waits for a model's limits."""
    held: int = 0
    """How many of this job and those below it are with a replica, and not stalled. Its time runs then."""
    seconds_left: float | None = None
    """Of its timeout or its limit, whichever is nearer, when its time last stopped."""
    seconds_beyond: float | None = None
    """What its limit leaves after that, for later attempts."""
    deadline: float | None = None
    """While its time runs: the turn's `seconds` at which it times out."""

    @property
    def task(self) -> AssignmentBody | None:
        body = self.assignment and self.assignment.body
        return body if isinstance(body, AssignmentBody) else None

    @property
    def handle(self) -> str | None:
        return task.handle if (task := self.task) else None

    @property
    def name(self) -> str:
        return self.handle or self.agent

    @property
    def internal(self) -> str | None:
        return task.internal if (task := self.task) else None

    @property
    def assignment_id(self) -> str | None:
        return self.id if self.assignment and not self.internal else None

    @property
    def suspect(self) -> bool:
        return self.crashes >= SUSPECT_CRASHES


@dataclass(slots=True)
class JobTree:
    id: str
    """The turn's, or that of the background assignment at its root."""
    began: float
    origin: str
    """Names the turn's trace: the caller's traceparent, or else the id of the user's entry."""
    started_in: str | None = None
    """For background work: the turn that it goes back to."""
    cause: str = ""
    """The turn of the message that it all goes back to, and whose limits it counts against."""
    member: str | None = None
    """For background work: the member that was in control when it began."""
    depth: int = 0
    """For a compensation: how far down its job was."""
    ends_at: float | None = None
    """For a compensation: when it may wait no longer."""
    is_from_timer: bool = False
    is_handed_back: bool = False
    """Whether its newest handoff ended a takeover."""
    takeover: Takeover | None = None
    """For a turn that staff began, until the person hands on."""
    release: str = ""
    elapsed: float = 0.0
    """Unlike `seconds`, this has the waits for a replica and for a model's limits."""
    ms: tuple[int, ...] = (0, 0, 0)
    """Spent on waiting, in models, and in tools."""
    jobs: dict[str, JobState] = field(default_factory=dict)
    ready: dict[str, Ids] = field(default_factory=dict)
    """The jobs that need a replica now, by agent."""
    held: int = 0
    """How many jobs are with a replica."""
    stalled: int = 0
    seconds: float = 0.0
    deadlines: list[tuple[float, str]] = field(default_factory=list)
    """A heap of jobs' deadlines. Those below the first may be out of date."""
    queueing: Ids = field(default_factory=dict)
    """The jobs that have a queue."""
    timers: dict[str, tuple[float, str]] = field(default_factory=dict)
    """When each falls due, and its job. A sleep's id is its call's, and a pause's is its job's."""
    due: list[tuple[float, str]] = field(default_factory=list)
    """A heap of the timers. Those below the first may be gone."""
    waits: dict[str, tuple[Awaited, str]] = field(default_factory=dict)
    """Each open approval and pending call, with the id of its job."""
    unfinished: Ids = field(default_factory=dict)
    """For background work: as `State.unfinished`."""
    permits: int = 0
    handoffs: int = 0
    usage: dict[str, Usage] = field(default_factory=dict)
    paused: bool = False

    @property
    def is_active(self) -> bool:
        return bool(self.held or self.ready)

    @property
    def is_waiting(self) -> bool:
        """Whether nothing in it can go on without an answer from outside."""
        return not (self.held or self.ready or self.timers)

    @property
    def root(self) -> JobState:
        """The job in control, or the background assignment itself."""
        return next(iter(self.jobs.values()))

    @property
    def is_timed(self) -> bool:
        """Whether the turn's time runs."""
        return self.held > self.stalled

    def lineage(self, job: JobState) -> Iterator[JobState]:
        yield job
        while job.parent:
            yield (job := self.jobs[job.parent])

    def add(self, job: JobState, *, queued: bool = False) -> None:
        self.jobs[job.id] = job
        if job.parent and job.task:
            parent = self.jobs[job.parent]
            parent.children[job.task.call] = job.id
            if queued:
                parent.queue.setdefault(job.session, {})[job.id] = self.queueing[parent.id] = None
                parent.queued += 1

    def is_queued(self, job: JobState) -> bool:
        return job.parent is not None and job.id in self.jobs[job.parent].queue.get(job.session, ())

    def leave_queue(self, job: JobState) -> None:
        parent = self.jobs[job.parent or ""]
        parent.queued -= 1
        _discard(parent.queue, job.session, job.id)
        if not parent.queued:
            del self.queueing[parent.id]

    def stop(self, job: JobState) -> None:
        """It is neither with a replica nor wants one, and none of its timers stands."""
        self.let_go(job)
        _discard(self.ready, job.agent, job.id)
        for id in list(job.timers):
            self.remove_timer(id)

    def remove(self, job: JobState) -> None:
        self.stop(job)
        if self.is_queued(job):
            self.leave_queue(job)
        if job.parent and job.task:
            del self.jobs[job.parent].children[job.task.call]
        del self.jobs[job.id]

    def add_timer(self, id: str, at: float, job: JobState) -> None:
        self.timers[id], job.timers[id] = (at, job.id), None
        heapq.heappush(self.due, (at, id))

    def remove_timer(self, id: str) -> None:
        if timer := self.timers.pop(id, None):
            del self.jobs[timer[1]].timers[id]
        while self.due and self.due[0][1] not in self.timers:
            heapq.heappop(self.due)

    def make_ready(self, job: JobState) -> None:
        if not job.holder:
            self.ready.setdefault(job.agent, {})[job.id] = None

    def hold(self, job: JobState, holder: str) -> None:
        _discard(self.ready, job.agent, job.id)
        job.holder, self.held = holder, self.held + 1
        self._start_time(job)

    def stall(self, job: JobState, is_stalled: bool) -> None:
        if job.is_stalled != is_stalled:
            job.is_stalled = is_stalled
            self.stalled += 1 if is_stalled else -1
            (self._stop_time if is_stalled else self._start_time)(job)

    def _start_time(self, job: JobState) -> None:
        for above in self.lineage(job):
            above.held += 1
            if above.held == 1 and above.seconds_left is not None:
                above.deadline = self.seconds + above.seconds_left
                heapq.heappush(self.deadlines, (above.deadline, above.id))

    def let_go(self, job: JobState) -> None:
        if not job.holder:
            return
        self.stall(job, False)
        job.holder, self.held = None, self.held - 1
        self._stop_time(job)

    def _stop_time(self, job: JobState) -> None:
        for above in self.lineage(job):
            above.held -= 1
            if not above.held and above.deadline is not None:
                above.seconds_left, above.deadline = above.deadline - self.seconds, None
        while self.deadlines and not self._is_current(*self.deadlines[0]):
            heapq.heappop(self.deadlines)

    def _is_current(self, deadline: float, job: str) -> bool:
        return job in self.jobs and self.jobs[job].deadline == deadline


def _discard(groups: dict[str, Ids], key: str, id: str) -> None:
    if id in (ids := groups.get(key, {})):
        del ids[id]
        if not ids:
            del groups[key]
