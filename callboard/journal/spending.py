"""The table of what has been spent: one row for each day, agent, model, batch, owner, tenant and release.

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

_KEYS_OF_FORMAT_2 = ("day", "agent", "model", "batch", "owner", "shard")
KEYS = ("day", "agent", "model", "batch", "tenant", "release", "owner", "shard")
_COUNTS = ("model_calls", "input_tokens", "output_tokens", "cached_tokens", "reasoning_tokens")
_SUMS_OF_FORMAT_2 = (*_COUNTS, "unpriced_calls", "cost")
SUMS = (*_SUMS_OF_FORMAT_2, "estimated_calls")

CREATE_IN_FORMAT_2 = """CREATE TABLE @spending (
    day TEXT NOT NULL, agent TEXT NOT NULL, model TEXT NOT NULL, batch TEXT NOT NULL, owner TEXT NOT NULL,
    shard INTEGER NOT NULL, model_calls BIGINT NOT NULL, input_tokens BIGINT NOT NULL,
    output_tokens BIGINT NOT NULL, cached_tokens BIGINT NOT NULL, reasoning_tokens BIGINT NOT NULL,
    unpriced_calls BIGINT NOT NULL, cost DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (day, agent, model, batch, owner, shard))"""
INSERT_IN_FORMAT_2 = (
    f"INSERT INTO @spending VALUES ({', '.join('?' * len(_KEYS_OF_FORMAT_2 + _SUMS_OF_FORMAT_2))})"
)
_AS_FORMAT_3 = f"""SELECT day, agent, model, batch, '' AS tenant, '' AS release, owner, shard,
    {", ".join(_SUMS_OF_FORMAT_2)}, 0 AS estimated_calls FROM @spending"""
MIGRATE_TO_FORMAT_3 = (
    f"""CREATE TABLE @totals (
        {", ".join(f"{name} TEXT NOT NULL" for name in KEYS[:-1])}, shard INTEGER NOT NULL,
        {", ".join(f"{name} BIGINT NOT NULL" for name in _SUMS_OF_FORMAT_2[:-1])},
        cost DOUBLE PRECISION NOT NULL, estimated_calls BIGINT NOT NULL, PRIMARY KEY ({", ".join(KEYS)}))""",
    f"INSERT INTO @totals {_AS_FORMAT_3}",
    "DROP TABLE @spending",
    "ALTER TABLE @totals RENAME TO spending",
    "CREATE INDEX by_batch ON @spending (batch)",
    "CREATE INDEX spending_by_owner ON @spending (owner)",
    "CREATE INDEX spending_by_tenant ON @spending (tenant, day)",
)
_MOST = 2**40
"""A server may report any count, and one that no column holds would fail every commit."""


def additions(rows: Iterable[SpendingRow], shard: int) -> list[tuple[Any, ...]]:
    sums: dict[tuple[str, ...], list[float]] = {}
    for row in rows:
        usage, day = row.usage, time.strftime("%Y-%m-%d", time.gmtime(row.at))
        counts = [min(max(getattr(usage, name), 0), _MOST) for name in _COUNTS]
        key = (day, row.agent, row.model, row.batch, row.tenant, row.release, row.owner)
        total = sums.setdefault(key, [0] * len(SUMS))
        amounts = (*counts, int(usage.cost is None), usage.cost or 0.0, usage.estimated_calls)
        for column, amount in enumerate(amounts):
            total[column] += amount
    return [(*key, shard, *total) for key, total in sums.items()]


def totals(query: Query, wanted: GetSpending, format: int) -> list[Spending]:
    tests = {
        "day >= ?": wanted.since,
        "day <= ?": wanted.until,
        "batch = ?": wanted.batch,
        "tenant = ?": wanted.tenant,
    }
    given = {test: value for test, value in tests.items() if value is not None}
    table = "@spending" if format > 2 else f"({_AS_FORMAT_3}) AS older"
    columns = ", ".join([*wanted.by, *(f"coalesce(sum({name}), 0)" for name in SUMS)])
    grouping = "GROUP BY {0} ORDER BY {0}".format(", ".join(wanted.by)) if wanted.by else ""
    where = " AND ".join(["TRUE", *given])
    rows = query(f"SELECT {columns} FROM {table} WHERE {where} {grouping}", list(given.values()))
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

    named = (dict(zip(KEYS + SUMS, row, strict=True)) for row in additions(rows(), shard=0))
    return [tuple(row[name] for name in _KEYS_OF_FORMAT_2 + _SUMS_OF_FORMAT_2) for row in named]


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
