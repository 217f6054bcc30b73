r"""A pattern's matches in a text, also those that JSON's escapes hide, as in `"Card:\n4242"`.

Python works for each match and each string that has an escape. The escapes are left to `re` and `json`.
"""

import json
import re
from bisect import bisect
from functools import cache
from itertools import chain

from callboard.messages.json_strings import STRING

Span = tuple[int, int]

_HEX = "[0-9a-fA-F]"
_ESCAPE = re.compile(rf'\\(?:["/bfnrt]|u(?:[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}|{_HEX}{{4}}))')
"""In a text whose escaped backslashes are masked."""
_LONGEST = len(r"\ud83d\ude00")
_STRAY = re.compile(rf'\\(?!["/bfnrt]|u{_HEX}{{4}})')
_LENIENT = json.JSONDecoder(strict=False)
_DEEPEST = 6
"""Levels of JSON within JSON."""


def replaced(pattern: re.Pattern[str], replacement: str, text: str) -> str:
    """All matches are found before any is replaced, so that no replacement hides one, or is one."""
    parts: list[str] = []
    done = 0
    for start, end in sorted(_spans(pattern, text, _DEEPEST)):
        if start >= done:
            parts += text[done:start], replacement
        done = max(done, end)
    return "".join([*parts, text[done:]])


def _spans(pattern: re.Pattern[str], text: str, depth: int) -> list[Span]:
    """In the text as it is written, in the value of each JSON string, and across those strings."""
    spans = _matches(pattern, text)
    if not (depth and "\\" in text and _ESCAPE.search(masked := text.replace("\\\\", "\\/"))):
        return spans
    # Half of an escape would spoil the JSON.
    spans = [(_escape_around(masked, start)[0], _escape_around(masked, end)[1]) for start, end in spans]
    strings = [found.span(1) for found in STRING.finditer(text) if "\\" in found[1]]
    for start, end in strings:
        spans += _as_written(_spans(pattern, _decoded(text[start:end]), depth - 1), masked, start)
    for start, end in _as_written(_matches(pattern, _decoded(text)), masked, 0):
        # One that begins within a value is that value's, or a `.*` would take the rest of the JSON.
        if not ((before := bisect(strings, (start, len(text)))) and start < strings[before - 1][1]):
            spans.append((start, end))
    return spans


def _matches(pattern: re.Pattern[str], text: str) -> list[Span]:
    return [match.span() for match in pattern.finditer(text) if match[0]]


def _decoded(text: str) -> str:
    """With one character for each escape."""
    text = _STRAY.sub(r"\\u005c", text.replace("\\\\", "\\u005c")).replace('\\"', '"')
    return str(_LENIENT.decode('"' + text.replace('"', '\\"') + '"'))


def _escape_around(masked: str, at: int) -> Span:
    near = _ESCAPE.finditer(masked, max(at - _LONGEST + 1, 0), at + _LONGEST)
    return next((found.span() for found in near if found.start() < at < found.end()), (at, at))


def _as_written(spans: list[Span], masked: str, place: int) -> list[Span]:
    """`spans` are in the decoded form of what begins at `place`."""
    done, places = 0, {}
    for offset in sorted(set(chain(*spans))):
        while done < offset:
            count = 1 << (offset - done).bit_length() - 1
            passed = _characters(count).match(masked, place)
            assert passed
            done, place = done + count, passed.end()
        places[offset] = place
    return [(places[start], places[end]) for start, end in spans]


@cache
def _characters(count: int) -> re.Pattern[str]:
    return re.compile(rf"(?:{_ESCAPE.pattern}|.){{{count}}}+", re.DOTALL)
