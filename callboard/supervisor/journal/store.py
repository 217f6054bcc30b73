"""Where a team's journal is, and how it is opened."""

import os
import zlib
from contextlib import AbstractContextManager, nullcontext
from typing import Self

from pydantic import Field

from callboard.messages.errors import StoreError
from callboard.messages.values import Value
from callboard.supervisor.journal.base import Journal
from callboard.supervisor.journal.sqlite import SqliteJournal, owning
from callboard.team.checks import install_extra
from callboard.team.names import tool_name

DEFAULT_FOLDER = ".callboard"


class Store(Value):
    location: str = Field(repr=False)
    team: str

    @classmethod
    def locate(cls, store: str | os.PathLike[str] | None, team: str) -> Self:
        location = (
            os.path.join(DEFAULT_FOLDER, f"{tool_name('', team)}.db") if store is None else os.fspath(store)
        )
        if location.startswith(("postgresql://", "postgres://")):
            return cls(location=location, team=team)
        if "://" in location or location in ("", ":memory:"):
            given = location.partition("://")[0]
            raise StoreError(f"A store is the path of a SQLite file or a postgresql:// URL, not {given!r}.")
        return cls(location=os.path.abspath(os.path.expanduser(location)), team=team)

    @property
    def is_file(self) -> bool:
        return "://" not in self.location

    def owned(self) -> AbstractContextManager[None]:
        """A file has one runtime at a time. In PostgreSQL, a new runtime fences off the old one instead."""
        return owning(self.location) if self.is_file else nullcontext()

    def open(self, *, read_only: bool = False) -> Journal:
        if self.is_file:
            return SqliteJournal(self.location, read_only=read_only)
        try:
            from callboard.supervisor.journal.postgres import PostgresJournal
        except ImportError:
            advice = install_extra("postgres")
            raise StoreError(f"A PostgreSQL store needs psycopg on every node. {advice}") from None
        # PostgreSQL cuts identifiers at 63 bytes, which a team's name and a digest of it must survive.
        # Teams such as "a b" and "a_b" would have the same name there, and fence each other off.
        mark = "" if tool_name("", self.team) == self.team else f" {zlib.crc32(self.team.encode()):08x}"
        schema = tool_name("_callboard", self.team + mark).removeprefix("_")
        return PostgresJournal(self.location, schema, read_only=read_only)
