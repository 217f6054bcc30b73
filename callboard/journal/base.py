"""What both databases share: the tables' meaning, and the queries on them. All calls block.

In a query, `@` before a table's name stands for the team's schema, and `?` for a parameter.
"""

import heapq
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import islice
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from callboard.journal import commit, erasure, quotas, spending, timings
from callboard.journal.formats import FORMAT, PLACE, SUMMARY, WAITS_FOR, failure_of, in_lists, migrate
from callboard.journal.positions import NOTHING, Positions
from callboard.journal.records import RECORDS, Record
from callboard.journal.search_terms import terms, words_of
from callboard.journal.writes import (
    BlobRemoval,
    Erasure,
    OwnerErasure,
    TimingExpiry,
    Write,
)
from callboard.messages import blobs
from callboard.messages.bounds import UNLISTED
from callboard.messages.errors import StoreError
from callboard.messages.events import Summary, Waiting
from callboard.messages.files.values import MEMORY, reference_of
from callboard.messages.quotas import Quota, QuotaUse
from callboard.messages.requests import (
    Browse,
    FeedItem,
    GetSpending,
    GetTimings,
    ListWaiting,
    PendingPlace,
    Place,
)
from callboard.messages.timings import Timing
from callboard.messages.usage import Spending
from callboard.messages.values import Value

T = TypeVar("T")


Texts = dict[str, str]
"""The long strings that reading has met, by reference. Each is then one object, however often it occurs."""

StoredRow = tuple[int, int, bytes]
"""A number, a checksum and data."""

_FEED_PAGE = _TEXTS_A_PAGE = 100
_FETCHED_AT_ONCE = 400
_NO_SNAPSHOTS = "(SELECT conversation, 0 AS version, 0 AS covered, checksum, data FROM @records LIMIT 0)"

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


class Journal(ABC):
    name: str
    """For messages. Holds no password."""
    format: int
    """An older one than `FORMAT` can be read, and is migrated by `claim`."""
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

    def _before_taking_over(self, claimant: Claimant) -> None:  # noqa: B027
        """In the claim's transaction. May raise `InUse`."""

    def _after_claiming(self, claimant: Claimant) -> None:  # noqa: B027
        """In the claim's transaction."""

    def is_beat_due(self) -> bool:
        return False

    def beat(self) -> None:  # noqa: B027
        """Show other runtimes that this shard still runs, where no lock does. Never raises."""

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
                for among, part in in_lists(removal.references):
                    statement = f"DELETE FROM @blobs WHERE conversation = ? AND reference {among}"
                    self._query(statement, (removal.conversation, *part))
            gone = self._erase(erased, shard) if erased or owners else set()
            self._insert(rows)
            if forgotten := owners | gone:
                self._insert(erasure.forget_owners(self._take_rows, forgotten, shard))

        if erased or owners or removals or expiries or not self._commit_at_once(rows):
            self._run(work, writing=True)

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
        snapshots = "@snapshots" if self.format > 1 else _NO_SNAPSHOTS
        for among, part in in_lists(ids, _FETCHED_AT_ONCE):
            query = f"""
                WITH usable AS (SELECT * FROM {snapshots} AS s WHERE conversation {among} AND version = ?)
                SELECT conversation, 0, covered, checksum, data FROM usable UNION ALL
                SELECT r.conversation, 1, r.number, r.checksum, r.data
                FROM (SELECT column1 AS id FROM (VALUES {", ".join(["(?)"] * len(part))}) AS ids) AS wanted
                CROSS JOIN @records AS r WHERE r.conversation = wanted.id
                AND r.number >= coalesce((SELECT covered FROM usable WHERE conversation = wanted.id), 0)"""
            for id, is_record, number, checksum, data in self._read(query, (*part, version, *part)):
                if is_record:
                    found[id].rows.append((number, checksum, data))
                else:
                    found[id].snapshot = (number, checksum, data)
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

    def spending(self, wanted: GetSpending) -> list[Spending]:
        if self.format > 1:
            return spending.totals(self._read, wanted, self.format)
        return spending.totals_in_format_1(self._read, wanted)

    def timings(self, wanted: GetTimings) -> list[Timing]:
        return timings.totals(self._read, wanted) if self.format > 2 else []

    def _damaged(self, part: str, error: Exception) -> StoreError:
        cause = str(error).partition("\n")[0]
        return Damaged(f"The store {self.name} is corrupt in {part} ({cause}). Restore it from a backup.")

    def running(self) -> list[str]:
        return [id for (id,) in self._read("SELECT id FROM @conversations WHERE active = 1")]

    def due(self, until: float, after: tuple[float, str], limit: int) -> list[tuple[float, str]]:
        """A page of the conversations with a timer or an expiry by then, each after its time."""
        query = f"""SELECT due, id FROM @conversations WHERE due <= ? AND (due, id) > (?, ?)
                    ORDER BY due, id LIMIT {int(limit)}"""
        return self._read(query, (until, *after))

    def _of_tenant(self, tenant: str | None) -> tuple[str, list[str]]:
        """A test on a table's column `tenant`, which an older format lacks, and its parameters."""
        if tenant is None:
            return "1 = 1", []
        return ("tenant = ?", [tenant]) if self.format > 2 else ("1 = 0", [])

    def quotas(self, tenant: str | None = None) -> dict[str, Quota]:
        test, given = self._of_tenant(tenant)
        return quotas.stored(self._read, test, given) if self.format > 2 else {}

    def quota_uses(self, now: float, tenants: Sequence[str] | None) -> list[QuotaUse]:
        return quotas.uses(self._read, now, tenants) if self.format > 2 else []

    def waiting(self, tenant: str | None = None) -> Waiting:
        if self.format < 3:
            summaries = self.list_waiting(ListWaiting(waits_for="staff", limit=None, tenant=tenant))
            return reduce(Waiting.plus, map(Waiting.of, summaries), Waiting())
        if tenant is None:
            rows = self._read("SELECT approvals, pending, for_clients FROM @waiting")
        else:
            query = """SELECT undecided, pending, for_clients FROM @conversations
                       WHERE tenant = ? AND approvals > 0"""
            rows = self._read(query, (tenant,))
        return reduce(Waiting.plus, (Waiting(*row) for row in rows), Waiting())

    def list_waiting(self, wanted: ListWaiting) -> list[Summary]:
        """An older format does not tell apart what they wait for."""
        test = WAITS_FOR[wanted.waits_for] if self.format > 2 else "approvals > 0"
        own, given = self._of_tenant(wanted.tenant)
        query = f"{test} AND {own} AND (updated, id) > (?, ?) ORDER BY updated, id"
        return self._summaries("@conversations", query, (*given, *wanted.after), wanted.limit)

    def feed(self, after: Sequence[int], tenant: str | None = None) -> list[FeedItem]:
        """The next items after these numbers of each shard. Each shard's stay in their order."""
        if self.format < 2:
            return []
        ((last,),) = self._read("SELECT MAX(shard) FROM @feed")
        own, given = self._of_tenant(tenant)
        query = f"""SELECT shard, number, conversation, seq, at FROM @feed
                    WHERE {own} AND shard = ? AND number > ? AND conversation <> ''
                    ORDER BY number LIMIT {_FEED_PAGE}"""
        pages = [
            self._read(query, (*given, shard, after[shard] if shard < len(after) else 0))
            for shard in range((last or 0) + 1)
        ]
        rows = islice(heapq.merge(*pages, key=lambda row: row[4]), _FEED_PAGE)
        return [FeedItem(**dict(zip(FeedItem.model_fields, row, strict=True))) for row in rows]

    def find_pending(self, name: str, tenant: str | None = None) -> list[PendingPlace]:
        """Open ones first, and then the newest. Two are enough to tell whether a reference is ambiguous."""
        own, given = self._of_tenant(tenant)
        rows = self._read(
            f"""SELECT conversation, id, is_open FROM @pending AS p WHERE digest = ?
               AND EXISTS (SELECT 1 FROM @conversations AS c WHERE c.id = p.conversation AND {own})
               ORDER BY is_open DESC, created DESC LIMIT 2""",
            (commit.digest_of(name), *given),
        )
        return [PendingPlace(conversation=place, id=id, is_open=is_open) for place, id, is_open in rows]

    def unindexed(self) -> list[str]:
        return [id for (id,) in self._read("SELECT id FROM @conversations WHERE indexed = 0")]

    def browse(self, wanted: Browse) -> list[Summary]:
        tests = {"status = ?": wanted.status, "c.updated < ?": wanted.before, "owner = ?": wanted.owner}
        tests["c.updated >= ?"] = wanted.since
        tables, order, fixed = "@conversations AS c", "c.updated", []
        if self.format > 2:
            tests |= {"tenant = ?": wanted.tenant, "failure = ?": wanted.error}
            fixed += ["failure IS NOT NULL"] if wanted.failed else []
        elif wanted.tenant:
            return []
        elif wanted.failed:  # An older format has that only in the summaries.
            every = self.browse(wanted.model_copy(update={"failed": None, "limit": None}))
            return [one for one in every if failure_of(one) and wanted.error in (None, failure_of(one))][
                : wanted.limit
            ]
        if wanted.unused_memory:
            tests[f"substr(id, 1, {len(MEMORY)}) = ?"] = MEMORY
            fixed.append(
                """NOT EXISTS (SELECT 1 FROM @conversations AS o WHERE o.owner = c.owner AND o.id <> c.id
                               AND coalesce(o.tenant, '') = coalesce(c.tenant, ''))"""
            )
        else:
            tests[f"substr(id, 1, {len(UNLISTED)}) <> ?"] = UNLISTED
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
        query = f"{' AND '.join([*fixed, *given])} ORDER BY {order} DESC"
        return self._summaries(tables, query, list(given.values()), wanted.limit)

    def _summaries(self, tables: str, where: str, given: Sequence[Any], limit: int | None) -> list[Summary]:
        most = "" if limit is None else f"LIMIT {int(limit)}"
        rows = self._read(f"SELECT summary FROM {tables} WHERE {where} {most}", given)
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
