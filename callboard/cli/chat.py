"""`callboard chat`."""

from callboard.cli.hints import command_line
from callboard.cli.options import AddressOption, ConversationOption, LocalOption, StoreOption, TeamArgument
from callboard.cli.replies import unfinished_text
from callboard.cli.teams import opened_team
from callboard.cli.text import console
from callboard.cli.turn_printer import TurnPrinter
from callboard.runtime.blocking import BlockingRuntime


def chat(
    team: TeamArgument,
    conversation: ConversationOption = None,
    store: StoreOption = None,
    address: AddressOption = None,
    local: LocalOption = False,
) -> None:
    """Talk to a team, and watch its transfers and tools."""
    from callboard.cli.chat_loop import KEYS, ChatLoop  # prompt_toolkit is slow to import.

    printer = TurnPrinter(console())
    with (
        opened_team(team, address, local=local) as loaded,
        BlockingRuntime(loaded, address=address, store=store) as runtime,
    ):
        opened = runtime.conversation(conversation)
        printer.note(f"Team {loaded.name}. {KEYS}")
        loop = ChatLoop(opened, printer, asks_at_once=bool(runtime.chart.workflows))
        loop.show_history()
        loop.run()
        if (summary := loop.summary()) and summary.status != "closed":
            if left := unfinished_text(summary):
                printer.note(left)
            again = command_line("chat", team, "-c", opened.id, store=store, address=address, local=local)
            printer.note(f"To go on: {again}")
