"""What both databases share: the tables' meaning, and the queries on them. All calls block.

In a query, `@` before a table's name stands for the team's schema, and `?` for a parameter.
"""

import heapq
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, ClassVar, TypeVar

from callboard.journal import commit, spending
from callboard.journal.commit import SUMMARY
from callboard.journal.formats import FORMAT, PLACE, migrate
from callboard.journal.positions import NOTHING, Positions
from callboard.journal.records import RECORDS, Record
from callboard.journal.search_terms import terms, words_of
from callboard.journal.writes import (
    Erasure,
    OwnerErasure,
    SearchRow,
    SnapshotRow,
    Write,
)
from callboard.messages import blobs
from callboard.messages.bounds import UNLISTED
from callboard.messages.errors import StoreError
from callboard.messages.events import Summary
from callboard.messages.requests import Browse, FeedItem, GetSpending, PendingPlace, Place
from callboard.messages.usage import Spending
from callboard.messages.values import Value

T = TypeVar("T")


Texts = dict[str, str]
"""The long strings that reading has met, by reference. Each is then one object, however often it occurs."""

_FEED_PAGE = 100

ONE_RUNTIME = (
    "To share a team among several workers, run `callboard deploy` once, and use Runtime.attach(name) or "
    "BlockingRuntime.attach(name) in each worker."
)


class Fenced(StoreError):
    """Another runtime has claimed this supervisor's conversations."""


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


class Journal(ABC):
    name: str
    """For messages. Holds no password."""
    format: int
    """An older one than `FORMAT` can be read, and is migrated by `claim`."""
    _claimant: Claimant | None = None
    _search_statements: ClassVar[Mapping[int, Sequence[str]]]

    def __init__(self) -> None:
        self.positions = Positions()

    @abstractmethod
    def _run(self, work: Callable[[], T], *, writing: bool) -> T:
        """Do `work`, in one transaction if it writes. Failures are `StoreError`s."""

    @abstractmethod
    def _query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]: ...

    @abstractmethod
    def _each(self, sql: str, rows: Sequence[Sequence[Any]]) -> None: ...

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
    def _index(self, updated: float, conversation: str, terms: Sequence[str]) -> None: ...

    @abstractmethod
    def _unindex(self, conversations: Sequence[str]) -> None: ...

    @abstractmethod
    def _matching(self, terms: Sequence[str], before: float | None) -> tuple[dict[str, Any], str]:
        """The tests on the table `search` that find all the terms, and its column for the order in time."""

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
                "INSERT INTO @owners VALUES (?, ?, ?, ?, ?)",
                (claimant.shard, claimant.run, claimant.attempt, position, began),
            )
            return claimant.model_copy(update={"began": began})

        self._claimant, self.format = self._run(work, writing=True), FORMAT

    def _claims(self) -> Claims:
        return [
            (Claimant(shard=shard, run=run, attempt=attempt, began=began[0] if began else 0), position)
            for shard, run, attempt, position, *began in self._query("SELECT * FROM @owners")  # Any format.
        ]

    def _first_position(self, claimant: Claimant, stored: int | None) -> int:
        """That of a claim. `stored` is how far the shard had come, unless it begins now."""
        return 0

    def confirm(self) -> None:  # noqa: B027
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
        # Before the transaction, which may idle for only a few seconds.
        searched = {w.conversation: w for w in writes if isinstance(w, SearchRow)}.values()
        documents = [(row, {*row.terms, *terms(row.texts, owner=None, status=None)}) for row in searched]

        def work() -> None:
            if self._begin_commit():
                self._insert(writes)
                self._update_search(documents)

        self._run(work, writing=True)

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

    def _insert(self, writes: Sequence[Write]) -> None:
        def each(sql: str, rows: Sequence[Sequence[Any]]) -> None:
            if rows:
                self._each(sql, rows)

        shard = self._claimant.shard if self._claimant else 0
        erased = [w.conversation for w in writes if isinstance(w, Erasure)]
        owners = {w.owner for w in writes if isinstance(w, OwnerErasure)}
        if erased or owners:
            # Two shards that erase an owner's last two conversations would each still see the other's.
            self._lock_erasures()
        query = "SELECT owner FROM @conversations WHERE id = ? AND owner IS NOT NULL"
        owners.update(owner for id in erased for (owner,) in self._query(query, (id,)))
        self._unindex(erased)
        commit.insert(each, writes, shard)
        for owner in owners:
            spending.forget_owner(self._query, self._take_rows, owner, shard)

    def _update_search(self, rows: Iterable[tuple[SearchRow, set[str]]]) -> None:
        documents = []
        for row, found in rows:
            query = "SELECT updated, owner, status FROM @conversations WHERE id = ? AND updated <= ?"
            for updated, owner, status in self._query(query, (row.conversation, row.at)):
                self._query("UPDATE @conversations SET indexed = 1 WHERE id = ?", (row.conversation,))
                names = terms((row.conversation, owner or ""), owner=owner, status=status)
                documents.append((updated, row.conversation, list(found.union(names))))
        self._unindex([conversation for _, conversation, _ in documents])
        for document in sorted(documents):
            self._index(*document)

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
            return spending.totals(self._read, wanted, self.format)
        return spending.totals_in_format_1(self._read, wanted)

    def _damaged(self, part: str, error: Exception) -> StoreError:
        cause = str(error).partition("\n")[0]
        return Damaged(f"The store {self.name} is corrupt in {part} ({cause}). Restore it from a backup.")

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
            (commit.digest_of(name),),
        )
        return [PendingPlace(conversation=place, id=id, is_open=is_open) for place, id, is_open in rows]

    def unindexed(self) -> list[str]:
        return [id for (id,) in self._read("SELECT id FROM @conversations WHERE indexed = 0")]

    def browse(self, wanted: Browse) -> list[Summary]:
        tests = {"status = ?": wanted.status, "c.updated < ?": wanted.before, "owner = ?": wanted.owner}
        tests[f"substr(id, 1, {len(UNLISTED)}) <> ?"] = UNLISTED
        tables, order, fixed = "@conversations AS c", "c.updated", []
        if wanted.with_approvals:
            fixed.append("approvals > 0")
        if wanted.without_open_work:
            fixed.append("approvals = 0 AND active = 0 AND due IS NULL")
        if wanted.search:
            if not any(words_of(wanted.search)):
                return []
            found = terms([wanted.search], owner=wanted.owner, status=wanted.status)
            matching, order = self._matching(found, wanted.before)
            # In SQLite a cross join is one whose order is kept, so the index is read first.
            tables, tests = f"@search CROSS JOIN {tables}", tests | matching
            fixed.append("search.conversation = c.id")
        given = {test: value for test, value in tests.items() if value is not None}
        limit = "" if wanted.limit is None else f"LIMIT {int(wanted.limit)}"
        where = " AND ".join([*fixed, *given])
        rows = self._read(
            f"SELECT summary FROM {tables} WHERE {where} ORDER BY {order} DESC {limit}",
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
