"""A caller's question about spending, checked."""

from collections.abc import Iterable
from datetime import date
from typing import Any, get_args

from callboard.messages import bounds
from callboard.messages.errors import InvalidInput
from callboard.messages.requests import GetSpending
from callboard.messages.usage import Grouping


def spending_query(
    by: Iterable[Any], since: date | str | None, until: date | str | None, batch: str | None
) -> GetSpending:
    groups: list[Any] = list(by) if isinstance(by, Iterable) and not isinstance(by, str) else [by]
    for group in groups:
        if group not in get_args(Grouping):
            raise InvalidInput(f"Usage can be grouped by {', '.join(get_args(Grouping))}, not {group!r:.80}.")
    return GetSpending(
        by=tuple(dict.fromkeys(groups)),
        since=_day("since", since),
        until=_day("until", until),
        batch=None if batch is None else bounds.check_id("batch", batch),
    )


def _day(what: str, day: date | str | None) -> str | None:
    try:
        return (
            None
            if day is None
            else (day if isinstance(day, date) else date.fromisoformat(day)).isoformat()[:10]
        )
    except (ValueError, TypeError):
        raise InvalidInput(f"{what} must be a day, such as 2026-03-31, not {day!r:.80}.") from None
