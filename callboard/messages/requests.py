"""All that a caller can ask."""

from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, TypeVar

from callboard.messages.codec import Codec
from callboard.messages.errors import Problem
from callboard.messages.events import Assignment, Delivery, Event, Summary, Waiting
from callboard.messages.files.values import Access, FileWrite, Listing
from callboard.messages.quotas import Quota, QuotaUse
from callboard.messages.schedules import Schedule, Timer
from callboard.messages.timings import Queue, Timing, TimingGroup
from callboard.messages.transcript import Entry
from callboard.messages.usage import BatchTag, Grouping, Spending, Usage
from callboard.messages.values import Data, Value

WhenBusy = Literal["queue", "interrupt", "reject", "steer"]
Ending = Event | None
"""The last event of the turn that a request concerns. None if it is not waited for, or was deleted."""
R = TypeVar("R")

_KINDS: dict[str, "type[Request[Any]]"] = {}


class Request(Value, Generic[R]):
    """Something that a caller can ask, and the type of its result. It is safe to send twice."""

    codec: ClassVar[Codec[Any]]
    result_codec: ClassVar[Codec[Any]]

    @classmethod
    def __pydantic_init_subclass__(cls, **_: Any) -> None:
        if result := cls.__pydantic_generic_metadata__["args"]:
            cls.result_codec = Codec(result[0])
        else:
            cls.codec, _KINDS[cls.__name__] = Codec(cls), cls

    @staticmethod
    def named(name: str) -> "type[Request[Any]]":
        return _KINDS[name]


class ForTenant(Value):
    """Part of a request about the whole store. A caller who is confined to a tenant has it set for them."""

    tenant: str | None = None


class Send(Request[Ending]):
    turn: str
    entry: Entry
    when_busy: WhenBusy = "queue"
    after: str | None = None
    data: Data | None = None
    traceparent: str | None = None
    client_tools: str | None = None
    """As JSON."""
    batch: BatchTag | None = None


class Note(Request[None]):
    turn: str
    entry: Entry
    delay: float
    schedule: Schedule | None = None
    traceparent: str | None = None


class Decide(Request[Ending]):
    approval: str
    approve: bool
    reason: str | None = None
    arguments: str | None = None
    by: str | None = None


class Resolve(Request[Ending]):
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


class Cancel(Request[None]):
    id: str
    turn: str | None = None
    assignment: str | None = None
    only_messages: bool | None = None
    """For an end user, who may not withdraw a note or background work."""
    by: str | None = None
    draft: str | None = None
    """Filled in by the supervisor: the text of the agent in control that has run ahead of the journal."""


class Tell(Request[None]):
    id: str
    """Becomes that of the envelope."""
    assignment: str
    """Its id or its handle."""
    text: str
    by: str | None = None


class Retry(Request[Ending]):
    turn: str
    job: str
    traceparent: str | None = None
    batch: BatchTag | None = None
    turns: int | None = None
    """How many the conversation had when its failure was seen. With more, it is a `Conflict`."""
    gives_way: bool | None = None
    """It is one of many that nobody waits for, so it ranks as a timer's turn."""


class CheckRetry(Request[None]):
    """Raises as the retry would, and changes nothing."""

    retry: Retry


class TakeOver(Request[Ending]):
    turn: str
    person: str | None = None
    text: str | None = None
    handoff: str | None = None
    by: str | None = None


class Skip(Request[None]):
    """So that a replay need not wait: an approval or pending call expires, or else a timer rings."""

    turn: str
    expire: str | None = None
    unanswered: tuple[str, ...] = ()
    """The timer rings only if nothing in the turn runs, and it waits for no other answers than these."""
    fail: tuple[str, Problem] | None = None
    """In place of either: this assignment's attempt fails so, as when its time runs out."""


class Close(Request[None]):
    by: str | None = None


class Import(Request[None]):
    entries: tuple[Entry, ...]


class SetData(Request[None]):
    id: str
    data: Data


class Wait(Request[Ending]):
    turn: str | None = None


class Watch(Request[Ending]):
    """Follows every turn's events, until the conversation is at rest or `forever`."""

    forever: bool = False


class GetSummary(Request[Summary]):
    pass


class GetTranscript(Request[tuple[Entry, ...]]):
    pending: str | None = None
    """For only what the person who owes this answer was sent."""


class GetResult(Request[Entry]):
    call: str
    """The id of a tool's call, or of an assignment."""


class ListTimers(Request[tuple[Timer, ...]]):
    """The earliest first."""


class GetUsageByAgent(Request[dict[str, Usage]]):
    """It adds up to the summary's `usage`."""


class GetExcerpt(Request[tuple[str, ...]]):
    """The text around a search's words in the messages. Every second part is a match."""

    search: str


class GetData(Request[Data]):
    pass


class ListAssignments(Request[tuple[Assignment, ...]]):
    pass


class JobWaits(Value):
    epoch: int | None = None
    """Set while it is with a replica."""
    can_go_on: bool
    """It needs a replica, or is about to take something in there."""
    tools: tuple[str, ...]
    """The calls whose tool runs."""
    answers: tuple[str, ...]
    """The ids of its approvals and pending calls."""
    workers: tuple[str, ...]
    """Its assignments in the foreground, less those that wait for room."""
    sleeps: bool
    is_paused: bool
    """Between two attempts."""


class WorkerWaits(Value):
    assignments: tuple[Assignment, ...]
    waits: dict[str, JobWaits]
    """For each job that has begun and not ended, also the one in control."""


class GetWorkerWaits(Request[WorkerWaits]):
    """So that a replay can tell when a job will get no further."""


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
    finished_by: str | None = None
    """For a batch: the digest of the team under which it was done."""


class ListTurns(Request[tuple[TurnOutline, ...]]):
    """In order of arrival."""


class ListEvents(Request[tuple[Event, ...]]):
    """Stored events, without waiting for a turn that runs. Give one of the four fields."""

    after: int = 0
    turns: tuple[str, ...] | None = None
    seqs: tuple[int, ...] | None = None
    about: str | None = None
    """An approval or a pending call."""


class ListMissed(Request[tuple[Event, ...]]):
    """What a note or an answer from outside made the team say between this turn and the user's last."""

    turn: str


class GetCallContext(Request[tuple[tuple[Entry, ...], tuple[Event, ...]]]):
    """For staff, beside an approval or a pending call: the last messages, and the events of its call."""

    awaited: str


class Exported(Value):
    summary: Summary
    transcript: tuple[Entry, ...]
    data: Data
    events: tuple[Event, ...]
    assignments: tuple[Assignment, ...]


class Export(Request[Exported]):
    pass


class GetDelivery(Request[Delivery]):
    envelope: str


class Fork(Request[None]):
    """Makes the addressed conversation a copy of `source` as it stood after a turn."""

    id: str
    source: str
    turn: str | None = None


class Delete(Request[None]):
    in_purge: bool | None = None
    """The store is scrubbed once, by the `EndPurge` that follows."""
    idle_before: float | None = None
    """It is a `Conflict` if the conversation has open work, or has changed since."""


class SettleForks(Request[None]):
    """The shard waits for the forks that it is making now."""


class EraseStrays(Request[None]):
    """The shard erases the blobs that no conversation has followed: nobody's, and this owner's uploads."""

    owner: str | None = None
    spares_uploads: bool | None = None


class EndPurge(Request[None]):
    """Removes what the store still keeps of erased conversations, and any `owner` from its totals."""

    owner: str | None = None


class UpdateSearch(Request[None]):
    """The shard adds to the search index what its conversations have gained."""


class Browse(Request[list[Summary]], ForTenant):
    """Lists conversations, newest first. Any shard can answer."""

    status: str | None = None
    before: float | None = None
    limit: int | None = None
    owner: str | None = None
    search: str | None = None
    without_open_work: bool | None = None
    failed: bool | None = None
    """Those whose newest turn has failed."""
    error: str | None = None
    since: float | None = None
    unused_memory: bool | None = None
    """In place of conversations: the memory of each owner who has none left."""


class ListWaiting(Request[list[Summary]], ForTenant):
    """The conversations in which a call waits, the longest unchanged first. Any shard can answer."""

    waits_for: Literal["approval", "answer", "staff"]
    """`"staff"` is either of the others, unless a client's own tool is to give the answer."""
    after: tuple[float, str] = (-1, "")
    """The `updated_at` and the id of the last one on the page before."""
    limit: int | None = 100


class CountWaiting(Request[Waiting], ForTenant):
    """Any shard can answer."""


class WaitForInbox(Request[tuple[int, int]], ForTenant):
    """As `WaitForFeed`, for any change to a conversation in which a call waits."""

    seen: tuple[tuple[int, int], ...] = ()


class PendingPlace(Value):
    conversation: str
    id: str
    is_open: bool


class FindPending(Request[list[PendingPlace]], ForTenant):
    """Which conversations have had a pending call with this id or reference. Any shard can answer."""

    name: str


class ListDeferring(Request[list[str]]):
    """The calls of a shard's deferred tools that run now, and so have yet to give their reference."""


class FeedItem(Value):
    shard: int
    number: int
    conversation: str
    seq: int
    at: float


class ReadFeed(Request[list[FeedItem]], ForTenant):
    """The next items of all conversations' feed. Any shard can answer."""

    after: tuple[int, ...]
    """For each shard, the number of the last item that was read."""


class WaitForFeed(Request[tuple[int, int]]):
    """Gives the shard's number and a mark of its part of the feed, once that pair is not among `seen`.

    It also answers after some seconds.
    """

    seen: tuple[tuple[int, int], ...] = ()


class GetSpending(Request[list[Spending]], ForTenant):
    """Totals the store's spending. Any shard can answer."""

    by: tuple[Grouping, ...] = ()
    since: str | None = None
    until: str | None = None
    batch: str | None = None


class SetQuota(Request[None]):
    """Stores it. `ReloadQuota` puts it in force at once on the other shards."""

    tenant: str
    quota: Quota


class ReloadQuota(Request[None]):
    tenant: str


class ListQuotas(Request[list[QuotaUse]], ForTenant):
    """Any shard can answer."""


class StoreTimings(Request[None]):
    """The shard commits what it has measured since it last did."""


class GetTimings(Request[list[Timing]]):
    """Any shard can answer."""

    since: float | None = None
    """None for the totals, which tell apart only agents and errors."""
    by: tuple[TimingGroup, ...] = ()
    minutes: int | None = None
    """The length of a step."""


class ListQueues(Request[list[Queue]]):
    """What waits on one shard."""


class GetRecords(Request[list[bytes]]):
    """A page of a conversation's packed rows of records. `GetTexts` has their long strings."""

    start: int = 0


class GetTexts(Request[dict[str, str]]):
    """The first of these long strings of a conversation, by reference: as many as make a page."""

    references: tuple[str, ...]


class GetSetups(Request[dict[str, bytes]]):
    digests: tuple[str, ...]


class PutBlob(Request[None]):
    reference: str
    part: int
    text: str
    job: str | None = None
    """Set by an agent, whose blob is not wanted once its job is over."""


class GetBlob(Request[str]):
    reference: str
    part: int


class FileAccess(Value):
    """Of the member in control."""

    member: str | None = None
    access: Access
    owner: str | None = None
    tenant: str | None = None
    trees: tuple[str, ...]
    """All of the conversation's, whoever has them."""


class GetFileAccess(Request[FileAccess]):
    pass


class ListFiles(Request[Listing]):
    tree: str
    path: str | None = None
    """For this file alone."""
    since: str | None = None


class GetContents(Request[dict[str, bytes]]):
    """One part of each of these contents, where the store has it."""

    digests: tuple[str, ...]
    part: int


class PutContents(Request[None]):
    write: str
    parts: tuple[tuple[str, int, bytes], ...]
    """Each with its content's digest, and its number."""
    job: str | None = None


class WriteFiles(Request[bool]):
    """Says whether the write stands. Without changes, one that does not yet is given up for good."""

    write: FileWrite
    job: str | None = None


@dataclass(frozen=True, slots=True)
class Place:
    """Where a bookmark leads."""

    conversation: str
    turn: str
    question: str | None = None
    """A hash of the history that the turn answers, or the record of a client's attempt at it."""


class SetBookmark(Request[None]):
    digest: str
    place: Place


class GetBookmark(Request[Place | None]):
    digest: str


Change = (
    Send
    | Note
    | Retry
    | Decide
    | Resolve
    | Cancel
    | Tell
    | TakeOver
    | Skip
    | Close
    | Import
    | SetData
    | PutContents
    | WriteFiles
)
"""The requests on which the router decides."""
