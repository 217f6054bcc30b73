"""`callboard batch`."""

import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, redirect_stdout
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from string import Formatter
from typing import Annotated, Self

import typer
from rich.progress import BarColumn, Progress, TextColumn

from callboard.cli.batches.default_name import claim, default_name
from callboard.cli.batches.result_file import result_file
from callboard.cli.batches.row_files import read_rows
from callboard.cli.options import (
    AddressOption,
    DeployedOption,
    LocalOption,
    ShardsOption,
    StoreOption,
    TenantOption,
    WrongUsage,
    check_deployed,
    those_given,
)
from callboard.cli.teams import opened_team
from callboard.cli.text import console, counted, dollars, marked, usage_text
from callboard.cli.turns.replies import WAITING
from callboard.messages.errors import CallboardError, Conflict, InvalidInput, TurnFailed
from callboard.messages.usage import Usage
from callboard.runtime.batches.batch import IfEdited, KeyReused, TeamEdited, check_batch
from callboard.runtime.batches.items import Item, Occurrences, Outcome, PaddedItem
from callboard.runtime.blocking import BlockingRuntime

_GO_ON = "The finished rows are kept, and the same command goes on from there."

_LINE_SECONDS = 30


def batch(
    team: Annotated[
        str, typer.Argument(metavar="TEAM", help="file.py[:name] or module[:name]. Not with --deployed.")
    ],
    file: Annotated[Path | None, typer.Argument(metavar="FILE", help="CSV or JSON Lines.")] = None,
    *,
    out: Annotated[Path, typer.Option(metavar="FILE", help="Gets a line of JSON for each row.")],
    column: Annotated[str | None, typer.Option(metavar="NAME", help="The column with the message.")] = None,
    template: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The message, with columns as {name}.")
    ] = None,
    key: Annotated[str | None, typer.Option(metavar="NAME", help="The column that names a row.")] = None,
    name: Annotated[
        str | None,
        typer.Option(
            "--name", metavar="NAME", help="A new name runs all rows again. By default, the files'."
        ),
    ] = None,
    concurrency: Annotated[int, typer.Option(metavar="N", help="How many rows run at once.")] = 50,
    max_cost: Annotated[
        float | None, typer.Option(metavar="DOLLARS", help="Stop when all runs together have cost this.")
    ] = None,
    if_edited: Annotated[
        IfEdited, typer.Option(help="What becomes of answers from before the team was edited.")
    ] = "refuse",
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Do not show progress.")] = False,
    tenant: TenantOption = None,
    deployed: DeployedOption = None,
    store: StoreOption = None,
    address: AddressOption = None,
    shards: ShardsOption = 1,
    local: LocalOption = False,
) -> None:
    """Send a team each row of a file, as a conversation of its own. Run it again to go on."""
    check_deployed(deployed, file, store, local, shards > 1)
    if not (deployed or file):
        raise WrongUsage("Name the team and the file, or give --deployed NAME and the file.")
    if column is not None and template is not None:
        raise WrongUsage("Give --column or --template, not both.")
    rows = _Rows(file or Path(team), [("", column)] if template is None else _parts(template), key)
    if out.resolve() == rows.path.resolve():
        raise WrongUsage("--out must not be the input file.")
    is_named = name is not None
    name = default_name(rows.path, out) if name is None else name
    check_batch(None, name, concurrency, max_cost)
    total = rows.count()  # A fault in the file is found before anything is spent.
    with redirect_stdout(sys.stderr), ExitStack() as exits:
        results = exits.enter_context(result_file(out, name))
        if deployed:
            runtime = BlockingRuntime.attach(deployed, address=address)
        else:
            loaded = exits.enter_context(opened_team(team, address, local=local))
            check_batch(loaded, name, concurrency, max_cost)
            runtime = BlockingRuntime(loaded, address=address, store=store, shards=shards, take_over=False)
        exits.enter_context(runtime)
        if not is_named:
            claim(name, out, runtime, tenant)
        outcomes = runtime.map(
            rows,
            name=name,
            concurrency=concurrency,
            max_cost=max_cost,
            if_edited=if_edited,
            **those_given(tenant=tenant),
        )
        try:
            with closing(outcomes), BatchProgress(total, quiet=quiet) as progress:
                for outcome in outcomes:
                    results.write(outcome)
                    progress.add(outcome)
        except KeyboardInterrupt:
            print(_GO_ON)
            raise
        except TeamEdited:
            raise TeamEdited(
                f"Batch {name!r} has answers from before the team was edited.\n"
                "  To run those rows again, add --if-edited rerun.\n"
                "  Their tools then run again too, with a new ctx.key, and repeat what they did.\n"
                "  To keep them and run only the rest, add --if-edited keep."
            ) from None
        except CallboardError as error:
            raise CallboardError(f"{error}\n  {_GO_ON}") from None
        if gone := results.finish():
            print(f"Removed {counted(gone, 'earlier result')} from {out}, whose rows are gone or changed.")
    if progress.changed:
        raise Conflict(
            f"{counted(progress.changed, 'row')} did not run, because batch {name!r} has already run the "
            f"same key with another message. Any earlier answer stays in {out}.\n"
            "  If you have edited --template or --column, change it back to go on.\n"
            "  To run one changed row, give it a new key.\n"
            f"  To run every row again, tools included, give a new --out{' and a new --name' * is_named}."
        )
    if unfinished := progress.statuses["failed"] + progress.statuses["cancelled"]:
        raise TurnFailed(
            f"{counted(unfinished, 'row')} did not finish, and {out} says why. "
            "The same command tries the failed ones again."
        )
    if waiting := progress.statuses["waiting"]:
        print(f"Waiting for a person: {counted(waiting, 'row')}. Run this again afterwards.", file=sys.stderr)
        raise typer.Exit(WAITING)


Parts = list[tuple[str, str | None]]
"""A message: pieces of text, each followed by a column's cell. An empty name stands for no column."""


def _parts(template: str) -> Parts:
    advice = "Write a column as {name}, and a brace as {{ or }}."
    try:
        parsed = list(Formatter().parse(template))
    except ValueError as error:
        raise WrongUsage(f"--template is malformed ({error}). {advice}") from None
    if not any(column for _, column, _, _ in parsed):
        raise WrongUsage(f"--template names no column, so every row would get the same message. {advice}")
    if any(column == "" or form or conversion for _, column, form, conversion in parsed):
        raise WrongUsage(f"--template has braces that hold no plain name. {advice}")
    return [(text, column or "") for text, column, _, _ in parsed]


@dataclass(frozen=True)
class _Rows:
    path: Path
    parts: Parts
    key: str | None

    def __iter__(self) -> Iterator[Item]:
        return (item for _, item in self._numbered())

    def _numbered(self) -> Iterator[tuple[int, Item]]:
        columns = [column for _, column in self.parts if column != ""]
        for row in read_rows(self.path, [*columns, self.key] if self.key else columns):
            bare = [cell.strip() for cell in row.cells]
            yield (
                row.line,
                PaddedItem(
                    self._message(row.cells), bare[-1] if self.key else None, bare=self._message(bare)
                ),
            )

    def _message(self, row: Iterable[str]) -> str:
        cells = iter(row)
        return "".join(text + ("" if column == "" else next(cells)) for text, column in self.parts)

    def count(self) -> int:
        total = 0
        with closing(Occurrences()) as keys:
            for line, item in self._numbered():
                total += 1
                if item.key is not None and (not item.key or keys.add(str(item.key))):
                    fault = f"repeats the key {item.key!r:.80}" if item.key else "has no key"
                    raise InvalidInput(
                        f"Line {line} of {self.path} {fault}. Give each row its own, or leave out --key."
                    )
        if not total:
            raise InvalidInput(f"{self.path} has a header and no rows.")
        return total


class BatchProgress:
    def __init__(self, total: int, *, quiet: bool) -> None:
        self.statuses: Counter[str] = Counter()
        self.changed = 0
        """How many rows have a key that was run with another message."""
        self._total = total
        self._usage = Usage()
        self._new = 0
        self._began = self._printed = time.monotonic()
        self._console = console(stderr=True)
        self._console.quiet = quiet
        columns = (BarColumn(bar_width=None), TextColumn("{task.description}", markup=False))
        self._bar = Progress(
            *columns, console=self._console, transient=True, disable=not self._console.is_terminal
        )
        self._task = self._bar.add_task(self._figures(), total=total)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()
        ended = self.statuses.total()
        counts = ", ".join(f"{n:,} {status}" for status, n in self.statuses.most_common())
        earlier = f" {ended - self._new:,} had finished in an earlier run." if ended > self._new else ""
        self._console.print(f"{ended:,} of {counted(self._total, 'row')}: {counts or 'none ended'}.{earlier}")
        self._console.print(f"These took {usage_text(self._usage)}.")

    def add(self, outcome: Outcome) -> None:
        self.statuses[outcome.reply.status if outcome.reply else "failed"] += 1
        self.changed += isinstance(outcome.error, KeyReused)
        self._usage += outcome.usage
        is_done = outcome.reply and outcome.reply.status == "done"
        self._new += not (is_done and outcome.is_from_earlier_run)
        if not self._new:  # Rows from the store say nothing about the time that the rest will take.
            self._began = time.monotonic()
        if self._console.is_terminal:
            self._bar.update(self._task, advance=1, description=self._figures())
        elif time.monotonic() - self._printed >= _LINE_SECONDS:
            self._printed = time.monotonic()
            self._console.print(self._figures())

    def _figures(self) -> str:
        ended, rate = self.statuses.total(), self._new / max(time.monotonic() - self._began, 1e-3)
        figures = [
            f"{ended:,}/{self._total:,}",
            f"{rate:,.1f}/s",
            f"{self.statuses['failed']:,} failed",
            marked(counted(self._usage.total_tokens, "token"), self._usage),
            marked(dollars(self._usage.cost), self._usage) if self._usage.cost else "",
            f"{timedelta(seconds=round((self._total - ended) / rate))} left" if rate else "",
        ]
        return "  ".join(filter(None, figures))
