"""Shows a turn as it happens.

What is stored is printed once and stays, except for the steps of workers. Text that is still streaming, and
a line for each worker, are drawn below that, in a region that is redrawn. So parallel workers never
interleave and withdrawn text vanishes. Off a terminal there is no such region.
"""

import sys
from collections import Counter
from collections.abc import Iterable

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from callboard.cli.event_formatter import EventFormatter
from callboard.cli.text import counted, one_line
from callboard.cli.turns.worker_tree import WorkerTree, cost_text
from callboard.messages.events import Event
from callboard.runtime.blocking import BlockingConversation

_STEPS = ("message", "tool_call", "tool_result", "compaction")
_BESIDE_TEXT = ("queued", "scheduled", "correction", "compaction")
"""These may come while a text is being streamed, and do not end it."""
_CALLS_BETWEEN_SIGNS = 25
"""Off a terminal, one of so many calls of a worker is printed, to show that it is alive."""
_TAIL = 60


class TurnPrinter:
    def __init__(
        self, console: Console, chat: BlockingConversation, *, messages: bool = True, steps: bool = False
    ) -> None:
        """Without `messages`, what agents say to the user is left for the caller to print.

        With `steps`, all that workers do is printed too.
        """
        self.console = console
        self.formatter = EventFormatter()
        self.tree = WorkerTree(self.formatter, chat.assignments)
        self.seq = 0
        """That of the newest stored event shown."""
        self._messages, self._steps = messages, steps
        self._turn: str | None = None
        self._is_running = False
        self._drafts: dict[str | None, tuple[str, str]] = {}
        self._thoughts: dict[str | None, str] = {}
        self._activity: Text | None = None
        """The reasoning or the tool's progress of the agent in control."""
        self._calls: Counter[str | None] = Counter()
        self._spinner = Spinner("dots", style="dim")

    def note(self, text: str, style: str = "dim") -> None:
        self.console.print(Text(text, style))

    def recall(self, events: Iterable[Event]) -> None:
        """Learn who is at work from past events, and print nothing."""
        for event in events:
            self._note_stored(event)

    def show(self, events: Iterable[Event]) -> None:
        self._drafts = {}
        with Live(
            console=self.console,
            get_renderable=lambda: Group(*self.under_way(*self.console.size)),
            transient=True,
            refresh_per_second=12,
            redirect_stderr=sys.stderr.isatty(),
        ):
            for event in events:
                self.take(event)

    def take(self, event: Event) -> None:
        if event.seq is None:
            self._note_live(event)
            line = self.formatter.of(event) if self._steps and event.type == "progress" else None
        else:
            line = self._lasting(event, self._note_stored(event))
        if line:
            self.console.print(line, soft_wrap=not self.console.is_terminal)  # There, break between words.

    def _note_live(self, event: Event) -> None:
        speaker, action = event.assignment, self.formatter.action(event)
        if event.type == "text":
            _, so_far = self._drafts.get(speaker, ("", ""))
            self._drafts[speaker] = (event.agent, text := so_far + (event.delta or ""))
            action = Text(f"says: {one_line(text[-_TAIL:])}", "dim") if speaker else None
        elif event.type == "reasoning":
            thought = self._thoughts[speaker] = (self._thoughts.get(speaker, "") + (event.delta or ""))[
                -_TAIL:
            ]
            action = Text(f"thinks: {one_line(thought)}", "dim italic")
        elif event.type == "text_reset":
            self._drafts.pop(speaker, None)
            action = Text() if not speaker else Text("starts its answer again", "dim")
        if speaker:
            self.tree.take(event, action)
        else:
            self._activity = action and Text.assemble("  ", self.formatter.name(event.agent), " ", action)

    def _note_stored(self, event: Event) -> Text | None:
        self.seq = event.seq or self.seq
        if event.type not in _BESIDE_TEXT:
            self._drafts.pop(event.assignment, None)
            self._thoughts.pop(event.assignment, None)
            self._activity = self._activity if event.assignment else None
        if event.type in ("input", "note", "retry", "takeover") and not event.assignment:
            self._turn = event.turn
        if event.turn == self._turn and event.type not in ("queued", "scheduled", "correction"):
            self._is_running = event.type not in ("done", "failed", "closed")
        line = self.formatter.of(event)
        self.tree.take(event, self.formatter.action(event))
        if not self._is_running:
            self.tree.clear_if_ended()
        return line

    def _lasting(self, event: Event, line: Text | None) -> Text | None:
        """What stays on the screen of this event."""
        if not line or event.type in ("input", "queued"):
            return None
        if not event.assignment:
            return line if self._messages or event.type != "message" or event.is_progress else None
        if self._steps or event.is_progress:
            return line
        if event.type == "return" and (spent := self.tree.spent_on(event.assignment)) and spent.model_calls:
            return line + Text(f" ({counted(spent.model_calls, 'step')}, {cost_text(spent)})", "dim")
        if event.type == "tool_call" and not self.console.is_terminal:
            self._calls[event.assignment] += 1
            if (count := self._calls[event.assignment]) % _CALLS_BETWEEN_SIGNS == 0:
                return line + Text(f" (call {count:,})", "dim")
        is_routine = event.type in _STEPS and event.outcome != "unknown"
        return None if is_routine or (event.type, event.outcome) == ("warning", "clipped") else line

    def under_way(self, width: int, height: int) -> list[RenderableType]:
        """May be called on a drawing thread. What scrolls off the screen could not be erased again."""
        room, text = max(height - 3, 1), list[Text]()
        if (draft := self._drafts.get(None)) and self._messages:
            text += self.formatter.message(draft[0], draft[1][-width * height :]).wrap(self.console, width)
        elif activity := self._activity:
            text += activity.wrap(self.console, width)[:1]
        tree = self.tree.lines(width, max(room - min(len(text), room // 2), 1))
        return [*[*text, *tree][-room:], *[self._spinner] * self._is_running]
