"""The chat in a terminal, where the prompt stays open below the work under way.

One thread follows the conversation. All drawing and printing is on the main thread, which takes the events
from a queue.
"""

import asyncio
import io
import sys
from collections.abc import Iterable
from concurrent.futures import CancelledError
from contextlib import suppress
from queue import SimpleQueue

from prompt_toolkit import ANSI, PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.patch_stdout import patch_stdout
from prompt_toolkit.shortcuts import CompleteStyle
from rich.console import Console
from rich.text import Text

from callboard.cli.event_formatter import user_message
from callboard.cli.turns.chat_loop import COMMANDS, TELL, ChatLoop
from callboard.cli.turns.turn_printer import TurnPrinter
from callboard.cli.turns.worker_tree import WorkerTree
from callboard.messages.errors import CallboardError, NotFound
from callboard.messages.events import Event
from callboard.requests import ListEvents
from callboard.runtime.blocking import BlockingConversation

_FRAME_SECONDS = 0.08
_EVENTS_A_FRAME = 500
"""So that a flood cannot keep the keys waiting."""


class TerminalChat(ChatLoop):
    def __init__(self, chat: BlockingConversation, printer: TurnPrinter) -> None:
        super().__init__(chat, printer, asks_at_once=True)
        printer.console.file = sys.stdout  # Not the stand-in that moves a tool's prints above the prompt.
        self._events = SimpleQueue[Event | CallboardError]()
        self._has_question = self._is_closed = False
        self._region = ""

    def _watch(self) -> None:
        try:
            with suppress(CancelledError):
                for event in self._chat.events(self._printer.seq, follow=True):
                    self._events.put(event)
                raise NotFound(f"Conversation {self._chat.id!r} was deleted.")
        except CallboardError as error:
            self._events.put(error)

    def _follow(self, turn: str | None = None) -> None:
        """Only up to now. The rest is shown while the prompt is open."""
        try:
            stored = self._chat.ask(ListEvents(after=self._printer.seq))
            while stored and self._printer.seq < (stored[-1].seq or 0):
                self._take_next()
        except KeyboardInterrupt:
            self._cancel(turn)

    def _pick_up(self) -> None:
        """The prompt shows a turn that is under way."""

    def _take_next(self) -> None:
        if isinstance(event := self._events.get(), CallboardError):
            raise event
        self._printer.take(event)
        self._remark(event)
        self._has_question |= bool(
            event.type == "approval" and event.approval and not event.approval.background
        )
        self._is_closed |= event.type == "closed"

    def _next_message(self) -> str | None:
        session = PromptSession[str | None](
            lambda: ANSI(self._region),
            history=self._reader.history,
            completer=_Commands(self._printer.tree),
            complete_style=CompleteStyle.READLINE_LIKE,
            erase_when_done=True,
        )

        def start_drawing() -> None:
            session.app.create_background_task(self._keep_drawing(session))

        self._has_question = False
        self._region = self._draw()
        try:
            with patch_stdout(raw=True):
                message = session.prompt(pre_run=start_drawing)
        except KeyboardInterrupt:
            if session.default_buffer.text:
                return None
            if (summary := self.summary()) and summary.status == "running":
                self._cancel(None)
                return None
            raise
        if message and message.strip():
            self._printer.console.print(Text("\n") + user_message(message))
        return message

    async def _keep_drawing(self, session: PromptSession[str | None]) -> None:
        app, console = session.app, self._printer.console
        while not app.is_done:
            try:
                with console.capture() as printed:
                    for _ in range(min(self._events.qsize(), _EVENTS_A_FRAME)):
                        self._take_next()
            except Exception as error:
                app.exit(exception=error)
                return
            if lines := printed.get():
                # `run_in_terminal` would leave raw mode, and garble a key that is pressed just then.
                app.renderer.erase()
                print(lines, end="", file=console.file, flush=True)
            # The rest of a half-typed line must not be taken for the answer to an approval.
            if self._is_closed or (self._has_question and not session.default_buffer.text):
                app.exit(result=None)
                return
            if (region := self._draw()) != self._region or lines:
                self._region = region
                app.invalidate()
            await asyncio.sleep(_FRAME_SECONDS)

    def _draw(self) -> str:
        width, height = self._printer.console.size
        rows = self._printer.under_way(width - 1, height - 1)
        if self._has_question:
            rows.append(Text("An approval waits. Send or clear this line to see it.", "yellow"))
        drawn = io.StringIO()
        canvas = Console(file=drawn, force_terminal=True, color_system="standard", width=width)
        for row in rows:
            canvas.print(row)
        canvas.print(Text("you: ", "bold"), end="")
        return drawn.getvalue()


class _Commands(Completer):
    """Tab completes a command, and after /tell, a worker."""

    def __init__(self, tree: WorkerTree) -> None:
        self._tree = tree

    def get_completions(self, document: Document, _: CompleteEvent) -> Iterable[Completion]:
        typed, choices = document.text_before_cursor, list(COMMANDS)
        if typed.startswith(f"{TELL} "):
            typed, choices = typed.removeprefix(f"{TELL} "), self._tree.at_work()
        return [Completion(f"{one} ", -len(typed)) for one in choices if one.startswith(typed)]
