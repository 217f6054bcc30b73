"""The teams that have a schema in one PostgreSQL database. Each schema keeps the claims on it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import psycopg
from psycopg import sql

from callboard.journal.postgres import create_schema
from callboard.journal.postgres_connection import Database
from callboard.messages.errors import StoreError
from callboard.team.identity import Claim


class PostgresTeams:
    def __init__(self, url: str, *, read_only: bool) -> None:
        database = Database(url)
        self._name = database.name
        try:
            self._db = database.connect(read_only=read_only)
        except psycopg.Error as error:
            raise self._error("cannot be reached", error) from None

    def _error(self, fate: str, error: Exception) -> StoreError:
        cause = str(error).partition("\n")[0]
        return StoreError(f"The store {self._name} {fate}: {cause}")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """One transaction, so that two new teams do not take the same name."""
        try:
            with self._db.transaction():
                self._db.execute("SELECT pg_advisory_xact_lock(hashtext('callboard teams'))")
                yield
        except psycopg.Error as error:
            raise self._error("failed", error) from None

    def schemas(self) -> set[str]:
        query = """SELECT nspname FROM pg_namespace
                   WHERE starts_with(nspname, 'callboard_') AND has_schema_privilege(oid, 'USAGE')"""
        return {name for (name,) in self._db.execute(query)}

    def claims(self, schema: str | None = None) -> list[Claim]:
        query = """SELECT nspname FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = relnamespace
                   WHERE relname = 'claims' AND nspname = ANY(%s) AND has_table_privilege(c.oid, 'SELECT')"""
        return [
            Claim.model_validate_json(text)
            for (found,) in self._db.execute(
                query, ([schema] if schema else list(self.schemas()),)
            ).fetchall()
            for (text,) in self._db.execute(_on_claims("SELECT claim FROM {}", found))
        ]

    def save_claims(self, schema: str, claims: Sequence[Claim]) -> None:
        """The table is no part of the journal's format, since it is needed before any migration."""
        create_schema(self._db, schema, self._name)
        query = "SELECT 1 FROM pg_tables WHERE schemaname = %s AND tablename = 'claims'"
        if not self._db.execute(query, (schema,)).fetchall():
            self._db.execute(_on_claims("CREATE TABLE {} (claim TEXT NOT NULL)", schema))
        self._db.execute(_on_claims("DELETE FROM {}", schema))
        for claim in claims:
            self._db.execute(_on_claims("INSERT INTO {} VALUES (%s)", schema), (claim.model_dump_json(),))

    def close(self) -> None:
        self._db.close()


def _on_claims(statement: str, schema: str) -> sql.Composed:
    return sql.SQL(statement).format(sql.Identifier(schema, "claims"))
