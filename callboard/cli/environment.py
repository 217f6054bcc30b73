"""Reading `.env` files, whichever editor wrote them."""

import io
import json
import re
import sys
from functools import cache
from pathlib import Path

from dotenv import load_dotenv
from dotenv.parser import Binding, parse_stream

from callboard.cli.text import plain
from callboard.messages.errors import InvalidInput

_NAME = re.compile(r"[\w.-]+")


def load_env(folder: Path) -> None:
    """Add the variables in the folder's `.env`, if it has one. Those that are already set stay."""
    file = folder / ".env"
    if not file.is_file():  # A virtual environment is often a folder of this name.
        return
    try:
        data = file.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise InvalidInput(f"{file} cannot be read: {error.strerror}.") from None
    except ValueError:
        text = None
    if text is None or "\0" in text:  # PowerShell's `>>` adds UTF-16 to a file that was UTF-8.
        raise InvalidInput(f"{file} is not UTF-8 text. Save it as UTF-8.")
    load_dotenv(stream=io.StringIO(_readable_part(file.resolve(), text)))


@cache  # A file may be read twice, and should be complained of once.
def _readable_part(file: Path, text: str) -> str:
    """A bad line only gets a warning, since the file may be another program's too."""
    kept = []
    for binding in parse_stream(io.StringIO(text, newline=None)):
        lines = binding.original.string
        if problem := _problem(binding):
            number = binding.original.line + lines[: -len(lines.lstrip())].count("\n")
            print(plain(f"Warning: line {number} of {file} is skipped. {problem}"), file=sys.stderr)
        else:
            kept.append(lines)
    return "".join(kept)


def _problem(binding: Binding) -> str | None:
    """In words that do not repeat the line, which may hold a key."""
    if binding.error or (binding.key and not _NAME.fullmatch(binding.key)):
        return "Write NAME=value, and close any quote."
    if re.match(r"[^=]*=\s*[\u2018\u201c]", binding.original.string) and binding.key:
        return "Its quotes are curly. Use straight ones."
    return None
