"""The workers of the work under way, a line for each.

Events give the shape and each newest action. No event tells what a worker has spent, or when it leaves the
queue, so those come from the list of assignments.
"""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass, field

from rich.text import Text

from callboard.cli.event_formatter import EventFormatter
from callboard.cli.text import counted, dollars, marked, one_line
from callboard.messages.errors import CallboardError, Conflict
from callboard.messages.events import Assignment, Event
from callboard.messages.usage import Usage

_FRESH_SECONDS = 0.5
_STYLES = {"running": "cyan", "done": "green", "failed": "red", "waiting": "yellow", "asked": "yellow"}


@dataclass(eq=False)
class _Row:
    name: Text
    parent: "_Row | None"
    assignments: list[str] = field(default_factory=list)
    """Its first task, and each follow-up."""
    action: Text = field(default_factory=Text)
    ending: str | None = None

    def lineage(self) -> Iterator["_Row"]:
        row: _Row | None = self
        while row:
            yield row
            row = row.parent


class WorkerTree:
    """One thread may draw it while another gives it events."""

    def __init__(self, formatter: EventFormatter, fetch: Callable[[], Sequence[Assignment]]) -> None:
        self._formatter, self._fetch = formatter, fetch
        self._rows: dict[str | None, _Row] = {}
        self._shown: dict[_Row, None] = {}
        self._listed: dict[str, Assignment] = {}
        self._next_fetch = 0.0

    def take(self, event: Event, action: Text | None) -> None:
        """After the formatter has seen the event."""
        row = self._rows.get(event.assignment)
        if row and action:
            row.action = action
        if row and event.type == "return":
            row.ending = event.outcome
            if event.outcome == "done":
                row.action = Text(one_line((event.text or "")[:500]), "dim")
        elif event.type == "assignment" and event.envelope:
            name = self._formatter.name(event.target or "", event.envelope)
            worker = self._rows[event.envelope] = self._rows.get(event.follows) or _Row(name, row)
            worker.assignments.append(event.envelope)
            task = f"{event.tool or ''} {(event.text or '')[:500]}"
            worker.parent, worker.ending, worker.action = row, None, Text(one_line(task), "dim")
            self._shown |= dict.fromkeys(reversed(list(worker.lineage())))

    def clear_if_ended(self) -> None:
        if all(row.ending for row in self._shown):
            self._shown = {}

    def at_work(self) -> list[str]:
        return [row.name.plain for row in self._shown if not row.ending]

    def addressee(self, words: str) -> tuple[str, str]:
        """Splits off the worker that the words begin with, as `tell` takes it. A name may have spaces."""
        fitting = [name for name in self.at_work() if f"{words} ".startswith(f"{name} ")]
        name = max(fitting, key=len, default=words.partition(" ")[0])
        ids = [row.assignments[-1] for row in self._shown if not row.ending and row.name.plain == name]
        if len(ids) > 1:
            raise Conflict(f"Several workers are called {name}. Name one by its id: {', '.join(ids)}.")
        return ids[0] if ids else name, words.removeprefix(name).strip()

    def spent_on(self, assignment: str) -> Usage | None:
        """By an assignment that has ended."""
        if (listed := self._listed.get(assignment)) is None or listed.ended_at is None:
            self._refresh()
        return listed.usage if (listed := self._listed.get(assignment)) else None

    def _refresh(self) -> None:
        self._next_fetch, began = float("inf"), time.monotonic()
        with suppress(CallboardError, CancelledError):  # Whoever follows the events reports it.
            self._listed = {one.id: one for one in self._fetch()}
        now = time.monotonic()  # A long list is asked for less often.
        self._next_fetch = now + max(_FRESH_SECONDS, 5 * (now - began))

    def lines(self, width: int, height: int) -> list[Text]:
        """It never waits: the figures are fetched on a thread, for the next drawing."""
        rows = list(self._shown)
        if rows and time.monotonic() >= self._next_fetch:
            self._next_fetch = float("inf")
            threading.Thread(target=self._refresh, daemon=True).start()
        chosen = set(rows) if len(rows) <= height else self._most_telling(rows, height - 1)
        table = [self._cells(row) for row in _in_tree_order([row for row in rows if row in chosen])]
        widths = [max(cell.cell_len for cell in column) for column in zip(*table, strict=True)]
        lines = []
        for *cells, action in table:
            for cell, room in zip(cells, widths, strict=False):
                cell.align("left", room)
            lines.append(Text("  ").join([*(cell for cell in cells if cell.cell_len), action]))
        if rest := Counter(self._status(row) for row in rows if row not in chosen):
            tally = ", ".join(f"{count:,} {status}" for status, count in rest.items())
            lines.append(Text(f"  {rest.total():,} more: {tally}", "dim"))
        for line in lines:
            line.truncate(width, overflow="ellipsis")
        return lines

    def _most_telling(self, rows: list[_Row], room: int) -> set[_Row]:
        """Those that need a look or are at work, each with those above it."""
        ranks = {"waiting": 0, "asked": 0, "running": 1, "failed": 2, "queued": 3}
        chosen: set[_Row] = set()
        for row in sorted(rows, key=lambda row: ranks.get(self._status(row), len(ranks))):
            if len(more := chosen.union(row.lineage())) > room:
                break
            chosen = more
        return chosen

    def _status(self, row: _Row) -> str:
        listed = self._listed.get(row.assignments[-1])
        return row.ending or (listed.status if listed and listed.ended_at is None else "running")

    def _cells(self, row: _Row) -> list[Text]:
        usage = sum((one.usage for id in row.assignments if (one := self._listed.get(id))), Usage())
        status = self._status(row)
        return [
            Text.assemble("  " * len(list(row.lineage())), row.name),
            Text(status, _STYLES.get(status, "dim")),
            Text(counted(usage.model_calls, "step")),
            Text(cost_text(usage)),
            row.action,
        ]


def cost_text(usage: Usage) -> str:
    """In tokens, for a model that has no price."""
    return marked(dollars(usage.cost) if usage.cost else counted(usage.total_tokens, "token"), usage)


def _in_tree_order(rows: list[_Row]) -> Iterator[_Row]:
    children: defaultdict[_Row | None, list[_Row]] = defaultdict(list)
    for row in rows:
        children[row.parent].append(row)

    def below(parent: _Row | None) -> Iterator[_Row]:
        for row in children[parent]:
            yield row
            yield from below(row)

    return below(None)
