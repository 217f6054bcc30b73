"""What agents send one another through the supervisor.

A `transcript` here is a sequence of entry ids. The entries are stored once, and travel beside an
envelope only to a party that lacks them.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import Field

from callboard.messages.errors import FailureCode
from callboard.messages.files.values import Grant
from callboard.messages.transcript import Omitted
from callboard.messages.values import Value
from callboard.messages.waits import Approval

USER = "user"
"""The sender of messages, verdicts and resolutions."""
Outcome = Literal["ok", "error", "denied", "unknown", "not_run"]
Ending = Literal["done", "asked", "failed", "cancelled"]


class Cleaned(Value):
    """How much of the sender's session stayed behind because it is not part of any transcript."""

    tool_calls: int = 0
    provider_items: int = 0
    """Responses that had reasoning, hosted-tool calls or provider ids."""


class MessageBody(Value):
    """The user's words, a note or imported history, for the agent in control."""

    kind: Literal["message"] = "message"
    transcript: tuple[str, ...]
    is_aside: bool | None = None
    """A note that starts no turn, and asks for no answer."""


class HandoffBody(Value):
    """Control passes to the recipient. With a `filter`, the transcript replaces the recipient's own."""

    kind: Literal["handoff"] = "handoff"
    transcript: tuple[str, ...]
    filter: str | None = None
    input: str | None = None
    exact: str | None = None
    """The input's exact form. Only a workflow reads it."""
    redacted: bool | None = None
    """Whether a filter changed the input."""
    files: Grant | None = None
    cleaned: Cleaned = Cleaned()


class AssignmentLimits(Value):
    """The `Limits` of one assignment and those below it."""

    model_calls: int
    depth: int
    fan_out: int
    seconds: float
    tokens: int | None = None
    cost: float | None = None

    @classmethod
    def of(cls, limits: object) -> Self:
        return cls(**{name: getattr(limits, name) for name in cls.model_fields})


class BackgroundCall(Value):
    """A call that has passed its checks, and goes on in a job of its own."""

    tool: str
    key: str
    input: str | None = None
    """The tool's `ctx.input`."""
    original: str | None = None
    """The arguments that the model gave, if a guardrail has changed them."""
    pinned: str | None = None
    approval: Approval | None = None
    expires: float | None = None
    checked_by: str | None = None
    """The id of the role. Under another, as after a restart or a release, the call is checked again."""


LAST_JOB = "last"


class AssignmentBody(Value):
    """A task for a worker. The envelope's id is the assignment's."""

    kind: Literal["assignment"] = "assignment"
    transcript: tuple[str, ...]
    call: str
    task: str
    typed: bool = False
    """Whether `task` is the JSON of the edge's `input` model."""
    exact: str | None = None
    filter: str | None = None
    redacted: bool | None = None
    timeout: float | None = None
    retries: int | None = None
    limits: AssignmentLimits | None = None
    task_id: str | None = None
    """Set by a workflow. Such an assignment waits for room, and a repeat goes on where it stopped."""
    session: str | None = None
    """Assignments with the same name share one session. Without one, each has its own."""
    background: bool | None = None
    tool_call: BackgroundCall | None = None
    """With this, the recipient only makes that call, and `task` is its arguments."""
    internal: Literal["compensation", "filter"] | None = None
    """For a job that the supervisor starts by itself.

    A filter's `task` is the handoff's target. A compensation's is `LAST_JOB` if its session ends with it.
    """
    cleaned: Cleaned = Cleaned()
    files: Grant | None = None
    supervised_by: Literal["model", "workflow"] | None = None
    handle: str | None = None
    """The supervisor gives it. If the sender has named one, this is a message to that worker."""
    only_corrects: bool | None = None
    """For such a message: the edge's condition does not hold, so no work may begin."""
    follows: str | None = None
    is_answer: bool | None = None
    """`task` answers the question with which the assignment that it `follows` has ended."""


class CorrectionBody(Value):
    """Words for a worker that is at work. It reads them before its next model call."""

    kind: Literal["correction"] = "correction"
    text: str
    by: str | None = None
    redacted: bool | None = None
    is_outcome: bool | None = None
    """They come from background work that this worker supervises."""
    omitted: Omitted | None = None


class ReturnBody(Value):
    """How an assignment ended. The supervisor makes exactly one for each."""

    kind: Literal["return"] = "return"
    call: str
    outcome: Ending
    text: str
    code: FailureCode | None = None
    by: str | None = None
    """Who cancelled it."""
    exact: str | None = None
    """For a workflow: the exact form of a typed answer."""
    handle: str | None = None
    omitted: Omitted | None = None


class AlarmBody(Value):
    """A workflow's sleep is over."""

    kind: Literal["alarm"] = "alarm"
    call: str


class VerdictBody(Value):
    """A person's decision on a call, or its expiry."""

    kind: Literal["verdict"] = "verdict"
    call: str
    approval: str
    outcome: Literal["approved", "denied", "expired"]
    reason: str | None = None
    arguments: str | None = None
    by: str | None = None
    is_users: bool | None = None
    """The end user may have written the reason."""


class ResolutionBody(Value):
    """The answer to a pending call, or its expiry."""

    kind: Literal["resolution"] = "resolution"
    call: str
    pending: str
    outcome: Literal["ok", "error", "expired"]
    text: str = ""
    """The error, or the result as JSON."""
    exact: str | None = None
    handoff: str | None = None
    by: str | None = None
    is_users: bool | None = None
    """The end user's client may have written the text."""


class ReceiptBody(Value):
    """The supervisor's own answer to a call about background work or a supervised worker."""

    kind: Literal["receipt"] = "receipt"
    call: str
    outcome: Outcome
    text: str
    started: str | None = None
    """The id of the work that the call began, or corrected."""
    handle: str | None = None


class MergeBody(Value):
    """What a tool wrote is now in the conversation's data, or else nothing of it is."""

    kind: Literal["merge"] = "merge"
    call: str
    collision: str | None = None
    """The key that someone else had changed in another way."""


Answer = ReturnBody | AlarmBody | MergeBody | VerdictBody | ResolutionBody | ReceiptBody
"""What a call that waits is answered with."""

Body = Annotated[
    MessageBody | HandoffBody | AssignmentBody | CorrectionBody | Answer,
    Field(discriminator="kind"),
]


class Envelope(Value):
    version: Literal[1] = 1
    id: str
    cause: str
    """The id of the turn, envelope or approval that led to this one."""
    conversation: str
    sender: str
    recipient: str
    body: Body

    @property
    def transcript(self) -> tuple[str, ...]:
        return () if isinstance(self.body, CorrectionBody | Answer) else self.body.transcript

    def with_body(self, **changes: Any) -> "Envelope":
        return self.model_copy(update={"body": self.body.model_copy(update=changes)})
