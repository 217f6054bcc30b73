"""One conversation as the supervisor knows it. Only `apply` changes it.

It is plain data, which a snapshot stores as it is. A change to its fields needs a new `snapshots.VERSION`.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from callboard.journal.records import Queued
from callboard.messages.entry_store import EntryStore
from callboard.messages.envelopes import CorrectionBody, Envelope
from callboard.messages.errors import NotFound, Problem
from callboard.messages.events import Assignment, Event, EventType, Reply, Summary
from callboard.messages.files.values import Access
from callboard.messages.ownership import Ownership
from callboard.messages.steps import Rank
from callboard.messages.transcript import Entry
from callboard.messages.usage import BatchTag, Usage
from callboard.messages.values import Data
from callboard.messages.waits import Approval, Pending, Takeover
from callboard.supervisor.routing.file_state import FileState
from callboard.supervisor.routing.job_tree import Ids, JobState, JobTree, OpenCall


@dataclass(slots=True, eq=False)
class EventLog:
    items: list[Any] = field(default_factory=list)
    """Each is an `Event`, or still its plain data."""

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Event]:
        return iter(self.after(0))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, EventLog) and self.after(0) == other.after(0)

    def append(self, event: Event) -> None:
        self.items.append(event)

    def at(self, seq: int) -> Event:
        if not isinstance(event := self.items[seq - 1], Event):
            event = self.items[seq - 1] = Event.model_validate(event)
        return event

    def after(self, seq: int) -> list[Event]:
        return [self.at(later) for later in range(seq + 1, len(self.items) + 1)]


@dataclass(frozen=True, slots=True)
class Handle:
    """One session of a supervised worker, as its assigner knows it."""

    worker: str
    session: str
    """Its name among those of the assigner."""
    key: str
    """In `State.sessions`."""
    newest: str
    """The id of its newest assignment."""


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
    handles: dict[str, Handle] = field(default_factory=dict)
    undelivered: dict[str, list[Envelope]] = field(default_factory=dict)
    """In a workflow's, by task: corrections to an assignment that ended in the queue, kept for a retry."""
    files: Access = field(default_factory=Access)
    said: str | None = None
    """In a worker's: the entry with its newest text in this assignment."""
    recent_tools: tuple[str, ...] = ()
    shown: tuple[str, ...] = ()
    """In a person's: the entries that they were last given to read."""
    is_orphan: bool = False
    """It is kept only until an internal job or background work has ended in it."""


@dataclass(frozen=True, slots=True, kw_only=True)
class CutRun:
    """A workflow's function that was ended from outside, and has yet to run its `finally` blocks."""

    agent: str
    depth: int
    is_resumable: bool
    is_put_off: bool = False
    """Until its session ends."""
    work: str | None = None
    """The background work that it was part of."""
    turn: str
    origin: str
    cause: str
    member: str
    release: str


@dataclass(frozen=True, slots=True)
class Settled:
    """How an approval or a pending call ended."""

    turn: str
    outcome: Literal["approved", "denied", "ok", "error", "expired", "lapsed"]
    detail: str | None = None
    """What a repeat must agree with: the edited arguments, or a digest of the result."""
    is_pending: bool = False
    reference: str | None = None


@dataclass(slots=True)
class State:
    id: str
    created: float = 0.0
    now: float = 0.0
    owner: str | None = None
    tenant: str | None = None
    release: str = ""
    """Under which work begins."""
    control: str | None = None
    closing: bool = False
    closed: bool = False
    data: Data = field(default_factory=dict)
    usage: Usage = field(default_factory=Usage)
    usage_by_agent: dict[str, Usage] = field(default_factory=dict)
    """Unlike `usage`, with that of the open work."""
    spent: dict[str, float] = field(default_factory=dict)
    """By the key of each `Allowance`."""
    batch: BatchTag | None = None
    """The newest, for as long as work of the batch may be left."""
    batch_turns: set[str] = field(default_factory=set)
    """Whatever these cause is the batch's."""
    is_batch_spent: bool = False

    entries: EntryStore = field(default_factory=EntryStore)
    blobs: set[str] = field(default_factory=set)
    """The references of the large attachments."""
    files: FileState = field(default_factory=FileState)
    transcript_ids: list[str] = field(default_factory=list)
    position: int = 0
    edges: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The last transcript sent over each edge."""
    left_by: dict[str, tuple[str, bool]] = field(default_factory=dict)
    """For each member: the target of its last handoff, and whether that had a filter."""
    acted: set[str] = field(default_factory=set)
    """The members under whose control a tool or background work has begun, since the newest message."""
    sessions: dict[str, SessionState] = field(default_factory=dict)
    unfinished: Ids = field(default_factory=dict)
    """The sessions of workflows' assignments that failed or were cancelled, kept for a retry."""
    assignments: dict[str, Assignment] = field(default_factory=dict)

    turn: JobTree | None = None
    background: dict[str, JobTree] = field(default_factory=dict)
    cut_runs: dict[str, CutRun] = field(default_factory=dict)
    """By session."""
    internal_jobs: int = 0
    """How many there have been. They stand in `background` while they run."""
    cleaned_up: dict[str, str] = field(default_factory=dict)
    """The compensations that have ended, each with the turn whose reply stands for it."""
    last_turn: str = ""
    """The last to have run or failed. One that came later may have joined another, or been withdrawn."""
    queue: list[Queued] = field(default_factory=list)
    timers: dict[str, Queued] = field(default_factory=dict)
    """The notes that are not yet due."""
    unprompted: int = 0
    """Turns, and background work begun in the background, since a user or an application last wrote."""
    unknown_calls: Ids = field(default_factory=dict)
    """The keys of the background calls whose outcome is unknown."""
    client_tools: str | None = None
    turns: dict[str, int] = field(default_factory=dict)
    """Every accepted message's id, with the number of events before it."""
    notes: set[str] = field(default_factory=set)
    """The ids of notes, and of background work, whose outcome will be one."""
    digests: dict[str, str] = field(default_factory=dict)
    """Of each message and note, by which a repeat is recognised."""
    finished_by: dict[str, str] = field(default_factory=dict)
    """For a batch: the digest of the team under which each turn was done."""
    scheduled_at: dict[str, float] = field(default_factory=dict)
    """For each timer."""
    firings: dict[str, str] = field(default_factory=dict)
    """For each schedule that has fired: the turn of its newest firing."""
    withdrawn: set[str] = field(default_factory=set)
    """The ids of the notes that were cancelled, and have not been used again."""
    cut_takeover: Takeover | None = None
    """That of the newest turn, for its retry."""
    retries: set[str] = field(default_factory=set)
    joined: dict[str, str] = field(default_factory=dict)
    """For each message that got no turn of its own: the turn that it joined."""
    endings: dict[str, int] = field(default_factory=dict)
    """The `seq` of the last event of each turn that has ended or waits."""
    settled: dict[str, Settled] = field(default_factory=dict)
    handled: set[str] = field(default_factory=set)
    corrections: dict[str, int] = field(default_factory=dict)
    """The `seq` of each one's event, by the id of its envelope."""
    events: EventLog = field(default_factory=EventLog)

    @property
    def exists(self) -> bool:
        return self.created > 0

    @property
    def current(self) -> JobTree:
        assert self.turn, "no turn is open"
        return self.turn

    @property
    def trees(self) -> list[JobTree]:
        return [self.turn, *self.background.values()] if self.turn else [*self.background.values()]

    @property
    def is_active(self) -> bool:
        """Whether any job is with a replica, or needs one."""
        if self.turn and self.turn.is_active:
            return True
        return any(work.is_active for work in self.background.values())

    @property
    def open_notes(self) -> int:
        return len(self.timers) + sum(queued.entry.role == "note" for queued in self.queue)

    @property
    def status(self) -> Literal["idle", "running", "waiting", "closed"]:
        if self.turn:
            return "waiting" if self.turn.paused else "running"
        if self.queue:  # The next turn waits for an internal job.
            return "running"
        return "closed" if self.closed else "idle"

    @property
    def transcript(self) -> list[Entry]:
        return [self.entries[id] for id in self.transcript_ids]

    def check_owner(self, whose: Ownership) -> None:
        """Another's conversation is answered for as one that does not exist."""
        if self.exists and not (whose.owner in (None, self.owner) and whose.tenant in (None, self.tenant)):
            raise NotFound(f"There is no conversation {self.id!r}.")

    def knows(self, turn: str) -> bool:
        """A timer and background work have the id of the turn that they will start."""
        return turn in self.turns or turn in self.timers or turn in self.background or turn in self.endings

    def ending(self, turn: str) -> Event | None:
        if (work := self.background.get(turn)) and work.is_waiting:
            reply = Reply(id=turn, status="waiting", agent=self.control or "", **waits_of([work]))
            return Event(type="done", turn=turn, agent=reply.agent, reply=reply)
        if turn in self.cleaned_up and not self.knows(turn):
            ending = self.ending(self.cleaned_up[turn])
            return ending and self._without_settled(ending)
        turn = self.joined.get(turn, turn)
        return self.events.at(self.endings[turn]) if turn in self.endings else None

    def _without_settled(self, ending: Event) -> Event:
        if not (reply := ending.reply):
            return ending
        waits = {
            kind: tuple(one for one in getattr(reply, kind) if one.id not in self.settled)
            for kind in ("approvals", "pending")
        }
        return ending.model_copy(update={"reply": reply.model_copy(update=waits)})

    @property
    def failure(self) -> Problem | None:
        """That of the last turn, unless another is under way."""
        ending = None if self.turn or self.queue else self.ending(self.last_turn)
        return ending.error if ending else None

    def resume(self, tree: JobTree) -> None:
        """The turn no longer waits as it did, so what was told to those who wait for it is void."""
        if tree.paused:
            tree.paused = False
            for turn in (tree.id, *(queued.turn for queued in self.queue)):
                self.endings.pop(turn, None)

    def tell(self, type: EventType, job: JobState | None, turn: str | None = None, **details: Any) -> None:
        event = Event(
            type=type,
            turn=(job and job.background) or self.current.id if turn is None else turn,
            agent=job.agent if job else self.control or "",
            assignment=job.assignment_id if job else None,
            seq=len(self.events) + 1,
            at=self.now,
            **details,
        )
        self.events.append(event)

    def tell_result(self, job: JobState, id: str, call: OpenCall, **details: Any) -> None:
        self.tell("tool_result", job, call=id, tool=call.tool, is_private=call.is_private, **details)

    def session(self, key: str) -> SessionState:
        return self.sessions.get(key) or self.sessions.setdefault(key, SessionState())

    def job(self, id: str) -> JobState | None:
        if self.turn and id in self.turn.jobs:
            return self.turn.jobs[id]
        return next((work.jobs[id] for work in self.background.values() if id in work.jobs), None)

    def open_job(self, id: str | None) -> JobState:
        job = self.job(id or "")
        assert job, f"no job {id!r} is open"
        return job

    def tree_of(self, job: JobState) -> JobTree:
        return self.background[job.background] if job.background else self.current

    def unread(self, worker: JobState) -> int:
        """How many corrections it has yet to take."""
        is_queued = self.tree_of(worker).is_queued(worker)
        waiting = worker.early_corrections if is_queued else self.session(worker.session).inbox
        return sum(isinstance(envelope.body, CorrectionBody) for envelope in waiting)

    def member_of(self, tree: JobTree) -> str:
        """The member whose work it is."""
        return tree.member or self.control or ""

    def is_over(self, session: str) -> bool:
        """Whether no message can reach it any more."""
        return self.closed or self.sessions[session].is_orphan

    @property
    def works(self) -> dict[str, JobTree]:
        """The background work that the team began."""
        return {id: work for id, work in self.background.items() if not work.root.internal}

    def waiting_for(self, id: str) -> JobState | None:
        """The job with this open approval, pending call or sleep."""
        for tree in self.trees:
            if found := tree.waits.get(id) or tree.timers.get(id):
                return tree.jobs[found[1]]
        return None

    def batch_of(self, tree: JobTree) -> BatchTag | None:
        return self.batch if self.batch and tree.cause in self.batch_turns else None

    def rank(self, tree: JobTree) -> Rank:
        return "batch" if self.batch_of(tree) else "timer" if tree.is_from_timer else "live"

    def summary(self) -> Summary:
        return Summary(
            id=self.id,
            status=self.status,
            owner=self.owner,
            tenant=self.tenant,
            agent=self.control,
            title=_title_of(self.entries[self.transcript_ids[0]]) if self.transcript_ids else "",
            turns=len(self.turns) - len(self.joined),
            created_at=self.created,
            updated_at=self.now,
            usage=sum((usage for tree in self.trees for usage in tree.usage.values()), self.usage),
            **waits_of(self.trees),
            background=sum(work.root.internal != "filter" for work in self.background.values()),
            timers=len(self.timers),
            error=self.failure,
        )


def _title_of(first: Entry) -> str:
    files = (one.filename or f"({one.kind})" for one in first.attachments)
    return (first.text if first.text.strip() else ", ".join(files))[:80]


def waits_of(trees: Iterable[JobTree]) -> dict[str, Any]:
    """As the fields of a reply or a summary."""
    waits = [awaited for tree in trees for awaited, _ in tree.waits.values()]
    return {
        "approvals": tuple(one for one in waits if isinstance(one, Approval)),
        "pending": tuple(one for one in waits if isinstance(one, Pending)),
    }


def edge_of(envelope: Envelope) -> str:
    return f"{envelope.body.kind} {envelope.sender!r} {envelope.recipient!r}"
