"""`callboard replay`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from callboard.cli.options import JsonOption, LocalOption, StoreOption, TeamArgument, WrongUsage
from callboard.cli.teams import load_team, opened_team
from callboard.cli.text import as_json, plain

CHANGED = 4
"""The exit status if a conversation has changed. 1 means that the replay, or that of one, failed."""


def replay(
    team: TeamArgument,
    saved: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[SAVED]...", help="Files or folders from --save, in place of a store."),
    ] = None,
    conversation: Annotated[
        list[str] | None,
        typer.Option("--conversation", "-c", metavar="ID", help="Only this one. Repeatable."),
    ] = None,
    limit: Annotated[
        int, typer.Option(min=1, max=1_000_000, metavar="N", help="How many of the newest.")
    ] = 100,
    concurrency: Annotated[int, typer.Option(min=1, max=1_000, metavar="N", help="How many at once.")] = 10,
    save: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Play nothing, and write each to a file there.")
    ] = None,
    json: JsonOption = False,
    store: StoreOption = None,
    local: LocalOption = False,
) -> None:
    """Play stored conversations to an edited team, and report what changed. No tool runs."""
    from callboard import testing

    if saved and (conversation or store or save):
        raise WrongUsage("Saved files take the place of a store. Leave out --store, -c and --save.")
    if save:
        wanted = conversation or None
        for path in testing.save_conversations(
            load_team(team), save, store=store, conversations=wanted, limit=limit
        ):
            print(plain(str(path)))
        return
    with redirect_stdout(sys.stderr), opened_team(team, "inline", local=local) as loaded:
        report = testing.replay(
            loaded,
            *saved or (),
            store=store,
            conversations=conversation or None,
            limit=limit,
            concurrency=concurrency,
        )
    print(as_json(report.model_dump(mode="json"), indent=2) if json else plain(str(report)))
    if any(one.error is not None for one in report.conversations):
        raise typer.Exit(1)
    raise typer.Exit(CHANGED if report.changed else 0)
