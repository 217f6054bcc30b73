"""A conversation's assignments as an indented table, each below the one whose worker gave it."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from callboard.cli.text import aligned, counted, dollars, marked, one_line
from callboard.messages.events import Assignment

_MOST_SIBLINGS = 20
_HEADS = ("WORKER", "STATUS", "ATTEMPTS", "TIME", "TOKENS", "COST", "TASK")


def assignment_tree(assignments: Sequence[Assignment], *, whole: bool) -> Iterator[str]:
    """Unless `whole`, a long run of siblings is cut to those that most need a look."""
    children: defaultdict[str | None, list[Assignment]] = defaultdict(list)
    for one in assignments:
        children[one.parent].append(one)

    def rows(parent: str | None, indent: str) -> Iterator[tuple[str, ...]]:
        siblings = children[parent]
        left_out = [] if whole else sorted(siblings, key=_is_routine)[_MOST_SIBLINGS:]
        hidden = {one.id for one in left_out}
        for one in siblings:
            if one.id not in hidden:
                yield _row(one, indent)
                yield from rows(one.id, indent + "  ")
        if left_out:
            rest = f"{_tally(left_out)}. To list them, add --assignments."
            yield (f"{indent}{len(left_out):,} more", "", "", "", "", "", rest)

    yield f"{counted(len(assignments), 'assignment')}: {_tally(assignments) or 'none was given'}"
    if assignments:
        yield from aligned([_HEADS, *rows(None, "")])


def _is_routine(one: Assignment) -> bool:
    return one.status in ("done", "queued", "cancelled") and one.attempts <= 1


def _tally(assignments: Iterable[Assignment]) -> str:
    return ", ".join(f"{n:,} {status}" for status, n in Counter(one.status for one in assignments).items())


def _row(one: Assignment, indent: str) -> tuple[str, ...]:
    seconds = "" if one.started_at is None else f"{(one.ended_at or time.time()) - one.started_at:,.2f}s"
    why = f" ({one_line(one.result or '', 120)})" if one.status == "failed" else ""
    figures = (
        str(one.attempts),
        seconds,
        marked(f"{one.usage.total_tokens:,}", one.usage),
        marked(dollars(one.usage.cost), one.usage),
    )
    task = f"{one.tool} {one.task}" if one.tool else one.task
    return (indent + one_line(one.worker), one.status, *figures, one_line(task, 60) + why)
