"""How a command that takes one turn ends: the answer on standard output, and an exit status."""

import sys
from collections.abc import Callable, Iterator

import typer

from callboard.cli.text import as_json, call_text, one_line, plain
from callboard.messages.errors import TurnFailed
from callboard.messages.events import Event, Reply
from callboard.runtime.blocking import BlockingConversation

WAITING = 3
"""The exit status of a turn that waits for an approval. 2 is a wrong command line."""


def retry_events(chat: BlockingConversation, turn: str, after: int = 0) -> Iterator[Event]:
    """Retries the newest turn under the id `turn`, once iteration begins."""
    chat.retry(id=turn, wait=False)
    yield from (event for event in chat.events(after) if event.turn == turn)


def print_reply(reply: Reply, conversation: str, *, json: bool) -> None:
    if json:
        print(as_json({"conversation": conversation, **reply.model_dump(mode="json")}, indent=2))
    elif reply.text:
        print(plain(reply.text))


def exit_unless_done(reply: Reply, approve_command: Callable[[str], str]) -> None:
    if reply.status == "cancelled":
        raise TurnFailed("The turn was cancelled.")
    if reply.status == "waiting":
        for approval in reply.approvals:
            call = call_text(approval.tool, approval.arguments)
            print(f"{one_line(approval.agent)} waits for approval of {call}", file=sys.stderr)
            if approval.reason:
                print(f"  {one_line(approval.reason)}", file=sys.stderr)
            print(f"  To approve: {approve_command(approval.id)}", file=sys.stderr)
        raise typer.Exit(WAITING)
