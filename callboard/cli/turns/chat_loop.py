"""A person's side of one conversation: their messages, their decisions, and Ctrl-C.

This loop reads a line only between turns, as suits a pipe. `TerminalChat` keeps a prompt open all the time.
"""

import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import suppress

from rich.text import Text

from callboard.cli.event_formatter import user_message
from callboard.cli.text import arguments_in, as_json, call_text, counted, one_line, pending_text, plain
from callboard.cli.text_input import parse_json, parse_object
from callboard.cli.turns.line_reader import LineReader
from callboard.cli.turns.turn_printer import TurnPrinter
from callboard.messages.errors import Busy, CallboardError, Conflict, InvalidInput, NotFound
from callboard.messages.events import Event, Summary
from callboard.messages.values import new_id
from callboard.messages.waits import Approval, Pending
from callboard.requests import Export
from callboard.runtime.blocking import BlockingConversation

_HISTORY_SHOWN = 10
_WORKERS_NAMED = 20
_RETRY = "/retry"
_STAFF = "/staff"
TELL = "/tell"
COMMANDS = (TELL, _RETRY, _STAFF)
KEYS = "Ctrl-C cancels a turn, and Ctrl-D leaves."


class ChatLoop:
    def __init__(
        self, chat: BlockingConversation, printer: TurnPrinter, *, asks_at_once: bool = False
    ) -> None:
        """With `asks_at_once`, an approval is put to the person while its turn still runs.

        A workflow that races an approval against a timer keeps its turn running until the timer ends.
        """
        self._asks_at_once = asks_at_once
        self._chat = chat
        self._printer = printer
        self._reader = LineReader(printer.console)
        self._newest = 0
        """The `seq` of the newest stored event, shown or not."""

    def show_history(self) -> None:
        """Show where an existing conversation stands, and follow a turn that it has under way."""
        if not self.summary():
            return
        past = self._chat.ask(Export())
        self._printer.recall(past.events)
        entries = past.transcript
        self._reader = LineReader(
            self._printer.console, (plain(entry.text) for entry in entries if entry.role == "user")
        )
        if len(entries) > _HISTORY_SHOWN:
            self._printer.note(f"({counted(len(entries) - _HISTORY_SHOWN, 'earlier message')})")
        for entry in entries[-_HISTORY_SHOWN:]:
            is_users, text = entry.role == "user", entry.text
            self._printer.console.print(
                user_message(text) if is_users else self._printer.formatter.message(entry.author, text)
            )
        if past.summary.error:
            self._show_failure(past.summary.error.message)
        self._pick_up()

    def _pick_up(self) -> None:
        if not (self._asks_at_once and self._blocking()):
            self._follow()

    def run(self) -> None:
        """Until the person leaves or the conversation closes."""
        threading.Thread(target=self._watch, daemon=True).start()
        with suppress(EOFError):
            while self._ask_approvals():
                try:
                    message = self._next_message()
                except KeyboardInterrupt:
                    self._printer.note(KEYS)
                    continue
                if message is None:
                    self._follow()
                elif message.split()[:1] == [TELL]:
                    self._tell(message.strip().removeprefix(TELL).strip())
                elif message.strip() == _STAFF:
                    self._answer_as_staff()
                elif message.strip():
                    self._take_turn(message)

    def _next_message(self) -> str | None:
        """None if there is news to show first."""
        return self._reader.message(lambda: self._newest > self._printer.seq)

    def _watch(self) -> None:
        """Notices what happens while the person types. It ends with the runtime."""
        with suppress(CallboardError, CancelledError):
            for event in self._chat.events(self._printer.seq, follow=True):
                self._newest = event.seq or self._newest

    def _take_turn(self, message: str) -> None:
        turn = new_id("turn")
        try:
            if message.strip() == _RETRY:
                self._chat.retry(id=turn, wait=False)
            else:
                self._chat.post(message, id=turn)
        except KeyboardInterrupt:
            self._cancel(turn)
        except (InvalidInput, Busy, Conflict, NotFound) as error:
            self._printer.note(f"Error: {plain(str(error))}", "red")
        else:
            self._follow(turn)

    def _tell(self, words: str) -> None:
        try:
            worker, text = self._printer.tree.addressee(words)
            if not text:
                raise InvalidInput(f"Type {TELL}, a worker's name, and your message.")
            self._chat.tell(worker, text)
        except (InvalidInput, Busy, Conflict, NotFound) as error:
            at_work = ", ".join(self._printer.tree.at_work()[:_WORKERS_NAMED]) or "nobody"
            self._printer.note(f"Error: {plain(str(error))} At work: {at_work}.", "red")
        else:
            self._follow()

    def summary(self) -> Summary | None:
        """None until the first message."""
        with suppress(NotFound):
            return self._chat.summary()
        return None

    def _follow(self, turn: str | None = None) -> None:
        """Show all that happens until no turn runs. Ctrl-C cancels `turn`, or else the current one."""
        try:
            self._printer.show(self._with_remarks(self._chat.events(self._printer.seq)))
        except KeyboardInterrupt:
            self._cancel(turn)

    def _with_remarks(self, events: Iterable[Event]) -> Iterator[Event]:
        for event in events:
            yield event
            self._remark(event)
            if self._asks_at_once and event.type in ("approval", "decision") and self._blocking():
                return

    def _remark(self, event: Event) -> None:
        if event.type == "failed":
            self._show_failure(event.text or "")
        elif event.reply and event.reply.status == "cancelled":
            what = "turn" if event.reply.started_by == "user" else "work"
            self._printer.note(f"The {what} is cancelled.", "yellow")
        elif event.type == "pending" or (
            event.type == "approval" and event.approval and event.approval.background
        ):
            self._printer.note(f"  To answer as staff, type {_STAFF}")
        elif event.type == "queued" and event.entry and event.entry.role == "user":
            hint = f" To reach a worker now, type {TELL}" if self._printer.tree.at_work() else ""
            self._printer.note(f"  That waits until this turn ends.{hint}")

    def _blocking(self) -> list[Approval]:
        """The approvals that hold up the turn."""
        summary = self.summary()
        return [one for one in summary.approvals if not one.background] if summary else []

    def _show_failure(self, message: str) -> None:
        self._printer.note(f"Error: {plain(message)}", "red")
        self._printer.note(f"To go on from where the turn failed, type {_RETRY}")

    def _cancel(self, turn: str | None) -> None:
        with suppress(NotFound):  # Ctrl-C came before the message was stored.
            self._chat.cancel(turn)
        if self.summary():  # The events say which tools may have run all the same.
            self._follow()

    def _ask_approvals(self) -> bool:
        """Ask for every approval that the conversation waits for. Says whether it takes another message."""
        while approvals := self._blocking():
            try:
                ask_decision(self._chat, self._printer, self._reader, approvals[0])
            except KeyboardInterrupt:
                self._cancel(None)
                continue
            except (Conflict, InvalidInput) as error:
                self._printer.note(plain(str(error)), "red")
                if self._asks_at_once and self._blocking():
                    continue
            self._follow()
        if (summary := self.summary()) and summary.status == "closed":
            self._follow()
            self._printer.note("The conversation is closed.")
            return False
        return True

    def _answer_as_staff(self) -> None:
        if not ((summary := self.summary()) and (summary.approvals or summary.pending)):
            self._printer.note("Nothing waits for staff.")
            return
        try:
            for approval in summary.approvals:
                ask_decision(self._chat, self._printer, self._reader, approval)
            for pending in summary.pending:
                ask_resolution(self._chat, self._printer, self._reader, pending)
        except KeyboardInterrupt:
            self._printer.note("The rest goes on waiting.")
        except (Conflict, InvalidInput) as error:
            self._printer.note(plain(str(error)), "red")
        self._follow()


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
