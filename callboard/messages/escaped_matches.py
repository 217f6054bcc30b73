r"""A pattern's matches in a text, also those that JSON's escapes hide, as in `"Card:\n4242"`."""

import json
import re
from bisect import bisect_right
from functools import lru_cache

Span = tuple[int, int]

_ESCAPE = re.compile(r'\\(?:["\\/bfnrt]|u(?i:d[89ab][0-9a-f]{2}(?-i:\\u)d[c-f][0-9a-f]{2}|[0-9a-f]{4}))')
_DEEPEST = 8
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
    decoded, count = _ESCAPE.subn(lambda found: _character(found[0]), text) if depth else (text, 0)
    hidden = _spans(pattern, decoded, depth - 1) if count else []
    if not count or not (spans or hidden):
        return spans
    escapes = _Escapes(text)
    return [*map(escapes.widened, spans), *((escapes.place(a), escapes.place(b)) for a, b in hidden)]


@lru_cache
def _character(escape: str) -> str:
    return str(json.loads(f'"{escape}"'))


class _Escapes:
    def __init__(self, text: str) -> None:
        # For each: where it starts and ends, and where it ends in the decoded text. The first is empty.
        self._starts, self._ends, self._decoded_ends = [0], [0], [0]
        for found in _ESCAPE.finditer(text):
            self._decoded_ends.append(self._decoded_ends[-1] + found.start() - self._ends[-1] + 1)
            self._starts.append(found.start())
            self._ends.append(found.end())

    def place(self, decoded: int) -> int:
        before = bisect_right(self._decoded_ends, decoded) - 1
        return self._ends[before] + decoded - self._decoded_ends[before]

    def widened(self, span: Span) -> Span:
        """To whole escapes, since half of one would spoil the JSON."""
        start, end = span
        first, last = (bisect_right(self._starts, at) - 1 for at in (start, end - 1))
        return self._starts[first] if start < self._ends[first] else start, max(end, self._ends[last])
