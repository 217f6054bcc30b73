"""What the function that plays the model may say."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from callboard.team.names import tool_name

USAGE_KEYS = ("input_tokens", "cached_tokens", "cache_write_tokens", "output_tokens", "reasoning_tokens")


@dataclass(frozen=True, slots=True)
class Call:
    """A function call. Make one directly to send malformed arguments or to fix its id."""

    name: str
    arguments: str = "{}"
    id: str | None = None


@dataclass(frozen=True, slots=True)
class Answer:
    """A whole response, in this order: reasoning, commentary, hosted calls, text, calls."""

    text: str = ""
    _: KW_ONLY
    calls: Sequence[Call] = ()
    reasoning: str | None = None
    hosted: Sequence[str | Mapping[str, Any]] = ()
    """Hosted tools that ran: an item type such as "web_search_call", or the item itself."""
    citations: Sequence[Mapping[str, Any]] = ()
    """Annotations on the text, as the Responses API writes them."""
    phase: str | None = None
    refusal: str | None = None
    usage: Mapping[str, int] | None = None
    """Replaces any of the counts in `USAGE_KEYS`."""
    delay: float = 0
    """Seconds before the first byte."""
    chunk_delay: float = 0
    """Seconds after each delta."""
    commentary: str = ""
    """A message of its own, ahead of the text. Chat Completions has no room for one."""
    paused: bool = False
    """On the Messages API: the server pauses here, and goes on when it is sent the response so far."""

    def __post_init__(self) -> None:
        if not isinstance(self.text, str):
            raise TypeError(f"An Answer's text must be a string, not {self.text!r}.")
        if not all(isinstance(each, Call) for each in self.calls):
            raise TypeError(f"An Answer's calls must be made by call(...), not {self.calls!r}.")
        if unknown := set(self.usage or ()) - set(USAGE_KEYS):
            raise ValueError(f"An Answer's usage has {', '.join(USAGE_KEYS)}, but not {sorted(unknown)}.")


def call(name: str, /, **arguments: Any) -> Call:
    return Call(name, _as_json(arguments))


def transfer(target: str, /, **input: Any) -> Call:
    """Hand off to the agent named `target`."""
    return call(tool_name("transfer_to", target), **input)


def assign(target: str, /, task: str | None = None, **input: Any) -> Call:
    """Give the worker named `target` a task, or its typed input."""
    arguments = input if task is None else {"task": task, **input}
    return call(tool_name("assign_to", target), **arguments)


def as_answer(reply: object) -> Answer:
    """The full form of any shorthand."""
    match reply:
        case Answer():
            return reply
        case str():
            return Answer(reply)
        case Call():
            return Answer(calls=(reply,))
        case BaseModel() | Mapping():
            return Answer(_as_json(reply))
        case list() | tuple() if all(isinstance(part, str | Call) for part in reply):
            text = "\n".join(part for part in reply if isinstance(part, str))
            return Answer(text, calls=[part for part in reply if isinstance(part, Call)])
    raise TypeError(
        "The model's reply must be text, a call, a list of those, a dict, a pydantic model, "
        f"an Answer or a fault, not {reply!r}."
    )


def _as_json(value: object) -> str:
    return json.dumps(to_jsonable_python(value), ensure_ascii=False)
