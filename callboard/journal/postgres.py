"""The journal in PostgreSQL, in a schema for each team. It rides out a restart, and a failover.

A pooler such as PgBouncer gives each transaction whichever server connection is free, so nothing here
relies on session state: every table is named with its schema, no statement is prepared, and settings and
locks end with their transaction. Behind a pooler the server may also change with no sign on the connection,
so each read and each commit checks that the store still has the shard's newest commit.
"""

import copy
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, ClassVar, Self, TypeVar

import psycopg
from psycopg import sql

from callboard.journal import postgres_presence as presence
from callboard.journal.base import Behind, Claimant, Journal, LostCommits, Rejected, SearchRow, Unavailable
from callboard.journal.commit import Rows
from callboard.journal.formats import FORMAT
from callboard.journal.postgres_connection import Database
from callboard.journal.postgres_statements import FENCE, INDEXING, insertion, parameters_of
from callboard.journal.writes import Write
from callboard.messages.errors import StoreError

T = TypeVar("T")
_REJECTIONS = (
    psycopg.IntegrityError,
    psycopg.DataError,
    psycopg.errors.ProgramLimitExceeded,
    psycopg.errors.RaiseException,
)
_RACES = (psycopg.errors.DeadlockDetected, psycopg.errors.SerializationFailure)
"""The server has rolled all of it back, so that another could go on."""

_BEFORE_TABLE = re.compile(r"@(?=\w)")
_OUTAGE_SECONDS = 60


def create_schema(db: psycopg.Connection[Any], schema: str, store: str) -> None:
    # IF NOT EXISTS would need the right to create one even where the role has been given its schema.
    if db.execute("SELECT 1 FROM pg_namespace WHERE nspname = %s", (schema,)).fetchall():
        return
    statement = sql.SQL("CREATE SCHEMA {}").format(sql.Identifier(schema))
    try:
        db.execute(statement)
    except psycopg.errors.InsufficientPrivilege:
        role = sql.Identifier(db.info.user).as_string()
        raise StoreError(
            f"The store {store} has no schema {schema}, and role {role} may not create one. "
            f"Have the database's owner run: {statement.as_string()} AUTHORIZATION {role}"
        ) from None


@lru_cache(maxsize=256)
def _translated(sql: str, schema: str) -> bytes:
    sql = sql.replace("?", "%s").replace(" BLOB ", " BYTEA ")
    return _BEFORE_TABLE.sub(lambda _: f"{schema}.", sql).encode()


class PostgresJournal(Journal):
    _search_statements: ClassVar = {
        2: (
            """CREATE TABLE @search (
                conversation TEXT PRIMARY KEY, updated DOUBLE PRECISION NOT NULL, terms TSVECTOR NOT NULL)""",
            "CREATE INDEX by_term ON @search USING GIN (terms)",
            "CREATE INDEX search_by_update ON @search (updated)",
        ),
        # A tsvector ends at a megabyte, and an array holds all the words of any conversation.
        3: (
            "DROP INDEX @by_term",
            "ALTER TABLE @search ALTER COLUMN terms TYPE TEXT[] USING tsvector_to_array(terms)",
            "CREATE INDEX by_term ON @search USING GIN (terms)",
        ),
    }

    def __init__(self, url: str, schema: str, *, read_only: bool = False, may_displace: bool = True) -> None:
        super().__init__()
        self._may_displace, self._next_beat = may_displace, 0.0
        self._database, self._is_read_only = Database(url), read_only
        self.name = self._database.name
        self._schema = schema
        self._quoted_schema = sql.Identifier(schema).as_string()
        self._db: psycopg.Connection[Any] | None = None
        self._writer: PostgresJournal | None = None
        """Set for a reader."""
        self._is_in_doubt = False
        """Whether the shard must be claimed again, after a loss or a commit whose fate is not known."""
        self._patience = 0  # A store that was never reached is reported at once.
        try:
            self._run(lambda: self._prepare(read_only), writing=True)
        except StoreError:
            self.close()
            raise
        self._patience = _OUTAGE_SECONDS

    def _prepare(self, read_only: bool) -> None:
        self._query("SELECT pg_advisory_xact_lock(hashtext(?))", (self._schema,))
        self.format = self._checked_format()
        if not self.format:
            if read_only:
                raise StoreError(
                    f"The store {self.name} has no schema {self._schema}. Check the team's name."
                )
            create_schema(self._connection(), self._schema, self.name)
            self._query("CREATE TABLE @format AS SELECT 0 AS version")
            self._migrate()
            self.format = FORMAT

    def _stored_format(self) -> int:
        query = "SELECT 1 FROM pg_tables WHERE schemaname = ? AND tablename = 'format'"
        return self._query("SELECT version FROM @format")[0][0] if self._query(query, (self._schema,)) else 0

    def _store_format(self) -> None:
        self._query("UPDATE @format SET version = ?", (FORMAT,))

    def _migrate(self) -> None:
        # A migration reads whole conversations between its statements.
        if self._checked_format() < FORMAT:
            self._query("SET LOCAL idle_in_transaction_session_timeout = '10min'")
            super()._migrate()

    def _connection(self) -> psycopg.Connection[Any]:
        if self._db is None or self._db.closed:
            self._db = self._database.connect(read_only=self._is_read_only)
        return self._db

    def _run(self, work: Callable[[], T], *, writing: bool) -> T:
        give_up = time.monotonic() + self._patience
        while True:
            try:
                if not writing:
                    return work()
                with self._connection().transaction():
                    # A claimant that is cut off in mid-commit must not keep its successor waiting for a lock.
                    self._query("SET LOCAL idle_in_transaction_session_timeout = '5s'")
                    return work()
            except psycopg.Error as error:
                if isinstance(error, _RACES) and time.monotonic() < give_up:
                    continue
                if isinstance(error, psycopg.errors.ReadOnlySqlTransaction):
                    self._disconnect()  # It was demoted. The next connection looks for the primary.
                cause = str(error).partition("\n")[0]
                if isinstance(error, _REJECTIONS):
                    raise Rejected(f"The store {self.name} rejected a row ({cause}).") from None
                if self._db and not self._db.closed:
                    raise StoreError(f"The store {self.name} failed: {cause}") from None
                if self._writer:  # The server may have no connection to spare.
                    raise Behind from None
                if time.monotonic() >= give_up:
                    raise Unavailable(f"The store {self.name} cannot be reached: {cause}") from None
            time.sleep(0.25)

    def _query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        cursor = self._connection().execute(self._translated(sql), parameters)
        return cursor.fetchall() if cursor.description else []

    def _insert(self, rows: Rows) -> None:
        if rows:
            self._query(insertion(rows, "SELECT 1"), parameters_of(rows))

    def _commit_at_once(self, rows: Rows) -> bool:
        """One statement is one round trip, and the server has all of it before it takes any lock."""
        claimant, positions = self._claimant, self.positions
        assert claimant
        fence = (
            positions.newest,
            claimant.shard,
            claimant.run,
            claimant.attempt,
            positions.stored,
            positions.newest,
        )

        def work() -> bool:
            # A failover may have taken tables along. The longer way finds out what has happened.
            with suppress(psycopg.ProgrammingError, psycopg.errors.SerializationFailure):
                return bool(self._query(insertion(rows, FENCE), (*fence, *parameters_of(rows))))
            return False

        return self._run(work, writing=False)

    def reader(self) -> Self:
        reader = copy.copy(self)
        reader._db, reader._claimant, reader._writer = None, None, self
        return reader

    def _translated(self, sql: str) -> bytes:
        return _translated(sql, self._quoted_schema)

    def _lock_claimants(self) -> None:
        self._query("LOCK TABLE @owners IN EXCLUSIVE MODE")

    def _lock_erasures(self) -> None:
        self._query("SELECT pg_advisory_xact_lock(hashtext(?))", (f"{self._schema} erasures",))

    def claim(self, claimant: Claimant, *, take_over: bool, only_from: str | None = None) -> None:
        super().claim(claimant, take_over=take_over, only_from=only_from)
        self.positions.acknowledge()
        self._is_in_doubt = False

    def refuse_if_in_use(self) -> None:
        is_polled = partial(presence.is_polled, self._query, self._quoted_schema)
        if presence.is_beating(self._read) if self.format > 2 else self._run(is_polled, writing=True):
            raise presence.in_use(self.name)

    def _before_taking_over(self, claimant: Claimant) -> None:
        # A team may have started since `refuse_if_in_use`.
        if (
            not self._may_displace
            and self._stored_format() > 2
            and presence.recent_beats(self._query, claimant.run)
        ):
            raise presence.in_use(self.name)

    def _after_claiming(self, claimant: Claimant) -> None:
        self._note_presence(presence.BEAT, claimant)

    def is_beat_due(self) -> bool:
        return time.monotonic() >= self._next_beat

    def beat(self) -> None:
        assert self._claimant
        # One try, since an outage is for commits to wait out and report.
        with suppress(psycopg.Error, StoreError):
            self._note_presence(presence.BEAT, self._claimant)

    def _note_presence(self, statement: str, claimant: Claimant) -> None:
        self._next_beat = time.monotonic() + presence.BEAT_SECONDS
        self._query(statement, (claimant.shard, claimant.run, claimant.attempt))

    def _first_position(self, claimant: Claimant, stored: int | None) -> int:
        positions = self.positions
        positions.advance(claimant.attempt)  # So that the gap takes in all of an earlier incarnation's.
        if stored is not None:
            positions.found(stored)
            self._refuse_after_loss()
        return positions.advance(claimant.attempt)

    def _settle(self) -> None:
        """A new claim waits for a commit that is still on its way, and remakes what the store has lost."""
        self._refuse_after_loss()
        if self._is_in_doubt and self._claimant:
            self._run(lambda: self._prepare(read_only=False), writing=True)
            self.claim(self._claimant, take_over=False)

    def _refuse_after_loss(self) -> None:
        if self.positions.has_lost:
            self._is_in_doubt = True
            raise LostCommits(
                f"The store {self.name} has lost its newest commits, as happens in a failover to a replica "
                "that lags. Conversations go on from what it has."
            )

    def _check_position(self, locking: str = "") -> int | None:
        """Gives the shard's newest commit in the store, or None if the shard has passed to another."""
        claimant, positions = self._claimant, self.positions
        assert claimant and positions.stored is not None
        try:
            query = "SELECT batch FROM @owners WHERE shard = ? AND run = ? AND attempt = ? " + locking
            own = self._query(query, (claimant.shard, claimant.run, claimant.attempt))
            claims = [] if own else self._claims()
        except (psycopg.errors.UndefinedTable, psycopg.errors.InvalidSchemaName):
            own, claims = [], []
        if any(claim.succeeds(claimant) for claim, _ in claims):
            return None
        stored = int(own[0][0]) if own else claimant.position_in(claims)
        if stored < positions.stored:
            positions.found(stored)
            self._refuse_after_loss()
        return stored

    def _read(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        def checked() -> list[Any]:
            try:
                rows = self._query(sql, parameters)
            except psycopg.ProgrammingError:  # A table may have gone with the migration that made it.
                self._check_position()
                raise
            self._check_position()  # Last, so that it also covers a change of server just before the read.
            return rows

        if writer := self._writer:
            return self._run(lambda: self._read_beside(writer, sql, parameters), writing=False)
        if not self._claimant:
            return super()._read(sql, parameters)
        self._settle()
        return self._run(checked, writing=False)

    def _read_beside(self, writer: "PostgresJournal", sql: str, parameters: Sequence[Any]) -> list[Any]:
        """The read and the check of the position go in one round trip, and so to one server."""
        claimant, least, db = writer._claimant, writer.positions.stored, self._connection()
        assert claimant
        if writer._is_in_doubt or writer.positions.has_lost:
            raise Behind
        query = "SELECT 1 FROM @owners WHERE shard = ? AND run = ? AND batch >= ?"
        with suppress(psycopg.ProgrammingError):
            with db.pipeline():
                found = db.execute(self._translated(sql), parameters, binary=True)
                check = db.execute(self._translated(query), (claimant.shard, claimant.run, least))
            if check.fetchall():
                return found.fetchall()
        self.close()
        raise Behind

    def confirm(self) -> None:
        self._settle()
        self._run(self._check_position, writing=False)

    def write(self, writes: Sequence[Write]) -> None:
        assert self._claimant, "claim a shard before writing"
        self._settle()
        self.positions.advance(self._claimant.attempt)
        try:
            super().write(writes)
        except Unavailable:
            self._is_in_doubt = True
            raise
        self.positions.acknowledge()

    def _begin_commit(self) -> bool:
        if (stored := self._check_position("FOR UPDATE")) is None:
            return super()._begin_commit()  # It raises, and says who has the shard.
        assert self._claimant
        # A connection can break after the commit and before its answer. The position tells.
        if is_new := stored < self.positions.newest:
            query = "UPDATE @owners SET batch = ? WHERE shard = ?"
            self._query(query, (self.positions.newest, self._claimant.shard))
        return is_new

    def index(self, rows: Sequence[SearchRow]) -> list[str]:
        columns = [
            [row.conversation for row in rows],
            [row.at for row in rows],
            [" ".join(row.terms) for row in rows],
        ]
        return [id for (id,) in self._run(lambda: self._query(INDEXING, columns), writing=False)]

    def _unindex(self, conversations: Sequence[str]) -> None:
        self._query("SELECT 1 FROM @conversations WHERE id = ANY(?) FOR UPDATE", (list(conversations),))
        self._query("DELETE FROM @search WHERE conversation = ANY(?)", (list(conversations),))

    def _matching(self, terms: Sequence[str], before: float | None) -> tuple[dict[str, Any], str]:
        stored = "terms" if self.format > 2 else "tsvector_to_array(terms)"
        return {f"{stored} @> ?::text[]": list(terms), "search.updated < ?": before}, "search.updated"

    def _take_rows(self, table: str, test: str, columns: str, parameters: Sequence[Any]) -> list[Any]:
        return self._query(f"DELETE FROM {table} WHERE {test} RETURNING {columns}", parameters)

    def compact_search(self, is_first: bool) -> bool:
        """That is left to the server's vacuum."""
        return False

    def scrub(self) -> bool:
        """Dead rows and the write-ahead log are the server's, and go with its vacuum and its retention."""
        return True

    def close(self) -> None:
        if self._claimant and self._db and not self._db.closed:
            with suppress(psycopg.Error):
                self._note_presence(presence.LEAVE, self._claimant)
        self._disconnect()

    def _disconnect(self) -> None:
        if self._db:
            self._db.close()
