"""Shows a turn as it happens.

What is stored is printed once and stays. Text that is still streaming is drawn below that, in a region
that is redrawn, so parallel workers never interleave and withdrawn text vanishes. Off a terminal there
is no such region.
"""

import sys
from collections.abc import Iterable

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from callboard.cli.event_formatter import EventFormatter
from callboard.cli.text import one_line
from callboard.messages.events import Event


class TurnPrinter:
    def __init__(self, console: Console, *, messages: bool = True) -> None:
        """Without `messages`, what agents say to the user is left for the caller to print."""
        self.console = console
        self.formatter = EventFormatter()
        self.seq = 0
        """That of the newest stored event shown."""
        self._messages = messages
        self._drafts: dict[str | None, tuple[str, str]] = {}
        self._spinner = Spinner("dots", style="dim")

    def note(self, text: str, style: str = "dim") -> None:
        self.console.print(Text(text, style))

    def show(self, events: Iterable[Event]) -> None:
        self._drafts = {}
        with Live(
            console=self.console,
            get_renderable=self._under_way,
            transient=True,
            refresh_per_second=12,
            redirect_stderr=sys.stderr.isatty(),
        ):
            for event in events:
                self._take(event)

    def _take(self, event: Event) -> None:
        if event.type == "text":
            _, so_far = self._drafts.get(event.assignment, ("", ""))
            self._drafts[event.assignment] = (event.agent, so_far + (event.delta or ""))
            return
        if event.type not in ("queued", "scheduled"):  # These are of other turns, and end no text.
            self._drafts.pop(event.assignment, None)
        self.seq = event.seq or self.seq
        is_answer = event.type == "message" and not (event.assignment or event.is_progress)
        if (
            event.type not in ("input", "queued")
            and (self._messages or not is_answer)
            and (line := self.formatter.of(event))
        ):
            self.console.print(line, soft_wrap=not self.console.is_terminal)  # There, break between words.

    def _under_way(self) -> RenderableType:
        width, height = self.console.size
        rows: list[Text] = []
        for assignment, (agent, text) in self._drafts.copy().items():  # Called on the drawing thread.
            if assignment:
                name = Text.assemble(
                    self.formatter.indent(assignment), self.formatter.name(agent, assignment), " "
                )
                newest = one_line(text[-width:])[-max(width - name.cell_len - 1, 1) :]
                rows.append(Text.assemble(name, (newest, "dim")))
            elif self._messages:
                rows += self.formatter.message(agent, text[-width * height :]).wrap(self.console, width)
        # What scrolls off the screen could not be erased again.
        return Group(*rows[-max(height - 2, 1) :], self._spinner)
