"""The table of quotas, and what each tenant has spent against its own."""

from collections import defaultdict
from collections.abc import Sequence

from callboard.journal.formats import Query, in_lists
from callboard.messages.quotas import Quota, QuotaUse
from callboard.messages.usage import rounded


def stored(query: Query, test: str, given: Sequence[str]) -> dict[str, Quota]:
    rows = query(
        f"""SELECT tenant, cost, per, concurrent FROM @quotas
            WHERE {test} AND (cost IS NOT NULL OR concurrent IS NOT NULL)""",
        given,
    )
    return {tenant: Quota(*limits) for tenant, *limits in rows}


def uses(query: Query, now: float, tenants: Sequence[str] | None) -> list[QuotaUse]:
    """Of those tenants that have a quota. None stands for all."""
    tests = [("<> ''", ())] if tenants is None else in_lists(tenants)
    quotas = {
        name: one for among, part in tests for name, one in stored(query, f"tenant {among}", part).items()
    }
    periods: defaultdict[str, list[str]] = defaultdict(list)
    for tenant, quota in quotas.items():
        periods[quota.first_day(now).isoformat()].append(tenant)
    found = []
    for since, names in periods.items():
        for among, part in in_lists(names):
            total = (
                f"SELECT tenant, sum(cost) FROM @spending WHERE tenant {among} AND day >= ? GROUP BY tenant"
            )
            spent = dict(query(total, (*part, since)))
            found += [
                QuotaUse(tenant=name, quota=quotas[name], since=since, spent=rounded(spent.get(name, 0)))
                for name in part
            ]
    return sorted(found, key=lambda one: one.tenant)
