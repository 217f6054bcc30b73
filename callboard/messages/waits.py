"""What waits for an answer from outside the team."""

from typing import Any, Literal

from callboard.messages.values import Value


class Approval(Value):
    """A tool call that waits for a person."""

    id: str
    conversation: str
    agent: str
    tool: str
    arguments: dict[str, Any]
    """Those that will run: validated, and with their defaults."""
    exact_arguments: str | None = None
    """The same as JSON text, if a float would round one of its numbers."""
    call: str
    reason: str | None = None
    """Set when this is not the first request: the call was interrupted, or its arguments changed."""
    approver: Literal["staff", "user"] = "staff"
    created_at: float | None = None
    expires_at: float | None = None
    background: bool = False
    """Then it holds up no turn."""


class Pending(Value):
    """A deferred call that waits for its result, or without a `tool`, a `Person`'s turn to answer."""

    id: str
    reference: str | None = None
    """What the tool's function returned, by which a webhook can name the call."""
    conversation: str
    agent: str
    tool: str | None = None
    arguments: dict[str, Any]
    """A person's are the `task`, or the edge's typed input."""
    exact_arguments: str | None = None
    """As an approval's."""
    call: str
    created_at: float = 0.0
    expires_at: float | None = None
    message: str | None = None
    """For a person: the start of the task, or of the newest message that they were sent. Or an MCP
    server's question."""
    handoffs: tuple[str, ...] = ()
    """The members that its answer may give control to."""
    result_schema: dict[str, Any] | None = None
    resolver: Literal["staff", "client"] = "staff"
    """A `client` answers the calls of the tools that it declared."""
    background: bool = False


class Takeover(Value):
    """A turn that staff begin, in which control goes to a `Person`."""

    person: str
    text: str | None = None
    handoff: str | None = None
    """With neither of these two, the person owes an answer."""
    by: str | None = None


Awaited = Approval | Pending
