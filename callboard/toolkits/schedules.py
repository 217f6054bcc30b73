"""Tools with which a model sets reminders and schedules for itself."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from callboard.messages.errors import Busy, InvalidInput, TeamError
from callboard.messages.schedules import When, checked_schedule, zone_of
from callboard.team.context import Context
from callboard.team.toolkit import Toolkit
from callboard.team.tools import Tool, tool

_CRON_FIELDS = 5


@dataclass(frozen=True, kw_only=True)
class Schedules(Toolkit):
    """Gives `set_schedule` and `current_time`, and the tools that list and cancel what was set.

    Args:
        tz: For a schedule whose model names no time zone.
    """

    tz: str = "UTC"
    sets_timers = True

    def __post_init__(self) -> None:
        try:
            zone_of(self.tz)
        except InvalidInput as error:
            raise TeamError(f"Schedules: {error}") from None

    def tools(self) -> Sequence[Tool[..., Any]]:
        # Neither has any effect before its result is stored.
        return [tool(one, on_crash="retry") for one in (self.set_schedule, self.current_time)]

    async def current_time(self, tz: str | None = None) -> str:
        """Give the date and time now.

        Args:
            tz: A time zone, such as Europe/Berlin.
        """
        try:
            return _written(time.time(), tz or self.tz)
        except InvalidInput as error:
            return f"Error: {error}"

    async def set_schedule(
        self,
        ctx: Context,
        text: str,
        in_seconds: float | None = None,
        at: str | None = None,
        cron: str | None = None,
        tz: str | None = None,
    ) -> str:
        """Have a note sent to you later, once or again and again. Give one of in_seconds, at and cron.

        Args:
            text: What you are to do then.
            in_seconds: For once, after so long.
            at: For once, at this local time, such as 2030-03-01T09:00.
            cron: To repeat: the minute, hour, day, month and weekday, such as 0 9 * * MON-FRI.
            tz: The time zone of `at` or `cron`, such as Europe/Berlin.
        """
        now, tz = time.time(), tz or self.tz
        try:
            if sum(one not in (None, "") for one in (in_seconds, at, cron)) != 1:
                raise InvalidInput("Give exactly one of in_seconds, at and cron.")
            if cron and len(cron.split()) != _CRON_FIELDS:  # A sixth would let it fire every second.
                raise InvalidInput("cron has five fields: the minute, hour, day, month and weekday.")
            when = (
                When(cron=cron, tz=tz)
                if cron
                else When(at=datetime.fromisoformat(at), tz=tz)
                if at
                else When()
            )
            schedule = checked_schedule(0, **when)
            if schedule and schedule.at and schedule.at < now:
                raise InvalidInput(f"That time is past. It is now {_written(now, tz)}.")
            due = schedule.anchored(now, 0).first(now) if schedule else now + (in_seconds or 0)
            zone_of(tz)
            id = ctx.schedule(text, delay=in_seconds or 0, **when)
        except (ValueError, Busy) as error:
            return f"Error: nothing was set. {error}"
        return f"Set as {id}. It {'first ' if cron else ''}comes on {_written(due, tz)}."


def _written(moment: float, tz: str) -> str:
    return f"{datetime.fromtimestamp(moment, zone_of(tz)):%A %Y-%m-%d %H:%M:%S} ({tz})"
