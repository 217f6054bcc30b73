"""One conversation as the supervisor knows it. Only `apply` changes it.

It is plain data, which a snapshot stores as it is. A change to its fields needs a new `snapshots.VERSION`.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from callboard.messages.entry_store import EntryStore
from callboard.messages.envelopes import Envelope
from callboard.messages.events import Assignment, Event, EventType, Summary
from callboard.messages.steps import Data
from callboard.messages.transcript import Entry
from callboard.messages.usage import Usage
from callboard.supervisor.journal.records import Queued
from callboard.supervisor.routing.event_log import EventLog
from callboard.supervisor.routing.turn_state import Ids, JobState, TurnState


@dataclass(slots=True)
class SessionState:
    log: list[bytes] = field(default_factory=list)
    inbox: list[Envelope] = field(default_factory=list)
    """Envelopes stay here until a saved step has dealt with them, so a cancelled turn loses none."""
    held: set[str] = field(default_factory=set)
    """The ids of the entries that the session has been given or has made."""
    barred: set[str] = field(default_factory=set)
    results: set[str] = field(default_factory=set)
    """The ids of the entries that hold its calls' results."""
    interrupted: bool = False
    opening: tuple[str, ...] = ()
    """The transcript of a worker's first assignment."""
    busy: bool = False
    """Whether an assignment is running in it."""
    named: Ids = field(default_factory=dict)
    """The named sessions of its workers, which last as long as it does."""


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

    entries: EntryStore = field(default_factory=EntryStore)
    blobs: set[str] = field(default_factory=set)
    """The references of the large attachments."""
    transcript_ids: list[str] = field(default_factory=list)
    position: int = 0
    edges: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The last transcript sent over each edge."""
    sessions: dict[str, SessionState] = field(default_factory=dict)
    unfinished: Ids = field(default_factory=dict)
    """The sessions of workflows' assignments that failed or were cancelled, kept for a retry."""
    assignments: dict[str, Assignment] = field(default_factory=dict)

    turn: TurnState | None = None
    queue: list[Queued] = field(default_factory=list)
    turns: dict[str, int] = field(default_factory=dict)
    """Every accepted message's id, with the number of events before it."""
    endings: dict[str, int] = field(default_factory=dict)
    """The `seq` of the last event of each turn that has ended or waits."""
    decided: dict[str, Decided] = field(default_factory=dict)
    handled: set[str] = field(default_factory=set)
    events: EventLog = field(default_factory=EventLog)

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

    @property
    def transcript(self) -> list[Entry]:
        return [self.entries[id] for id in self.transcript_ids]

    def ending(self, turn: str) -> Event | None:
        return self.events.at(self.endings[turn]) if turn in self.endings else None

    def resume(self) -> None:
        """The turn no longer waits for a person, so what was told to those who wait for it is void."""
        if self.current.paused:
            self.current.paused = False
            for turn in (self.current.id, *(queued.turn for queued in self.queue)):
                self.endings.pop(turn, None)

    def tell(self, type: EventType, job: JobState | None, turn: str | None = None, **details: Any) -> None:
        event = Event(
            type=type,
            turn=self.current.id if turn is None else turn,
            agent=job.agent if job else self.control or "",
            assignment=job.assignment_id if job else None,
            seq=len(self.events) + 1,
            at=self.now,
            **details,
        )
        self.events.append(event)

    def session(self, key: str) -> SessionState:
        return self.sessions.get(key) or self.sessions.setdefault(key, SessionState())

    def job(self, id: str) -> JobState | None:
        return self.turn.jobs.get(id) if self.turn else None

    def summary(self) -> Summary:
        ending = None if self.turn else self.ending(next(reversed(self.turns), ""))
        return Summary(
            id=self.id,
            status=self.status,
            agent=self.control,
            title=self.entries[self.transcript_ids[0]].text[:80] if self.transcript_ids else "",
            turns=len(self.turns),
            created_at=self.created,
            updated_at=self.now,
            usage=sum(self.turn.usage.values(), self.usage) if self.turn else self.usage,
            approvals=self.turn.pending if self.turn else (),
            error=ending.error if ending else None,
        )


def edge_of(envelope: Envelope) -> str:
    return f"{envelope.body.kind} {envelope.sender!r} {envelope.recipient!r}"
