"""`callboard run` and `callboard chat`."""

import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Annotated

import typer

from callboard.cli.options import (
    AddressOption,
    ConversationOption,
    JsonOption,
    LocalOption,
    StoreOption,
    TeamArgument,
    TenantOption,
    VerboseOption,
    WrongUsage,
    those_given,
)
from callboard.cli.teams import opened_team
from callboard.cli.text import console
from callboard.cli.text_input import parse_object, piped_lines
from callboard.cli.turns.replies import (
    command_line,
    exit_unless_done,
    print_reply,
    retry_events,
    unfinished_text,
)
from callboard.cli.turns.turn_printer import TurnPrinter
from callboard.messages.errors import NotFound, TurnFailed
from callboard.messages.values import new_id
from callboard.runtime import inputs
from callboard.runtime.blocking import BlockingRuntime


def run(
    team: TeamArgument,
    message: Annotated[
        str | None, typer.Argument(metavar="[MESSAGE]", help="Read from standard input if left out or '-'.")
    ] = None,
    conversation: ConversationOption = None,
    tenant: TenantOption = None,
    attach: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="An image or a file to send. Repeatable.")
    ] = None,
    data: Annotated[
        str | None, typer.Option(metavar="JSON", help="Keys for the conversation's data.")
    ] = None,
    retry: Annotated[
        bool, typer.Option("--retry", help="With -c, in place of a message: go on from a failed turn.")
    ] = False,
    json: JsonOption = False,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Do not show transfers and tools.")] = False,
    verbose: VerboseOption = False,
    store: StoreOption = None,
    address: AddressOption = None,
    local: LocalOption = False,
) -> None:
    """Send a team one message and print its answer."""
    if retry and (conversation is None or message is not None or attach or data is not None):
        raise WrongUsage("--retry needs -c ID, and takes no message, attachment or data.")
    text, turn = "" if retry else _message(message), new_id("turn")
    given = None if data is None else parse_object("--data", data)
    # Refused now, a bad message costs no start-up.
    attachments = (
        ()
        if retry
        else inputs.message(text, attachments=map(str, attach or ()), data=given).entry.attachments
    )
    is_watched = sys.stdout.isatty() and sys.stderr.isatty() and not (json or quiet)
    screen = console(stderr=True)
    screen.quiet = quiet
    with (
        redirect_stdout(sys.stderr),  # What a tool prints is not the answer.
        opened_team(team, address, local=local) as loaded,
        BlockingRuntime(loaded, address=address, store=store, take_over=False) as runtime,
    ):
        chat = runtime.conversation(conversation, **those_given(tenant=tenant))
        printer = TurnPrinter(screen, chat, messages=is_watched, steps=verbose)
        try:
            printer.show(
                retry_events(chat, turn)
                if retry
                else chat.stream(text, id=turn, attachments=attachments, data=given)
            )
            reply = chat.wait(turn)
            if left := unfinished_text(chat.summary()):
                printer.note(left)
        except TurnFailed as failure:
            again = command_line(
                "run", team, "-c", chat.id, "--retry", store=store, address=address, local=local
            )
            raise TurnFailed(f"{failure}\n  To go on from there: {again}") from None
        except KeyboardInterrupt:
            with suppress(NotFound):  # Left open, the turn would be finished unseen by the next runtime.
                chat.cancel(turn)
            raise
    if not is_watched:
        print_reply(reply, chat.id, json=json)
    exit_unless_done(
        reply,
        lambda name, *options: command_line(name, team, *options, store=store, address=address, local=local),
    )


def _message(given: str | None) -> str:
    if given is not None and given != "-":
        return given
    if given is None and sys.stdin.isatty():
        raise WrongUsage("Give a message after the team, or on standard input.")
    return "\n".join(piped_lines()).rstrip("\n")


def chat(
    team: TeamArgument,
    conversation: ConversationOption = None,
    tenant: TenantOption = None,
    verbose: VerboseOption = False,
    store: StoreOption = None,
    address: AddressOption = None,
    local: LocalOption = False,
) -> None:
    """Talk to a team, and watch its transfers, tools and workers."""
    from callboard.cli.turns.chat_loop import KEYS, ChatLoop  # prompt_toolkit is slow to import.
    from callboard.cli.turns.line_reader import is_interactive
    from callboard.cli.turns.terminal_chat import TerminalChat

    with (
        opened_team(team, address, local=local) as loaded,
        BlockingRuntime(loaded, address=address, store=store, take_over=False) as runtime,
    ):
        opened = runtime.conversation(conversation, **those_given(tenant=tenant))
        printer = TurnPrinter(console(), opened, steps=verbose)
        printer.note(f"Team {loaded.name}. {KEYS}")
        loop = (
            TerminalChat(opened, printer)
            if is_interactive()
            else ChatLoop(opened, printer, asks_at_once=bool(runtime.chart.workflows))
        )
        loop.show_history()
        loop.run()
        if (summary := loop.summary()) and summary.status != "closed":
            if left := unfinished_text(summary):
                printer.note(left)
            again = command_line("chat", team, "-c", opened.id, store=store, address=address, local=local)
            printer.note(f"To go on: {again}")
