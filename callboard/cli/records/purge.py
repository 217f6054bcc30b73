"""`callboard purge`."""

from typing import Annotated

import typer

from callboard.cli.options import (
    AddressOption,
    DeployedOption,
    OptionalTeam,
    StoreOption,
    TenantOption,
    WrongUsage,
    check_deployed,
    seconds_in,
    those_given,
)
from callboard.cli.teams import attached_or_stored
from callboard.cli.text import counted
from callboard.journal.base import InUse


def purge(
    team: OptionalTeam = None,
    owner: Annotated[
        str | None, typer.Option(metavar="NAME", help="Erase this owner's conversations.")
    ] = None,
    tenant: TenantOption = None,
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
    """Erase conversations for good, by owner, tenant or age. Age spares those with open work."""
    check_deployed(deployed, team, store)
    age = None if older_than is None else seconds_in("--older-than", older_than)
    if not (wanted := those_given(owner=owner, tenant=tenant, older_than=age)):
        raise WrongUsage("Say what to purge: --owner, --tenant, --older-than, or several.")
    if team and store and "://" in store and not stopped:
        raise WrongUsage(
            "Purging takes the store over, which would stop a team that runs on it. Use --deployed NAME "
            "or the server's POST /api/purge, or if nothing runs, add --stopped."
        )
    try:
        with attached_or_stored(team, store, deployed, address, take_over=True) as runtime:
            count = runtime.purge(**wanted)
    except InUse:
        raise InUse(
            "Nothing was erased, because the team is running elsewhere. Purge there (a server has "
            "POST /api/purge), or stop it first."
        ) from None
    print(f"Erased {counted(count, 'conversation')}.")
