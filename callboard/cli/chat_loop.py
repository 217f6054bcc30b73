"""A person's side of one conversation: their messages, their decisions, and Ctrl-C."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from rich.text import Text

from callboard.cli.event_formatter import user_message
from callboard.cli.line_reader import LineReader
from callboard.cli.replies import retry_events
from callboard.cli.text import as_json, call_text, counted, one_line, plain
from callboard.cli.text_input import parse_object
from callboard.cli.turn_printer import TurnPrinter
from callboard.messages.errors import Busy, Conflict, InvalidInput, NotFound, TurnFailed
from callboard.messages.events import Event, Summary
from callboard.messages.values import new_id
from callboard.messages.waits import Approval
from callboard.runtime.blocking import BlockingConversation

_HISTORY_SHOWN = 10
_RETRY = "/retry"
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

    def show_history(self) -> None:
        """Show where an existing conversation stands, and follow a turn that it has under way."""
        if not self.summary():
            return
        past = self._chat.export()
        self._printer.seq = len(past["events"])
        entries = past["transcript"]
        self._reader = LineReader(
            self._printer.console, (plain(entry["text"]) for entry in entries if entry["role"] == "user")
        )
        if len(entries) > _HISTORY_SHOWN:
            self._printer.note(f"({counted(len(entries) - _HISTORY_SHOWN, 'earlier message')})")
        for entry in entries[-_HISTORY_SHOWN:]:
            is_users, text = entry["role"] == "user", entry["text"]
            self._printer.console.print(
                user_message(text) if is_users else self._printer.formatter.message(entry["author"], text)
            )
        if past["error"]:
            self._show_failure(past["error"]["message"])
        if not (self._asks_at_once and past["approvals"]):
            self._follow(self._chat.events(self._printer.seq))

    def run(self) -> None:
        """Until the person leaves or the conversation closes."""
        with suppress(EOFError):
            while self._ask_approvals():
                self._printer.console.print()
                try:
                    message = self._reader.message()
                except KeyboardInterrupt:
                    self._printer.note(KEYS)
                    continue
                turn = new_id("turn")
                if message.strip() == _RETRY:
                    self._follow(retry_events(self._chat, turn, self._printer.seq), turn)
                elif message.strip():
                    self._follow(self._chat.stream(message, id=turn), turn)

    def summary(self) -> Summary | None:
        """None until the first message."""
        with suppress(NotFound):
            return self._chat.summary()
        return None

    def _follow(self, events: Iterable[Event], turn: str | None = None) -> None:
        try:
            ending = self._printer.show(self._until_asked(events) if self._asks_at_once else events)
        except KeyboardInterrupt:
            self._cancel(turn)
        except TurnFailed as error:
            self._show_failure(str(error))
        except (InvalidInput, Busy, Conflict) as error:
            self._printer.note(f"Error: {plain(str(error))}", "red")
        else:
            if ending and ending.error:
                self._show_failure(ending.error.message)
            elif ending and ending.reply and ending.reply.status == "cancelled":
                self._printer.note("The turn is cancelled.", "yellow")

    def _until_asked(self, events: Iterable[Event]) -> Iterator[Event]:
        for event in events:
            yield event
            if event.type in ("approval", "decision") and self._chat.summary().approvals:
                return

    def _show_failure(self, message: str) -> None:
        self._printer.note(f"Error: {plain(message)}", "red")
        self._printer.note(f"To go on from where the turn failed, type {_RETRY}")

    def _cancel(self, turn: str | None) -> None:
        with suppress(NotFound):  # Ctrl-C came before the message was stored.
            self._chat.cancel(turn)
        if self.summary():  # The events say which tools may have run all the same.
            self._follow(self._chat.events(self._printer.seq))

    def _ask_approvals(self) -> bool:
        """Ask for every approval that the conversation waits for. Says whether it takes another message."""
        while (summary := self.summary()) and summary.approvals:
            try:
                self._decide(summary.approvals[0])
            except KeyboardInterrupt:
                self._cancel(None)
                continue
            except (Conflict, InvalidInput) as error:
                self._printer.note(plain(str(error)), "red")
                if self._asks_at_once and self._chat.summary().approvals:
                    continue
            self._follow(self._chat.events(self._printer.seq))
        if summary and summary.status == "closed":
            self._printer.note("The conversation is closed.")
            return False
        return True

    def _decide(self, approval: Approval) -> None:
        call = call_text(approval.tool, approval.arguments)  # Never shortened: this is what will run.
        self._printer.console.print(Text(f"{one_line(approval.agent)} wants to call {call}", "bold yellow"))
        if approval.reason:
            self._printer.note(one_line(approval.reason), "yellow")
        choice = ""
        while choice not in ("y", "yes", "n", "no", "e", "edit"):
            choice = self._reader.answer("Approve? [y]es, [n]o, [e]dit: ").lower()
        reason, arguments = None, None
        if choice[0] == "n":
            reason = self._reader.answer("Reason (optional): ") or None
        elif choice[0] == "e":
            edited = self._reader.answer("Arguments: ", as_json(approval.arguments))
            arguments = parse_object("The arguments", edited)
        self._chat.decide(
            approval.id, approve=choice[0] != "n", reason=reason, arguments=arguments, wait=False
        )
