"""When a note falls due: at a time, or again and again."""

import math
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo
from typing import TypedDict
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from callboard.messages.bounds import LONGEST_DELAY
from callboard.messages.errors import InvalidInput
from callboard.messages.values import Value

_DAY = 86_400
_LATE_SECONDS = 60
_SHORTEST_SECONDS = 0.01
_LATEST = 32_503_680_000
"""The year 3000."""
_UNTIL_SUNDAY = re.compile(r"\b(MON|TUE|WED|THU|FRI|SAT|[1-6])-(?:SUN|0)\b(?=\S*\s*$)", re.IGNORECASE)


class When(TypedDict, total=False):
    at: datetime | float | None
    """The time, or that of the first firing. A datetime without a zone needs `tz`."""
    every: timedelta | float | None
    """Seconds. With `tz`, whole days keep their time of day when the clocks change."""
    cron: str | None
    """Such as `"0 9 * * MON-FRI"`."""
    tz: str | None
    """Such as `"Europe/Berlin"`. By default UTC."""


class Schedule(Value):
    at: float | None = None
    every: float | None = None
    cron: str | None = None
    tz: str | None = None

    @property
    def repeats(self) -> bool:
        return bool(self.every or self.cron)

    def is_like(self, other: "Schedule") -> bool:
        """A program may work `at` out anew at each start, so it need only fall on one of the rounds."""
        if (self.every, self.cron, self.tz) != (other.every, other.cron, other.tz):
            return False
        if self.cron or self.at is None or other.at is None:
            return True
        earlier, later = (self, other.at) if self.at < other.at else (other, self.at)
        return earlier.next(later - _LATE_SECONDS) <= later + _LATE_SECONDS

    def anchored(self, now: float, delay: float) -> "Schedule":
        """With the time from which its rounds are counted."""
        if self.at is not None:
            return self
        return self.model_copy(
            update={"at": now + delay if delay or self.cron else self._after(now, self.every or 0)}
        )

    def first(self, now: float) -> float:
        """Of one that is anchored. One that repeats has not missed the rounds before it was set."""
        assert self.at is not None
        if self.cron:
            return self.next(max(math.ceil(self.at) - 1, now))
        return self.next(now) if self.every and self.at < now - _LATE_SECONDS else max(self.at, now)

    def next(self, now: float) -> float:
        """After `now`, so that firings that were missed become one."""
        if self.cron:
            return self._next_by_cron(now)
        assert self.every
        assert self.at is not None
        rounds = max(math.floor((now - self.at) / self.every) - 1, 0)
        while (due := self._after(self.at, rounds * self.every)) <= now:
            rounds += 1
        return due

    def _after(self, first: float, seconds: float) -> float:
        if not self.tz or (self.every or 0) % _DAY:
            return first + seconds
        return (datetime.fromtimestamp(first, zone_of(self.tz)) + timedelta(seconds=seconds)).timestamp()

    def _next_by_cron(self, now: float) -> float:
        # In the hour that the clocks repeat, the library may give a time from its first round.
        times = _firings(self.cron or "", datetime.fromtimestamp(math.floor(now), zone_of(self.tz)))
        return next((due for one in times if (due := one.timestamp()) > now), _LATEST)


class Timer(Value):
    """A note that is yet to come."""

    id: str
    text: str
    due_at: float
    every: float | None = None
    cron: str | None = None
    tz: str | None = None
    author: str | None = None
    """The agent whose tool set it, or `"application"`."""


def checked_schedule(
    delay: float,
    *,
    at: datetime | float | None = None,
    every: timedelta | float | None = None,
    cron: str | None = None,
    tz: str | None = None,
) -> Schedule | None:
    if at is None and every is None and cron is None:
        if tz is not None:
            raise InvalidInput("tz goes with at, every or cron.")
        return None
    if (delay and at is not None) or (every is not None and cron is not None):
        raise InvalidInput("Give only one of delay and at, and only one of every and cron.")
    zone = zone_of(tz)
    if isinstance(at, datetime):
        if at.utcoffset() is None and tz is None:
            raise InvalidInput(f"at={at} has no time zone. Give it one, or name one with tz.")
        at = (at if at.utcoffset() is not None else at.replace(tzinfo=zone)).timestamp()
    if at is not None and not (type(at) in (int, float) and 0 < at < _LATEST):
        raise InvalidInput(f"at must be a datetime from 1970 to 3000, or its timestamp, not {at!r:.80}.")
    every = every.total_seconds() if isinstance(every, timedelta) else every
    if every is not None and not (
        type(every) in (int, float) and _SHORTEST_SECONDS <= every <= LONGEST_DELAY
    ):
        raise InvalidInput(f"every must be a number of seconds from 0.01 up to 100 years, not {every!r:.80}.")
    if cron is not None:
        _check_cron(cron, zone)
    return Schedule(at=at, every=every, cron=cron and " ".join(cron.split()), tz=tz)


def _firings(cron: str, after: datetime) -> CronSim:
    """The library takes Sunday for the first day, and so refuses a range that ends on it."""
    return CronSim(_UNTIL_SUNDAY.sub(r"\1-7", cron), after)


def _check_cron(cron: str, zone: tzinfo) -> None:
    try:
        if not isinstance(cron, str) or len(cron) > 1_000:
            raise CronSimError("It must be text of five fields")
        next(_firings(cron, datetime.now(zone)))
    except (CronSimError, StopIteration) as error:
        raise InvalidInput(
            f"{cron!r:.80} is no schedule. {str(error) or 'It never falls due'}. "
            "Write the minute, hour, day, month and weekday, as in '0 9 * * MON-FRI'."
        ) from None


def zone_of(tz: str | None) -> tzinfo:
    with suppress(LookupError, ValueError, TypeError, OSError):
        return UTC if tz is None else ZoneInfo(tz)
    raise InvalidInput(f"There is no time zone {tz!r:.80}. Name one such as 'Europe/Berlin'.")
