"""`callboard quota`."""

from dataclasses import replace
from typing import Annotated, Any

import typer

from callboard.cli.options import (
    AddressOption,
    DeployedOption,
    JsonOption,
    OptionalTeam,
    StoreOption,
    WrongUsage,
    those_given,
)
from callboard.cli.teams import attached_or_stored, load_team
from callboard.cli.text import aligned, as_json, dollars, one_line
from callboard.journal.base import InUse
from callboard.messages.quotas import Quota, QuotaUse
from callboard.runtime.blocking import BlockingRuntime


def quota(
    team: OptionalTeam = None,
    tenant: Annotated[str | None, typer.Option(metavar="NAME", help="Whose quota to show or change.")] = None,
    cost: Annotated[float | None, typer.Option(metavar="DOLLARS", help="In each period.")] = None,
    per: Annotated[
        str | None, typer.Option(metavar="PERIOD", help="day, week or month. At first, month.")
    ] = None,
    concurrent: Annotated[int | None, typer.Option(metavar="N", help="Model calls at once.")] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Lift all the tenant's limits.")] = False,
    json: JsonOption = False,
    deployed: DeployedOption = None,
    store: StoreOption = None,
    address: AddressOption = None,
) -> None:
    """List the tenants' quotas and what each has spent, or change one. What is not given stays."""
    changes = those_given(cost=cost, per=per, concurrent=concurrent)
    if (changes or remove) and (tenant is None or (changes and remove)):
        raise WrongUsage(
            "To change a quota, give --tenant with --cost, --per or --concurrent, or with --remove."
        )
    Quota(**changes)  # A wrong one is refused before a store is made.
    runtime = attached_or_stored(team, store, deployed, address)
    if (changes or remove) and not deployed:
        runtime = BlockingRuntime.open_store(load_team(team) if team else None, store, write=True)
    try:
        with runtime:
            if tenant is not None and (changes or remove):
                _change(runtime, tenant, changes)
            uses = runtime.quotas(**those_given(tenant=tenant))
    except InUse:
        raise InUse(
            "Nothing was changed, because the team is running elsewhere. Set the quota there, with "
            "`set_quota` or the server's API. For a deployment, give --deployed NAME."
        ) from None
    if json:
        print(as_json([one.model_dump(mode="json") for one in uses], indent=2))
    elif uses:
        print(*aligned([("TENANT", "SPENT", "OF", "PER", "SINCE", "CONCURRENT"), *map(_row, uses)]), sep="\n")
    else:
        print("No tenant has a quota." if tenant is None else f"{one_line(tenant)} has no quota.")


def _change(runtime: BlockingRuntime, tenant: str, changes: dict[str, Any]) -> None:
    before = next((one.quota for one in runtime.quotas(tenant=tenant)), Quota())
    after = replace(before, **changes) if changes else None
    if after and after.cost is None and after.concurrent is None:
        raise WrongUsage("--per needs a --cost.")
    runtime.set_quota(tenant, after)


def _row(use: QuotaUse) -> tuple[str, ...]:
    limits = use.quota
    spent = (dollars(use.spent), dollars(limits.cost), limits.per, use.since)
    return (one_line(use.tenant), *spent, str(limits.concurrent or "-"))
