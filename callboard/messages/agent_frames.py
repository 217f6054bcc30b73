"""What passes between an agent and the supervisor.

A job is one agent's part in a turn. The supervisor hands it to one replica at a time, under a new
epoch each time. The replica saves its progress in steps, and acts on a step only after its `Ack`.
"""

from typing import Any, Literal, NamedTuple

from callboard.messages.entry_store import Splices
from callboard.messages.envelopes import Envelope
from callboard.messages.files.values import Access
from callboard.messages.slot_frames import AboutSlots, GrantSlot, HasQuota, Throttled
from callboard.messages.steps import About, Queueing, Rank, Step
from callboard.messages.transcript import Entry
from callboard.messages.usage import Usage
from callboard.messages.values import Data, Value
from callboard.messages.waits import Takeover


class Text(NamedTuple):
    """Text that runs ahead of the journal. With `reset`, it replaces all the job's text so far."""

    conversation: str
    job: str
    epoch: int
    delta: str
    reset: bool = False


class Calling(About):
    """A model call is under way. If the job is ended before its next step, the call still counts."""

    kind: Literal["calling"] = "calling"
    spent: dict[str, Usage] | None = None
    """So far, by model."""


class Live(About):
    """For those who listen now. It is not stored, and not repeated after a broken link."""

    kind: Literal["live"] = "live"
    type: Literal["progress", "reasoning"]
    text: str
    call: str | None = None


class Missing(About):
    """The replica lacks the session that the supervisor took it to hold."""

    kind: Literal["missing"] = "missing"


class Job(About):
    kind: Literal["job"] = "job"
    turn: str
    origin: str
    """Names the turn's trace."""
    session: str
    opening: tuple[str, ...] = ()
    """With `log`: the transcript that a worker's session began with."""
    assignment: Envelope | None = None
    attempt: int = 1
    inbox: tuple[Envelope, ...] = ()
    length: int
    log: tuple[bytes, ...] | None = None
    """The session's steps, unless the replica is known to hold all `length` of them."""
    entries: tuple[Entry, ...] = ()
    splices: Splices | None = None
    position: int
    data: Data
    permit: bool
    interrupted: bool = False
    """An earlier holder of the session may have acted without saving a step."""
    suspect: bool = False
    """The job was there at several crashes, so it must not run beside another suspect."""
    has_open_run: bool | None = None
    """As the journal has it, for a step that is saved before the session is loaded."""
    owner: str | None = None
    tenant: str | None = None
    has_quota: bool | None = None
    """Each model call then needs a slot of the tenant's quota. Every `Ack` says this anew."""
    needs_price: bool | None = None
    """A limit on cost applies, so a model that is chosen for the job must have a price."""
    client_tools: str | None = None
    timers: int | None = None
    """How many notes the conversation has that are yet to be taken."""
    unprompted: int | None = None
    """How many turns have followed one another with no user."""
    unknown_calls: tuple[str, ...] | None = None
    """The keys of the background calls whose outcome is unknown."""
    rank: Rank | None = None
    """None for live work."""
    began: float = 0
    files: Access | None = None
    """None for the conversation's first files, to read and write."""
    takeover: Takeover | None = None
    is_handed_back: bool | None = None


class Arrived(About):
    """A correction, or the answer to a call, has joined the inbox of a job that is with its replica."""

    kind: Literal["arrived"] = "arrived"
    envelope: Envelope


class Ack(About):
    kind: Literal["ack"] = "ack"
    index: int
    data: Data | None = None
    has_quota: bool | None = None
    messages: tuple[Envelope, ...] | None = None
    """Those that have joined the turn, with their `entries`."""
    entries: tuple[Entry, ...] | None = None


class Stop(About):
    """The job is over, or is no longer this replica's."""

    kind: Literal["stop"] = "stop"


class Mute(About):
    """While nobody listens, the replica keeps the job's text to itself. A new connection ends that."""

    kind: Literal["mute"] = "mute"
    muted: bool


class Forget(Value):
    kind: Literal["forget"] = "forget"
    conversation: str
    session: str


class CheckResult(Value):
    kind: Literal["check_result"] = "check_result"
    id: str
    tool: str
    result_schema: dict[str, Any]
    result: str
    exact: str | None = None


class ResultChecked(Value):
    kind: Literal["result_checked"] = "result_checked"
    id: str
    mismatch: str | None = None


class Ping(Value):
    """A replica sends it back once it has taken in the frames before it."""

    kind: Literal["ping"] = "ping"
    number: int


FromAgent = Ping | Step | Calling | Live | Queueing | Missing | AboutSlots | ResultChecked
ToAgent = Ping | Job | Arrived | Ack | Stop | Mute | Forget | GrantSlot | Throttled | HasQuota | CheckResult
