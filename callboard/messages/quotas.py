"""What a tenant may spend."""

import math
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from typing import Literal, get_args

from callboard.messages.errors import BATCH_SPENT, InvalidInput, LimitReached, TurnFailed
from callboard.messages.values import Value

Period = Literal["day", "week", "month"]
_SPENT = "has used up its quota"


@dataclass(frozen=True)
class Quota:
    """A tenant's limits, over all its conversations.

    Args:
        cost: US dollars in each period. With 0, the tenant gets no model call.
        per: A calendar day, week or month, in UTC. A week begins on Monday.
        concurrent: How many model calls may be under way at once. Others wait.
    """

    cost: float | None = None
    per: Period = "month"
    concurrent: int | None = None

    def __post_init__(self) -> None:
        cost, concurrent = self.cost, self.concurrent
        if cost is not None and not (type(cost) in (int, float) and 0 <= cost < math.inf):
            raise InvalidInput(f"A quota's cost is a number of US dollars, 0 or more, not {cost!r:.80}.")
        if self.per not in get_args(Period):
            raise InvalidInput(f"A quota is per 'day', 'week' or 'month', not {self.per!r:.80}.")
        if concurrent is not None and not (type(concurrent) is int and 0 < concurrent < 2**31):
            raise InvalidInput(f"A quota's concurrent is a whole number above 0, not {concurrent!r:.80}.")

    def first_day(self, now: float) -> date:
        """Of the period that `now` lies in."""
        today = datetime.fromtimestamp(now, UTC).date()
        return today - timedelta({"day": 0, "week": today.weekday(), "month": today.day - 1}[self.per])


class QuotaUse(Value):
    """A tenant against its quota."""

    tenant: str
    quota: Quota
    since: str
    """The first day of the present period, as YYYY-MM-DD."""
    spent: float
    """In that period."""


def quota_spent(tenant: str, quota: Quota) -> LimitReached:
    return LimitReached(
        f"Tenant {tenant!r} {_SPENT} of ${quota.cost:g} a {quota.per}. "
        f"Retry next {quota.per}, or once the quota is raised."
    )


def is_quota_spent(error: TurnFailed) -> bool:
    """Also of a workflow that has let its worker's failure through."""
    return error.code == LimitReached.code and _SPENT in str(error)


def is_out_of_funds(code: str | None, message: str) -> bool:
    """Whether a failure is that of a tenant's quota or a batch's budget, which are no part of the team."""
    return code == LimitReached.code and (_SPENT in message or BATCH_SPENT in message)
