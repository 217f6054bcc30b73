"""Reading a store without Ray, and without disturbing the runtime that owns it."""

from contextlib import AbstractContextManager, closing
from datetime import datetime
from pathlib import Path

from callboard.cli.teams import load_team
from callboard.messages.errors import InvalidInput, StoreError
from callboard.supervisor.journal.base import Journal
from callboard.supervisor.journal.store import DEFAULT_FOLDER, Store
from callboard.supervisor.journal.team_stores import find_store


def reading(team: str | None, store: str | None) -> AbstractContextManager[Journal]:
    return closing(locate(team, store).open(read_only=True))


def locate(team: str | None, store: str | None) -> Store:
    """The team only serves to find the store, so it may be left out where there is no doubt."""
    if team is not None:
        found = find_store(load_team(team), store)
    else:
        found = Store.locate(_only_store() if store is None else store, "")
        if not found.is_file:
            raise InvalidInput("PostgreSQL holds the conversations of many teams. Name the team too.")
    return found


def _only_store() -> Path:
    files = sorted(Path(DEFAULT_FOLDER).glob("*.db"))
    if not files:
        raise StoreError(f"There is no store under {DEFAULT_FOLDER}/ here. Name one with --store.")
    if len(files) > 1:
        raise StoreError(
            f"There are several stores: {', '.join(map(str, files))}. Name a team, or use --store."
        )
    return files[0]


def local_time(at: float) -> str:
    return f"{datetime.fromtimestamp(at):%Y-%m-%d %H:%M:%S}"
