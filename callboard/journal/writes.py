"""What a commit is made of."""

from dataclasses import dataclass, field
from typing import ClassVar

from callboard.messages.events import Summary, Waiting
from callboard.messages.quotas import Quota
from callboard.messages.requests import Place
from callboard.messages.usage import Usage


@dataclass(frozen=True, slots=True)
class Erasure:
    """Removes all that earlier commits stored for the conversation, and with their last, its owner's name."""

    conversation: str


@dataclass(frozen=True, slots=True)
class OwnerErasure:
    """Takes the name of an owner who has no conversation out of the totals. What they spent still counts."""

    owner: str | None
    """None for every such owner."""
    conversation: ClassVar[None] = None


@dataclass(frozen=True, slots=True)
class RecordsRow:
    conversation: str
    number: int
    data: bytes
    summary: Summary | None = None
    due: float | None = None
    is_active: bool = False
    """Whether a job must go on after a restart."""
    waiting_before: Waiting = field(default_factory=Waiting)
    """As its last summary had it."""


@dataclass(frozen=True, slots=True)
class FeedRow:
    """Names an event that `runtime.events` gives."""

    conversation: str
    seq: int
    at: float
    tenant: str | None = None


@dataclass(frozen=True, slots=True)
class PendingRow:
    name: str
    """The call's id or its reference."""
    conversation: str
    id: str
    is_open: bool
    created: float


@dataclass(frozen=True, slots=True)
class BlobRow:
    conversation: str
    reference: str
    part: int
    text: str | bytes


@dataclass(frozen=True, slots=True)
class BlobRemoval:
    """Takes effect before the rows of its commit are added."""

    conversation: str
    references: tuple[str, ...]
    all_but: bool = False
    """The references are those that stay."""


@dataclass(frozen=True, slots=True)
class SnapshotRow:
    conversation: str
    version: int
    covered: int
    """How many rows of records it stands for."""
    data: bytes


@dataclass(frozen=True, slots=True)
class BookmarkRow:
    digest: str
    place: Place

    @property
    def conversation(self) -> str:
        return self.place.conversation


@dataclass(frozen=True, slots=True)
class SpendingRow:
    """Is added to the store's totals, which belong to no conversation and so outlive each."""

    at: float
    agent: str
    model: str
    usage: Usage
    batch: str = ""
    owner: str = ""
    tenant: str = ""
    release: str = ""
    conversation: ClassVar[None] = None


@dataclass(frozen=True, slots=True)
class SetupRow:
    """What a team's code gives its model calls, such as tool schemas. All conversations share it."""

    digest: str
    data: bytes
    conversation: ClassVar[None] = None


@dataclass(frozen=True, slots=True)
class QuotaRow:
    tenant: str
    quota: Quota
    """One without limits stands for none."""
    conversation: ClassVar[None] = None


@dataclass(frozen=True, slots=True)
class TimingRow:
    """Is added to the row with this key, which has all the columns but the shard."""

    key: tuple[int | str, ...]
    sums: tuple[float, ...]
    conversation: ClassVar[None] = None


@dataclass(frozen=True, slots=True)
class TimingExpiry:
    before_minute: int
    conversation: ClassVar[None] = None


Write = (
    TimingRow
    | TimingExpiry
    | QuotaRow
    | SpendingRow
    | SetupRow
    | Erasure
    | OwnerErasure
    | RecordsRow
    | BlobRow
    | BlobRemoval
    | SnapshotRow
    | BookmarkRow
    | FeedRow
    | PendingRow
)
