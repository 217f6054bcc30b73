"""What both databases share: the tables' meaning, and the queries on them. All calls block.

In a query, `@` before a table's name stands for the team's schema, and `?` for a parameter.
"""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from callboard.messages.bounds import UNLISTED
from callboard.messages.codec import Codec
from callboard.messages.errors import StoreError
from callboard.messages.events import Summary
from callboard.messages.requests import Browse
from callboard.messages.values import Value
from callboard.supervisor.journal.records import RECORDS, Record

T = TypeVar("T")

FORMAT = 1
SUMMARY: Codec[Summary] = Codec(Summary)
TABLES = (
    """CREATE TABLE @records (
        conversation TEXT NOT NULL, number INTEGER NOT NULL, checksum BIGINT NOT NULL, data {blob} NOT NULL,
        PRIMARY KEY (conversation, number))""",
    """CREATE TABLE @conversations (
        id TEXT PRIMARY KEY, status TEXT NOT NULL, approvals INTEGER NOT NULL,
        due DOUBLE PRECISION, updated DOUBLE PRECISION NOT NULL, summary {blob} NOT NULL)""",
    """CREATE TABLE @owners (
        shard INTEGER PRIMARY KEY, run TEXT NOT NULL, attempt INTEGER NOT NULL, batch BIGINT NOT NULL)""",
    "CREATE INDEX by_update ON @conversations (updated)",
    "CREATE INDEX running ON @conversations (id) WHERE status = 'running'",
    "CREATE INDEX with_approvals ON @conversations (updated) WHERE approvals > 0",
    "CREATE INDEX by_due ON @conversations (due) WHERE due IS NOT NULL",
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


@dataclass(frozen=True, slots=True)
class Write:
    """One conversation's part of a commit."""

    conversation: str
    number: int
    data: bytes | None
    summary: Summary | None = None
    due: float | None = None
    erase: bool = False
    """Delete what the conversation had before."""


class Journal(ABC):
    name: str
    """For messages. Holds no password."""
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
    def scrub(self) -> None:
        """Remove what the database still keeps of erased conversations, as far as a client can."""

    @abstractmethod
    def close(self) -> None: ...

    def claim(self, owner: Owner, *, take_over: bool) -> None:
        """Fence off this shard's earlier incarnations and, with `take_over`, every shard of another run."""

        def work() -> None:
            self._lock_owners()
            for shard, run, attempt in self._query("SELECT shard, run, attempt FROM @owners"):
                if (shard == owner.shard and attempt > owner.attempt) if run == owner.run else not take_over:
                    raise self._fenced()
            self._query("DELETE FROM @owners WHERE run <> ? OR shard = ?", (owner.run, owner.shard))
            self._query("INSERT INTO @owners VALUES (?, ?, ?, 0)", (owner.shard, owner.run, owner.attempt))

        self._run(work, writing=True)
        self._owner = owner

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
            f"Another runtime has taken over the store {self.name}, so this one can no longer use it."
        )

    def _write(self, writes: Sequence[Write]) -> None:
        self._owned_batch()
        self._insert(writes)

    def _insert(self, writes: Sequence[Write]) -> None:
        if erased := [(write.conversation,) for write in writes if write.erase]:
            self._each("DELETE FROM @records WHERE conversation = ?", erased)
            self._each("DELETE FROM @conversations WHERE id = ?", erased)
        if rows := [(w.conversation, w.number, zlib.crc32(w.data), w.data) for w in writes if w.data]:
            self._each("INSERT INTO @records VALUES (?, ?, ?, ?)", rows)
        if heads := [
            (w.conversation, s.status, len(s.approvals), w.due, s.updated_at, SUMMARY.pack(s))
            for w in writes
            if (s := w.summary)
        ]:
            self._each(
                """INSERT INTO @conversations VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET
                   status = excluded.status, approvals = excluded.approvals, due = excluded.due,
                   updated = excluded.updated, summary = excluded.summary""",
                heads,
            )

    def _read(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        return self._run(lambda: self._query(sql, parameters), writing=False)

    def read(self, conversation: str) -> list[list[Record]]:
        """A conversation's records, a list for each commit."""
        rows = self._read(
            "SELECT number, checksum, data FROM @records WHERE conversation = ? ORDER BY number",
            (conversation,),
        )
        try:
            for expected, (number, checksum, data) in enumerate(rows):
                if number != expected or checksum != zlib.crc32(data):
                    raise ValueError(f"row {expected} is missing or altered")
            return [RECORDS.unpack(data) for _, _, data in rows]
        except (ValueError, TypeError) as error:
            raise self._damaged(f"conversation {conversation!r}", error) from None

    def _damaged(self, part: str, error: Exception) -> StoreError:
        cause = str(error).partition("\n")[0]
        return StoreError(f"The store {self.name} is corrupt in {part} ({cause}). Restore it from a backup.")

    def running(self) -> list[str]:
        return [id for (id,) in self._read("SELECT id FROM @conversations WHERE status = 'running'")]

    def due(self, now: float) -> list[str]:
        """The conversations with an approval that has expired."""
        return [id for (id,) in self._read("SELECT id FROM @conversations WHERE due <= ?", (now,))]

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

    def _check_format(self, version: int) -> None:
        if version > FORMAT:
            raise StoreError(
                f"The store {self.name} is from a newer release of Callboard (format {version}; "
                f"this release reads format {FORMAT}). Upgrade Callboard."
            )
