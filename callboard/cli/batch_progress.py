"""How far a batch has come: a bar on a terminal, and elsewhere a line now and then."""

import time
from collections import Counter
from datetime import timedelta
from typing import Self

from rich.progress import BarColumn, Progress, TextColumn

from callboard.cli.text import console, counted, dollars, marked, usage_text
from callboard.messages.usage import Usage
from callboard.runtime.batch_items import Outcome

_LINE_SECONDS = 30


class BatchProgress:
    def __init__(self, total: int, *, quiet: bool) -> None:
        self.statuses: Counter[str] = Counter()
        self._total = total
        self._usage = Usage()
        self._new = 0
        self._began = self._printed = time.monotonic()
        self._console = console(stderr=True)
        self._console.quiet = quiet
        columns = (BarColumn(bar_width=None), TextColumn("{task.description}", markup=False))
        self._bar = Progress(
            *columns, console=self._console, transient=True, disable=not self._console.is_terminal
        )
        self._task = self._bar.add_task(self._figures(), total=total)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()
        ended = self.statuses.total()
        counts = ", ".join(f"{n:,} {status}" for status, n in self.statuses.most_common())
        earlier = f" {ended - self._new:,} had finished in an earlier run." if ended > self._new else ""
        self._console.print(f"{ended:,} of {counted(self._total, 'row')}: {counts or 'none ended'}.{earlier}")
        self._console.print(f"These took {usage_text(self._usage)}.")

    def add(self, outcome: Outcome) -> None:
        self.statuses[outcome.reply.status if outcome.reply else "failed"] += 1
        self._usage += outcome.usage
        is_done = outcome.reply and outcome.reply.status == "done"
        self._new += not (is_done and outcome.is_from_earlier_run)
        if not self._new:  # Rows from the store say nothing about the time that the rest will take.
            self._began = time.monotonic()
        if self._console.is_terminal:
            self._bar.update(self._task, advance=1, description=self._figures())
        elif time.monotonic() - self._printed >= _LINE_SECONDS:
            self._printed = time.monotonic()
            self._console.print(self._figures())

    def _figures(self) -> str:
        ended, rate = self.statuses.total(), self._new / max(time.monotonic() - self._began, 1e-3)
        figures = [
            f"{ended:,}/{self._total:,}",
            f"{rate:,.1f}/s",
            f"{self.statuses['failed']:,} failed",
            marked(counted(self._usage.total_tokens, "token"), self._usage),
            marked(dollars(self._usage.cost), self._usage) if self._usage.cost else "",
            f"{timedelta(seconds=round((self._total - ended) / rate))} left" if rate else "",
        ]
        return "  ".join(filter(None, figures))
