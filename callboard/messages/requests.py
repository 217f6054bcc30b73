"""What passes between a caller and the supervisor. Every request is safe to send twice."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from callboard.messages.bounds import NO_TOOLS
from callboard.messages.errors import Problem
from callboard.messages.events import Assignment, Delivery, Event, Summary
from callboard.messages.steps import Data
from callboard.messages.transcript import Entry
from callboard.messages.usage import BatchTag, Grouping, Spending
from callboard.messages.values import Value

WhenBusy = Literal["queue", "interrupt", "reject", "steer"]


class Send(Value):
    kind: Literal["send"] = "send"
    turn: str
    entry: Entry
    when_busy: WhenBusy = "queue"
    after: str | None = None
    data: Data | None = None
    traceparent: str | None = None
    client_tools: str | None = None
    """As JSON."""
    batch: BatchTag | None = None


class Note(Value):
    kind: Literal["note"] = "note"
    turn: str
    entry: Entry
    delay: float
    traceparent: str | None = None


class Decide(Value):
    kind: Literal["decide"] = "decide"
    approval: str
    approve: bool
    reason: str | None = None
    arguments: str | None = None
    by: str | None = None


class Resolve(Value):
    kind: Literal["resolve"] = "resolve"
    pending: str
    """Its id or its reference."""
    result: str
    """As JSON."""
    exact: str | None = None
    error: str | None = None
    handoff: str | None = None
    by: str | None = None
    seen: str | None = None
    """For a person's answer: the id of the newest entry that they have read."""


class Cancel(Value):
    kind: Literal["cancel"] = "cancel"
    id: str
    turn: str | None = None
    assignment: str | None = None
    only_messages: bool | None = None
    """For an end user, who may not withdraw a note or background work."""
    by: str | None = None
    draft: str | None = None
    """Filled in by the supervisor: the text of the agent in control that has run ahead of the journal."""


class Retry(Value):
    kind: Literal["retry"] = "retry"
    turn: str
    job: str
    traceparent: str | None = None
    batch: BatchTag | None = None


class Skip(Value):
    """So that a replay need not wait: an approval or pending call expires, or else a timer rings."""

    kind: Literal["skip"] = "skip"
    turn: str
    expire: str | None = None
    unanswered: tuple[str, ...] = ()
    """The timer rings only if nothing in the turn runs, and it waits for no other answers than these."""


class Close(Value):
    kind: Literal["close"] = "close"
    by: str | None = None


class Import(Value):
    kind: Literal["import"] = "import"
    entries: tuple[Entry, ...]


class SetData(Value):
    kind: Literal["set_data"] = "set_data"
    id: str
    data: Data


class Wait(Value):
    kind: Literal["wait"] = "wait"
    turn: str | None = None


class Watch(Value):
    """Follows every turn's events, until the conversation is at rest or `forever`."""

    kind: Literal["watch"] = "watch"
    forever: bool = False


class Read(Value):
    kind: Literal["read"] = "read"
    part: Literal[
        "summary", "transcript", "data", "outlines", "events", "missed", "call", "assignments", "all"
    ]
    turns: tuple[str, ...] | None = None
    """The turns whose `events` are wanted, or the one before which messages were `missed`."""
    seqs: tuple[int, ...] | None = None
    """Or those events themselves."""
    after: int | None = None
    """Or all those past this `seq`."""
    awaited: str | None = None
    """An approval or a pending call: for its `events`, its `call`, or a person's `transcript`."""


class Inspect(Value):
    kind: Literal["inspect"] = "inspect"
    envelope: str


class Fork(Value):
    """Makes the addressed conversation a copy of `source` as it stood after a turn."""

    kind: Literal["fork"] = "fork"
    id: str
    source: str
    turn: str | None = None


class Delete(Value):
    kind: Literal["delete"] = "delete"
    in_purge: bool | None = None
    """The store is scrubbed once, by the `EndPurge` that follows."""
    idle_before: float | None = None
    """It is a `Conflict` if the conversation has open work, or has changed since."""


class EndPurge(Value):
    """Removes what the store still keeps of erased conversations, and any `owner` from its totals."""

    kind: Literal["end_purge"] = "end_purge"
    owner: str | None = None


class UpdateSearch(Value):
    """The shard adds to the search index what its conversations have gained."""

    kind: Literal["update_search"] = "update_search"


class Browse(Value):
    """Lists conversations, newest first. Any shard can answer."""

    kind: Literal["browse"] = "browse"
    status: str | None = None
    with_approvals: bool = False
    before: float | None = None
    limit: int | None = None
    owner: str | None = None
    search: str | None = None
    without_open_work: bool | None = None


class FindPending(Value):
    """Which conversations have had a pending call with this id or reference. Any shard can answer."""

    kind: Literal["find_pending"] = "find_pending"
    name: str


class ListDeferring(Value):
    """The calls of a shard's deferred tools that run now, and so have yet to give their reference."""

    kind: Literal["list_deferring"] = "list_deferring"


class PendingPlace(Value):
    conversation: str
    id: str
    is_open: bool


class ReadFeed(Value):
    """The next items of all conversations' feed. Any shard can answer."""

    kind: Literal["read_feed"] = "read_feed"
    after: tuple[int, ...]
    """For each shard, the number of the last item that was read."""


class FeedItem(Value):
    shard: int
    number: int
    conversation: str
    seq: int
    at: float


class GetSpending(Value):
    """Totals the store's spending. Any shard can answer."""

    kind: Literal["get_spending"] = "get_spending"
    by: tuple[Grouping, ...] = ()
    since: str | None = None
    until: str | None = None
    batch: str | None = None


class GetRecords(Value):
    """All of a conversation's records, as the journal packs them."""

    kind: Literal["get_records"] = "get_records"


class GetSetups(Value):
    kind: Literal["get_setups"] = "get_setups"
    digests: tuple[str, ...]


StoreQuery = GetSpending | GetRecords | GetSetups


class PutBlob(Value):
    kind: Literal["put_blob"] = "put_blob"
    reference: str
    part: int
    text: str
    job: str | None = None
    """Set by an agent, whose blob is not wanted once its job is over."""


class GetBlob(Value):
    kind: Literal["get_blob"] = "get_blob"
    reference: str
    part: int


@dataclass(frozen=True, slots=True)
class Place:
    """Where a bookmark leads."""

    conversation: str
    turn: str
    question: str | None = None
    """A hash of the history that the turn answers, or the record of a client's attempt at it."""


class SetBookmark(Value):
    kind: Literal["set_bookmark"] = "set_bookmark"
    digest: str
    place: Place


class GetBookmark(Value):
    kind: Literal["get_bookmark"] = "get_bookmark"
    digest: str


Change = Send | Note | Retry | Decide | Resolve | Cancel | Skip | Close | Import | SetData
Ask = (
    Change
    | Wait
    | Watch
    | Read
    | Inspect
    | Fork
    | Delete
    | EndPurge
    | UpdateSearch
    | Browse
    | FindPending
    | ListDeferring
    | ReadFeed
    | StoreQuery
    | PutBlob
    | GetBlob
    | SetBookmark
    | GetBookmark
)


PROTOCOL = 2
"""Of these frames. A caller can speak to a deployment of protocol 1, so it can be upgraded first."""


def is_in_protocol_1(ask: Ask) -> bool:
    if isinstance(ask, Send):
        return (
            NO_TOOLS not in (ask.data or ())
            and ask.when_busy != "steer"
            and not (ask.client_tools or ask.batch)
        )
    if isinstance(ask, Decide | Close):
        return ask.by is None
    if isinstance(ask, Browse):
        return not (ask.owner or ask.search or ask.without_open_work)
    if isinstance(ask, Read):
        return ask.part in ("summary", "transcript", "data", "all") and ask.awaited is None
    if isinstance(ask, Cancel):
        return ask.assignment is None and ask.by is None
    return not isinstance(ask, StoreQuery | EndPurge | UpdateSearch) and not isinstance(
        ask, Note | Resolve | FindPending | ReadFeed | Retry | PutBlob | GetBlob | SetBookmark | GetBookmark
    )


class CallerRequest(Value):
    kind: Literal["request"] = "request"
    id: int
    conversation: str
    ask: Annotated[Ask, Field(discriminator="kind")]
    after: int | None = None
    """When set, the caller also wants events: the stored ones past this `seq`, then the live ones."""
    owner: str | None = None
    """Becomes that of a new conversation. One that exists without this owner is not found."""
    wait: bool = True
    """Whether the response waits for the end of the turn that the request concerns."""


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


class TurnOutline(Value):
    """How far a turn has come, without what was said in it."""

    id: str
    began: bool
    called_tools: bool
    asked_approval: bool
    waited: bool
    waits_for_client: bool = False
    ending: Literal["done", "cancelled", "failed"] | None = None
    last_seq: int
    is_retry: bool = False
    is_note: bool = False
    joined: str | None = None
    accepted_seq: int = 0
    """That of the last event before its message came."""


class CallerResponse(Value):
    """The last word on a request."""

    kind: Literal["response"] = "response"
    id: int
    problem: Problem | None = None
    ending: Event | None = None
    events: tuple[Event, ...] | None = None
    entries: tuple[Entry, ...] | None = None
    delivery: Delivery | None = None
    assignments: tuple[Assignment, ...] | None = None
    summaries: tuple[Summary, ...] | None = None
    outlines: tuple[TurnOutline, ...] | None = None
    data: Data | None = None
    text: str | None = None
    place: Place | None = None
    found: tuple[PendingPlace, ...] | None = None
    calls: tuple[str, ...] | None = None
    feed: tuple[FeedItem, ...] | None = None
    spending: tuple[Spending, ...] | None = None
    records: bytes | None = None
    setups: dict[str, bytes] | None = None
    lacks: tuple[str, ...] | None = None
    """Nothing was done. The caller is to upload these blobs, and ask again."""


FromCaller = CallerRequest | Withdraw
ToCaller = Accepted | Notice | CallerResponse
