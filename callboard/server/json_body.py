"""A request's body as JSON that every route's parser takes."""

import json
import re

from pydantic_core import from_json

_LONE_SURROGATE = re.compile(
    rb"""\\u[dD] (?: [89abAB] (?! ..\\u[dD][c-fC-F] )           # A first half with no second after it,
                   | (?<! \\u[dD][89abAB]..\\u[dD] ) [c-fC-F]   # or a second with no first before it.
                 ) [0-9a-fA-F]{2}""",
    re.VERBOSE,
)


def checked_json(body: bytes) -> bytes:
    """Gives the body in UTF-8, or raises ValueError."""
    # A file from Notepad or PowerShell has a byte-order mark, or is UTF-16.
    if (encoding := json.detect_encoding(body)) != "utf-8":
        body = body.decode(encoding).encode()
    try:
        # Stricter than the `json` module: no NaN, no lone surrogates, no endless nesting.
        from_json(body, allow_inf_nan=False)
    except ValueError:  # Only now, so that an ordinary body is read once.
        body = _without_lone_surrogates(body)
        from_json(body, allow_inf_nan=False)
    return body


def _without_lone_surrogates(body: bytes) -> bytes:
    """JavaScript escapes what is left of an emoji that was cut in two. That becomes U+FFFD."""
    # While escaped backslashes have their other spelling, every backslash begins an escape.
    spelled_out = body.replace(rb"\\", rb"\u005c")
    return _LONE_SURROGATE.sub(rb"\\ufffd", spelled_out).replace(rb"\u005c", rb"\\")
