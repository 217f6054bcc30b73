"""One conversation as the supervisor knows it. Only `apply` changes it."""

from dataclasses import dataclass, field
from typing import Literal

from callboard.messages.envelopes import Envelope
from callboard.messages.events import Event, Summary
from callboard.messages.steps import Data
from callboard.messages.transcript import Entry
from callboard.messages.usage import Usage
from callboard.supervisor.journal.records import Queued
from callboard.supervisor.routing.turn_state import JobState, TurnState


@dataclass(slots=True)
class SessionState:
    log: list[bytes] = field(default_factory=list)
    inbox: list[Envelope] = field(default_factory=list)
    """Envelopes stay here until a saved step has dealt with them, so a cancelled turn loses none."""
    held: set[str] = field(default_factory=set)
    """The ids of the entries that the session has been given or has made."""
    barred: set[str] = field(default_factory=set)
    interrupted: bool = False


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
