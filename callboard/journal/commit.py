"""The rows that a commit adds to each table.

No table's rows depend on another's, and none occurs twice. So PostgreSQL can take them all in one statement.
"""

import hashlib
import operator
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from callboard.journal import spending, timings
from callboard.journal import writes as w
from callboard.journal.formats import PLACE, SUMMARY, failure_of
from callboard.messages.events import Summary, Waiting


@dataclass(frozen=True, slots=True, eq=False)
class Table:
    name: str
    columns: tuple[str, ...]
    on_conflict: str = ""

    def insert(self, source: str) -> str:
        return f"INSERT INTO @{self.name} AS old ({', '.join(self.columns)}) {source} {self.on_conflict}"


def _replacing(name: str, key: str, others: str, change: str = "excluded.{0}") -> Table:
    changes = ", ".join(f"{column} = {change.format(column)}" for column in others.split())
    conflict = f"ON CONFLICT ({', '.join(key.split())}) DO UPDATE SET {changes}"
    return Table(name, (*key.split(), *others.split()), conflict)


def _adding(name: str, key: str, others: str) -> Table:
    return _replacing(name, key, others, "old.{0} + excluded.{0}")


_ONCE = "ON CONFLICT DO NOTHING"
RECORDS = Table("records", ("conversation", "number", "checksum", "data"))
CONVERSATIONS = _replacing(
    "conversations",
    "id",
    "status approvals undecided pending for_clients due updated summary active owner indexed tenant failure",
)
BLOBS = Table("blobs", ("conversation", "reference", "part", "data"), _ONCE)
SNAPSHOTS = _replacing("snapshots", "conversation", "version covered checksum data")
FEED = Table("feed", ("shard", "number", "conversation", "seq", "at", "tenant"))
PENDING = _replacing("pending", "digest id", "conversation is_open created")
BOOKMARKS = _replacing("bookmarks", "digest", "conversation place")
SETUPS = Table("setups", ("digest", "data"), _ONCE)
SPENDING = _adding("spending", " ".join(spending.KEYS), " ".join(spending.SUMS))
TIMINGS = _adding("timings", " ".join(timings.KEYS), " ".join(timings.SUMS))
QUOTAS = _replacing("quotas", "tenant", "cost per concurrent")
WAITING = _adding("waiting", "shard", "approvals pending for_clients")

Rows = dict[Table, list[tuple[Any, ...]]]


def rows_of(writes: Sequence[w.Write], shard: int, feed_number: Callable[[float], int]) -> Rows:
    keyed: defaultdict[Table, dict[Any, tuple[Any, ...]]] = defaultdict(dict)
    spent, waiting = [], Waiting()
    for place, one in enumerate(writes):
        match one:
            case w.RecordsRow():
                keyed[RECORDS][place] = (one.conversation, one.number, zlib.crc32(one.data), one.data)
                if one.summary:
                    now = Waiting.of(one.summary)
                    keyed[CONVERSATIONS][one.conversation] = _listing(one, one.summary, now)
                    waiting = waiting.plus(now).minus(one.waiting_before)
            case w.SpendingRow():
                spent.append(one)
            case w.FeedRow():
                keyed[FEED][place] = (
                    shard,
                    feed_number(one.at),
                    one.conversation,
                    one.seq,
                    one.at,
                    one.tenant,
                )
            case w.PendingRow():
                key = (digest_of(one.name), one.id)
                keyed[PENDING][key] = (*key, one.conversation, int(one.is_open), one.created)
            case w.BlobRow():
                data = one.text.encode() if isinstance(one.text, str) else one.text
                keyed[BLOBS][one.conversation, one.reference, one.part] = (
                    one.conversation,
                    one.reference,
                    one.part,
                    data,
                )
            case w.SnapshotRow():
                snapshot = (one.conversation, one.version, one.covered, zlib.crc32(one.data), one.data)
                keyed[SNAPSHOTS][one.conversation] = snapshot
            case w.BookmarkRow():
                keyed[BOOKMARKS][one.digest] = (one.digest, one.conversation, PLACE.pack(one.place))
            case w.TimingRow():
                before = keyed[TIMINGS].get(one.key, (0,) * len(one.sums))[-len(one.sums) :]
                keyed[TIMINGS][one.key] = (*one.key, shard, *map(operator.add, before, one.sums))
            case w.QuotaRow(quota=quota):
                keyed[QUOTAS][one.tenant] = (one.tenant, quota.cost, quota.per, quota.concurrent)
            case w.SetupRow():
                keyed[SETUPS][one.digest] = (one.digest, one.data)
    rows = {table: list(found.values()) for table, found in keyed.items()}
    for shared in (
        BOOKMARKS,
        SETUPS,
    ):  # Any shard may write any of these, and two must not wait for each other.
        if shared in rows:
            rows[shared] = sorted(rows.pop(shared))
    if spent:
        rows[SPENDING] = spending.additions(spent, shard)
    if any(waiting):
        rows[WAITING] = [(shard, *waiting)]
    return rows


def _listing(row: w.RecordsRow, summary: Summary, waiting: Waiting) -> tuple[Any, ...]:
    return (
        row.conversation,
        summary.status,
        waiting.approvals + waiting.pending,
        *waiting,
        row.due,
        summary.updated_at,
        SUMMARY.pack(summary),
        int(row.is_active),
        summary.owner,
        0,
        summary.tenant,
        failure_of(summary),
    )


def digest_of(name: str) -> str:
    """A reference may be of any length, which an index may not."""
    return hashlib.sha256(name.encode()).hexdigest()
