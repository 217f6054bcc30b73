"""`callboard usage`."""

from typing import Annotated, Any

import typer

from callboard.cli.options import (
    AddressOption,
    DeployedOption,
    JsonOption,
    OptionalTeam,
    StoreOption,
    TenantOption,
    those_given,
)
from callboard.cli.teams import attached_or_stored
from callboard.cli.text import aligned, as_json, counted, dollars, marked, one_line
from callboard.messages.usage import Spending


def usage(
    team: OptionalTeam = None,
    by: Annotated[
        str,
        typer.Option(
            metavar="NAMES", help="Any of day, agent, model, batch, owner, tenant and release, with commas."
        ),
    ] = "day,agent,model",
    since: Annotated[str | None, typer.Option(metavar="DAY", help="The first day, as 2026-03-01.")] = None,
    until: Annotated[str | None, typer.Option(metavar="DAY", help="The last day. Days are in UTC.")] = None,
    batch: Annotated[str | None, typer.Option(metavar="NAME", help="Count only this batch.")] = None,
    tenant: TenantOption = None,
    json: JsonOption = False,
    deployed: DeployedOption = None,
    store: StoreOption = None,
    address: AddressOption = None,
) -> None:
    """Total a store's model calls, tokens and cost. Deleted conversations still count."""
    groups: list[Any] = list(dict.fromkeys(by.replace(",", " ").lower().split()))
    wanted = those_given(since=since, until=until, batch=batch, tenant=tenant)
    with attached_or_stored(team, store, deployed, address) as runtime:
        rows = runtime.usage(by=groups, **wanted)
        (total,) = runtime.usage(by=(), **wanted)
    if json:
        print(as_json([row.model_dump(mode="json") for row in rows], indent=2))
        return
    rows, groups = (rows, groups) if groups else ([], [""])
    table = [[*map(str.upper, groups), "CALLS", "TOKENS IN", "CACHED", "TOKENS OUT", "COST"]]
    for row in rows:
        table.append([*(one_line(getattr(row, group)) or "-" for group in groups), *_figures(row)])
    table.append(["total", *[""] * (len(groups) - 1), *_figures(total)])
    print(*aligned(table), sep="\n")
    if estimated := total.usage.estimated_calls:
        print(f"~ marks an estimate: the server did not report the tokens of {counted(estimated, 'call')}.")
    if total.unpriced_calls:
        print(
            f"The cost leaves out {counted(total.unpriced_calls, 'call')} with no known price. "
            "For later calls, give it with Model(price=...)."
        )


def _figures(row: Spending) -> list[str]:
    used = row.usage
    return [
        f"{used.model_calls:,}",
        marked(f"{used.input_tokens:,}", used),
        f"{used.cached_tokens:,}",
        marked(f"{used.output_tokens:,}", used),
        marked(dollars(row.known_cost or used.cost), used),
    ]
