"""The `callboard` command. Commands raise `CallboardError`; only this module turns one into an exit status.

Importing a command must not import Ray, openai or an extra, so that `--help` is quick and always works.
"""

import io
import logging
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from callboard.cli.batches.batch import batch
from callboard.cli.check import check
from callboard.cli.cluster import deploy, down, promote, rollback, scale, status
from callboard.cli.demo import demo
from callboard.cli.inbox import approvals, pending
from callboard.cli.options import StrictCommand, WrongUsage
from callboard.cli.quota import quota
from callboard.cli.records.files import files
from callboard.cli.records.purge import purge
from callboard.cli.records.replay import replay
from callboard.cli.records.show import show
from callboard.cli.records.usage import usage
from callboard.cli.retry import retry
from callboard.cli.serve import serve
from callboard.cli.tell import tell
from callboard.cli.text import plain
from callboard.cli.top import top
from callboard.cli.turns.run import chat, run
from callboard.messages.errors import CallboardError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    # A traceback's local variables could hold keys.
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    *(demo, chat, run, batch, serve, check, show, files, usage, quota, replay, approvals, pending, tell),
    *(retry, purge, deploy, promote, rollback, status, top, scale, down),
):
    app.command(cls=StrictCommand)(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"callboard {version('callboard')}")
        raise typer.Exit


@app.callback()
def _callboard(
    _version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Run teams of language-model agents on Ray."""


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return plain(super().format(record))  # A tool's exception may quote what a model wrote.


def main() -> None:
    if logging.lastResort:
        logging.lastResort.setFormatter(_PlainFormatter())
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # A terminal that lacks a character still works.
    try:
        app(prog_name="callboard")
    except CallboardError as error:
        print(f"Error: {plain(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, WrongUsage) else 1)
