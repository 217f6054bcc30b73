"""`callboard purge`."""

import asyncio
import re
from typing import Annotated

import typer

from callboard.cli.options import (
    AddressOption,
    DeployedOption,
    OptionalTeam,
    StoreOption,
    WrongUsage,
    check_deployed,
)
from callboard.cli.stores import locate
from callboard.cli.text import counted
from callboard.runtime import inputs
from callboard.runtime.listing import purgeable
from callboard.runtime.runtime import Runtime
from callboard.supervisor.journal.sqlite import InUse
from callboard.supervisor.journal.store import Store
from callboard.supervisor.offline_purge import purge_store

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3_600, "d": 86_400, "w": 604_800}


def purge(
    team: OptionalTeam = None,
    owner: Annotated[
        str | None, typer.Option(metavar="NAME", help="Erase this owner's conversations.")
    ] = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="AGE", help="Erase those unchanged for so long, such as 90d or 12h.")
    ] = None,
    stopped: Annotated[
        bool, typer.Option("--stopped", help="For PostgreSQL: no runtime is using the store.")
    ] = False,
    deployed: DeployedOption = None,
    store: StoreOption = None,
    address: AddressOption = None,
) -> None:
    """Erase conversations for good, by owner or by age. Age spares those with open work."""
    check_deployed(deployed, team, store)
    if owner is None and older_than is None:
        raise WrongUsage("Say what to purge: --owner, --older-than, or both.")
    whose, age = (
        inputs.ANYONE if owner is None else owner,
        None if older_than is None else _seconds(older_than),
    )
    wanted = purgeable(inputs.owner(whose), age)
    if deployed:
        count = asyncio.run(_purge_deployed(Runtime.attach(deployed, address=address), whose, age))
    else:
        if team and store and not (Store.locate(store, "").is_file or stopped):
            raise WrongUsage(
                "Purging takes the store over, which would stop a team that runs on it. Use --deployed NAME "
                "or the server's POST /api/purge, or if nothing runs, add --stopped."
            )
        found = locate(team, store)
        found.open(read_only=True).close()  # A mistyped path must not become a new store.
        try:
            count = purge_store(found, wanted)
        except InUse:
            raise InUse(
                "Nothing was erased, because the team is running elsewhere. Purge there (a server has "
                "POST /api/purge), or stop it first."
            ) from None
    print(f"Erased {counted(count, 'conversation')}.")


def _seconds(age: str) -> float:
    if not (found := re.fullmatch(r"(\d{1,12}(?:\.\d+)?) ?([smhdw]?)", age.strip().lower())):
        raise WrongUsage(f"--older-than is a number with s, m, h, d or w after it, such as 90d, not {age!r}.")
    return float(found[1]) * _SECONDS[found[2]]


async def _purge_deployed(runtime: Runtime, owner: str, older_than: float | None) -> int:
    async with runtime:
        return await runtime.purge(owner=owner, older_than=older_than)
