"""The table of timings: for each minute and bucket, how many there were. Minute 0 has the totals."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from callboard.messages.requests import GetTimings
from callboard.messages.timings import BOUNDS, Timing
from callboard.messages.usage import rounded

KEYS = ("minute", "kind", "release", "agent", "name", "error", "bucket", "shard")
SUMS = ("count", "seconds", "cost")
CREATE = f"""CREATE TABLE @timings (
    minute BIGINT NOT NULL, kind TEXT NOT NULL, release TEXT NOT NULL, agent TEXT NOT NULL,
    name TEXT NOT NULL, error TEXT NOT NULL, bucket INTEGER NOT NULL, shard INTEGER NOT NULL,
    count BIGINT NOT NULL, seconds DOUBLE PRECISION NOT NULL, cost DOUBLE PRECISION NOT NULL,
    PRIMARY KEY ({", ".join(KEYS)}))"""
EXPIRE = "DELETE FROM @timings WHERE minute > 0 AND minute < ? AND shard = ?"


def totals(query: Callable[[str, Sequence[Any]], list[Any]], wanted: GetTimings) -> list[Timing]:
    names = ["kind", *(["at"] if wanted.minutes else []), *wanted.by]
    columns = ", ".join(
        f"minute / {wanted.minutes} * {wanted.minutes} * 60" if name == "at" else name for name in names
    )
    first, last = (0, 0) if wanted.since is None else (max(int(wanted.since // 60), 1), 2**40)
    groups: defaultdict[tuple[Any, ...], list[Sequence[Any]]] = defaultdict(list)
    for row in query(
        f"""SELECT {columns}, bucket, sum(count), sum(CASE WHEN error = '' THEN 0 ELSE count END),
            sum(seconds), sum(cost) FROM @timings WHERE minute BETWEEN ? AND ?
            GROUP BY {columns}, bucket ORDER BY {columns}, bucket""",
        (first, last),
    ):
        groups[row[: len(names)]].append(row[len(names) :])
    return [_timing(dict(zip(names, key, strict=True)), rows) for key, rows in groups.items()]


def _timing(group: dict[str, Any], rows: list[Sequence[Any]]) -> Timing:
    buckets, counts, failures, seconds, costs = zip(*rows, strict=True)
    counts = tuple(map(int, counts))

    def percentile(share: float) -> float:
        """The mean of the bucket that it lies in."""
        place = next(n for n, so_far in enumerate(accumulate(counts)) if so_far >= share * sum(counts))
        return round(float(seconds[place]) / int(counts[place]), 3)

    by_bucket = dict(zip(buckets, counts, strict=True))
    return Timing(
        **group,
        count=sum(counts),
        failures=int(sum(failures)),
        seconds=round(sum(seconds), 3),
        cost=rounded(sum(costs)),
        median=percentile(0.5),
        p95=percentile(0.95),
        buckets=tuple(by_bucket.get(bucket, 0) for bucket in range(len(BOUNDS) + 1)),
    )
