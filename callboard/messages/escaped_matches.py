r"""A pattern's matches in a text, also those that JSON's escapes hide, as in `"Card:\n4242"`.

Python works for each match and never for each escape, so that no text can hold up its process.
"""

import json
import re
from collections.abc import Iterator
from functools import cache
from itertools import chain

Span = tuple[int, int]

_HEX = "[0-9a-fA-F]"
_ESCAPE = re.compile(rf'\\(?:["/bfnrt]|u(?:[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}|{_HEX}{{4}}))')
"""In a text whose escaped backslashes are masked."""
_LONGEST = len(r"\ud83d\ude00")
_STRAY = re.compile(rf'\\(?!["/bfnrt]|u{_HEX}{{4}})')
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
    spans = [match.span() for match in pattern.finditer(text) if match[0]]
    if not (depth and "\\" in text and _ESCAPE.search(masked := text.replace("\\\\", "\\/"))):
        return spans
    # Half of an escape would spoil the JSON.
    spans = [(_escape_around(masked, start)[0], _escape_around(masked, end)[1]) for start, end in spans]
    hidden = _spans(pattern, _decoded(text), depth - 1)
    places = dict(_places(masked, sorted(set(chain(*hidden)))))
    return spans + [(places[start], places[end]) for start, end in hidden]


def _decoded(text: str) -> str:
    """One character for each escape. A string's ends become those of lines, where `^`, `$` and `.*` stop."""
    text = _STRAY.sub(r"\\u005c", text.replace("\\\\", "\\u005c")).replace('\\"', "\\u0022")
    return str(json.loads('"' + text.replace('"', "\n") + '"', strict=False))


def _escape_around(masked: str, at: int) -> Span:
    near = _ESCAPE.finditer(masked, max(at - _LONGEST + 1, 0), at + _LONGEST)
    return next((found.span() for found in near if found.start() < at < found.end()), (at, at))


def _places(masked: str, offsets: list[int]) -> Iterator[tuple[int, int]]:
    """Each offset into the decoded text, with the one into the text itself."""
    done = place = 0
    for offset in offsets:
        while done < offset:
            count = 1 << (offset - done).bit_length() - 1
            passed = _characters(count).match(masked, place)
            assert passed
            done, place = done + count, passed.end()
        yield offset, place


@cache
def _characters(count: int) -> re.Pattern[str]:
    return re.compile(rf"(?:{_ESCAPE.pattern}|.){{{count}}}+", re.DOTALL)
