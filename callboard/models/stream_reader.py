"""Reading a response, in any API. The listener always ends up with the output's exact text."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from pydantic_core import PydanticSerializationError

from callboard.messages import exact_json
from callboard.messages.surrogates import halves_escaped
from callboard.messages.transcript import Citation, Phase
from callboard.messages.usage import Usage
from callboard.messages.values import new_id, well_formed, well_formed_json
from callboard.models.failures import AttemptFailed, Kind
from callboard.models.request import ModelRequest
from callboard.models.transport.encoding import Json, dump, load_start
from callboard.models.view import FunctionCall, Listener
from callboard.team.prices import Reported

BETWEEN_MESSAGES = "\n\n"
_FEW_BYTES = 250
_MANY_BYTES = 1_000

# What indexing into JSON of an unexpected shape raises. Pydantic's errors are ValueErrors.
_WRONG_SHAPE = (
    AttributeError,
    LookupError,
    TypeError,
    ValueError,
    RecursionError,
    PydanticSerializationError,
)

_TAGS = {"<think>": "</think>", "<thinking>": "</thinking>", "<thought>": "</thought>", "[THINK]": "[/THINK]"}
_BLOCK = "|".join(rf"{re.escape(opening)}.*?({re.escape(closing)}|\Z)" for opening, closing in _TAGS.items())
_LEADING = re.compile(rf"(\s*({_BLOCK}))+\s*", re.DOTALL)
_UNOPENED = "\n</think>\n"


@dataclass(slots=True)
class ParsedResponse:
    text: str
    calls: tuple[FunctionCall, ...]
    citations: tuple[Citation, ...]
    native: Json
    final: str | None = None
    phase: Phase | None = None
    stored: Json | None = None
    """The response as the server may have stored it, if that is as good as our copy."""


class StreamReader(ABC):
    """Reads one attempt's events."""

    def __init__(self, request: ModelRequest, listener: Listener) -> None:
        self.ended = False
        self.usage: Usage | None = None
        """Of the request that is being read, as are the next three."""
        self.reported = Reported()
        self.has_final_counts = False
        self.written = 0
        """The bytes of text, reasoning and arguments so far."""
        self.on_progress: Callable[[StreamReader], None] = lambda _: None
        """Called now and then, as `usage` and `written` grow. One that held the reader would make a cycle."""
        self._tell_at = _FEW_BYTES
        self._written_before_pause = 0
        self.correction: Json = {}
        """What the response gave away about its vendor."""
        self._request = request
        self._listener = listener
        self._reasoning_filter = ReasoningFilter()
        self._told: list[str] = []
        self._untold = ""
        self._half_character = ""

    @property
    def has_text(self) -> bool:
        return bool(self._told or self._untold)

    @property
    def prompt_tokens(self) -> int:
        """How much of the window the last request's input took. 0 if that is not known."""
        return self.usage.input_tokens if self.usage else 0

    @abstractmethod
    def _take(self, event: Json) -> str | None:
        """Note an event, and return the text that it adds."""

    @abstractmethod
    def _assemble(self) -> ParsedResponse:
        """Raises an `AttemptFailed` unless the response was finished."""

    def _continue(self, body: Json) -> Json | None:
        return None

    def _mending(self, calls: tuple[FunctionCall, ...]) -> Callable[[str], str]:
        """What makes the response's text fit to be stored. A typed answer is a value, and not prose."""
        return halves_escaped if self._request.prompt.output and not calls else well_formed

    def _wrote(self, piece: object) -> None:
        if isinstance(piece, str):
            self.written += len(piece) if piece.isascii() else len(piece.encode(errors="replace"))
            if self.written >= self._tell_at:
                # Often at first, so that an answer that is stopped early is not free.
                self._tell_at = self.written + min(self.written, _MANY_BYTES)
                self.on_progress(self)

    def _reasoned(self, piece: object) -> None:
        if piece and isinstance(piece, str):
            self._listener.reasoning(piece)

    def feed(self, events: Iterable[str]) -> None:
        """Those of one read. Their text is passed on in one piece."""
        try:
            try:
                for event in events:
                    if len(event) < 10 and event.strip() in ("[DONE]", ""):
                        self.ended = "[DONE]" in event
                    elif delta := self._take(load_start(event)[0]):
                        self._untold += delta
                    if self.ended:
                        break
            finally:  # What came before a failure is charged for.
                text, self._untold = self._untold, ""
                self._wrote(text)
        except _WRONG_SHAPE:
            raise AttemptFailed(Kind.BROKEN, "the stream held a malformed event") from None
        if text:
            self._tell(text)

    def _tell(self, delta: str) -> None:
        if self._half_character or not delta.isascii():
            delta = self._whole_characters(delta)
        if not self._reasoning_filter.is_past:
            delta = self._reasoning_filter.feed(delta)
        if delta:
            self._told.append(delta)
            self._listener.text(delta)

    def continuation(self, body: Json) -> Json | None:
        """If the server paused the response: the body that asks for the rest, given the first one."""
        try:
            return self._continue(body)
        except _WRONG_SHAPE:
            raise AttemptFailed(Kind.BROKEN, "the response was malformed") from None

    def resume(self) -> None:
        """Before the request for the rest, which has counts of its own."""
        self._written_before_pause += self.written
        self.ended, self.usage, self.reported, self.has_final_counts = False, None, Reported(), False
        self.written, self._tell_at = 0, _FEW_BYTES

    def answer(self) -> ParsedResponse:
        try:
            answer = self._assemble()
            if answer.native:
                answer.native = well_formed_json(answer.native)
                dump([[[[answer.native]]]])  # What is nested too deeply for a request must not be kept.
        except _WRONG_SHAPE:
            raise AttemptFailed(Kind.BROKEN, "the response was malformed") from None
        # A server may send all of it in the last event.
        whole = len(answer.text) + sum([len(call.arguments) for call in answer.calls])
        self.written = max(self.written, whole - self._written_before_pause)
        _drop_reasoning(answer)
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


def _drop_reasoning(answer: ParsedResponse) -> None:
    text, answer.final = without_reasoning(answer.text), answer.final and without_reasoning(answer.final)
    if len(text) < len(answer.text):
        answer.text = text
        answer.citations = tuple(
            one.model_copy(update={"start": None, "end": None}) for one in answer.citations
        )


def calls_from(found: Iterable[tuple[Any, Any, Any]]) -> tuple[FunctionCall, ...]:
    """From each call's id, name and arguments as they came. An empty or repeated id is replaced."""
    calls: dict[str, FunctionCall] = {}
    for given_id, name, arguments in found:
        call_id = well_formed(str(given_id or ""))
        if not call_id or call_id in calls:
            call_id = new_id("call")
        calls[call_id] = FunctionCall(
            id=call_id, name=well_formed(name or "unnamed"), arguments=halves_escaped(as_text(arguments))
        )
    return tuple(calls.values())


def as_text(arguments: Any) -> str:
    """Some servers send arguments as an object, not as its JSON."""
    if arguments is None:
        return ""
    return arguments if isinstance(arguments, str) else exact_json.dumps(arguments)


def usage_from(counts: Json | None, input_name: str, output_name: str) -> Usage | None:
    """An output that was not counted has -1 tokens, as some servers write it, and so is estimated."""
    if not counts:
        return None
    input_tokens, output_tokens = counts.get(input_name) or 0, counts.get(output_name)
    # xAI and Gemini count reasoning in the total, but not in the output.
    rest = (counts.get("total_tokens") or 0) - input_tokens
    return Usage(
        model_calls=1,
        input_tokens=input_tokens,
        output_tokens=max(-1 if output_tokens is None else output_tokens, rest or -1),
        cached_tokens=(counts.get(f"{input_name}_details") or {}).get("cached_tokens") or 0,
        reasoning_tokens=(counts.get(f"{output_name}_details") or {}).get("reasoning_tokens") or 0,
    )


def without_reasoning(text: str) -> str:
    if leading := _LEADING.match(text):
        return text[leading.end() :]
    # Some chat templates put the opening tag into the prompt.
    before, closing, after = text.partition(_UNOPENED)
    return after.lstrip() if closing and "<think>" not in before else text


class ReasoningFilter:
    """Keeps the same reasoning out of a stream of deltas."""

    def __init__(self) -> None:
        self.is_past = False
        """Whether the answer has begun, so that deltas need no more filtering."""
        self._held = ""
        self._closing: str | None = None

    def feed(self, delta: str) -> str:
        self._held += delta
        while True:
            if self._closing:
                _, found, after = self._held.partition(self._closing)
                if not found:
                    self._held = self._held[-len(self._closing) :]
                    return ""
                self._held, self._closing = after, ""
            start = self._held.lstrip()
            if not (opening := next((tag for tag in _TAGS if start.startswith(tag)), None)):
                break
            self._closing = _TAGS[opening]
        if any(tag.startswith(start) for tag in _TAGS):
            return ""
        self.is_past = True
        return self._held if self._closing is None else start
