"""How a command that takes one turn ends: the answer on standard output, and an exit status."""

import shlex
import sys
from collections.abc import Callable, Iterator

import typer

from callboard.cli.text import arguments_in, as_json, call_text, counted, one_line, pending_text, plain
from callboard.messages.errors import TurnFailed
from callboard.messages.events import Event, Reply, Summary
from callboard.runtime.blocking import BlockingConversation

WAITING = 3
"""The exit status of a turn that waits for an answer from outside. 2 is a wrong command line."""


def retry_events(chat: BlockingConversation, turn: str, after: int = 0) -> Iterator[Event]:
    """Retries the newest turn under the id `turn`, once iteration begins."""
    chat.retry(id=turn, wait=False)
    yield from (event for event in chat.events(after) if event.turn == turn)


def print_reply(reply: Reply, conversation: str, *, json: bool) -> None:
    if json:
        print(as_json({"conversation": conversation, **reply.model_dump(mode="json")}, indent=2))
    elif reply.text:
        print(plain(reply.text))


def exit_unless_done(reply: Reply, command: Callable[..., str]) -> None:
    """`command` takes a command's name and options, and gives the whole line for this team."""
    if reply.status == "cancelled":
        raise TurnFailed("The turn was cancelled.")
    for approval in reply.approvals:
        call = call_text(approval.tool, arguments_in(approval))
        print(f"{one_line(approval.agent)} waits for approval of {call}", file=sys.stderr)
        if approval.reason:
            print(f"  {one_line(approval.reason)}", file=sys.stderr)
        print(f"  To approve: {command('approvals', '--approve', approval.id)}", file=sys.stderr)
    for pending in reply.pending:
        print(f"{one_line(pending.agent)} {pending_text(pending)}", file=sys.stderr)
        answer = ("--result", "JSON") if pending.result_schema else ("--text", "TEXT")
        print(f"  To answer: {command('pending', '--resolve', pending.id, *answer)}", file=sys.stderr)
    if reply.status == "waiting":
        raise typer.Exit(WAITING)


def unfinished_text(summary: Summary) -> str | None:
    """For a command that is about to end, and with it the runtime."""
    turns = int(summary.status == "running")
    counts = ((turns, "turn"), (summary.background, "background task"), (summary.timers, "timer"))
    if left := [counted(count, what) for count, what in counts if count]:
        return f"Left in the store, to go on when the team next runs: {' and '.join(left)}."
    return None


def command_line(
    *words: str, store: str | None = None, address: str | None = None, local: bool = False
) -> str:
    parts = ["callboard", *words]
    if store:
        parts += ["--store", "URL" if "://" in store else store]  # A URL may hold a password.
    if address:
        parts += ["--address", address]
    return plain(shlex.join([*parts, "--local"] if local else parts))
