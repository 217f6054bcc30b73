"""`callboard purge`."""

import re
from typing import Annotated, Any

import typer

from callboard.cli.options import (
    AddressOption,
    DeployedOption,
    OptionalTeam,
    StoreOption,
    WrongUsage,
    check_deployed,
)
from callboard.cli.teams import reading
from callboard.cli.text import counted
from callboard.journal.base import InUse
from callboard.runtime.blocking import BlockingRuntime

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
    wanted: dict[str, Any] = {} if owner is None else {"owner": owner}
    if older_than is not None:
        wanted["older_than"] = _seconds(older_than)
    if team and store and "://" in store and not stopped:
        raise WrongUsage(
            "Purging takes the store over, which would stop a team that runs on it. Use --deployed NAME "
            "or the server's POST /api/purge, or if nothing runs, add --stopped."
        )
    attached = deployed and BlockingRuntime.attach(deployed, address=address)
    try:
        with attached or reading(team, store, take_over=True) as runtime:
            count = runtime.purge(**wanted)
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
