"""`callboard demo`."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from callboard.cli.environment import load_env
from callboard.cli.lines import said_by_user
from callboard.cli.options import AddressOption, PortOption, WrongUsage
from callboard.cli.serve import need_server_extra, open_console
from callboard.cli.text import console, one_line
from callboard.cli.turn_printer import TurnPrinter
from callboard.demo.desk import FURTHER_QUESTIONS, QUESTIONS, Desk, demo_desk
from callboard.runtime.blocking import BlockingRuntime
from callboard.runtime.runtime import Runtime


def demo(
    scripted: Annotated[bool, typer.Option("--scripted", help="Use scripted replies, and no model.")] = False,
    local: Annotated[
        bool, typer.Option("--local", help="Use the local model even if the environment names an endpoint.")
    ] = False,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="The model to ask for at the environment's endpoint.")
    ] = None,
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
        demo_desk(scripted=scripted, local=local, model=model) as desk,
        tempfile.TemporaryDirectory(prefix="callboard-demo-") as folder,
    ):
        store = Path(folder, "demo.db")
        if web:
            print(one_line(desk.note))
            open_console(
                Runtime(desk.team, address=address, store=store), port, QUESTIONS + FURTHER_QUESTIONS
            )
        else:
            _play(desk, store, address, chat=chat)


def _play(desk: Desk, store: Path, address: str | None, *, chat: bool) -> None:
    from callboard.cli.dialogue import KEYS, Dialogue  # prompt_toolkit is slow to import.
    from callboard.cli.keyboard import is_interactive

    printer = TurnPrinter(console())
    hosting = "all in this process" if address == "inline" else "each a Ray actor"
    printer.note(
        f"A support desk of {len(desk.team.agents)} agents, {hosting}: {', '.join(desk.team.agents)}."
    )
    printer.note(one_line(desk.note))
    with BlockingRuntime(desk.team, address=address, store=store) as runtime:
        talk = runtime.conversation()
        for question in QUESTIONS:
            printer.console.print()
            printer.console.print(said_by_user(question))
            printer.show(talk.stream(question))
        if chat and is_interactive():
            printer.note("\nYour turn. Try " + " or ".join(f'"{one}"' for one in FURTHER_QUESTIONS))
            printer.note(KEYS)
            Dialogue(talk, printer).converse()
