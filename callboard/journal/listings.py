"""The queries over all conversations: lists, the inbox, the feed and totals. They read any format."""

import heapq
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import reduce
from itertools import islice
from typing import Any

from callboard.journal import commit, quotas, spending, timings
from callboard.journal.formats import SUMMARY, WAITS_FOR, failure_of
from callboard.journal.search_terms import terms, words_of
from callboard.messages.bounds import UNLISTED
from callboard.messages.errors import StoreError
from callboard.messages.events import Summary, Waiting
from callboard.messages.files.values import MEMORY
from callboard.messages.quotas import Quota, QuotaUse
from callboard.messages.requests import (
    Browse,
    FeedItem,
    GetSpending,
    GetTimings,
    ListWaiting,
    PendingPlace,
)
from callboard.messages.timings import Timing
from callboard.messages.usage import Spending

_FEED_PAGE = 100


class Listings(ABC):
    format: int
    """An older one than `FORMAT` can be read, and is migrated by `claim`."""

    @abstractmethod
    def _read(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]: ...

    @abstractmethod
    def _damaged(self, part: str, error: Exception) -> StoreError: ...

    @abstractmethod
    def _matching(self, terms: Sequence[str], before: float | None) -> tuple[dict[str, Any], str]:
        """The tests on the table `search` that find all the terms, and its column for the order in time."""

    def spending(self, wanted: GetSpending) -> list[Spending]:
        if self.format > 1:
            return spending.totals(self._read, wanted, self.format)
        return spending.totals_in_format_1(self._read, wanted)

    def timings(self, wanted: GetTimings) -> list[Timing]:
        return timings.totals(self._read, wanted) if self.format > 2 else []

    def _of_tenant(self, tenant: str | None) -> tuple[str, list[str]]:
        """A test on a table's column `tenant`, which an older format lacks, and its parameters."""
        if tenant is None:
            return "1 = 1", []
        return ("tenant = ?", [tenant]) if self.format > 2 else ("1 = 0", [])

    def quotas(self, tenant: str | None = None) -> dict[str, Quota]:
        test, given = self._of_tenant(tenant)
        return quotas.stored(self._read, test, given) if self.format > 2 else {}

    def quota_uses(self, now: float, tenants: Sequence[str] | None) -> list[QuotaUse]:
        return quotas.uses(self._read, now, tenants) if self.format > 2 else []

    def waiting(self, tenant: str | None = None) -> Waiting:
        if self.format < 3:
            summaries = self.list_waiting(ListWaiting(waits_for="staff", limit=None, tenant=tenant))
            return reduce(Waiting.plus, map(Waiting.of, summaries), Waiting())
        if tenant is None:
            rows = self._read("SELECT approvals, pending, for_clients FROM @waiting")
        else:
            query = """SELECT undecided, pending, for_clients FROM @conversations
                       WHERE tenant = ? AND approvals > 0"""
            rows = self._read(query, (tenant,))
        return reduce(Waiting.plus, (Waiting(*row) for row in rows), Waiting())

    def list_waiting(self, wanted: ListWaiting) -> list[Summary]:
        """An older format does not tell apart what they wait for."""
        test = WAITS_FOR[wanted.waits_for] if self.format > 2 else "approvals > 0"
        own, given = self._of_tenant(wanted.tenant)
        query = f"{test} AND {own} AND (updated, id) > (?, ?) ORDER BY updated, id"
        return self._summaries("@conversations", query, (*given, *wanted.after), wanted.limit)

    def feed(self, after: Sequence[int], tenant: str | None = None) -> list[FeedItem]:
        """The next items after these numbers of each shard. Each shard's stay in their order."""
        if self.format < 2:
            return []
        ((last,),) = self._read("SELECT MAX(shard) FROM @feed")
        own, given = self._of_tenant(tenant)
        query = f"""SELECT shard, number, conversation, seq, at FROM @feed
                    WHERE {own} AND shard = ? AND number > ? AND conversation <> ''
                    ORDER BY number LIMIT {_FEED_PAGE}"""
        pages = [
            self._read(query, (*given, shard, after[shard] if shard < len(after) else 0))
            for shard in range((last or 0) + 1)
        ]
        rows = islice(heapq.merge(*pages, key=lambda row: row[4]), _FEED_PAGE)
        return [FeedItem(**dict(zip(FeedItem.model_fields, row, strict=True))) for row in rows]

    def find_pending(self, name: str, tenant: str | None = None) -> list[PendingPlace]:
        """Open ones first, and then the newest. Two are enough to tell whether a reference is ambiguous."""
        own, given = self._of_tenant(tenant)
        rows = self._read(
            f"""SELECT conversation, id, is_open FROM @pending AS p WHERE digest = ?
               AND EXISTS (SELECT 1 FROM @conversations AS c WHERE c.id = p.conversation AND {own})
               ORDER BY is_open DESC, created DESC LIMIT 2""",
            (commit.digest_of(name), *given),
        )
        return [PendingPlace(conversation=place, id=id, is_open=is_open) for place, id, is_open in rows]

    def browse(self, wanted: Browse) -> list[Summary]:
        tests = {"status = ?": wanted.status, "c.updated < ?": wanted.before, "owner = ?": wanted.owner}
        tests["c.updated >= ?"] = wanted.since
        tables, order, fixed = "@conversations AS c", "c.updated", []
        if self.format > 2:
            tests |= {"tenant = ?": wanted.tenant, "failure = ?": wanted.error}
            fixed += ["failure IS NOT NULL"] if wanted.failed else []
        elif wanted.tenant:
            return []
        elif wanted.failed:  # An older format has that only in the summaries.
            every = self.browse(wanted.model_copy(update={"failed": None, "limit": None}))
            return [one for one in every if failure_of(one) and wanted.error in (None, failure_of(one))][
                : wanted.limit
            ]
        if wanted.unused_memory:
            tests[f"substr(id, 1, {len(MEMORY)}) = ?"] = MEMORY
            fixed.append(
                """NOT EXISTS (SELECT 1 FROM @conversations AS o WHERE o.owner = c.owner AND o.id <> c.id
                               AND coalesce(o.tenant, '') = coalesce(c.tenant, ''))"""
            )
        else:
            tests[f"substr(id, 1, {len(UNLISTED)}) <> ?"] = UNLISTED
        if wanted.without_open_work:
            fixed.append("approvals = 0 AND active = 0 AND due IS NULL")
        if wanted.search:
            if not any(words_of(wanted.search)):
                return []
            found = terms([wanted.search], owner=wanted.owner, status=wanted.status)
            matching, order = self._matching(found, wanted.before)
            # In SQLite a cross join is one whose order is kept, so the index is read first.
            tables, tests = f"@search CROSS JOIN {tables}", tests | matching
            fixed.append("search.conversation = c.id")
        given = {test: value for test, value in tests.items() if value is not None}
        query = f"{' AND '.join([*fixed, *given])} ORDER BY {order} DESC"
        return self._summaries(tables, query, list(given.values()), wanted.limit)

    def _summaries(self, tables: str, where: str, given: Sequence[Any], limit: int | None) -> list[Summary]:
        most = "" if limit is None else f"LIMIT {int(limit)}"
        rows = self._read(f"SELECT summary FROM {tables} WHERE {where} {most}", given)
        try:
            return [SUMMARY.unpack(summary) for (summary,) in rows]
        except (ValueError, TypeError) as error:
            raise self._damaged("its list of conversations", error) from None
