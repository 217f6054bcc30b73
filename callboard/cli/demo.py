"""`callboard demo`."""

import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

from callboard.cli.event_formatter import user_message
from callboard.cli.options import AddressOption, PortOption, WrongUsage
from callboard.cli.serve import need_server_extra, open_console
from callboard.cli.text import console, one_line
from callboard.cli.text_input import load_env
from callboard.cli.turns.turn_printer import TurnPrinter
from callboard.demo.desk import BACKGROUND_QUESTIONS, FURTHER_QUESTIONS, QUESTIONS, Demo, open_demo
from callboard.runtime.blocking import BlockingConversation, BlockingRuntime
from callboard.runtime.runtime import Runtime


def demo(
    scripted: Annotated[bool, typer.Option("--scripted", help="Use scripted replies, and no model.")] = False,
    local: Annotated[
        bool, typer.Option("--local", help="Use the local model even if the environment names an endpoint.")
    ] = False,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="The model to ask for at the environment's endpoint.")
    ] = None,
    background: Annotated[
        bool, typer.Option("--background", help="Show background work, a follow-up and a takeover by staff.")
    ] = False,
    chat: Annotated[bool, typer.Option(help="In a terminal, go on as a chat.")] = True,
    web: Annotated[bool, typer.Option("--web", help="Open the desk in the web console instead.")] = False,
    port: PortOption = 0,
    address: AddressOption = None,
) -> None:
    """Watch a support desk hand off, call a tool and assign work.

    Uses OPENAI_BASE_URL or OPENAI_API_KEY if one is set, and otherwise a small model on this machine.
    """
    if scripted + local + (model is not None) > 1:
        raise WrongUsage("Give only one of --scripted, --local and --model.")
    if web:
        need_server_extra()
    load_env(Path.cwd())
    with (
        open_demo(scripted=scripted, local=local, model=model, background=background) as demo,
        tempfile.TemporaryDirectory(prefix="callboard-demo-") as folder,
    ):
        store = Path(folder, "demo.db")
        if web:
            print(one_line(demo.note))
            suggestions = BACKGROUND_QUESTIONS if background else QUESTIONS + FURTHER_QUESTIONS
            open_console(Runtime(demo.team, address=address, store=store), port, suggestions)
        else:
            _play(demo, store, address, chat=chat, background=background)


def _play(demo: Demo, store: Path, address: str | None, *, chat: bool, background: bool) -> None:
    from callboard.cli.turns.chat_loop import KEYS  # prompt_toolkit is slow to import.
    from callboard.cli.turns.line_reader import is_interactive
    from callboard.cli.turns.terminal_chat import TerminalChat

    screen = console()
    hosting = "all in this process" if address == "inline" else "each a Ray actor"
    members = f"{len(demo.team.agents)} agents, {hosting}: {', '.join(demo.team.agents)}"
    screen.print(f"A support desk of {members}.\n{one_line(demo.note)}", style="dim")
    with BlockingRuntime(demo.team, address=address, store=store) as runtime:
        opened = runtime.conversation()
        printer = TurnPrinter(screen, opened, steps=True)
        if background:
            _play_background(opened, printer)
        else:
            for question in QUESTIONS:
                _ask(opened, printer, question)
        if chat and is_interactive():
            printer.note("\nYour turn. Try " + " or ".join(f'"{one}"' for one in FURTHER_QUESTIONS))
            printer.note(KEYS)
            TerminalChat(opened, printer).run()


def _ask(chat: BlockingConversation, printer: TurnPrinter, question: str) -> None:
    printer.console.print()
    printer.console.print(user_message(question))
    turn = chat.post(question)
    printer.show(chat.events(printer.seq))
    chat.wait(turn)  # Raises if it has failed.


def _play_background(chat: BlockingConversation, printer: TurnPrinter) -> None:
    """The demo stands in for staff too."""
    audit, refund, invoice, follow_up, person = BACKGROUND_QUESTIONS
    for question in (audit, refund, invoice):
        _ask(chat, printer, question)
    for approval in chat.summary().approvals:
        printer.note("\nStaff approve the refund.")
        chat.decide(approval.id, approve=True)
        printer.show(chat.events(printer.seq))
    _ask(chat, printer, follow_up)
    for event in list(chat.events()):
        if event.type == "scheduled" and (event.due_at or 0) < time.time() + 60:  # A model may ask for days.
            chat.wait(event.turn)
            printer.show(chat.events(printer.seq))
    _ask(chat, printer, person)
    for pending in chat.summary().pending:
        printer.note("\nStaff answer, and hand back.")
        chat.resolve(
            pending.id, "I have read your case, and the refund stands.", handoff="billing", wait=False
        )
        printer.show(chat.events(printer.seq))
