"""What an agent shows a model and what it gets back, in terms that belong to no API."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from callboard.messages.errors import TurnFailed
from callboard.messages.steps import Rank
from callboard.messages.transcript import Attachment, Citation, Entry, Phase
from callboard.messages.usage import Usage
from callboard.messages.values import Value
from callboard.team.model import Api, Model


class FunctionCall(Value):
    """A function call. `id` is not empty and is unique in its output; `arguments` may be any text."""

    id: str
    name: str
    arguments: str


class Output(Value):
    """One response of this agent's own model. Stored in the journal."""

    text: str = ""
    citations: tuple[Citation, ...] = ()
    calls: tuple[FunctionCall, ...] = ()
    native: str | None = None
    """JSON with what else the provider wants back (reasoning, item ids, hosted calls), if anything."""
    origin: str | None = None
    """Names the endpoint and API to which `native` may be replayed."""
    edited: bool = False
    """A filter or guardrail changed or removed `text`, so the text inside `native` must not be shown."""


class Result(Value):
    """The answer to a call. All of an output's results follow it at once, in the order of its calls."""

    call: str
    text: str
    attachments: tuple[Attachment, ...] = ()
    is_error: bool = False
    finds: tuple[str, ...] = ()
    """Of a search: the tools that it has found."""
    loads: tuple[str, ...] = ()
    """Those of them that no earlier search had."""


class Reminder(Value):
    """Callboard's own words to the model. Never holds text from a user, a model or a tool."""

    text: str


ViewItem = Entry | Output | Result | Reminder


class View(list[ViewItem]):
    """A view that only grows, so that what is worked out from it need not be again at each step."""

    def __init__(self, items: Iterable[ViewItem] = ()) -> None:
        super().__init__(items)
        self.rendering: Any = None
        self._totals: dict[Callable[[ViewItem], int], tuple[int, int]] = {}

    def __deepcopy__(self, _: object) -> "View":
        return View(self)

    @staticmethod
    def of(items: Sequence[ViewItem]) -> "View":
        return items if isinstance(items, View) else View(items)

    def total(self, measure: Callable[[ViewItem], int]) -> int:
        counted, total = self._totals.get(measure, (0, 0))
        total += sum(map(measure, self[counted:]))
        self._totals[measure] = len(self), total
        return total


def text_length(item: ViewItem) -> int:
    return len(item.text)


def attachment_label(attachment: Attachment) -> str:
    """For a model that is not shown its content."""
    link = None if (attachment.url or "").startswith("data:") else attachment.url
    return ", ".join(filter(None, (attachment.filename, attachment.file_id, link))) or "unnamed"


class Cursor(Value):
    """The server at `origin` holds exactly the first `held` items of the view, under `id`."""

    origin: str
    id: str
    held: int
    forks: bool
    """Whether a request that was lost leaves the cursor valid: true of a chain, not of a conversation."""


@dataclass(frozen=True, slots=True)
class ToolSpec:
    name: str
    description: str
    parameters: Mapping[str, Any]
    """A JSON schema as pydantic writes it."""


@dataclass(frozen=True, slots=True)
class OutputSpec:
    name: str
    schema: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Prompt:
    agent: str
    instructions: str
    view: Sequence[ViewItem]
    """Never empty, and never ends on an assistant's message."""
    tools: Sequence[ToolSpec] = ()
    hosted_tools: Sequence[Mapping[str, Any]] = ()
    output: OutputSpec | None = None
    cursor: Cursor | None = None
    key: str = ""
    """The same whenever this very call is made again, also after a crash."""
    must_fit: bool = False
    """This is the last try at `output`, so enforcing its schema matters more than offering the tools."""
    rank: Rank = "live"
    """The call gives way to others at the model's limits, and sits out its rate limit."""
    tenant: str | None = None
    group: str = ""
    """Calls that wait are taken from each group in turn."""
    is_under_quota: bool = False
    """The call has a slot of its tenant's quota."""
    is_model_chosen: bool = False
    """A function gave the model, so its `token_provider` may stand for any account."""
    on_queue: Callable[[bool], None] | None = None
    """Told when the call begins, and when it ends, a wait for the model's limits."""
    on_waited: Callable[[float], None] | None = None
    """Told the seconds of each wait, for those limits or before another try."""
    on_usage: Callable[[str, Usage], None] | None = None
    """Told what the call has cost so far on a model, from the moment that it is sent."""
    found: Collection[str] | None = None
    """If tools are searched for: those that a result in the view loads."""
    counted: int = 0
    """The input tokens of an earlier prompt that this one only adds to, if there is one."""


@dataclass(frozen=True, slots=True)
class RequestForm:
    """How a call's last request was made of its prompt. With this, that can be done again. It is stored."""

    model: str
    api: Api
    cue_role: Literal["user", "system", "developer"]
    alternates: bool
    user_may_follow_tool: bool
    nine_character_call_ids: bool
    is_nudged: bool
    offers_tools: bool
    schema_demand: str
    """What was added to the instructions."""
    origin: str | None = None
    """Whose native parts were sent back."""


@dataclass(frozen=True, slots=True)
class Completion:
    """A whole, successful response: it has text, calls or both."""

    output: Output
    usage: Usage
    model: str
    """The name of the model that answered, which may be a fallback."""
    cursor: Cursor | None = None
    """Covers the prompt's view and this output."""
    final: str | None = None
    """Of a text that is several messages, the last one that is not commentary."""
    phase: Phase | None = None
    by_model: dict[str, Usage] | None = None
    """`usage`, divided, if some of it went to a model that failed."""
    form: RequestForm | None = None
    counted: int = 0
    """The input tokens that the server reported for the attempt that succeeded."""
    size: int = 0
    """How much of the window the prompt and this response take. `usage` adds up all requests."""
    cache_writes: int = 0
    """How many of the input tokens were written to the vendor's cache."""
    answered_by: Model | None = None


class ModelError(TurnFailed):
    """A model call failed for good. `usage` is what its attempts cost."""

    may_lie_in_view = False
    """Whether the cause may be something in the view, which would fail every later turn too."""
    is_unexplained = False
    """Whether the server's words point at no cause, so that only an experiment can find it."""
    may_lack_room = False
    """Whether the answer may have been cut off by the end of the context window."""
    model = ""
    """The name of the last model that was tried."""
    form: RequestForm | None = None
    """None if no request was made."""
    by_model: dict[str, Usage] | None = None


class ContextOverflow(ModelError):
    """The view does not fit the model's context window."""


class InputRefused(ModelError):
    """A content filter objects to something in the view, and would again."""


class AttachmentRefused(InputRefused):
    """The server cannot fetch or read an attachment."""


class Declined(ModelError):
    """The model refused to answer. The message quotes it."""


class EmptyAnswer(ModelError):
    """The model gave neither text nor a call."""


class Listener(Protocol):
    """Hears a response's text as it arrives."""

    def text(self, delta: str) -> None: ...

    def reasoning(self, delta: str) -> None: ...

    def reset(self) -> None:
        """Withdraw the text so far."""


class NullListener:
    """For text that no caller may see, or not yet."""

    def text(self, delta: str) -> None:
        pass

    def reasoning(self, delta: str) -> None:
        pass

    def reset(self) -> None:
        pass


SlowDown = Callable[[float | None], None]
"""Tells a limiter that the server answered 429, and how many seconds it asked for."""


class Limiter(Protocol):
    """Holds each HTTP request to a model's server until the model's limits let it through."""

    def __call__(
        self, url: str, model: Model, prompt: Prompt, credential: str = ""
    ) -> AbstractAsyncContextManager[SlowDown]: ...


class Completer(Protocol):
    """All that an agent needs of the wire."""

    async def complete(self, model: Model, prompt: Prompt, listener: Listener) -> Completion: ...

    async def close(self) -> None: ...
