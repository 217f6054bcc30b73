"""Text that a person hands us: the same text, whichever editor or shell encoded it."""

import codecs
import io
import json
import re
import sys
from collections.abc import Iterator
from typing import Any, cast

from callboard.messages.errors import InvalidInput

_UNDECODED = re.compile("[\udc80-\udcff]")


def encoding_of(head: bytes) -> str:
    """Windows PowerShell writes UTF-16, and Notepad puts a mark before UTF-8."""
    return "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def piped_lines() -> Iterator[str]:
    """Standard input's lines as they arrive, without their endings."""
    stdin = cast("io.TextIOWrapper[io.BufferedReader]", sys.stdin)
    stdin.reconfigure(encoding=encoding_of(stdin.buffer.peek(2)), errors="surrogateescape", newline=None)
    try:
        for number, line in enumerate(stdin, 1):
            if _UNDECODED.search(line):
                raise InvalidInput(f"Line {number} of standard input is not UTF-8 text. Save it as UTF-8.")
            yield line.removesuffix("\n")
    except UnicodeError:
        raise InvalidInput("Standard input starts like UTF-16 text, but is not. Save it as UTF-8.") from None


def parse_object(what: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f'{what} must be a JSON object, such as {{"order": "7"}}: {error}.') from None
    if not isinstance(value, dict):
        raise InvalidInput(f'{what} must be a JSON object, such as {{"order": "7"}}.')
    return value
