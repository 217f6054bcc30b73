"""Text that a person hands us, `.env` files too: the same text, whichever editor or shell encoded it."""

import io
import json
import re
import sys
from collections.abc import Iterator
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, TextIO, cast

from dotenv import load_dotenv
from dotenv.parser import Binding, parse_stream

from callboard.cli.text import plain
from callboard.messages import exact_json
from callboard.messages.errors import InvalidInput

_NAME = re.compile(r"[\w.-]+")


def _decoded_lines(stream: TextIO, name: object) -> Iterator[str]:
    text = cast("io.TextIOWrapper[io.BufferedReader]", stream)
    text.reconfigure(
        encoding=json.detect_encoding(text.buffer.peek(4)), errors="surrogateescape", newline=None
    )
    for number in count(1):
        try:
            line = text.readline()
            line.encode()  # Only now does an escaped byte fail, so the lines before it are still read.
        except UnicodeError:
            raise InvalidInput(f"Line {number} of {name} is not UTF-8 text. Save it as UTF-8.") from None
        if not line:
            return
        yield line


def piped_lines() -> Iterator[str]:
    """Standard input's lines as they arrive, without their endings."""
    return (line.removesuffix("\n") for line in _decoded_lines(sys.stdin, "standard input"))


def file_lines(path: Path) -> Iterator[str]:
    """With their endings."""
    try:
        with path.open() as file:
            for number, line in enumerate(_decoded_lines(file, path), 1):
                if "\0" in line:  # PowerShell's `>>` adds UTF-16 to a file that was UTF-8.
                    raise InvalidInput(
                        f"Line {number} of {path} is not UTF-8 text: it has a NUL. Save it as UTF-8."
                    )
                yield line
    except OSError as error:
        raise InvalidInput(f"{path} cannot be read: {error.strerror}.") from None


def parse_json(what: str, text: str) -> Any:
    try:
        return exact_json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{what} must be JSON: {error}.") from None


def parse_object(what: str, text: str) -> dict[str, Any]:
    try:
        value = exact_json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f'{what} must be a JSON object, such as {{"order": "7"}}: {error}.') from None
    if not isinstance(value, dict):
        raise InvalidInput(f'{what} must be a JSON object, such as {{"order": "7"}}.')
    return value


def load_env(folder: Path) -> None:
    """Add the variables in the folder's `.env`, if it has one. Those that are already set stay."""
    file = folder / ".env"
    if file.is_file():  # A virtual environment is often a folder of this name.
        load_dotenv(stream=io.StringIO(_readable_part(file.resolve(), "".join(file_lines(file)))))


@cache  # A file may be read twice, but should get its warnings only once.
def _readable_part(file: Path, text: str) -> str:
    """A bad line only gets a warning, since the file may be another program's too."""
    kept = []
    for binding in parse_stream(io.StringIO(text)):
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
