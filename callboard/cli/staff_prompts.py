"""In a chat, the person at the keyboard also stands in for staff."""

from rich.text import Text

from callboard.cli.line_reader import LineReader
from callboard.cli.text import arguments_in, as_json, call_text, one_line, pending_text
from callboard.cli.text_input import parse_json, parse_object
from callboard.cli.turn_printer import TurnPrinter
from callboard.messages.waits import Approval, Pending
from callboard.runtime.blocking import BlockingConversation


def ask_decision(
    chat: BlockingConversation, printer: TurnPrinter, reader: LineReader, approval: Approval
) -> None:
    call = call_text(approval.tool, arguments_in(approval))  # Never shortened: this is what will run.
    printer.console.print(Text(f"{one_line(approval.agent)} wants to call {call}", "bold yellow"))
    if approval.reason:
        printer.note(one_line(approval.reason), "yellow")
    choice = ""
    while choice not in ("y", "yes", "n", "no", "e", "edit"):
        choice = reader.answer("Approve? [y]es, [n]o, [e]dit: ").lower()
    reason, arguments = None, None
    if choice[0] == "n":
        reason = reader.answer("Reason (optional): ") or None
    elif choice[0] == "e":
        arguments = parse_object(
            "The arguments", reader.answer("Arguments: ", as_json(arguments_in(approval)))
        )
    chat.decide(approval.id, approve=choice[0] != "n", reason=reason, arguments=arguments, wait=False)


def ask_resolution(
    chat: BlockingConversation, printer: TurnPrinter, reader: LineReader, pending: Pending
) -> None:
    """An empty answer leaves the call pending."""
    printer.console.print(Text(f"{one_line(pending.agent)} {pending_text(pending)}", "bold yellow"))
    answer = reader.answer(
        "Answer: " if not pending.tool else "Result, as JSON: " if pending.result_schema else "Result: "
    )
    handoff = None
    if pending.handoffs and not pending.tool:
        handoff = (
            reader.answer(f"Hand back to ({one_line(', '.join(pending.handoffs))}, or nobody): ") or None
        )
    if answer or handoff:
        result = parse_json("The result", answer) if pending.result_schema else answer
        chat.resolve(pending.id, result, handoff=handoff, wait=False)
