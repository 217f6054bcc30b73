"""What passes between an agent and the supervisor.

A job is one agent's part in a turn. The supervisor hands it to one replica at a time, under a new
epoch each time. The replica saves its progress in steps, and acts on a step only after its `Ack`.
"""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from callboard.messages.entry_store import Splices
from callboard.messages.envelopes import Envelope, Outcome
from callboard.messages.errors import Problem
from callboard.messages.files.values import Access
from callboard.messages.schedules import Schedule
from callboard.messages.timings import Timed
from callboard.messages.transcript import Entry, Omitted
from callboard.messages.usage import Usage
from callboard.messages.values import Data, Value
from callboard.messages.waits import Approval, Pending, Takeover

Rank = Literal["live", "timer", "batch", "upkeep"]
"""Somebody waits for live work, and all the rest gives way to it."""


class Said(Value):
    kind: Literal["said"] = "said"
    entry: str
    is_progress: bool | None = None
    """Such a message is no part of any transcript."""


class Called(Value):
    kind: Literal["called"] = "called"
    call: str
    tool: str
    arguments: dict[str, Any]
    exact_arguments: str | None = None
    is_private: bool | None = None


class Started(Value):
    kind: Literal["started"] = "started"
    call: str
    is_deferred: bool | None = None


class Answered(Value):
    kind: Literal["answered"] = "answered"
    call: str
    outcome: Outcome
    text: str
    entry: str | None = None
    """Holds a long result, in place of `text`."""
    ms: int | None = None
    """For which its tool ran."""


class Asked(Value):
    kind: Literal["asked"] = "asked"
    approval: Approval
    expires: float | None = None
    """In seconds, since only the supervisor's clock counts."""


class Deferred(Value):
    """A call now waits for a result from outside, or for a person's answer."""

    kind: Literal["deferred"] = "deferred"
    pending: Pending
    expires: float | None = None
    keep: int = 0
    shown: tuple[str, ...] | None = None
    """A person may read the first `keep` entries that they were last shown, and then these."""


class Scheduled(Value):
    kind: Literal["scheduled"] = "scheduled"
    turn: str
    text: str
    delay: float
    schedule: Schedule | None = None
    is_held: bool | None = None


class Queried(Value):
    """A model's call to list its background work, to `cancel` some of it, or to `check` a worker."""

    kind: Literal["queried"] = "queried"
    call: str
    cancel: str | None = None
    check: str | None = None
    is_message: bool | None = None
    """With `check`: the call was a message, and the agent has no edge for it."""


class Slept(Value):
    kind: Literal["slept"] = "slept"
    call: str
    seconds: float


class Dropped(Value):
    """A workflow no longer waits for this assignment or sleep."""

    kind: Literal["dropped"] = "dropped"
    call: str


class Screened(Value):
    """What the input guardrails changed of an envelope."""

    kind: Literal["screened"] = "screened"
    envelope: str
    entries: dict[str, str] = Field(default_factory=dict)
    """For each entry's id, that of its rewrite, which is empty if it was blocked."""
    text: str | None = None
    is_text_blocked: bool = False


class Warned(Value):
    """The model did not see all of its view."""

    kind: Literal["warned"] = "warned"
    outcome: Literal["hidden", "clipped", "summarised", "truncated"]
    text: str


class MadeRoom(Value):
    kind: Literal["made_room"] = "made_room"
    outcome: Literal["cleared", "summarised"]
    text: str


Report = Annotated[
    Said
    | Called
    | Started
    | Answered
    | Asked
    | Deferred
    | Scheduled
    | Queried
    | Slept
    | Dropped
    | Screened
    | Warned
    | MadeRoom,
    Field(discriminator="kind"),
]


class Progress(Value):
    """The part of a step that is journaled as it is."""

    log: bytes
    """The changes to the agent's session. Only the agent reads them."""
    taken: int = 0
    """How many envelopes of the inbox this step has dealt with."""
    made: tuple[str, ...] = ()
    """The ids of the entries that the session has gained by itself."""
    barred: tuple[str, ...] | None = None
    """The ids of those that it was given, and may not show to its model or pass on."""
    results: tuple[str, ...] | None = None
    """The ids of those that hold its calls' results, and are in no transcript."""
    position: int = 0
    reports: tuple[Report, ...] = ()
    usage: Usage | None = None
    """Set when the step spent the job's permit."""
    ms: tuple[int, int, int] | None = None
    """Spent on waiting, in a model, and in tools."""
    data: Data | None = None
    erased: tuple[str, ...] | None = None
    """These two are of formats 1 and 2, where a tool's write was not merged."""
    close: bool = False
    has_open_run: bool | None = None
    """A workflow's function is halfway, so it may have `finally` blocks to run. Or a remote task is open."""


class DataWrite(Value):
    """What one call did to the conversation's data. Only the keys that it changed are named."""

    call: str
    before: Data | None = None
    """As the call found them. Without this, the write replaces whatever is there."""
    after: Data
    erased: tuple[str, ...] = ()
    read: tuple[str, ...] = ()


class RequestPermit(Value):
    """Asks for the permit for one model call."""

    kind: Literal["think"] = "think"
    between_steps: bool | None = None
    """The agent can take in messages now."""


class Park(Value):
    """Gives the job back until one of these calls is decided, or all have returned.

    Without calls, any answer brings it back.
    """

    kind: Literal["park"] = "park"
    calls: tuple[str, ...]


class HandOver(Value):
    kind: Literal["hand_over"] = "hand_over"
    envelope: Envelope


class Finish(Value):
    kind: Literal["finish"] = "finish"
    text: str
    output: Any = None
    exact: str | None = None
    """The output's exact form."""
    is_question: bool | None = None
    omitted: Omitted | None = None


class Fail(Value):
    """A worker's failure goes back to its assigner, unless it must end the `whole_turn`."""

    kind: Literal["fail"] = "fail"
    problem: Problem
    whole_turn: bool = False


Then = Annotated[RequestPermit | Park | HandOver | Finish | Fail, Field(discriminator="kind")]


class About(Value):
    conversation: str
    job: str
    epoch: int


class Step(About):
    kind: Literal["step"] = "step"
    index: int
    """The step's place in its session's log, by which a repeat is recognised."""
    progress: Progress
    entries: tuple[Entry, ...] = ()
    assignments: tuple[Envelope, ...] = ()
    writes: tuple[DataWrite, ...] | None = None
    then: Then | None = None
    spent: dict[str, Usage] | None = None
    """The step's usage by model, for the store's totals."""
    timings: tuple[Timed, ...] | None = None
    setups: dict[str, bytes] | None = None
    """By digest: those that the step's model call names, and that the store may lack."""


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


class Queueing(About):
    """The job begins or ends a wait for a model's limits. Its time does not run meanwhile."""

    kind: Literal["queueing"] = "queueing"
    is_waiting: bool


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


class AcquireSlot(Value):
    """Asks for a slot at a model endpoint, or with `held`, declares one that was granted before."""

    kind: Literal["acquire"] = "acquire"
    slot: str
    endpoint: str
    max_concurrent: int | None = None
    requests_per_minute: int | None = None
    held: bool = False
    age: float = 0
    """With `held`: the seconds since the slot was granted, for the count of requests per minute."""
    rank: Rank = "live"
    tenant: str | None = None
    group: str = ""
    """The tenant, or else the owner, or else the conversation. Groups take turns."""
    is_quota: bool = False
    """The slot is one of the tenant's quota, and the endpoint only names that."""
    may_cost: float | None = None
    """For a quota: about the most that the call can cost. None if its model has no price."""
    is_under_quota: bool = False
    """For a model: the call has a slot of its tenant's quota, and cannot have missed a change to that."""


class Throttle(Value):
    """The endpoint answered a request with 429."""

    longest_wait: float
    first_wait: float
    retry_after: float | None = None
    gives_way: bool = False


class ReleaseSlot(Value):
    kind: Literal["release"] = "release"
    slot: str
    endpoint: str
    succeeded: bool = False
    throttle: Throttle | None = None
    cost: float = 0
    is_stored: bool = False
    """Follows a release with a `cost`: the store has that now, and the shard may or may not have read it."""


class SlotsDeclared(Value):
    """On a new link, after the slots that the replica still holds. Any others that it had are free."""

    kind: Literal["slots_declared"] = "slots_declared"


class Throttled(Value):
    """Whether all requests to the endpoint now need a slot, also where the model declares no limit."""

    kind: Literal["throttled"] = "throttled"
    endpoint: str
    is_on: bool


class GrantSlot(Value):
    kind: Literal["grant"] = "grant"
    slot: str
    refusal: Problem | None = None
    has_new_quota: bool | None = None
    """Nothing is granted. The call is to begin again, under the quota that its tenant has now."""


class HasQuota(Value):
    """For the tenant's jobs that are at work, which would else hear of it only with their next step."""

    kind: Literal["has_quota"] = "has_quota"
    tenant: str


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


AboutSlots = AcquireSlot | ReleaseSlot | SlotsDeclared
FromAgent = Ping | Step | Calling | Live | Queueing | Missing | AboutSlots | ResultChecked
ToAgent = Ping | Job | Arrived | Ack | Stop | Mute | Forget | GrantSlot | Throttled | HasQuota | CheckResult
