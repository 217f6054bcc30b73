"""What a tenant may spend."""

import math
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from typing import Literal, get_args

from callboard.messages.errors import BATCH_SPENT, FailureCode, InvalidInput, LimitReached
from callboard.messages.values import Value

Period = Literal["day", "week", "month"]
QUOTA_SPENT: FailureCode = "tenant_quota"
"""A code, since nothing else of a worker's failure outlasts a workflow that lets it through."""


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


def quota_endpoint(tenant: str | None) -> str:
    """What its slots are asked for by. The shard of that name counts them."""
    return f"the quota of {tenant!r}"


def quota_spent(tenant: str, quota: Quota) -> LimitReached:
    return LimitReached(
        f"Tenant {tenant!r} has used up its quota of ${quota.cost:g} a {quota.per}. "
        f"Retry next {quota.per}, or once the quota is raised.",
        code=QUOTA_SPENT,
    )


def is_out_of_funds(code: str | None, message: str) -> bool:
    """Whether a failure is that of a tenant's quota or a batch's budget, which are no part of the team."""
    # In format 2, only its words tell a batch's budget from another limit.
    return code == QUOTA_SPENT or (code == LimitReached.code and BATCH_SPENT in message)
