"""What a caller is told: events while a turn runs, and a reply when it ends or waits."""

import operator
from typing import Any, Literal, NamedTuple

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from callboard.messages.envelopes import Cleaned
from callboard.messages.errors import FailureCode, Problem
from callboard.messages.timings import Seconds
from callboard.messages.transcript import Entry
from callboard.messages.usage import Usage
from callboard.messages.values import Value
from callboard.messages.waits import Approval, Pending


class Reply(Value):
    id: str
    status: Literal["done", "waiting", "cancelled"]
    agent: str
    text: str = ""
    output: Any = None
    approvals: tuple[Approval, ...] = ()
    pending: tuple[Pending, ...] = ()
    """Like `approvals`, it includes those of the background work that this turn began."""
    usage: Usage = Usage()
    usage_by_agent: dict[str, Usage] = Field(default_factory=dict)
    started_by: Literal["user", "note"] = "user"
    seconds: Seconds = Seconds()
    release: str | None = None
    """In a deployment: the one under which the turn ended or waits."""


EventType = Literal[
    "text",
    "text_reset",
    "reasoning",
    "progress",
    "queued",
    "scheduled",
    "input",
    "note",
    "message",
    "tool_call",
    "tool_result",
    "takeover",
    "handoff",
    "assignment",
    "correction",
    "return",
    "retry",
    "approval",
    "decision",
    "pending",
    "resolution",
    "failed",
    "done",
    "closed",
    "compaction",
    "warning",
]


class Event(Value):
    """Something that happened. All but the first four types are stored, and have `seq` and `at`."""

    type: EventType
    turn: str
    """In background work, the id of that work, which the turn that its outcome starts has too."""
    agent: str
    assignment: str | None = None
    seq: int | None = None
    at: float | None = None

    delta: str | None = None
    text: str | None = None
    omitted: int | None = None
    """How many characters of a very large result are not in `text`. `chat.result` gives them all."""
    entry: Entry | None = None
    tool: str | None = None
    call: str | None = None
    arguments: dict[str, Any] | None = None
    exact_arguments: str | None = None
    """`arguments` as JSON text: if a float would round one of their numbers, or a person has edited them."""
    outcome: str | None = None
    target: str | None = None
    envelope: str | None = None
    handle: str | None = None
    follows: str | None = None
    """Of an assignment that continues another: that one's id."""
    sender: str | None = None
    """Of a correction: the assigner, or `"user"` for the application and staff."""
    approval: Approval | None = None
    pending: Pending | None = None
    by: str | None = None
    due_at: float | None = None
    reply: Reply | None = None
    exact_output: SkipJsonSchema[str | None] = None
    """The exact form of the reply's output, until the caller's process has made the value of it."""
    error: Problem | None = None
    usage: Usage | None = None
    usage_by_agent: dict[str, Usage] | None = None
    is_private: bool | None = None
    """Of a call to one of Callboard's own tools, and its result, if they can quote a worker's dialogue."""
    seconds: float | None = None
    """Of a tool's result: for which the tool ran."""
    release: str | None = None
    """Of a failure, which has no reply to name it."""
    conversation: str | None = None
    cursor: str | None = None
    """These two are set by `runtime.events`."""

    @property
    def is_progress(self) -> bool:
        """Whether this `message` or `text` is from a workflow's `ctx.say`, and so no part of an answer."""
        return self.outcome == "progress"

    def __repr_args__(self) -> list[tuple[str | None, Any]]:
        return [(name, value) for name, value in super().__repr_args__() if value is not None]


class Summary(Value):
    """A conversation, as listings show it."""

    id: str
    status: Literal["idle", "running", "waiting", "closed"]
    owner: str | None = None
    tenant: str | None = None
    agent: str | None = None
    title: str = ""
    turns: int = 0
    created_at: float
    updated_at: float
    usage: Usage = Usage()
    approvals: tuple[Approval, ...] = ()
    pending: tuple[Pending, ...] = ()
    background: int = 0
    """How many assignments, calls and clean-ups go on in the background. They do not count for `status`."""
    timers: int = 0
    """How many notes are not yet due."""
    error: Problem | None = None
    """Why the newest turn failed, if it did."""


class Assignment(Value):
    """One task of one worker."""

    id: str
    parent: str | None = None
    """The assignment whose worker gave this one, if any."""
    assigner: str
    worker: str
    task: str
    status: Literal["queued", "running", "waiting", "done", "asked", "failed", "cancelled"]
    attempts: int = 0
    started_at: float | None = None
    ended_at: float | None = None
    usage: Usage = Usage()
    """Of all its attempts, and of the assignments below it."""
    result: str | None = None
    """The worker's answer or question, or why there is none."""
    code: FailureCode | None = None
    """The cause of a failure, for programs."""
    turn: str
    background: bool = False
    tool: str | None = None
    """Set for a background tool call, whose `task` is its arguments."""
    handle: str | None = None
    """What its assigner calls this session of a supervised worker."""
    follows: str | None = None
    """The assignment that this one continues, in the same session."""


class Received(Value):
    """A delivery as the recipient's input guardrails left it."""

    text: str | None = None
    """None if they blocked it."""
    entries: tuple[Entry, ...] = ()


class Delivery(Value):
    """What one transfer carried, and what it left behind."""

    id: str
    kind: Literal["handoff", "assignment", "correction", "return", "message"]
    sender: str
    recipient: str
    text: str | None = None
    """The handoff's input, the assignment's task, the correction or the return's result."""
    filter: str | None = None
    is_text_redacted: bool = False
    entries: tuple[Entry, ...] = ()
    withheld: tuple[Entry, ...] = ()
    """Entries that the sender has seen, and that were left out or sent in another form."""
    cleaned: Cleaned = Cleaned()
    received: Received | None = None
    """Set if the recipient's guardrails changed or blocked anything."""


class Waiting(NamedTuple):
    """How many calls wait for an answer."""

    approvals: int = 0
    pending: int = 0
    for_clients: int = 0
    """The pending calls that a client's own tool answers, and not staff."""

    @classmethod
    def of(cls, summary: Summary) -> "Waiting":
        for_clients = sum(one.resolver == "client" for one in summary.pending)
        return cls(len(summary.approvals), len(summary.pending), for_clients)

    def plus(self, other: "Waiting") -> "Waiting":
        return Waiting(*map(operator.add, self, other))

    def minus(self, other: "Waiting") -> "Waiting":
        return Waiting(*map(operator.sub, self, other))
