"""The journal in PostgreSQL, in a schema for each team. It rides out a restart of the server.

A pooler such as PgBouncer gives each transaction whichever server connection is free, so nothing here
relies on session state: every table is named with its schema, no statement is prepared, and settings and
locks end with their transaction.
"""

import re
import time
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import psycopg
from psycopg import conninfo, sql

from callboard.messages.errors import StoreError
from callboard.supervisor.journal.base import Journal
from callboard.supervisor.journal.formats import FORMAT
from callboard.supervisor.journal.writes import Write

T = TypeVar("T")

_BEFORE_TABLE = re.compile(r"@(?=\w)")
_OUTAGE_SECONDS = 60
_CONNECTION_DEFAULTS = {
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "15000",
    "application_name": "callboard",
}


def connection_settings(url: str) -> tuple[dict[str, Any], str]:
    """With the database's name for messages, which holds no password."""
    try:
        settings: dict[str, Any] = {**_CONNECTION_DEFAULTS, **conninfo.conninfo_to_dict(url)}
    except psycopg.Error:
        # The parser's own message quotes the URL, password and all.
        raise StoreError(
            "The store's URL is malformed. Write postgresql://user:password@host:port/database, "
            "and percent-encode special characters in the password."
        ) from None
    host, port, database = (settings.get(key, "") for key in ("host", "port", "dbname"))
    if "@" in f"{host}{port}{database}":  # Then part of the password was taken for one of these.
        raise StoreError("The store's URL is malformed. Percent-encode @ and / in its password.")
    if not all(part.isdecimal() for part in port.split(",") if part):  # As in user:password, no host.
        raise StoreError("The store's URL is malformed: its port is not a number.")
    return settings, f"postgresql://{host}{port and ':'}{port}/{database}"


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

    def __init__(self, url: str, schema: str, *, read_only: bool = False) -> None:
        self._settings, self.name = connection_settings(url)
        self._schema = schema
        self._quoted_schema = sql.Identifier(schema).as_string()
        self._db: psycopg.Connection[Any] | None = None
        self._batch = 0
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

    def _connection(self) -> psycopg.Connection[Any]:
        if self._db is None or self._db.closed:
            self._db = psycopg.connect(autocommit=True, prepare_threshold=None, **self._settings)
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
                disconnected = self._db is None or self._db.closed
                if not disconnected or time.monotonic() >= give_up:
                    cause = str(error).partition("\n")[0]
                    fate = "cannot be reached" if disconnected else "failed"
                    raise StoreError(f"The store {self.name} {fate}: {cause}") from None
            time.sleep(0.25)

    def _query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        cursor = self._connection().execute(self._translated(sql), parameters)
        return cursor.fetchall() if cursor.description else []

    def _each(self, sql: str, rows: Sequence[Sequence[Any]]) -> None:
        self._connection().cursor().executemany(self._translated(sql), rows)

    def _translated(self, sql: str) -> bytes:
        sql = sql.replace("?", "%s").replace(" BLOB ", " BYTEA ")
        return _BEFORE_TABLE.sub(lambda _: f"{self._quoted_schema}.", sql).encode()

    def _lock_claimants(self) -> None:
        self._query("LOCK TABLE @owners IN EXCLUSIVE MODE")

    def _lock_erasures(self) -> None:
        self._query("SELECT pg_advisory_xact_lock(hashtext(?))", (f"{self._schema} erasures",))

    def write(self, writes: Sequence[Write]) -> None:
        self._batch += 1
        super().write(writes)

    def _write(self, writes: Sequence[Write]) -> None:
        # A connection can break after the commit and before its answer. The batch number tells.
        if self._owned_batch("FOR UPDATE") < self._batch:
            assert self._claimant
            self._query("UPDATE @owners SET batch = ? WHERE shard = ?", (self._batch, self._claimant.shard))
            self._insert(writes)

    def _index(self, updated: float, conversation: str, terms: Sequence[str]) -> None:
        self._query(
            "INSERT INTO @search VALUES (?, ?, string_to_array(?, ' '))",
            (conversation, updated, " ".join(terms)),
        )

    def _unindex(self, conversations: Sequence[str]) -> None:
        if conversations:
            self._query("DELETE FROM @search WHERE conversation = ANY(?)", (list(conversations),))

    def _matching(self, terms: Sequence[str], before: float | None) -> tuple[dict[str, Any], str]:
        stored = "terms" if self.format > 2 else "tsvector_to_array(terms)"
        return {f"{stored} @> ?::text[]": list(terms), "search.updated < ?": before}, "search.updated"

    def compact_search(self, is_first: bool) -> bool:
        """That is left to the server's vacuum."""
        return False

    def scrub(self) -> bool:
        """Dead rows and the write-ahead log are the server's, and go with its vacuum and its retention."""
        return True

    def close(self) -> None:
        if self._db:
            self._db.close()
