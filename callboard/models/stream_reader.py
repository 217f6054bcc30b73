"""Reading a response, in either API. The listener always ends up with the output's exact text."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from callboard.messages.transcript import Citation
from callboard.messages.usage import Usage
from callboard.messages.values import new_id, well_formed
from callboard.models.failures import DECLINED, AttemptFailed, Kind
from callboard.models.transport.encoding import Json, dump, load
from callboard.models.view import FunctionCall, Listener

# What indexing into JSON of an unexpected shape raises. Pydantic's errors are ValueErrors.
_WRONG_SHAPE = (AttributeError, LookupError, TypeError, ValueError)


@dataclass(slots=True)
class ParsedResponse:
    text: str
    calls: tuple[FunctionCall, ...]
    citations: tuple[Citation, ...]
    native: Json


class StreamReader(ABC):
    """Reads one attempt's events."""

    def __init__(self, listener: Listener) -> None:
        self.ended = False
        self.usage: Usage | None = None
        self._listener = listener
        self._told: list[str] = []
        self._half_character = ""

    @abstractmethod
    def _take(self, event: Json) -> str | None:
        """Note an event, and return the text that it adds."""

    @abstractmethod
    def _assemble(self) -> ParsedResponse:
        """Raises an `AttemptFailed` unless the response was finished."""

    def feed(self, event: bytes) -> None:
        if len(event) < 10 and event.strip() in (b"[DONE]", b""):
            self.ended = b"[DONE]" in event
            return
        try:
            delta = self._take(load(event))
            if not delta:
                return
            if self._half_character or not delta.isascii():
                delta = self._whole_characters(delta)
        except _WRONG_SHAPE:
            raise AttemptFailed(Kind.BROKEN, "the stream held a malformed event") from None
        if delta:
            self._told.append(delta)
            self._listener.text(delta)

    def answer(self) -> ParsedResponse:
        try:
            answer = self._assemble()
        except _WRONG_SHAPE:
            raise AttemptFailed(Kind.BROKEN, "the response was malformed") from None
        if not answer.calls and not answer.text.strip():
            raise AttemptFailed(Kind.EMPTY, "the response was empty")
        told = "".join(self._told)
        if not answer.text.startswith(told):
            self.withdraw()
            told = ""
        if rest := answer.text[len(told) :]:
            self._told.append(rest)
            self._listener.text(rest)
        return answer

    def withdraw(self) -> None:
        if self._told:
            self._told.clear()
            self._listener.reset()

    def _whole_characters(self, delta: str) -> str:
        """A surrogate pair may be split between two deltas."""
        delta, self._half_character = self._half_character + delta, ""
        if "\ud800" <= delta[-1] <= "\udbff":
            delta, self._half_character = delta[:-1], delta[-1]
        return well_formed(delta)


def calls_from(found: Iterable[tuple[Any, Any, Any]]) -> tuple[FunctionCall, ...]:
    """From each call's id, name and arguments as they came. An empty or repeated id is replaced."""
    calls: dict[str, FunctionCall] = {}
    for given_id, name, arguments in found:
        call_id = well_formed(str(given_id or ""))
        if not call_id or call_id in calls:
            call_id = new_id("call")
        calls[call_id] = FunctionCall(
            id=call_id, name=well_formed(name or "unnamed"), arguments=well_formed(as_text(arguments))
        )
    return tuple(calls.values())


def as_text(arguments: Any) -> str:
    """Some servers send arguments as an object, not as its JSON."""
    if arguments is None:
        return ""
    return arguments if isinstance(arguments, str) else dump(arguments).decode()


def usage_from(counts: Json | None, input_name: str, output_name: str) -> Usage | None:
    if not counts:
        return None
    return Usage(
        input_tokens=counts.get(input_name) or 0,
        output_tokens=counts.get(output_name) or 0,
        cached_tokens=(counts.get(f"{input_name}_details") or {}).get("cached_tokens") or 0,
        reasoning_tokens=(counts.get(f"{output_name}_details") or {}).get("reasoning_tokens") or 0,
    )


def declined(refusal: str) -> AttemptFailed:
    return AttemptFailed(Kind.UNFINISHED, f"{DECLINED}: {refusal}")


def cut_off(reason: str) -> AttemptFailed:
    advice = "; raise the limit in the model's settings" if reason in ("length", "max_output_tokens") else ""
    return AttemptFailed(Kind.UNFINISHED, f"the response is incomplete: {reason}{advice}")
