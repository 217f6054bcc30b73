"""The words around what a search has found."""

import re
from collections.abc import Iterable, Iterator

from callboard.journal.search_terms import beginnings_of, runs_in, words_of

_BEFORE = 30
_AFTER = 90


def excerpt(texts: Iterable[str], search: str) -> tuple[str, ...]:
    """From the first text that has most of the search's words. Every second part is a match."""
    wanted = set(words_of(search))
    best, most = "", 0
    for text in texts:
        if (count := len(_found_in(text, wanted))) > most:
            best, most = text, count
        if most == len(wanted):
            break
    spans = _spans(best, wanted)
    if not (first := next(spans, None)):
        return ()
    start, end = max(first[0] - _BEFORE, 0), min(first[1], first[0] + _AFTER) + _AFTER
    if start and (gap := re.search(r"\s", best[start : first[0]])):
        start += gap.end()
    parts, at = [], start
    for begin, stop in (first, *spans):
        if begin >= end:
            break
        parts += [best[at:begin], best[begin : (at := min(stop, end))]]
    parts.append(best[at:end] + "…" * (end < len(best)))
    parts[0] = "…" * (start > 0) + parts[0]
    return tuple(re.sub(r"\s+", " ", part) for part in parts)


def _found_in(text: str, wanted: set[str]) -> set[str]:
    return {one for word in set(words_of(text)) for one in (word, *beginnings_of(word)) if one in wanted}


def _spans(text: str, wanted: set[str]) -> Iterator[tuple[int, int]]:
    for run in runs_in(text):
        if not (found := _found_in(run[0], wanted)):
            continue
        # Without spaces, a run is a whole sentence.
        longest = max(map(len, found))
        pattern = "|".join(re.escape(word) for word in found if len(word) == longest)
        inner = [one.span() for one in re.finditer(pattern, run[0])] if run[1] else []
        for begin, stop in inner or [(0, len(run[0]))]:
            yield run.start() + begin, run.start() + stop
