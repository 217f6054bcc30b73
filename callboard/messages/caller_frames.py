"""The frames in which a request passes to the supervisor, and its events and result come back."""

from typing import Any, Literal, NamedTuple, Self, TypeVar, cast

from callboard.messages.errors import CallboardError, InvalidInput, Problem
from callboard.messages.events import Event
from callboard.messages.ownership import Ownership
from callboard.messages.requests import Request
from callboard.messages.values import Value

R = TypeVar("R")


class BlobsLacking(CallboardError):
    """Nothing was done. The caller is to upload these blobs, and ask again."""

    def __init__(self, references: tuple[str, ...]) -> None:
        self.references = references


class CallerRequest(Value):
    kind: Literal["request"] = "request"
    id: int
    conversation: str
    name: str
    request: bytes
    after: int | None = None
    """When set, the caller also wants events: the stored ones past this `seq`, then the live ones."""
    owner: str | None = None
    tenant: str | None = None
    """Each becomes that of a new conversation. One that exists without them is not found."""
    wait: bool = True
    """Whether the response waits for the end of the turn that the request concerns."""

    @classmethod
    def of(cls, id: int, conversation: str, request: Request[Any], **details: Any) -> Self:
        name, packed = type(request).__name__, request.codec.pack(request)
        return cls(id=id, conversation=conversation, name=name, request=packed, **details)

    @property
    def ownership(self) -> Ownership:
        return Ownership(self.owner, self.tenant)

    def unpacked(self) -> Request[Any]:
        try:
            request: Request[Any] = Request.named(self.name).codec.unpack(self.request)
        except (KeyError, ValueError) as error:
            raise InvalidInput(
                f"The supervisor cannot read the request {self.name!r:.80}: {error!r:.200}"
            ) from None
        return request


class Withdraw(Value):
    """The caller no longer listens. The turn goes on."""

    kind: Literal["withdraw"] = "withdraw"
    id: int
    conversation: str


class Accepted(Value):
    """The message is in the journal. To send it again could bring back a conversation deleted since."""

    kind: Literal["stored"] = "stored"
    id: int


class Notice(Value):
    kind: Literal["notice"] = "notice"
    id: int
    events: tuple[Event, ...]


class Delta(NamedTuple):
    """A `text` event for whoever follows the request with this id."""

    id: int
    turn: str
    agent: str
    assignment: str | None
    delta: str


class CallerResponse(Value):
    """The last word on a request."""

    kind: Literal["response"] = "response"
    id: int
    problem: Problem | None = None
    result: bytes | None = None
    lacks: tuple[str, ...] | None = None

    @classmethod
    def to(cls, id: int, request: Request[Any] | type[Request[Any]], outcome: Any) -> Self:
        if isinstance(outcome, CallboardError):
            return cls.refusing(id, outcome)
        return cls(id=id, result=None if outcome is None else request.result_codec.pack(outcome))

    @classmethod
    def refusing(cls, id: int, error: CallboardError) -> Self:
        if isinstance(error, BlobsLacking):
            return cls(id=id, lacks=error.references)
        return cls(id=id, problem=Problem.of(error))

    def result_of(self, request: Request[R]) -> R:
        if self.problem:
            raise self.problem.error()
        return cast("R", self.result and request.result_codec.unpack(self.result))


FromCaller = CallerRequest | Withdraw
ToCaller = Accepted | Notice | CallerResponse
