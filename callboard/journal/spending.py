"""The table of what has been spent: one row for each day, agent, model, batch and owner.

Each shard has rows of its own, so that no commit waits for another shard's.
"""

import sqlite3
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from typing import Any

from callboard.journal import records as r
from callboard.journal.writes import SpendingRow
from callboard.messages.envelopes import AssignmentBody, HandoffBody
from callboard.messages.requests import GetSpending
from callboard.messages.usage import Spending, Usage, rounded

Query = Callable[[str, Sequence[Any]], list[Any]]

KEYS = ("day", "agent", "model", "batch", "owner", "shard")
_COUNTS = ("model_calls", "input_tokens", "output_tokens", "cached_tokens", "reasoning_tokens")
_SUMS_OF_FORMAT_2 = (*_COUNTS, "unpriced_calls", "cost")
SUMS = (*_SUMS_OF_FORMAT_2, "estimated_calls")

CREATE_IN_FORMAT_2 = """CREATE TABLE @spending (
    day TEXT NOT NULL, agent TEXT NOT NULL, model TEXT NOT NULL, batch TEXT NOT NULL, owner TEXT NOT NULL,
    shard INTEGER NOT NULL, model_calls BIGINT NOT NULL, input_tokens BIGINT NOT NULL,
    output_tokens BIGINT NOT NULL, cached_tokens BIGINT NOT NULL, reasoning_tokens BIGINT NOT NULL,
    unpriced_calls BIGINT NOT NULL, cost DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (day, agent, model, batch, owner, shard))"""
INSERT_IN_FORMAT_2 = f"INSERT INTO @spending VALUES ({', '.join('?' * len(KEYS + _SUMS_OF_FORMAT_2))})"
_MOST = 2**40
"""A server may report any count, and one that no column holds would fail every commit."""


def additions(rows: Iterable[SpendingRow], shard: int) -> list[tuple[Any, ...]]:
    sums: dict[tuple[str, ...], list[float]] = {}
    for row in rows:
        usage, day = row.usage, time.strftime("%Y-%m-%d", time.gmtime(row.at))
        counts = [min(max(getattr(usage, name), 0), _MOST) for name in _COUNTS]
        total = sums.setdefault((day, row.agent, row.model, row.batch, row.owner), [0] * len(SUMS))
        amounts = (*counts, int(usage.cost is None), usage.cost or 0.0, usage.estimated_calls)
        for column, amount in enumerate(amounts):
            total[column] += amount
    return [(*key, shard, *total) for key, total in sums.items()]


def totals(query: Query, wanted: GetSpending, format: int) -> list[Spending]:
    tests = {"day >= ?": wanted.since, "day <= ?": wanted.until, "batch = ?": wanted.batch}
    given = {test: value for test, value in tests.items() if value is not None}
    sums = SUMS if format > 2 else (*_SUMS_OF_FORMAT_2, "0")
    columns = ", ".join([*wanted.by, *(f"coalesce(sum({name}), 0)" for name in sums)])
    grouping = "GROUP BY {0} ORDER BY {0}".format(", ".join(wanted.by)) if wanted.by else ""
    where = " AND ".join(["TRUE", *given])
    rows = query(f"SELECT {columns} FROM @spending WHERE {where} {grouping}", list(given.values()))
    return [_total(dict(zip(wanted.by, row, strict=False)), *row[len(wanted.by) :]) for row in rows]


def _total(group: dict[Any, str], *sums: Any) -> Spending:
    *counts, unpriced, cost, estimated = sums
    cost = rounded(float(cost))
    named = dict(zip(_COUNTS, map(int, counts), strict=True))
    usage = Usage(**named, estimated_calls=int(estimated), cost=None if unpriced else cost)
    return Spending(**group, usage=usage, known_cost=cost, unpriced_calls=int(unpriced))


def totals_in_format_1(query: Query, wanted: GetSpending) -> list[Spending]:
    """A reader must not migrate the store, so the table is made in memory."""
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute(CREATE_IN_FORMAT_2.replace("@", ""))
        db.executemany(INSERT_IN_FORMAT_2.replace("@", ""), of_format_1(query))
        return totals(lambda sql, given: db.execute(sql.replace("@", ""), given).fetchall(), wanted, 2)


def of_format_1(query: Query) -> list[tuple[Any, ...]]:
    """The rows of format 2 that stand for a store's records, from before it had this table."""

    def rows() -> Iterator[SpendingRow]:
        for (id,) in query("SELECT id FROM @conversations", ()):
            stored = query(
                "SELECT checksum, data FROM @records WHERE conversation = ? ORDER BY number", (id,)
            )
            with suppress(ValueError, TypeError, KeyError):  # A damaged one must not keep the store closed.
                whole = [data for checksum, data in stored if checksum == zlib.crc32(data)]
                yield from _spent_in(record for data in whole for record in r.RECORDS.unpack(data))

    return [row[: len(KEYS + _SUMS_OF_FORMAT_2)] for row in additions(rows(), shard=0)]


def _spent_in(records: Iterable[r.Record]) -> list[SpendingRow]:
    """Format 1 names neither a call's model nor its cost."""
    now, control, agents = 0.0, "", {}
    spent: list[SpendingRow] = []
    for record in records:
        match record:
            case r.Clock():
                now = record.at
            case r.Began():
                control = record.agent
            case r.Opened():
                agents[record.job] = control
            case r.Posted(envelope=envelope) if isinstance(envelope.body, HandoffBody):
                control = envelope.recipient
            case r.Posted(envelope=envelope) if isinstance(envelope.body, AssignmentBody):
                agents[envelope.id] = envelope.recipient
            case r.Saved(progress=progress) if progress.usage:
                spent.append(SpendingRow(now, agents[record.job], "", progress.usage))
            case r.Charged():
                spent.append(SpendingRow(now, agents[record.job], "", record.usage))
            case r.Forked():
                spent = []
    return spent
