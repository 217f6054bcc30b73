"""One conversation as the supervisor knows it. Only `apply` changes it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from callboard.messages.envelopes import AssignmentBody, Envelope, ReturnBody, VerdictBody
from callboard.messages.events import Approval, Event, Summary
from callboard.messages.steps import Data, Outcome
from callboard.messages.transcript import Entry
from callboard.messages.usage import Usage
from callboard.supervisor.journal.records import Queued

SUSPECT_CRASHES = 2
"""After so many crashes a job runs apart from other suspects, so that the next crash has one culprit."""


@dataclass(slots=True)
class SessionState:
    log: list[bytes] = field(default_factory=list)
    inbox: list[Envelope] = field(default_factory=list)
    """Envelopes stay here until a saved step has dealt with them, so a cancelled turn loses none."""
    held: set[str] = field(default_factory=set)
    """The ids of the entries that the session has been given or has made."""
    barred: set[str] = field(default_factory=set)
    interrupted: bool = False


@dataclass(slots=True)
class OpenCall:
    tool: str
    started: bool = False


@dataclass(slots=True, eq=False)
class JobState:
    id: str
    agent: str
    began: float
    assignment: Envelope | None = None
    parent: "JobState | None" = None
    holder: str | None = None
    epoch: int = 0
    permit: bool = False
    parked_on: tuple[str, ...] | None = None
    calls: dict[str, OpenCall] = field(default_factory=dict)
    ran: list[tuple[str, Outcome]] = field(default_factory=list)
    """The tools that this assignment and those below it have run, and how each ended."""
    seconds: float = 0.0
    crashes: int = 0
    stepped: bool = False
    """Whether the present holder has saved a step."""

    @property
    def session(self) -> str:
        return self.id if self.assignment else self.agent

    @property
    def task(self) -> AssignmentBody | None:
        return (
            self.assignment.body
            if self.assignment and isinstance(self.assignment.body, AssignmentBody)
            else None
        )

    @property
    def assignment_id(self) -> str | None:
        return self.id if self.assignment else None

    @property
    def suspect(self) -> bool:
        return self.crashes >= SUSPECT_CRASHES

    def lineage(self) -> Iterator["JobState"]:
        job: JobState | None = self
        while job:
            yield job
            job = job.parent


@dataclass(slots=True)
class TurnState:
    id: str
    began: float
    origin: str
    """Names the turn's trace: the caller's traceparent, or else the id of the user's entry."""
    jobs: dict[str, JobState] = field(default_factory=dict)
    approvals: dict[str, tuple[Approval, JobState]] = field(default_factory=dict)
    permits: int = 0
    handoffs: int = 0
    seconds: float = 0.0
    usage: dict[str, Usage] = field(default_factory=dict)
    paused: bool = False

    @property
    def pending(self) -> tuple[Approval, ...]:
        return tuple(approval for approval, _ in self.approvals.values())

    def children(self, job: JobState) -> list[JobState]:
        return [child for child in self.jobs.values() if child.parent is job]

    def running(self) -> set[JobState]:
        """The jobs whose clocks run: those that a replica holds, and their assigners."""
        return {job for held in self.jobs.values() if held.holder for job in held.lineage()}


@dataclass(frozen=True, slots=True)
class Decided:
    turn: str
    outcome: Literal["approved", "denied", "expired", "lapsed"]
    arguments: str | None = None


@dataclass(slots=True)
class State:
    id: str
    created: float = 0.0
    now: float = 0.0
    control: str | None = None
    closing: bool = False
    closed: bool = False
    data: Data = field(default_factory=dict)
    usage: Usage = field(default_factory=Usage)

    entries: dict[str, Entry] = field(default_factory=dict)
    transcript: list[Entry] = field(default_factory=list)
    position: int = 0
    edges: dict[tuple[str, str, str], tuple[str, ...]] = field(default_factory=dict)
    """The last transcript sent over each edge."""
    sessions: dict[str, SessionState] = field(default_factory=dict)

    turn: TurnState | None = None
    queue: list[Queued] = field(default_factory=list)
    turns: dict[str, int] = field(default_factory=dict)
    """Every accepted message's id, with the number of events before it."""
    endings: dict[str, Event] = field(default_factory=dict)
    """The last event of each turn that has ended or waits."""
    decided: dict[str, Decided] = field(default_factory=dict)
    handled: set[str] = field(default_factory=set)
    events: list[Event] = field(default_factory=list)

    @property
    def exists(self) -> bool:
        return self.created > 0

    @property
    def current(self) -> TurnState:
        assert self.turn, "no turn is open"
        return self.turn

    @property
    def status(self) -> Literal["idle", "running", "waiting", "closed"]:
        if self.turn:
            return "waiting" if self.turn.paused else "running"
        return "closed" if self.closed else "idle"

    def session(self, key: str) -> SessionState:
        return self.sessions.get(key) or self.sessions.setdefault(key, SessionState())

    def job(self, id: str) -> JobState | None:
        return self.turn.jobs.get(id) if self.turn else None

    def is_ready(self, job: JobState) -> bool:
        """Whether the job needs a replica now."""
        if job.holder or job.parked_on is None:
            return not job.holder
        bodies = [envelope.body for envelope in self.sessions[job.session].inbox]
        returned = {body.call for body in bodies if isinstance(body, ReturnBody)}
        return any(isinstance(body, VerdictBody) for body in bodies) or returned.issuperset(job.parked_on)

    def summary(self) -> Summary:
        ending = None if self.turn else self.endings.get(next(reversed(self.turns), ""))
        return Summary(
            id=self.id,
            status=self.status,
            agent=self.control,
            title=self.transcript[0].text[:80] if self.transcript else "",
            turns=len(self.turns),
            created_at=self.created,
            updated_at=self.now,
            usage=sum(self.turn.usage.values(), self.usage) if self.turn else self.usage,
            approvals=self.turn.pending if self.turn else (),
            error=ending.error if ending else None,
        )


def edge_of(envelope: Envelope) -> tuple[str, str, str]:
    return envelope.body.kind, envelope.sender, envelope.recipient
