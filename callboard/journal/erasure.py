"""The statements that erase conversations, and the names of owners who have none left."""

from collections.abc import Callable, Sequence
from typing import Any

from callboard.journal import commit, spending
from callboard.journal.formats import PRUNE_FEED, Query, in_lists
from callboard.messages.events import Waiting

TakeRows = Callable[[str, str, str, Sequence[Any]], list[Any]]
"""Deletes from a table the rows that pass a test, and gives the named columns of them."""


def erase(query: Query, take_rows: TakeRows, ids: Sequence[str], shard: int) -> tuple[set[str], commit.Rows]:
    """Gives their owners, and the rows that take them out of the counts."""
    owners, change = set[str](), Waiting()
    for among, part in in_lists(ids):
        listed = take_rows("@conversations", f"id {among}", "owner, undecided, pending, for_clients", part)
        for owner, *waiting in listed:
            owners.update(filter(None, [owner]))
            change = change.minus(Waiting(*waiting))
        for table in ("records", "blobs", "snapshots", "bookmarks", "pending"):
            query(f"DELETE FROM @{table} WHERE conversation {among}", part)
        query(f"UPDATE @feed SET conversation = '' WHERE conversation {among}", part)
    query(PRUNE_FEED, ())
    return owners, {commit.WAITING: [(shard, *change)]}


def forget_owners(take_rows: TakeRows, owners: set[str | None], shard: int) -> commit.Rows:
    """The spending of each who has no conversation left becomes nobody's. None stands for every owner."""
    tests = [("<> ''", ())] if None in owners else in_lists(sorted(filter(None, owners)))
    totals: dict[tuple[str, ...], Sequence[float]] = {}
    keys = spending.KEYS[: spending.KEYS.index("owner")]
    for among, part in tests:
        for row in take_rows(
            "@spending AS s",
            f"""owner {among} AND NOT EXISTS (
                SELECT 1 FROM @conversations AS c
                WHERE c.owner = s.owner AND coalesce(c.tenant, '') = s.tenant)""",
            ", ".join((*keys, *spending.SUMS)),
            part,
        ):
            key, sums = row[: len(keys)], row[len(keys) :]
            before = totals.get(key, [0] * len(sums))
            totals[key] = [one + other for one, other in zip(before, sums, strict=True)]
    return {commit.SPENDING: [(*key, "", shard, *sums) for key, sums in totals.items()]} if totals else {}
