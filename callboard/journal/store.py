"""Where a team's journal is, and how it is opened."""

import os
import re
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self

from pydantic import Field

from callboard.journal.base import Journal
from callboard.journal.sqlite import SqliteJournal, owning
from callboard.messages.errors import StoreError
from callboard.messages.values import Value
from callboard.team.checks import install_extra
from callboard.team.names import tool_name

if TYPE_CHECKING:
    from callboard.journal.postgres_teams import PostgresTeams

DEFAULT_FOLDER = ".callboard"
_CONNECTION_STRING = re.compile(
    r"""(?=[\w\s]+=)(?![^\s;]*\.(db|sqlite3?)$)
      (.*[\s;])?(host|hostaddr|port|dbname|user|password|pwd|service|server|database)\s*=
    | \s*(jdbc:)?postgres(ql)?:(?!//)  # As `Path` leaves a URL.
    | [^/\\:]+:[^/\\]*@  # A URL without its scheme.""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)


class Store(Value):
    location: str = Field(repr=False)
    team: str
    may_displace: bool = True
    """Whether it is taken from a team that runs on it. A file never is."""

    @classmethod
    def locate(cls, store: str | os.PathLike[str], team: str) -> Self:
        location = os.fspath(store)
        if location.startswith(("postgresql://", "postgres://")):
            return cls(location=location, team=team)
        if _CONNECTION_STRING.match(location):  # It is not quoted, since it may hold a password.
            raise StoreError(
                "The store looks like a database's connection string. Write it as a URL, in a str: "
                "postgresql://USER@HOST:PORT/DATABASE. For a SQLite file of that name, give its full path."
            )
        if "://" in location or location in ("", ":memory:"):
            given = location.partition("://")[0]
            raise StoreError(f"A store is the path of a SQLite file or a postgresql:// URL, not {given!r}.")
        return cls(location=os.path.abspath(os.path.expanduser(location)), team=team)

    @property
    def is_file(self) -> bool:
        return "://" not in self.location

    @property
    def has_password(self) -> bool:
        return not self.is_file and bool(re.search(r"://[^/@]*:[^/@]+@|[?&]password=", self.location))

    @property
    def label(self) -> str:
        """For people. Holds no password."""
        if self.is_file:
            return self.location
        server = re.sub(r"://[^/]*@", "://", self.location).partition("?")[0]
        return f"{server}, schema {schema_of(self.team)}"

    def owned(self) -> AbstractContextManager[None]:
        """A file has one runtime at a time. In PostgreSQL, a new runtime fences off the old one instead."""
        if not self.is_file:
            return nullcontext()
        if (folder := Path(self.location).parent).name == DEFAULT_FOLDER:
            with suppress(OSError):  # Opening the store says what is wrong with the folder.
                hide_from_git(folder)
        return owning(self.location)

    def open(self, *, read_only: bool = False) -> Journal:
        if self.is_file:
            return SqliteJournal(self.location, read_only=read_only)
        with _needing_psycopg():
            from callboard.journal.postgres import PostgresJournal
        return PostgresJournal(
            self.location, schema_of(self.team), read_only=read_only, may_displace=self.may_displace
        )

    def if_unused(self) -> Self:
        """For a runtime that must stop no other. Raises `InUse`, as `owned` does for a file."""
        if self.is_file:
            return self
        with _needing_psycopg():
            from callboard.journal.postgres import PostgresJournal
        with closing(PostgresJournal(self.location, schema_of(self.team))) as journal:
            journal.refuse_if_in_use()
        return self.model_copy(update={"may_displace": False})

    def database(self, *, read_only: bool = False) -> "PostgresTeams":
        with _needing_psycopg():
            from callboard.journal.postgres_teams import PostgresTeams
        return PostgresTeams(self.location, read_only=read_only)


def hide_from_git(folder: Path) -> None:
    """Makes the folder if need be."""
    folder.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError), (folder / ".gitignore").open("x") as file:
        file.write("# Callboard's stores hold all that was said.\n*\n")


def schema_of(team: str) -> str:
    # PostgreSQL cuts identifiers at 63 bytes, which a team's name and a digest of it must survive.
    # Teams such as "a b" and "a_b" would have the same name there, and fence each other off.
    mark = "" if tool_name("", team) == team else f" {zlib.crc32(team.encode()):08x}"
    return tool_name("_callboard", team + mark).removeprefix("_")


@contextmanager
def _needing_psycopg() -> Iterator[None]:
    try:
        yield
    except ImportError:
        advice = install_extra("postgres")
        raise StoreError(f"A PostgreSQL store needs psycopg on every node. {advice}") from None
