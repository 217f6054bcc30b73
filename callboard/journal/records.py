"""What the journal holds. A record states a fact; the rule that led to it is never consulted again."""

from typing import Annotated, Any, Literal

from pydantic import Field

from callboard.messages.codec import Codec
from callboard.messages.entry_store import Splices
from callboard.messages.envelopes import AssignmentLimits, Envelope
from callboard.messages.errors import Problem
from callboard.messages.files.values import File
from callboard.messages.schedules import Schedule
from callboard.messages.steps import Progress
from callboard.messages.transcript import Entry
from callboard.messages.usage import BatchTag, Usage
from callboard.messages.values import Data, Value
from callboard.messages.waits import Takeover


class Clock(Value):
    """The time of the records that follow. The time since the last is `counted` unless a crash took it."""

    kind: Literal["clock"] = "clock"
    at: float
    counted: bool = True


class Queued(Value):
    """A user's message or a note, for a turn of its own. One that is `due` later waits as a timer."""

    kind: Literal["queued"] = "queued"
    turn: str
    entry: Entry
    data: Data | None = None
    traceparent: str | None = None
    client_tools: str | None = None
    due: float | None = None
    steers: bool | None = None
    is_unprompted: bool | None = None
    """It comes from the team's own work, and not from a user or an application."""
    is_told: bool | None = None
    """It has to wait, and an event says so. Format 1 had no such event, and its events keep their `seq`."""
    batch: BatchTag | None = None
    cause: str | None = None
    """For a note from the team's own work: the turn of the message that led to that work."""
    holder: str | None = None
    """For such a note: the member whose work it comes from, or the last whom a filter has passed it to."""
    takeover: Takeover | None = None
    """Then it goes to the head of the queue, and nobody is given its entry."""
    schedule: Schedule | None = None
    """Set on a timer that stays when it falls due."""
    is_held: bool | None = None
    """In a replay: it can be listed and cancelled, but never falls due. Its notes come as recorded."""


class Fired(Value):
    """A schedule's time has come. A copy of its note joins the queue as `turn`, unless one is still there."""

    kind: Literal["fired"] = "fired"
    timer: str
    turn: str | None = None
    next_due: float


class FellDue(Value):
    """A timer's note joins the queue."""

    kind: Literal["fell_due"] = "fell_due"
    turn: str


class Joined(Value):
    """A queued message becomes part of the open turn."""

    kind: Literal["joined"] = "joined"
    turn: str


class Began(Value):
    """The first queued message becomes the current turn."""

    kind: Literal["began"] = "began"
    agent: str


class Reopened(Value):
    """A turn begins without a message, to go on from one that failed."""

    kind: Literal["reopened"] = "reopened"
    turn: str
    origin: str
    batch: BatchTag | None = None
    gives_way: bool | None = None


class Withdrawn(Value):
    """A queued message or a note will never be taken: it was cancelled, or with a `problem`, refused."""

    kind: Literal["withdrawn"] = "withdrawn"
    turn: str
    problem: Problem | None = None
    by: str | None = None
    reader: str | None = None
    """Background work is over, and its outcome has gone to this worker instead of starting a turn."""


class Stored(Value):
    kind: Literal["stored"] = "stored"
    entries: tuple[Entry, ...]
    splices: Splices | None = None
    imported: bool = False


class Posted(Value):
    """An envelope's transcript is the first `keep` ids of the last one on its edge, then its own."""

    kind: Literal["posted"] = "posted"
    envelope: Envelope
    keep: int = 0
    job: str | None = None
    """The job that sent a handoff or assignment, that a return ends, or that gets any other envelope."""


class Opened(Value):
    """The agent in control gets a job."""

    kind: Literal["opened"] = "opened"
    job: str


class Admitted(Value):
    """A workflow's assignment has waited for room, and starts."""

    kind: Literal["admitted"] = "admitted"
    job: str


class AttemptEnded(Value):
    """An assignment has failed, and will go on in the same session after a pause."""

    kind: Literal["attempt_ended"] = "attempt_ended"
    job: str
    problem: Problem
    pause: float


class AttemptBegan(Value):
    kind: Literal["attempt_began"] = "attempt_began"
    job: str


class Permitted(Value):
    kind: Literal["permitted"] = "permitted"
    job: str


class Dispatched(Value):
    kind: Literal["dispatched"] = "dispatched"
    job: str
    holder: str


class Lost(Value):
    """The job's holder is gone. With `crashed`, that counts against the job."""

    kind: Literal["lost"] = "lost"
    job: str
    crashed: bool = Field(validation_alias="strike", serialization_alias="strike")


class Saved(Value):
    kind: Literal["saved"] = "saved"
    job: str
    progress: Progress


class Charged(Value):
    """The job is about to be ended or lost in the middle of a model call."""

    kind: Literal["charged"] = "charged"
    job: str
    usage: Usage


class Stalled(Value):
    """The job begins or ends a wait for a model's limits."""

    kind: Literal["stalled"] = "stalled"
    job: str
    is_waiting: bool


class BatchSpent(Value):
    """The turn's batch has reached its `max_cost`, so the turn gets no further permit."""

    kind: Literal["batch_spent"] = "batch_spent"


class Parked(Value):
    kind: Literal["parked"] = "parked"
    job: str
    calls: tuple[str, ...]


class Continued(Value):
    """A worker has finished with a correction unread, so it goes on."""

    kind: Literal["continued"] = "continued"
    job: str


class Paused(Value):
    """Nothing in the turn can go on without an answer from outside."""

    kind: Literal["paused"] = "paused"


class Ended(Value):
    kind: Literal["ended"] = "ended"
    status: Literal["done", "cancelled", "failed"]
    text: str = ""
    output: Any = None
    exact: str | None = None
    problem: Problem | None = None
    by: str | None = None
    draft: str | None = None
    """What had been streamed of the answer that a cancel cut short."""
    digest: str | None = None
    """Of the team that finished a batch's item, or a retry, which may be of one."""


class CutShort(Value):
    """The job is about to end while its workflow's function is halfway."""

    kind: Literal["cut_short"] = "cut_short"
    job: str
    is_resumable: bool
    """Whether a retry may go on with the function."""


class CompensationBegan(Value):
    """The function that was cut short in this session is cancelled, in an internal job."""

    kind: Literal["compensation_began"] = "compensation_began"
    job: str
    session: str
    limits: AssignmentLimits


class FilteringBegan(Value):
    """An internal job puts a queued note through the filter of the handoff from `agent` to `target`."""

    kind: Literal["filtering_began"] = "filtering_began"
    job: str
    turn: str
    agent: str
    target: str
    limits: AssignmentLimits


class InternalEnded(Value):
    kind: Literal["internal_ended"] = "internal_ended"
    job: str
    warning: str | None = None
    is_put_off: bool | None = None
    """The compensation has left something open for a later job, and runs again if the session ends first."""


class NotePassed(Value):
    """A queued note has passed a filter, and is now this entry."""

    kind: Literal["note_passed"] = "note_passed"
    turn: str
    entry: str
    holder: str


class Closed(Value):
    kind: Literal["closed"] = "closed"
    by: str | None = None


class Owned(Value):
    kind: Literal["owned"] = "owned"
    owner: str | None = None
    tenant: str | None = None


class Released(Value):
    """The job tree goes on under this release. Without a tree, those that begin from now on do."""

    kind: Literal["released"] = "released"
    release: str
    tree: str | None = None


class Handled(Value):
    """A request that must not take effect again if it is repeated."""

    kind: Literal["handled"] = "handled"
    request: str


class DataSet(Value):
    kind: Literal["data_set"] = "data_set"
    data: Data
    erased: tuple[str, ...] | None = None
    call: str | None = None
    """The tool call that wrote it, unless the application did."""


class ContentsUploaded(Value):
    """The journal has them, or their first parts, for a write that is yet to come."""

    kind: Literal["contents_uploaded"] = "contents_uploaded"
    write: str
    digests: tuple[str, ...]
    job: str | None = None
    """They are held no longer than it lasts."""


class FilesWritten(Value):
    """Without changes, the write was given up."""

    kind: Literal["files_written"] = "files_written"
    write: str
    tree: str
    changes: tuple[tuple[str, File | None], ...]


class ContentsRemoved(Value):
    kind: Literal["contents_removed"] = "contents_removed"
    digests: tuple[str, ...]


class Forked(Value):
    """The records before this one are a copy of another conversation's."""

    kind: Literal["forked"] = "forked"
    source: str
    resets_usage: bool = False
    """A fork that was stored in format 1 goes on counting what its source had spent."""


Record = (
    Clock
    | Queued
    | FellDue
    | Fired
    | Joined
    | Began
    | Reopened
    | Withdrawn
    | Stored
    | Posted
    | Opened
    | Admitted
    | AttemptEnded
    | AttemptBegan
    | Permitted
    | Dispatched
    | Lost
    | Saved
    | Charged
    | Stalled
    | BatchSpent
    | Parked
    | Continued
    | Paused
    | Ended
    | CutShort
    | CompensationBegan
    | FilteringBegan
    | InternalEnded
    | NotePassed
    | Closed
    | Owned
    | Released
    | Handled
    | DataSet
    | ContentsUploaded
    | FilesWritten
    | ContentsRemoved
    | Forked
)

RECORDS: Codec[list[Record]] = Codec(list[Annotated[Record, Field(discriminator="kind")]])
