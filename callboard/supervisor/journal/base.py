"""What both databases share: the tables' meaning, and the queries on them. All calls block.

In a query, `@` before a table's name stands for the team's schema, and `?` for a parameter.
"""

import hashlib
import heapq
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from callboard.messages import blobs
from callboard.messages.bounds import UNLISTED
from callboard.messages.codec import Codec
from callboard.messages.errors import StoreError
from callboard.messages.events import Summary
from callboard.messages.requests import Browse, FeedItem, GetSpending, PendingPlace, Place
from callboard.messages.usage import Spending
from callboard.messages.values import Value
from callboard.supervisor.journal import spending
from callboard.supervisor.journal.formats import FORMAT, PLACE, migrate
from callboard.supervisor.journal.records import RECORDS, Record
from callboard.supervisor.journal.writes import (
    BlobRow,
    BookmarkRow,
    Erasure,
    FeedRow,
    PendingRow,
    RecordsRow,
    SetupRow,
    SnapshotRow,
    SpendingRow,
    Write,
)

T = TypeVar("T")

SUMMARY: Codec[Summary] = Codec(Summary)

Texts = dict[str, str]
"""The long strings that reading has met, by reference. Each is then one object, however often it occurs."""

_FEED_PAGE = 100

ONE_RUNTIME = (
    "To share a team among several workers, run `callboard deploy` once, and use Runtime.attach(name) or "
    "BlockingRuntime.attach(name) in each worker."
)


class Fenced(StoreError):
    """Another runtime has claimed this supervisor's conversations."""


class Replaced(Fenced):
    """A later incarnation of the same shard has. Callers need not know, as it will answer them."""


class Owner(Value):
    """One incarnation of one shard. Only the owner that claimed a shard last can write its conversations."""

    shard: int
    run: str
    attempt: int


class Journal(ABC):
    name: str
    """For messages. Holds no password."""
    format: int
    """An older one than `FORMAT` can be read, and is migrated by `claim`."""
    _owner: Owner | None = None

    @abstractmethod
    def _run(self, work: Callable[[], T], *, writing: bool) -> T:
        """Do `work`, in one transaction if it writes. Failures are `StoreError`s."""

    @abstractmethod
    def _query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]: ...

    @abstractmethod
    def _each(self, sql: str, rows: Sequence[Sequence[Any]]) -> None: ...

    @abstractmethod
    def _lock_owners(self) -> None:
        """Keep every other claim and commit out until this transaction ends."""

    @abstractmethod
    def _stored_format(self) -> int:
        """0 for an empty store."""

    @abstractmethod
    def _store_format(self) -> None:
        """Record that the store now has `FORMAT`."""

    @abstractmethod
    def scrub(self) -> bool:
        """Remove what the database still keeps of erased conversations. False if a reader is in the way."""

    @abstractmethod
    def close(self) -> None: ...

    def claim(self, owner: Owner, *, take_over: bool) -> None:
        """Fence off this shard's earlier incarnations and, with `take_over`, every shard of another run.

        The same transaction migrates an older store, so its earlier owner never writes to the new format.
        """

        def work() -> None:
            self._lock_owners()
            owners = self._query("SELECT shard, run, attempt FROM @owners")
            for shard, run, attempt in owners:
                if (shard == owner.shard and attempt > owner.attempt) if run == owner.run else not take_over:
                    raise self._fenced()
            self._migrate()
            if any(run != owner.run for _, run, _ in owners):
                # The parts of an upload whose message, the first of its conversation, never followed.
                self._query(
                    """DELETE FROM @blobs AS b
                       WHERE NOT EXISTS (SELECT 1 FROM @conversations WHERE id = b.conversation)"""
                )
            self._query("DELETE FROM @owners WHERE run <> ? OR shard = ?", (owner.run, owner.shard))
            self._query("INSERT INTO @owners VALUES (?, ?, ?, 0)", (owner.shard, owner.run, owner.attempt))

        self._run(work, writing=True)
        self._owner, self.format = owner, FORMAT

    def _migrate(self) -> None:
        if (present := self._checked_format()) < FORMAT:
            migrate(self._query, present)
            self._store_format()

    def write(self, writes: Sequence[Write]) -> None:
        """All or nothing, and durable when it returns."""
        self._run(lambda: self._write(writes), writing=True)

    def _owned_batch(self, locking: str = "") -> int:
        assert self._owner, "claim a shard before writing"
        identity = (self._owner.shard, self._owner.run, self._owner.attempt)
        found = self._query(
            f"SELECT batch FROM @owners WHERE shard = ? AND run = ? AND attempt = ? {locking}", identity
        )
        if not found:
            if self._query("SELECT 1 FROM @owners WHERE shard = ? AND run = ?", identity[:2]):
                raise Replaced(f"A new supervisor has taken over shard {self._owner.shard} from this one.")
            raise self._fenced()
        return int(found[0][0])

    def _fenced(self) -> Fenced:
        return Fenced(
            f"Another runtime has taken over the store {self.name}, so this one can no longer use it. "
            + ONE_RUNTIME
        )

    def _write(self, writes: Sequence[Write]) -> None:
        self._owned_batch()
        self._insert(writes)

    def _insert(self, writes: Sequence[Write]) -> None:
        def each(sql: str, rows: Sequence[Sequence[Any]]) -> None:
            if rows:
                self._each(sql, rows)

        erased = [(w.conversation,) for w in writes if isinstance(w, Erasure)]
        for table in ("records", "blobs", "snapshots", "bookmarks", "pending") if erased else ():
            each(f"DELETE FROM @{table} WHERE conversation = ?", erased)
        each("DELETE FROM @conversations WHERE id = ?", erased)
        # Its numbers stay taken, or a reader's cursor would pass over the items that got them next.
        each("UPDATE @feed SET conversation = '' WHERE conversation = ?", erased)
        rows = [w for w in writes if isinstance(w, RecordsRow)]
        each(
            "INSERT INTO @records VALUES (?, ?, ?, ?)",
            [(w.conversation, w.number, zlib.crc32(w.data), w.data) for w in rows],
        )
        each(
            """INSERT INTO @conversations VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET
               status = excluded.status, approvals = excluded.approvals, due = excluded.due,
               updated = excluded.updated, summary = excluded.summary, active = excluded.active""",
            [
                (
                    w.conversation,
                    s.status,
                    len(s.approvals + s.pending),
                    w.due,
                    s.updated_at,
                    SUMMARY.pack(s),
                    int(w.is_active),
                )
                for w in rows
                if (s := w.summary)
            ],
        )
        each(
            "INSERT INTO @blobs VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING",
            [
                (w.conversation, w.reference, w.part, w.text.encode())
                for w in writes
                if isinstance(w, BlobRow)
            ],
        )
        each(
            """INSERT INTO @snapshots VALUES (?, ?, ?, ?, ?) ON CONFLICT (conversation) DO UPDATE SET
               version = excluded.version, covered = excluded.covered, checksum = excluded.checksum,
               data = excluded.data""",
            [
                (w.conversation, w.version, w.covered, zlib.crc32(w.data), w.data)
                for w in writes
                if isinstance(w, SnapshotRow)
            ],
        )
        # Each shard numbers its own items, since commits of different shards become visible in any order.
        shard = self._owner.shard if self._owner else 0
        each(
            "INSERT INTO @feed SELECT ?, COALESCE(MAX(number), 0) + 1, ?, ?, ? FROM @feed WHERE shard = ?",
            [(shard, w.conversation, w.seq, w.at, shard) for w in writes if isinstance(w, FeedRow)],
        )
        each(
            """INSERT INTO @pending VALUES (?, ?, ?, ?, ?)
               ON CONFLICT (digest, id) DO UPDATE SET is_open = excluded.is_open""",
            [
                (_digest(w.name), w.conversation, w.id, int(w.is_open), w.created)
                for w in writes
                if isinstance(w, PendingRow)
            ],
        )
        each(
            "INSERT INTO @setups VALUES (?, ?) ON CONFLICT DO NOTHING",
            sorted({(w.digest, w.data) for w in writes if isinstance(w, SetupRow)}),
        )
        spent = (w for w in writes if isinstance(w, SpendingRow))
        each(spending.ADD, spending.additions(spent, shard))
        # In order, as any shard may write any bookmark, and two must not wait for each other.
        bookmarks = sorted({w.digest: w.place for w in writes if isinstance(w, BookmarkRow)}.items())
        # One that comes after its conversation was erased is dropped.
        each(
            """INSERT INTO @bookmarks SELECT ?, id, ? FROM @conversations WHERE id = ?
               ON CONFLICT (digest) DO UPDATE SET
               conversation = excluded.conversation, place = excluded.place""",
            [(digest, PLACE.pack(place), place.conversation) for digest, place in bookmarks],
        )

    def _read(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        return self._run(lambda: self._query(sql, parameters), writing=False)

    def read(self, conversation: str, start: int = 0, texts: Texts | None = None) -> list[list[Record]]:
        """A conversation's records from the row `start` on, a list for each commit."""
        rows = self._read(
            """SELECT number, checksum, data FROM @records
               WHERE conversation = ? AND number >= ? ORDER BY number""",
            (conversation, start),
        )
        resolve = partial(self.blob, conversation, {} if texts is None else texts)
        try:
            for expected, (number, checksum, data) in enumerate(rows, start):
                if number != expected or checksum != zlib.crc32(data):
                    raise ValueError(f"row {expected} is missing or altered")
            return [RECORDS.unpack(data, resolve) for _, _, data in rows]
        except (ValueError, TypeError) as error:
            raise self._damaged(f"conversation {conversation!r}", error) from None

    def snapshot(self, conversation: str, version: int) -> SnapshotRow | None:
        """None also for one that is damaged or of another version, as the records can stand in for it."""
        query = "SELECT covered, checksum, data FROM @snapshots WHERE conversation = ? AND version = ?"
        for covered, checksum, data in self._read(query, (conversation, version)) if self.format > 1 else ():
            if checksum == zlib.crc32(data):
                return SnapshotRow(conversation, version, covered, data)
        return None

    def blob_part(self, conversation: str, reference: str, part: int) -> str | None:
        query = "SELECT data FROM @blobs WHERE conversation = ? AND reference = ? AND part = ?"
        rows = self._read(query, (conversation, reference, part))
        return rows[0][0].decode(errors="replace") if rows else None  # The digest shows any damage.

    def blob(self, conversation: str, texts: Texts, reference: str) -> str:
        if reference not in texts:
            parts = [self.blob_part(conversation, reference, n) or "" for n in blobs.part_numbers(reference)]
            if blobs.Digest(parts).reference != reference:
                raise self._damaged(
                    f"conversation {conversation!r}", ValueError("a blob is missing or altered")
                )
            texts[reference] = "".join(parts)
        return texts[reference]

    def bookmark(self, digest: str) -> Place | None:
        rows = self._read("SELECT place FROM @bookmarks WHERE digest = ?", (digest,))
        try:
            return PLACE.unpack(rows[0][0]) if rows else None
        except (ValueError, TypeError) as error:
            raise self._damaged("a bookmark", error) from None

    def setups(self, digests: Sequence[str]) -> dict[str, bytes]:
        query = "SELECT digest, data FROM @setups WHERE digest = ?"
        return {digest: data for wanted in digests for digest, data in self._read(query, (wanted,))}

    def spending(self, wanted: GetSpending) -> list[Spending]:
        if self.format > 1:
            return spending.totals(self._read, wanted)
        return spending.totals_in_format_1(self._read, wanted)

    def _damaged(self, part: str, error: Exception) -> StoreError:
        cause = str(error).partition("\n")[0]
        return StoreError(f"The store {self.name} is corrupt in {part} ({cause}). Restore it from a backup.")

    def running(self) -> list[str]:
        return [id for (id,) in self._read("SELECT id FROM @conversations WHERE active = 1")]

    def due(self, now: float) -> list[str]:
        """The conversations with a timer or an expiry at or before `now`, the earliest first."""
        return [
            id for (id,) in self._read("SELECT id FROM @conversations WHERE due <= ? ORDER BY due", (now,))
        ]

    def feed(self, after: Sequence[int]) -> list[FeedItem]:
        """The next items after these numbers of each shard. Each shard's stay in their order."""
        ((last,),) = self._read("SELECT MAX(shard) FROM @feed")
        query = f"""SELECT shard, number, conversation, seq, at FROM @feed
                    WHERE shard = ? AND number > ? AND conversation <> ''
                    ORDER BY number LIMIT {_FEED_PAGE}"""
        pages = [
            self._read(query, (shard, after[shard] if shard < len(after) else 0))
            for shard in range((last or 0) + 1)
        ]
        rows = islice(heapq.merge(*pages, key=lambda row: row[4]), _FEED_PAGE)
        return [FeedItem(**dict(zip(FeedItem.model_fields, row, strict=True))) for row in rows]

    def find_pending(self, name: str) -> list[PendingPlace]:
        """Open ones first, and then the newest. Two are enough to tell whether a reference is ambiguous."""
        rows = self._read(
            """SELECT conversation, id, is_open FROM @pending WHERE digest = ?
               ORDER BY is_open DESC, created DESC LIMIT 2""",
            (_digest(name),),
        )
        return [PendingPlace(conversation=place, id=id, is_open=is_open) for place, id, is_open in rows]

    def browse(self, wanted: Browse) -> list[Summary]:
        tests = {"status = ?": wanted.status, "updated < ?": wanted.before}
        tests[f"substr(id, 1, {len(UNLISTED)}) <> ?"] = UNLISTED
        given = {test: value for test, value in tests.items() if value is not None}
        where = " AND ".join(["approvals > 0" if wanted.with_approvals else "TRUE", *given])
        limit = "" if wanted.limit is None else f"LIMIT {int(wanted.limit)}"
        rows = self._read(
            f"SELECT summary FROM @conversations WHERE {where} ORDER BY updated DESC {limit}",
            list(given.values()),
        )
        try:
            return [SUMMARY.unpack(summary) for (summary,) in rows]
        except (ValueError, TypeError) as error:
            raise self._damaged("its list of conversations", error) from None

    def _checked_format(self) -> int:
        if (version := self._stored_format()) > FORMAT:
            raise StoreError(
                f"The store {self.name} is from a newer release of Callboard (format {version}; "
                f"this release reads format {FORMAT}). Upgrade Callboard."
            )
        return version


def _digest(name: str) -> str:
    """A reference may be of any length, which an index may not."""
    return hashlib.sha256(name.encode()).hexdigest()
