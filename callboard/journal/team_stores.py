"""Finding a team's store among the default folder's files, or among a database's schemas."""

import os
from collections.abc import Callable
from contextlib import closing, nullcontext, suppress
from pathlib import Path

import filelock
from pydantic import TypeAdapter

from callboard.journal.store import DEFAULT_FOLDER, Store, hide_from_git, schema_of
from callboard.messages.errors import InvalidInput, StoreError
from callboard.messages.requests import GetSpending
from callboard.team.identity import Claim, Shelf, identify
from callboard.team.names import tool_name
from callboard.team.origin import Origin
from callboard.team.team import Team

_TRIES = 20
_CLAIMS = TypeAdapter(list[Claim])


def find_store(
    team: Team, given: str | os.PathLike[str] | None, *, claim: bool = False, project: Path | None = None
) -> Store:
    """With `claim`, for a team that is about to run, it is noted as that team's. Otherwise it only reads.

    The default folder is in `project`, or else in the current one.
    """
    if given is None:
        folder = (project or Path.cwd()) / DEFAULT_FOLDER
        try:
            name = _name_in_folder(team, folder, claim=claim)
            return Store.locate(folder / f"{tool_name('', name)}.db", name)
        except OSError as error:
            raise StoreError(f"The store's folder {folder} cannot be used: {error.strerror}.") from None
    store = Store.locate(given, team.name)
    return store if store.is_file else Store.locate(given, _name_in_database(team, store, claim=claim))


def _name_in_folder(team: Team, folder: Path, *, claim: bool) -> str:
    file = folder / "teams.json"
    if claim:
        hide_from_git(folder)
    with filelock.FileLock(folder / "teams.lock") if claim else nullcontext():
        try:
            claims = _CLAIMS.validate_json(file.read_bytes()) if file.exists() else []
        except ValueError:
            raise StoreError(
                f"{file}, which says whose each store is, is damaged. Restore it, or name the store's file."
            ) from None
        shelf = Shelf(
            kind="store",
            keys={path.stem for path in folder.glob("*.db")},
            key_of=lambda name: tool_name("", name),
            claims=[_with_files(one, folder.parent, os.path.join) for one in claims],
            agents_in=lambda key: _agents_in(Store.locate(folder / f"{key}.db", key)),
            to_start_anew=lambda name: (
                f"run it once with the store {DEFAULT_FOLDER}/{tool_name('', name)}.db"
            ),
            is_shared=False,
        )
        mine, claims = identify(team, shelf)
        if claim:
            claims = [_with_files(one, folder.parent, _relative) for one in claims]
            with (draft := file.with_suffix(".new")).open("wb") as written:
                written.write(_CLAIMS.dump_json(claims, indent=2))
                written.flush()
                os.fsync(written.fileno())
            draft.replace(file)
    return mine.name


def _with_files(claim: Claim, project: Path, convert: Callable[[str, str], str]) -> Claim:
    """Files in the project are stored relative to it, so that it can move as a whole."""
    sites = {
        role: site.model_copy(update={"file": site.file and convert(os.path.realpath(project), site.file)})
        for role, site in claim.origin
    }
    return claim.model_copy(update={"origin": Origin(**sites)})


def _relative(project: str, file: str) -> str:
    return file.removeprefix(project + os.sep)


def _name_in_database(team: Team, store: Store, *, claim: bool) -> str:
    # No transaction is open while another store is read, since a pooler may have only one connection.
    with closing(store.database(read_only=not claim)) as database:
        for _ in range(_TRIES):
            with database.locked():
                schemas, before = database.schemas(), database.claims()
            shelf = Shelf(
                kind="PostgreSQL store",
                keys=schemas,
                key_of=schema_of,
                claims=before,
                agents_in=lambda schema: _agents_in(Store.locate(store.location, schema.partition("_")[2])),
                to_start_anew=lambda name: f'first run CREATE SCHEMA "{schema_of(name)}"',
                is_shared=True,
            )
            mine, after = identify(team, shelf)
            if not claim:
                return mine.name
            with database.locked():
                if set(shelf.claims_on(schema_of(mine.name))) == set(database.claims(schema_of(mine.name))):
                    database.save_claims(
                        schema_of(mine.name), [one for one in after if one.name == mine.name]
                    )
                    break
        else:
            raise StoreError(f"Other runtimes keep claiming the store {store.label}. Try again.")
    Store.locate(store.location, mine.name).open().close()
    return mine.name


def _agents_in(store: Store) -> set[str]:
    with suppress(StoreError), closing(store.open(read_only=True)) as journal:
        return {row.agent for row in journal.spending(GetSpending(by=("agent",))) if row.agent}
    return set()


def find_existing(team: Team | None, store: str | None) -> Store:
    """The team only serves to find the store, so it may be left out where there is no doubt."""
    if team:
        return find_store(team, store)
    if store is None:
        files = sorted(map(str, Path(DEFAULT_FOLDER).glob("*.db")))
        if not files:
            raise StoreError(f"There is no store under {DEFAULT_FOLDER}/ here. Name one with --store.")
        if len(files) > 1:
            raise StoreError(f"There are several stores: {', '.join(files)}. Name a team, or use --store.")
        store = files[0]
    if not (found := Store.locate(store, "")).is_file:
        raise InvalidInput("PostgreSQL holds the conversations of many teams. Name the team too.")
    return found
