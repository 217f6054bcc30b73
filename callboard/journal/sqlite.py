"""The journal in one SQLite file. One runtime owns the file; readers are always let in."""

import copy
import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import filelock

from callboard.journal.base import ONE_RUNTIME, InUse, Journal, Rejected, SearchRow
from callboard.journal.commit import Rows, Table
from callboard.journal.formats import FORMAT
from callboard.messages.errors import StoreError

T = TypeVar("T")

_APPLICATION_ID = int.from_bytes(b"Call")
_BUSY_SECONDS = 10
_MERGED_PAGES = 200
_OLDEST = (3, 26)
_ERASES_IN_PLACE = (3, 42)
"""From this version, FTS5 can take a row's terms out of its index without rewriting the rest."""
_ADVICE = {
    "SQLITE_FULL": "cannot be written because the disk is full. Free some space",
    "SQLITE_IOERR": "cannot be read or written. Check that the disk is not full or failing",
    "SQLITE_READONLY": "is read-only. Make it and its folder writable",
    "SQLITE_CANTOPEN": "cannot be opened. Check the path, and that it and its folder are writable",
    "SQLITE_NOTADB": "is corrupt, or is not a Callboard journal. Restore it, or name another file",
    "SQLITE_CORRUPT": "is corrupt. Restore it from a backup",
    "SQLITE_BUSY": "is locked by another program. Close that program",
}


class SqliteJournal(Journal):
    _search_statements: ClassVar = {
        2: (
            """CREATE VIRTUAL TABLE search
               USING fts5(terms, conversation UNINDEXED, detail=none, columnsize=0)""",
            "ALTER TABLE conversations ADD COLUMN search_row INTEGER",
        )
    }

    def __init__(self, path: str, *, read_only: bool = False) -> None:
        super().__init__()
        self.name = path
        _check_library()
        if read_only and not os.path.isfile(path):
            raise StoreError(f"There is no store at {path}.")
        if not read_only:
            with self._explained():
                _create(Path(path))
        self._open(read_only)

    def _open(self, read_only: bool) -> None:
        with self._explained():
            uri = f"{Path(self.name).absolute().as_uri()}?mode={'ro' if read_only else 'rw'}"
            self._db = sqlite3.connect(
                uri, uri=True, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )
            try:
                self._prepare(read_only)
            except BaseException:
                self._db.close()
                raise

    def _prepare(self, read_only: bool) -> None:
        # Nothing is written before the file is known to be ours, and of a format that we know.
        self.format = self._checked_format()
        if not read_only:
            for setting in ("journal_mode = WAL", "synchronous = FULL", "secure_delete = ON"):
                self._query(f"PRAGMA {setting}")
            if not self.format:
                self._run(self._migrate, writing=True)
                self.format = FORMAT

    def _migrate(self) -> None:
        super()._migrate()
        self._fit_search_to_library()

    def _fit_search_to_library(self) -> None:
        """A file may move between machines, and an older SQLite cannot read an index that erases in place."""
        is_in_place = bool(self._query("SELECT 1 FROM search_config WHERE k = 'secure-delete' AND v = 1"))
        if _can_erase_in_place() and not is_in_place:
            self._query("INSERT INTO search (search) VALUES ('optimize')")  # It drops what rows have left.
            self._query("INSERT INTO search (search, rank) VALUES ('secure-delete', 1)")
        elif is_in_place and not _can_erase_in_place():
            self._query("DELETE FROM search_config WHERE k = 'secure-delete'")
            self._query("UPDATE search_config SET v = 4 WHERE k = 'version'")
            self._query("INSERT INTO search (search) VALUES ('rebuild')")

    def _stored_format(self) -> int:
        if not self._query("SELECT 1 FROM sqlite_master LIMIT 1"):
            return 0
        if self._query("PRAGMA application_id")[0][0] != _APPLICATION_ID:
            raise StoreError(f"{self.name} is another program's database. Name another file as the store.")
        return int(self._query("PRAGMA user_version")[0][0])

    def _store_format(self) -> None:
        self._query(f"PRAGMA application_id = {_APPLICATION_ID}")
        self._query(f"PRAGMA user_version = {FORMAT}")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.IntegrityError, sqlite3.DataError) as error:
            raise Rejected(f"The store {self.name} rejected a row ({error}).") from None
        except sqlite3.Error as error:
            code = "_".join(getattr(error, "sqlite_errorname", "").split("_")[:2])
            raise StoreError(f"The store {self.name} {_ADVICE.get(code, 'failed')} ({error}).") from None
        except OSError as error:
            raise StoreError(f"The store {self.name} cannot be created: {error.strerror}.") from None

    def _run(self, work: Callable[[], T], *, writing: bool) -> T:
        with self._explained():
            if not writing:
                return work()
            self._db.execute("BEGIN IMMEDIATE")
            with self._db:
                return work()

    def _query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        return self._db.execute(sql.replace("@", ""), parameters).fetchall()

    def _insert(self, rows: Rows) -> None:
        for table, values in rows.items():
            self._db.executemany(_insertion(table), values)

    def reader(self) -> Self:
        reader = copy.copy(self)
        reader._open(read_only=False)
        return reader

    def _lock_claimants(self) -> None:
        """A writing transaction already has the whole file."""

    def _lock_erasures(self) -> None:
        """Likewise."""

    def index(self, rows: Sequence[SearchRow]) -> list[str]:
        def work() -> list[str]:
            changed, query = [], "SELECT updated FROM conversations WHERE id = ?"
            for row in rows:
                for (updated,) in self._query(query, (row.conversation,)):
                    if updated > row.at:
                        changed.append(row.conversation)
                    else:
                        self._unindex([row.conversation])
                        self._index(row, _row_at(updated))
            return changed

        return self._run(work, writing=True)

    def _index(self, row: SearchRow, number: int) -> None:
        # FTS5 gives its rows in the order of their numbers, so a search stops at the end of its page.
        while self._query("SELECT 1 FROM search WHERE rowid = ?", (number,)):
            number += 1
        self._query(
            "INSERT INTO search (rowid, terms, conversation) VALUES (?, ?, ?)",
            (number, " ".join(row.terms), row.conversation),
        )
        query = "UPDATE conversations SET search_row = ?, indexed = 1 WHERE id = ?"
        self._query(query, (number, row.conversation))

    def _unindex(self, conversations: Sequence[str]) -> None:
        query = "DELETE FROM search WHERE rowid = (SELECT search_row FROM conversations WHERE id = ?)"
        self._db.executemany(query, [(conversation,) for conversation in conversations])

    def _matching(self, terms: Sequence[str], before: float | None) -> tuple[dict[str, Any], str]:
        last = None if before is None else _row_at(before + 1e-5)
        return {"search MATCH ?": " ".join(terms), "search.rowid < ?": last}, "search.rowid"

    def _take_rows(self, table: str, test: str, columns: str, parameters: Sequence[Any]) -> list[Any]:
        # RETURNING came with SQLite 3.35, and common systems have an older one.
        rows = self._query(f"SELECT {columns} FROM {table} WHERE {test}", parameters)
        self._query(f"DELETE FROM {table} WHERE {test}", parameters)
        return rows

    def compact_search(self, is_first: bool) -> bool:
        def merge() -> bool:
            # Until its segments are merged, FTS5 only notes that a row is gone. A negative count begins that.
            before = self._db.total_changes
            self._query(
                "INSERT INTO search (search, rank) VALUES ('merge', ?)",
                (-_MERGED_PAGES if is_first else _MERGED_PAGES,),
            )
            return self._db.total_changes - before > 1

        return not _can_erase_in_place() and self._run(merge, writing=True)

    def scrub(self) -> bool:
        self._read("PRAGMA busy_timeout = 0")  # Waiting here would hold up every commit.
        try:
            return not self._read("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]
        finally:
            self._read(f"PRAGMA busy_timeout = {_BUSY_SECONDS * 1000}")

    def close(self) -> None:
        self._db.close()


@cache
def _insertion(table: Table) -> str:
    return table.insert(f"VALUES ({', '.join('?' * len(table.columns))})").replace("@", "")


def _check_library() -> None:
    with closing(sqlite3.connect(":memory:")) as db:
        has_search = any(name == "ENABLE_FTS5" for (name,) in db.execute("PRAGMA compile_options"))
    if sqlite3.sqlite_version_info < _OLDEST or not has_search:
        raise StoreError(
            f"A SQLite store needs SQLite {_OLDEST[0]}.{_OLDEST[1]} or newer, with FTS5. This Python has "
            f"{sqlite3.sqlite_version}{'' if has_search else ', without FTS5'}. Use another Python, or a "
            "postgresql:// store."
        )


def _can_erase_in_place() -> bool:
    return sqlite3.sqlite_version_info >= _ERASES_IN_PLACE


def _row_at(time: float) -> int:
    """In nanoseconds, which leaves room for conversations that changed at the same moment."""
    return int(min(max(time, 0), 9e9) * 1e6) * 1_000


def _create(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        path.touch(mode=0o600, exist_ok=False)  # Conversations are private.


@contextmanager
def owning(path: str) -> Iterator[None]:
    """Check the file, and keep other runtimes from it until the block ends or this process dies."""
    lock = filelock.FileLock(f"{os.path.realpath(path)}.lock", blocking=False, thread_local=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InUse(
            f"Another runtime is using the store {path}. Stop it, or give this one its own store. "
            + ONE_RUNTIME
        ) from None
    except OSError as error:
        raise StoreError(f"The store {path} cannot be opened for writing: {error.strerror}.") from None
    try:
        SqliteJournal(path).close()
        yield
    finally:
        lock.release()
