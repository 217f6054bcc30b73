"""What an agent reports of its job, for the router to decide on. Most of it is journaled as it is."""

from typing import Annotated, Any, Literal

from pydantic import Field

from callboard.messages.envelopes import Envelope, Outcome
from callboard.messages.errors import Problem
from callboard.messages.schedules import Schedule
from callboard.messages.timings import Timed
from callboard.messages.transcript import Entry, Omitted
from callboard.messages.usage import Usage
from callboard.messages.values import Data, Value
from callboard.messages.waits import Approval, Pending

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


class Queueing(About):
    """The job begins or ends a wait for a model's limits. Its time does not run meanwhile."""

    kind: Literal["queueing"] = "queueing"
    is_waiting: bool
