"""What a model was shown in one call, and what it answered."""

from typing import Any, Literal

from callboard.messages.errors import FailureCode
from callboard.messages.transcript import Attachment
from callboard.messages.usage import Usage
from callboard.messages.values import Value


class OfferedTool(Value):
    name: str
    """For a hosted tool, its type. The rest of its declaration may hold a key, and is not recorded."""
    description: str = ""
    parameters: dict[str, Any] | None = None


class RequestedCall(Value):
    id: str
    name: str
    arguments: str


class ModelItem(Value):
    """One message to or from a model, in a form that is the same for every API."""

    role: Literal["user", "assistant", "tool", "system", "developer"]
    text: str = ""
    attachments: tuple[Attachment, ...] = ()
    calls: tuple[RequestedCall, ...] = ()
    answers: str | None = None
    """For a tool's result: the id of its call."""
    provider_data: dict[str, Any] | None = None
    """What else the provider wrote and gets back, such as reasoning and the calls of hosted tools."""


class RecordedCall(Value):
    """One model call. If it took several requests, this describes the last, and `usage` is of all."""

    number: int
    """Its place among the conversation's calls, from 0."""
    turn: str
    agent: str
    assignment: str | None = None
    at: float
    purpose: Literal["step", "summary"] = "step"
    model: str | None = None
    instructions: str | None = None
    tools: tuple[OfferedTool, ...] | None = None
    output_schema: dict[str, Any] | None = None
    items: tuple[ModelItem, ...] | None = None
    """All that the model saw besides its instructions, including history that its server held."""
    response: ModelItem | None = None
    """As the output guardrails left it. None if they blocked it, or the call failed."""
    error: FailureCode | None = None
    usage: Usage
    seconds: float | None = None
    """In the model."""
    waited: float = 0
    """Seconds for a quota, the model's limits, or the next try at a failed request."""
    not_recorded: tuple[str, ...] = ()
    """The fields that are None because the store lacks them, as for calls from format 1."""
