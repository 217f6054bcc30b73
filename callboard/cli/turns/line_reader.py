"""What the person types: with line editing in a terminal, and line by line from a pipe."""

import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait

from prompt_toolkit import PromptSession
from prompt_toolkit.history import InMemoryHistory
from rich.console import Console
from rich.text import Text

from callboard.cli.text import plain
from callboard.cli.text_input import piped_lines

_LOOK_SECONDS = 0.1


def is_interactive() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


class LineReader:
    """Both methods raise `EOFError` for Ctrl-D and `KeyboardInterrupt` for Ctrl-C."""

    def __init__(self, console: Console, earlier: Iterable[str] = ()) -> None:
        self._console = console
        self.history = InMemoryHistory(list(earlier))
        self._piped = piped_lines()
        self._next_line: Future[str | None] | None = None

    def message(self, has_news: Callable[[], bool]) -> str | None:
        """From a pipe. None as soon as there is news to show."""
        return self._read_piped("\nyou: ", has_news)

    def answer(self, question: str, draft: str = "") -> str:
        """Kept out of the history of messages."""
        if is_interactive():
            return PromptSession[str]().prompt([("bold", question)], default=draft).strip()
        return (self._read_piped(question, lambda: False) or "").strip()

    def _read_piped(self, prompt: str, has_news: Callable[[], bool]) -> str | None:
        if not self._next_line:
            self._next_line = Future()
            threading.Thread(target=self._fetch, args=(self._next_line,), daemon=True).start()
        while not wait([self._next_line], _LOOK_SECONDS).done:
            if has_news():
                return None
        coming, self._next_line = self._next_line, None
        if (line := coming.result()) is None:
            raise EOFError
        self._console.print(Text.assemble((prompt, "bold"), plain(line)))
        return line

    def _fetch(self, line: "Future[str | None]") -> None:
        try:
            line.set_result(next(self._piped, None))
        except Exception as error:
            line.set_exception(error)
