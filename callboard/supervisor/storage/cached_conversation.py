"""What a shard keeps of one conversation beside its state, so that each commit writes only what is new."""

from dataclasses import dataclass, field

from callboard.journal.records import Record
from callboard.messages.events import Waiting
from callboard.supervisor.routing.state import State


@dataclass(slots=True, eq=False)
class CachedConversation:
    """A conversation in memory."""

    state: State
    rows: int
    covered: int = 0
    """How many of the rows its stored snapshot stands for."""
    references: dict[str, str] = field(default_factory=dict)
    """For each long string that the journal already has."""
    unwritten: list[Record] = field(default_factory=list)
    fed: int = 0
    """How many of its events the feed and the index of pending calls have been through."""
    is_unindexed: bool = False
    """Whether it has changed in memory since the search index had it."""
    listed_as: object = None
    """Changes whenever the conversation's summary is worth writing again."""
    waiting: Waiting = field(default_factory=Waiting)
    """As the store has counted them."""
    had_blobs: bool = False
    """When it was loaded."""
