"""What the person types: with line editing in a terminal, and line by line from a pipe."""

import sys
from collections.abc import Iterable

from prompt_toolkit import PromptSession
from prompt_toolkit.history import InMemoryHistory
from rich.console import Console
from rich.text import Text

from callboard.cli.text import plain
from callboard.cli.text_input import piped_lines


def is_interactive() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


class LineReader:
    """Both methods raise `EOFError` for Ctrl-D and `KeyboardInterrupt` for Ctrl-C."""

    def __init__(self, console: Console, earlier: Iterable[str] = ()) -> None:
        self._console = console
        self._history = InMemoryHistory(list(earlier))
        self._piped = piped_lines()

    def message(self) -> str:
        return self._read("you: ", "", self._history)

    def answer(self, question: str, draft: str = "") -> str:
        """Kept out of the history of messages."""
        return self._read(question, draft, InMemoryHistory()).strip()

    def _read(self, prompt: str, draft: str, history: InMemoryHistory) -> str:
        if is_interactive():
            return PromptSession[str](history=history).prompt([("bold", prompt)], default=draft)
        if (line := next(self._piped, None)) is None:
            raise EOFError
        self._console.print(Text.assemble((prompt, "bold"), plain(line)))
        return line
