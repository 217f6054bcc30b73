"""Text that a person hands us: the same text, whichever editor or shell encoded it."""

import io
import json
import sys
from collections.abc import Iterator
from itertools import count
from typing import Any, cast

from callboard.messages import exact_json
from callboard.messages.errors import InvalidInput


def piped_lines() -> Iterator[str]:
    """Standard input's lines as they arrive, without their endings."""
    stdin = cast("io.TextIOWrapper[io.BufferedReader]", sys.stdin)
    encoding = json.detect_encoding(stdin.buffer.peek(4))
    stdin.reconfigure(encoding=encoding, errors="surrogateescape", newline=None)
    for number in count(1):
        try:
            line = stdin.readline()
            line.encode()  # Only now does an escaped byte fail, so the lines before it are still read.
        except UnicodeError:
            raise InvalidInput(
                f"Line {number} of standard input is not UTF-8 text. Save it as UTF-8."
            ) from None
        if not line:
            return
        yield line.removesuffix("\n")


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
