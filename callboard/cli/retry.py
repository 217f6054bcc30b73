"""`callboard retry`."""

import sys
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer

from callboard.cli.options import (
    AddressOption,
    DeployedOption,
    ErrorOption,
    JsonOption,
    LocalOption,
    OptionalTeam,
    SinceOption,
    StoreOption,
    TenantOption,
    WrongUsage,
    check_deployed,
    failure_filter,
)
from callboard.cli.teams import attached_or_stored, local_time, opened_team
from callboard.cli.text import aligned, as_json, counted, one_line
from callboard.journal.base import InUse
from callboard.journal.formats import failure_of
from callboard.messages.errors import NotFound, TurnFailed
from callboard.runtime.blocking import BlockingRuntime
from callboard.runtime.retries import Retried


def retry(
    team: OptionalTeam = None,
    failed: Annotated[bool, typer.Option("--failed", help="Those whose newest turn failed.")] = False,
    error: ErrorOption = None,
    since: SinceOption = None,
    tenant: TenantOption = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would be retried.")] = False,
    json: JsonOption = False,
    deployed: DeployedOption = None,
    store: StoreOption = None,
    address: AddressOption = None,
    local: LocalOption = False,
) -> None:
    """Go on from the failure of every conversation that matches, and wait for the new turns."""
    check_deployed(deployed, team, store, local)
    if not (failed or error):
        raise WrongUsage("Give --failed. To retry one conversation: callboard run TEAM -c ID --retry")
    wanted = failure_filter(since, error, tenant)
    with attached_or_stored(team, store, deployed, address) as runtime:
        found = runtime.retry_failed(**wanted, dry_run=dry_run or not deployed)
        ends = [(one, _end_of(runtime, one)) for one in found]
    # To start a team is to resume its work, so that is done only if there is something to retry.
    if not (dry_run or deployed) and any(not one.refusal for one in found):
        ends = _run_and_retry(team, store, address, local, wanted)
    _print(ends, json=json)
    if not dry_run and any(end.startswith("failed") for _, end in ends):
        raise typer.Exit(1)


def _run_and_retry(
    team: str | None, store: str | None, address: str | None, local: bool, wanted: dict[str, Any]
) -> list[tuple[Retried, str]]:
    if not team:
        raise WrongUsage("Retrying takes the team. Name it: callboard retry TEAM --failed")
    try:
        with (
            redirect_stdout(sys.stderr),  # What a tool prints is not the result.
            opened_team(team, address, local=local) as loaded,
            BlockingRuntime(loaded, address=address, store=store, take_over=False) as runtime,
        ):
            return [(one, _end_of(runtime, one)) for one in runtime.retry_failed(**wanted)]
    except InUse:
        raise InUse(
            "Nothing was retried, because the team is running elsewhere. A server can retry in its console "
            "and its API, and a deployment takes --deployed NAME."
        ) from None


def _end_of(runtime: BlockingRuntime, one: Retried) -> str:
    if not one.turn:
        return f"not retried: {one.refusal}" if one.refusal else "would be retried"
    try:
        return runtime.conversation(one.conversation.id).wait(one.turn).status
    except TurnFailed as failure:
        return f"failed again: {failure}"
    except NotFound:
        return "deleted"


def _print(ends: list[tuple[Retried, str]], *, json: bool) -> None:
    if json:
        print(as_json([one.model_dump(mode="json") | {"outcome": end} for one, end in ends], indent=2))
        return
    rows = [
        (one_line(summary.id), local_time(summary.updated_at), failure_of(summary) or "", one_line(end, 200))
        for summary, end in ((one.conversation, end) for one, end in ends)
    ]
    if rows:
        print(*aligned([("CONVERSATION", "UPDATED", "ERROR", "OUTCOME"), *rows]), sep="\n")
    retried = sum(bool(one.turn) for one, _ in ends)
    print(f"Retried {retried:,} of {counted(len(ends), 'failed conversation')}.")
