"""The bodies and parameters of `/api`, as its OpenAPI document describes them."""

from typing import Annotated, Any, TypeVar

from fastapi import Depends, Path, Request
from fastapi.security import HTTPBearer
from pydantic import BaseModel, ConfigDict, Field, model_validator
from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse, Response

from callboard.messages import bounds
from callboard.messages.errors import Forbidden, Problem
from callboard.messages.events import Event, Reply, Summary
from callboard.messages.model_calls import ModelItem
from callboard.messages.transcript import Attachment, Entry
from callboard.requests import WhenBusy
from callboard.runtime.conversation import Conversation, Resolving
from callboard.runtime.inputs import ANYONE
from callboard.runtime.runtime import Runtime
from callboard.server.context import context_of, requester_of
from callboard.server.middleware import ESCAPED_SLASH
from callboard.server.requester import Requester

Id = Annotated[str, Field(min_length=1, max_length=bounds.ID_CHARACTERS)]
PathId = Annotated[str, Path(min_length=1, max_length=bounds.ID_CHARACTERS)]
_Item = TypeVar("_Item", ModelItem, Entry)


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _check_width(cls, given: Any) -> Any:
        if isinstance(given, dict) and len(given) > 100:  # Naming each of them would hold up the server.
            raise ValueError(f"it has {len(given):,} fields")
        return given


class ClientTool(Body):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    """A JSON Schema."""


class NewMessage(Body):
    text: str = Field(max_length=bounds.MESSAGE_CHARACTERS)
    id: Id | None = None
    """Names the turn. Repeating the message gives that turn's reply, and another under it is a 409."""
    when_busy: WhenBusy = "queue"
    after: Id | None = None
    """The turn that must be the newest. If it is not, nothing is sent and the answer is 409."""
    attachments: list[Attachment] = Field(default=[], max_length=100)
    data: dict[str, Any] | None = None
    """Staff only. Merged into the data that tools see."""
    owner: Id = Field(default=None)  # type: ignore[assignment]  # It may be left out, but not null.
    """Staff only. The owner of the conversation, which this message may begin."""
    tenant: Id = Field(default=None)  # type: ignore[assignment]
    """Staff only. Likewise its tenant."""
    client_tools: list[ClientTool] = Field(default=[], max_length=bounds.CLIENT_TOOLS)
    """Offered in this turn to the agents that allow it. Their calls become pending."""
    wait: bool = Field(default=True, strict=True)
    """If false, the answer is 202 with the turn's id as soon as the message is stored."""
    stream: bool = Field(default=False, strict=True)
    """If true, the answer is the turn's events."""


class Decision(Body):
    approve: bool = Field(strict=True)
    reason: str | None = None
    arguments: dict[str, Any] | str | None = None
    """Staff only. Replaces all of the call's arguments. It may be JSON text."""
    wait: bool = Field(default=True, strict=True)
    """If false, the answer is 202 with the approval's id as soon as the decision is stored."""


class NewNote(Body):
    text: str = Field(max_length=bounds.MESSAGE_CHARACTERS)
    delay: float = Field(default=0, ge=0, le=bounds.LONGEST_DELAY, strict=True)
    """Seconds until it starts a turn."""
    id: Id | None = None
    """Names that turn, or the schedule. Repeating it sets nothing."""
    at: float | None = Field(default=None, allow_inf_nan=False, strict=True)
    """Seconds since 1970, in place of `delay`."""
    every: float | None = Field(default=None, allow_inf_nan=False, strict=True)
    """Seconds between its turns."""
    cron: str | None = Field(default=None, max_length=200)
    tz: str | None = Field(default=None, max_length=200)


class Correction(Body):
    text: str = Field(min_length=1, max_length=bounds.MESSAGE_CHARACTERS)
    id: Id | None = None
    """Repeating the request under this id sends nothing."""


class ResultPage(Body):
    text: str
    next_offset: int | None
    """Where the next page begins, or null if this is the last."""


class Resolution(Body):
    result: Any = None
    """A person's answer is text."""
    error: str | None = None
    """In place of a result."""
    handoff: Id | None = None
    """Gives control to one of the call's `handoffs`."""
    seen: Id | None = None
    """For a person: the id of the newest entry that they have read. A later one makes this a 409."""
    wait: bool = Field(default=True, strict=True)
    """If false, the answer is 202 as soon as the result is stored."""


class ResolutionByName(Resolution):
    id: str = Field(min_length=1)
    """The call's id or its reference."""


class Retrying(Body):
    id: Id | None = None
    """Names the new turn. Repeating it gives that turn's reply and starts nothing."""
    wait: bool = Field(default=True, strict=True)
    """If false, the answer is 202 with the turn's id as soon as the turn has begun."""


class TakingOver(Body):
    text: str | None = Field(default=None, max_length=bounds.MESSAGE_CHARACTERS)
    """Said to the user, as the person."""
    handoff: Id | None = None
    """Hands back to one of the person's `handoffs`. With neither this nor text, the person owes an answer."""
    person: Id | None = None
    """By default the one in control, or else the team's first."""
    id: Id | None = None
    """Names the turn. Repeating the request gives that turn's reply."""
    wait: bool = Field(default=True, strict=True)
    """If false, the answer is 202 with the turn's id as soon as it is stored."""


class Cancellation(Body):
    turn: Id | None = None
    """By default, the current one. Staff may also name a note or background work."""


class Forking(Body):
    id: Id | None = None
    after: Id | None = None
    """A finished turn. By default, the newest."""


class Purging(Body):
    owner: Id = Field(default=None)  # type: ignore[assignment]  # It may be left out, but not null.
    tenant: Id = Field(default=None)  # type: ignore[assignment]
    """Alone, all of that tenant's conversations."""
    older_than: float | None = Field(default=None, ge=0, strict=True)
    """Seconds. Conversations with open work are spared."""


class Purged(Body):
    count: int


class PurgePreview(Body):
    count: int
    newest: list[Summary]
    """The first 20."""
    open_turns: int
    background: int
    timers: int


class Identity(Body):
    name: str | None
    tenant: str | None
    signed_in: bool


class CallContext(Body):
    messages: list[Entry]
    """The last ones, cut short. For a person, whole, and with all that they have yet to answer."""
    queued: list[Entry]
    events: list[Event]
    """Of the call, from when it was made to its result."""


class Named(Body):
    id: str


class Failure(Body):
    error: Problem


class _Bearer(HTTPBearer):
    """Only for the document. The middleware has checked the token."""

    async def __call__(self, request: HTTPConnection) -> None:
        return None


TOKEN = Depends(_Bearer(scheme_name="token"))
FAILURES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Failure, "description": "The request was refused."},
    "5XX": {"model": Failure, "description": "The turn failed (502), or the team is out of reach (503)."},
}
_FRAME = {
    "id": {"type": "string", "description": "The event's `seq`, if it is stored."},
    "event": {"enum": ["message", "error"]},
    "data": {"type": "string", "contentMediaType": "application/json"},
}
EVENTS = {"text/event-stream": {"schema": {"type": "object", "properties": _FRAME, "required": ["data"]}}}


def given(name: str | None) -> str:
    """An owner or a tenant that a request may leave out, as the runtime takes it."""
    return ANYONE if name is None else name


def unescaped(id: str) -> str:
    return id.replace(ESCAPED_SLASH, "/")


def unreserved(id: str) -> str:
    if id.startswith(bounds.UNLISTED):
        raise Forbidden(f"Ids that start with {bounds.UNLISTED!r} are reserved.")
    return id


async def _chat(request: Request, conversation: PathId) -> Conversation:
    requester, id = requester_of(request), unescaped(conversation)
    chat = requester.conversation(context_of(request).runtime, unreserved(id) if requester.is_staff else id)
    if requester.owner and not requester.was_given(id):
        await (
            chat.summary()
        )  # It must be theirs already, or they could take an id that the application needs.
    return chat


Chat = Annotated[Conversation, Depends(_chat)]


def without_content(item: _Item) -> _Item:
    """Of its embedded attachments, which would be sent again and again."""
    if not item.attachments:
        return item
    attachments = (
        one.model_copy(update={"url": "data:,"}) if one.url and one.url.startswith("data:") else one
        for one in item.attachments
    )
    return item.model_copy(update={"attachments": tuple(attachments)})


async def resolve(
    within: Conversation | Runtime, requester: Requester, id: str, body: Resolution
) -> Reply | Response:
    options = Resolving(error=body.error, handoff=body.handoff, by=requester.name, seen=body.seen)
    if body.wait:
        return requester.view_of(await within.resolve(id, body.result, **options))
    await within.resolve(id, body.result, wait=False, **options)
    return JSONResponse({"id": id}, 202)
