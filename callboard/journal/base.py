"""What both databases share: the tables' meaning, and the queries on them. All calls block.

In a query, `@` before a table's name stands for the team's schema, and `?` for a parameter.
"""

import zlib
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from callboard.journal import commit, erasure, timings
from callboard.journal.formats import FORMAT, PLACE, in_lists, migrate
from callboard.journal.listings import Listings
from callboard.journal.positions import NOTHING, Positions
from callboard.journal.records import RECORDS, Record
from callboard.journal.writes import (
    BlobRemoval,
    Erasure,
    OwnerErasure,
    TimingExpiry,
    Write,
)
from callboard.messages import blobs
from callboard.messages.errors import StoreError
from callboard.messages.files.values import reference_of
from callboard.messages.requests import (
    Place,
)
from callboard.messages.values import Value

T = TypeVar("T")


Texts = dict[str, str]
"""The long strings that reading has met, by reference. Each is then one object, however often it occurs."""

StoredRow = tuple[int, int, bytes]
"""A number, a checksum and data."""

_TEXTS_A_PAGE = 100
_FETCHED_AT_ONCE = 400
_NO_ROWS = "(SELECT conversation, 0 AS version, 0 AS covered, checksum, data FROM @records LIMIT 0)"

ONE_RUNTIME = (
    "To share a team among several workers, run `callboard deploy` once, and use Runtime.attach(name) or "
    "BlockingRuntime.attach(name) in each worker."
)


class Fenced(StoreError):
    """Another runtime has claimed this supervisor's conversations."""


class InUse(StoreError):
    """Another runtime has the store, and keeps it."""


class Damaged(StoreError):
    """One conversation cannot be used, although the store works."""


class Rejected(StoreError):
    """The store works, but will not take one of the rows. Nothing was committed."""


class HeldBy(Exception):
    """The store is another run's than the one that a claim meant to take it from."""

    def __init__(self, run: str) -> None:
        self.run = run


class Replaced(Fenced):
    """A later incarnation of the same shard has. Callers need not know, as it will answer them."""


class Unavailable(StoreError):
    """It says nothing of what was asked for, which may well work a moment later."""


class LostCommits(Unavailable):
    """The store no longer has commits that it acknowledged. Every call raises this until `resume`."""


class Behind(Exception):
    """A reader has no server that is known to have all of the shard's commits. The writer is to read."""


class SearchRow(NamedTuple):
    """It is dropped if its conversation has gone, or has changed since `at`."""

    conversation: str
    at: float
    terms: Sequence[str]


@dataclass(slots=True)
class Fetched:
    """What the store has of a conversation, not yet checked or unpacked."""

    conversation: str
    snapshot: StoredRow | None
    """Its number is that of the rows that it stands for."""
    rows: list[StoredRow]
    has_blobs: bool = False

    @property
    def size(self) -> int:
        return sum(len(data) for _, _, data in filter(None, (self.snapshot, *self.rows)))


class Claimant(Value):
    """One incarnation of one shard. Only the one that claimed a shard last can write its conversations."""

    shard: int
    run: str
    attempt: int
    began: float = 0
    """When its run did. That tells a successor's claim from a predecessor's that a failover brings back."""

    def succeeds(self, other: "Claimant") -> bool:
        if self.run != other.run:
            return self.began >= other.began
        return self.shard == other.shard and self.attempt > other.attempt

    def position_in(self, claims: "Claims") -> int:
        """The newest commit that the store has of this shard, in this run."""
        return next((at for one, at in claims if (one.run, one.shard) == (self.run, self.shard)), NOTHING)


Claims = list[tuple[Claimant, int]]
"""Each with the position of its newest commit."""


def _replaced(claimant: Claimant) -> Replaced:
    return Replaced(f"A new supervisor has taken over shard {claimant.shard} from this one.")


class Journal(Listings):
    name: str
    """For messages. Holds no password."""
    _claimant: Claimant | None = None
    _search_statements: ClassVar[Mapping[int, Sequence[str]]]

    def __init__(self) -> None:
        self.positions = Positions()
        self.feed_number = 0
        """The newest that this shard has given out."""

    @abstractmethod
    def reader(self) -> Self:
        """For another thread, with a connection of its own. It may also write the search index."""

    @abstractmethod
    def _run(self, work: Callable[[], T], *, writing: bool) -> T:
        """Do `work`, in one transaction if it writes. Failures are `StoreError`s."""

    @abstractmethod
    def _query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]: ...

    @abstractmethod
    def _insert(self, rows: commit.Rows) -> None: ...

    @abstractmethod
    def _lock_claimants(self) -> None:
        """Keep every other claim and commit out until this transaction ends."""

    @abstractmethod
    def _lock_erasures(self) -> None:
        """Keep other shards' erasures out until this transaction ends."""

    @abstractmethod
    def _stored_format(self) -> int:
        """0 for an empty store."""

    @abstractmethod
    def _store_format(self) -> None:
        """Record that the store now has `FORMAT`."""

    @abstractmethod
    def index(self, rows: Sequence[SearchRow]) -> list[str]:
        """Put them into the search index. Gives the ids of those that have changed, or are changing."""

    @abstractmethod
    def _unindex(self, conversations: Sequence[str]) -> None:
        """No update of the index may bring them back before this transaction ends."""

    @abstractmethod
    def _take_rows(self, table: str, test: str, columns: str, parameters: Sequence[Any]) -> list[Any]:
        """Delete rows, and give what they held."""

    @abstractmethod
    def compact_search(self, is_first: bool) -> bool:
        """One step of removing what the index keeps of erased conversations. Says whether more are needed."""

    @abstractmethod
    def scrub(self) -> bool:
        """Remove what the database still keeps of erased conversations. False if a reader is in the way."""

    @abstractmethod
    def close(self) -> None: ...

    def claim(self, claimant: Claimant, *, take_over: bool, only_from: str | None = None) -> None:
        """Fence off this shard's earlier incarnations and, with `take_over`, every shard of another run.

        With `only_from`, it raises `HeldBy` and changes nothing if that is not the other run.
        The same transaction migrates an older store, so its earlier claimant never writes to the new format.
        """

        def work() -> Claimant:
            self._lock_claimants()
            claims = self._claims()
            others = [other for other, _ in claims if other.run != claimant.run]
            if take_over and others:
                self._before_taking_over(claimant)
            for other, _ in claims:
                if other.succeeds(claimant) and other.run == claimant.run:
                    raise _replaced(claimant)
                if other.succeeds(claimant) and not take_over:
                    raise self._fenced()
                if take_over and only_from is not None and other.run not in (claimant.run, only_from):
                    raise HeldBy(other.run)
            position = self._first_position(claimant, None if take_over else claimant.position_in(claims))
            self._migrate()
            if others:
                # The parts of an upload whose message, the first of its conversation, never followed.
                self._query(
                    """DELETE FROM @blobs AS b
                       WHERE NOT EXISTS (SELECT 1 FROM @conversations WHERE id = b.conversation)"""
                )
            # A run counts as later than the one that it takes over from, whatever their clocks say.
            began = max([claimant.began, *(one.began + (one in others) / 1_000 for one, _ in claims)])
            self._query("DELETE FROM @owners WHERE run <> ? OR shard = ?", (claimant.run, claimant.shard))
            self._query(
                "INSERT INTO @owners (shard, run, attempt, batch, began) VALUES (?, ?, ?, ?, ?)",
                (claimant.shard, claimant.run, claimant.attempt, position, began),
            )
            self._after_claiming(claimant)
            query = "SELECT coalesce(MAX(number), 0) FROM @feed WHERE shard = ?"
            self.feed_number = max(self.feed_number, self._query(query, (claimant.shard,))[0][0])
            return claimant.model_copy(update={"began": began})

        self._claimant, self.format = self._run(work, writing=True), FORMAT

    def _before_taking_over(self, claimant: Claimant) -> None:
        """In the claim's transaction. May raise `InUse`."""

    def _after_claiming(self, claimant: Claimant) -> None:
        """In the claim's transaction."""

    def is_beat_due(self) -> bool:
        return False

    def beat(self) -> None:
        """Show other runtimes that this shard still runs, where no lock does. Never raises."""

    def _claims(self) -> Claims:
        return [
            (Claimant(shard=shard, run=run, attempt=attempt, began=began[0] if began else 0), position)
            for shard, run, attempt, position, *began in self._query("SELECT * FROM @owners")  # Any format.
        ]

    def _first_position(self, claimant: Claimant, stored: int | None) -> int:
        """That of a claim. `stored` is how far the shard had come, unless it begins now."""
        return 0

    def confirm(self) -> None:
        """Raises `LostCommits` unless the store still has all that this shard has committed."""

    def resume(self) -> None:
        """After `LostCommits`, once nothing that was known before it is in use."""
        self.positions.has_lost = False

    def _migrate(self) -> None:
        if (present := self._checked_format()) < FORMAT:
            migrate(self._query, present, self._search_statements)
            self._store_format()

    def write(self, writes: Sequence[Write]) -> None:
        """All or nothing, and durable when it returns."""
        assert self._claimant, "claim a shard before writing"
        shard = self._claimant.shard
        rows = commit.rows_of(writes, shard, self._next_feed_number)
        erased = [one.conversation for one in writes if isinstance(one, Erasure)]
        owners = {one.owner for one in writes if isinstance(one, OwnerErasure)}
        removals = [one for one in writes if isinstance(one, BlobRemoval)]
        expiries = [one.before_minute for one in writes if isinstance(one, TimingExpiry)]

        def work() -> None:
            if not self._begin_commit():
                return
            for minute in expiries:
                self._query(timings.EXPIRE, (minute, shard))
            for removal in removals:
                self._remove_blobs(removal)
            gone = self._erase(erased, shard) if erased or owners else set()
            self._insert(rows)
            if forgotten := owners | gone:
                self._insert(erasure.forget_owners(self._take_rows, forgotten, shard))

        if erased or owners or removals or expiries or not self._commit_at_once(rows):
            self._run(work, writing=True)

    def _remove_blobs(self, removal: BlobRemoval) -> None:
        id, references = removal.conversation, set(removal.references)
        if removal.all_but:
            stored = self._query("SELECT DISTINCT reference FROM @blobs WHERE conversation = ?", (id,))
            references = {reference for (reference,) in stored} - references
        for among, part in in_lists(list(references)):
            self._query(f"DELETE FROM @blobs WHERE conversation = ? AND reference {among}", (id, *part))

    def _commit_at_once(self, rows: commit.Rows) -> bool:
        """The usual commit, where a database has a shorter way for it than a transaction."""
        return False

    def _next_feed_number(self, at: float) -> int:
        """Each shard numbers its own items, since commits of different shards become visible in any order.

        The numbers keep up with the clock. A store that has lost its newest items then does not give theirs
        out again, which a reader's cursor would pass over.
        """
        self.feed_number = max(self.feed_number + 1, int(at * 1e6))
        return self.feed_number

    def _erase(self, ids: Sequence[str], shard: int) -> set[str]:
        # Two shards that erase an owner's last two conversations would each still see the other's.
        self._lock_erasures()
        self._unindex(ids)
        owners, counts = erasure.erase(self._query, self._take_rows, ids, shard)
        self._insert(counts)
        return owners

    def _begin_commit(self) -> bool:
        """Raises if the shard is another's. False if the store already has this commit."""
        assert self._claimant, "claim a shard before writing"
        query = "SELECT attempt FROM @owners WHERE shard = ? AND run = ?"
        for (attempt,) in self._query(query, (self._claimant.shard, self._claimant.run)):
            if attempt != self._claimant.attempt:
                raise _replaced(self._claimant)
            return True
        raise self._fenced()

    def _fenced(self) -> Fenced:
        return Fenced(
            f"Another runtime has taken over the store {self.name}, so this one can no longer use it. "
            + ONE_RUNTIME
        )

    def _read(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        return self._run(lambda: self._query(sql, parameters), writing=False)

    def rows(self, conversation: str, start: int = 0, limit: int | None = None) -> list[bytes]:
        """A conversation's rows of records from the number `start` on, as they are packed."""
        query = f"""SELECT number, checksum, data FROM @records WHERE conversation = ? AND number >= ?
                    ORDER BY number {"" if limit is None else f"LIMIT {int(limit)}"}"""
        return self.checked(conversation, start, self._read(query, (conversation, start)))

    def checked(self, conversation: str, start: int, rows: Sequence[StoredRow]) -> list[bytes]:
        for expected, (number, checksum, data) in enumerate(rows, start):
            if number != expected or checksum != zlib.crc32(data):
                error = ValueError(f"row {expected} is missing or altered")
                raise self._damaged(f"conversation {conversation!r}", error)
        return [data for _, _, data in rows]

    def unpacked(self, conversation: str, row: bytes, texts: Texts) -> list[Record]:
        try:
            return RECORDS.unpack(row, partial(self.blob, conversation, texts))
        except (ValueError, TypeError) as error:
            raise self._damaged(f"conversation {conversation!r}", error) from None

    def read(self, conversation: str, start: int = 0) -> list[list[Record]]:
        """A conversation's records from the row `start` on, a list for each commit."""
        texts: Texts = {}
        return [self.unpacked(conversation, row, texts) for row in self.rows(conversation, start)]

    def fetch(self, ids: Sequence[str], version: int) -> dict[str, Fetched]:
        """For each conversation, its snapshot of this version and the rows after it, all in one query."""
        found = {id: Fetched(id, None, []) for id in ids}
        snapshots, stored = ("@snapshots", "@blobs") if self.format > 1 else (_NO_ROWS, _NO_ROWS)
        for among, part in in_lists(ids, _FETCHED_AT_ONCE):
            query = f"""
                WITH usable AS (SELECT * FROM {snapshots} AS s WHERE conversation {among} AND version = ?),
                wanted AS (SELECT column1 AS id FROM (VALUES {", ".join(["(?)"] * len(part))}) AS ids)
                SELECT conversation, 'snapshot', covered, checksum, data FROM usable UNION ALL
                SELECT r.conversation, 'record', r.number, r.checksum, r.data
                FROM wanted CROSS JOIN @records AS r WHERE r.conversation = wanted.id
                AND r.number >= coalesce((SELECT covered FROM usable WHERE conversation = wanted.id), 0)
                UNION ALL SELECT id, 'blob', 0, 0, NULL FROM wanted
                WHERE (SELECT 1 FROM {stored} AS b WHERE conversation = wanted.id LIMIT 1) = 1"""
            for id, kind, number, checksum, data in self._read(query, (*part, version, *part)):
                if kind == "record":
                    found[id].rows.append((number, checksum, data))
                elif kind == "snapshot":
                    found[id].snapshot = (number, checksum, data)
                else:
                    found[id].has_blobs = True
        for one in found.values():
            one.rows.sort()
        return found

    def blob_part(self, conversation: str, reference: str, part: int) -> str | None:
        query = "SELECT data FROM @blobs WHERE conversation = ? AND reference = ? AND part = ?"
        rows = self._read(query, (conversation, reference, part))
        return rows[0][0].decode(errors="replace") if rows else None  # The digest shows any damage.

    def contents(self, conversation: str, digests: Sequence[str], part: int) -> dict[str, bytes]:
        """One part of each of these files' contents."""
        by_reference, found = {reference_of(digest): digest for digest in digests}, dict[str, bytes]()
        for among, some in in_lists(list(by_reference)):
            where = f"conversation = ? AND part = ? AND reference {among}"
            query = f"SELECT reference, data FROM @blobs WHERE {where}"
            found |= {by_reference[one]: data for one, data in self._read(query, (conversation, part, *some))}
        return found

    def blob(self, conversation: str, texts: Texts, reference: str) -> str:
        if reference not in texts:
            query = "SELECT data FROM @blobs WHERE conversation = ? AND reference = ? ORDER BY part"
            parts = [
                data.decode(errors="replace") for (data,) in self._read(query, (conversation, reference))
            ]
            if blobs.Digest(parts).reference != reference:
                raise self._damaged(
                    f"conversation {conversation!r}", ValueError("a blob is missing or altered")
                )
            texts[reference] = "".join(parts)
        return texts[reference]

    def texts(self, conversation: str, references: Sequence[str]) -> Texts:
        """The first of these long strings, as many as make a page."""
        found: Texts = {}
        for reference in references:
            self.blob(conversation, found, reference)
            if sum(map(len, found.values())) > blobs.PART or len(found) >= _TEXTS_A_PAGE:
                break
        return found

    def bookmark(self, digest: str) -> Place | None:
        rows = self._read("SELECT place FROM @bookmarks WHERE digest = ?", (digest,))
        try:
            return PLACE.unpack(rows[0][0]) if rows else None
        except (ValueError, TypeError) as error:
            raise self._damaged("a bookmark", error) from None

    def setups(self, digests: Sequence[str]) -> dict[str, bytes]:
        query = "SELECT digest, data FROM @setups WHERE digest {}"
        return dict(row for among, part in in_lists(digests) for row in self._read(query.format(among), part))

    def _damaged(self, part: str, error: Exception) -> StoreError:
        cause = str(error).partition("\n")[0]
        return Damaged(f"The store {self.name} is corrupt in {part} ({cause}). Restore it from a backup.")

    def with_only_blobs(self) -> list[str]:
        """The ids under which something was uploaded or copied, and no conversation has followed."""
        query = """SELECT conversation FROM (SELECT DISTINCT conversation FROM @blobs) AS b
                   WHERE NOT EXISTS (SELECT 1 FROM @conversations WHERE id = b.conversation)"""
        return [id for (id,) in self._read(query)]

    def running(self) -> list[str]:
        return [id for (id,) in self._read("SELECT id FROM @conversations WHERE active = 1")]

    def due(self, until: float, skip: int, limit: int) -> list[tuple[str, str | None]]:
        """A page of the conversations with a timer or an expiry by then, from each tenant in turn."""
        query = f"""SELECT id, tenant FROM @conversations WHERE due <= ?
                    ORDER BY row_number() OVER (PARTITION BY tenant ORDER BY due, id), due, id
                    LIMIT {int(limit)} OFFSET {int(skip)}"""
        return self._read(query, (until,))

    def unindexed(self) -> list[str]:
        return [id for (id,) in self._read("SELECT id FROM @conversations WHERE indexed = 0")]

    def _checked_format(self) -> int:
        if (version := self._stored_format()) > FORMAT:
            raise StoreError(
                f"The store {self.name} is from a newer release of Callboard (format {version}; "
                f"this release reads format {FORMAT}). Upgrade Callboard."
            )
        return version
