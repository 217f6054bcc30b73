"""Ways for a response to go wrong. Return one from the play function in place of a reply.

Where a fault takes a `reply`, that is what the model was saying. `after` is how many deltas get through;
None, or more than there are, lets through all but the final event. `keep` says that the server finished
the response all the same, so that its conversation holds the input and the output.
"""

from dataclasses import dataclass
from typing import Literal

from callboard.testing.answers import Answer, as_answer

__all__ = [
    "Fault",
    "HttpError",
    "content_filter",
    "context_overflow",
    "conversation_locked",
    "drop",
    "empty",
    "error_event",
    "failed",
    "hang",
    "incomplete",
    "malformed_call",
    "quota",
    "rate_limit",
    "refusal",
    "server_error",
    "truncate",
]

_UNFINISHED = "This reply was never finished."
_SERVER_ERROR = "The server had an error while processing your request. Sorry about that!"


@dataclass(frozen=True, slots=True)
class HttpError:
    """Any error status, with the API's error body."""

    status: int
    message: str
    code: str | None = None
    param: str | None = None
    type: str = "invalid_request_error"
    retry_after: float | None = None
    should_retry: bool | None = None
    """Sent as the header `x-should-retry`."""


@dataclass(frozen=True, slots=True)
class BadEnding:
    """A response that starts well."""

    how: Literal["drop", "truncate", "hang", "flat_error", "nested_error", "failed", "incomplete", "overflow"]
    answer: Answer
    after: int | None = None
    keep: bool = False
    code: str = "server_error"
    message: str = _SERVER_ERROR


Fault = HttpError | BadEnding


def rate_limit(retry_after: float | None = None) -> Fault:
    message = "Rate limit reached for requests. Please try again later."
    return HttpError(429, message, "rate_limit_exceeded", type="requests", retry_after=retry_after)


def quota() -> Fault:
    """Also a 429, but one that waiting does not cure."""
    message = "You exceeded your current quota, please check your plan and billing details."
    return HttpError(429, message, "insufficient_quota", type="insufficient_quota")


def server_error(status: int = 500, *, retry_after: float | None = None) -> Fault:
    return HttpError(status, _SERVER_ERROR, type="server_error", retry_after=retry_after)


def conversation_locked() -> HttpError:
    message = "Another process is currently operating on this conversation. Please retry in a few seconds."
    return HttpError(400, message, "conversation_locked", "conversation")


def malformed_call() -> Fault:
    """Groq's answer when it cannot parse what its model wrote. Another try may well succeed."""
    return HttpError(400, "Failed to call a function. Please adjust your prompt.", "tool_use_failed")


def content_filter() -> Fault:
    """Azure's answer to a prompt that it blocks."""
    message = (
        "The response was filtered due to the prompt triggering Azure OpenAI's content management policy."
    )
    return HttpError(400, message, "content_filter", "prompt")


def drop(reply: object = _UNFINISHED, *, after: int | None = 1, keep: bool = False) -> Fault:
    """The connection breaks."""
    return BadEnding("drop", as_answer(reply), after, keep)


def truncate(reply: object = _UNFINISHED, *, after: int | None = 1, keep: bool = False) -> Fault:
    """The body ends cleanly but early, which the `openai` client does not report."""
    return BadEnding("truncate", as_answer(reply), after, keep)


def hang(reply: object = _UNFINISHED, *, after: int | None = 0, keep: bool = False) -> Fault:
    """Nothing more comes until the client leaves."""
    return BadEnding("hang", as_answer(reply), after, keep)


def error_event(
    reply: object = _UNFINISHED,
    *,
    after: int | None = 1,
    nested: bool = False,
    code: str = "server_error",
    message: str = _SERVER_ERROR,
) -> Fault:
    """An error within the stream. The `openai` client raises for the nested form only."""
    how: Literal["nested_error", "flat_error"] = "nested_error" if nested else "flat_error"
    return BadEnding(how, as_answer(reply), after, code=code, message=message)


def failed(
    reply: object = "", *, after: int | None = None, code: str = "server_error", message: str = _SERVER_ERROR
) -> Fault:
    """HTTP 200 with `status: "failed"`. Chat Completions has no such status, and gives an error."""
    return BadEnding("failed", as_answer(reply), after, code=code, message=message)


def incomplete(reply: object = _UNFINISHED, *, reason: str = "max_output_tokens") -> Fault:
    """The model was stopped after `reply`. The server stores such a response like any other.

    A `reason` that the API has no word of its own for is sent as it is.
    """
    return BadEnding("incomplete", as_answer(reply), keep=True, code=reason)


def context_overflow() -> BadEnding:
    """HTTP 400, except in a Responses stream, where it comes after HTTP 200."""
    message = "Your input exceeds the context window of this model. Please adjust your input and try again."
    return BadEnding("overflow", Answer(), 0, code="context_length_exceeded", message=message)


def refusal(text: str = "I can't help with that.") -> Answer:
    """A completed response in which the model declines."""
    return Answer(refusal=text)


def empty() -> Answer:
    """A completed response with neither text nor calls."""
    return Answer()
