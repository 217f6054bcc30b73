"""The journal's tables in each format, and the migrations between them.

A new store is made in format 1 and migrated, so that new and old stores cannot differ.
"""

import json
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from callboard.journal import spending, timings
from callboard.journal.records import RECORDS, DataSet
from callboard.messages.bounds import UNLISTED
from callboard.messages.codec import Codec
from callboard.messages.events import Summary, Waiting
from callboard.messages.requests import Place

Query = Callable[[str, Sequence[Any]], list[Any]]

PLACE: Codec[Place] = Codec(Place)
SUMMARY: Codec[Summary] = Codec(Summary)

PRUNE_FEED = """DELETE FROM @feed AS erased WHERE conversation = ''
    AND number < (SELECT MAX(number) FROM @feed WHERE shard = erased.shard)"""
"""A shard's newest number stays taken, or a reader's cursor could pass over the item that got it next."""


WAITS_FOR = {"approval": "undecided > 0", "answer": "pending > 0", "staff": "approvals > for_clients"}


def in_lists(values: Sequence[str], size: int = 500) -> Iterator[tuple[str, Sequence[str]]]:
    """A test with `IN`, and its parameters, for each part of the values. An old SQLite takes only 999."""
    for start in range(0, len(values), size):
        part = values[start : start + size]
        yield f"IN ({', '.join('?' * len(part))})", part


def _create_format_1(query: Query, own: Sequence[str]) -> None:
    for statement in (
        """CREATE TABLE @records (
            conversation TEXT NOT NULL, number INTEGER NOT NULL, checksum BIGINT NOT NULL, data BLOB NOT NULL,
            PRIMARY KEY (conversation, number))""",
        """CREATE TABLE @conversations (
            id TEXT PRIMARY KEY, status TEXT NOT NULL, approvals INTEGER NOT NULL,
            due DOUBLE PRECISION, updated DOUBLE PRECISION NOT NULL, summary BLOB NOT NULL)""",
        """CREATE TABLE @owners (
            shard INTEGER PRIMARY KEY, run TEXT NOT NULL, attempt INTEGER NOT NULL, batch BIGINT NOT NULL)""",
        "CREATE INDEX by_update ON @conversations (updated)",
        "CREATE INDEX running ON @conversations (id) WHERE status = 'running'",
        "CREATE INDEX with_approvals ON @conversations (updated) WHERE approvals > 0",
        "CREATE INDEX by_due ON @conversations (due) WHERE due IS NOT NULL",
    ):
        query(statement, ())


def _migrate_to_format_2(query: Query, own: Sequence[str]) -> None:
    """Every record of format 1 is also one of format 2, so conversations' rows are not touched."""
    for statement in (
        """CREATE TABLE @blobs (
            conversation TEXT NOT NULL, reference TEXT NOT NULL, part INTEGER NOT NULL, data BLOB NOT NULL,
            PRIMARY KEY (conversation, reference, part))""",
        """CREATE TABLE @snapshots (
            conversation TEXT PRIMARY KEY, version INTEGER NOT NULL, covered INTEGER NOT NULL,
            checksum BIGINT NOT NULL, data BLOB NOT NULL)""",
        "CREATE TABLE @bookmarks (digest TEXT PRIMARY KEY, conversation TEXT NOT NULL, place BLOB NOT NULL)",
        "CREATE INDEX by_conversation ON @bookmarks (conversation)",
        "ALTER TABLE @conversations ADD COLUMN active INTEGER NOT NULL DEFAULT 0",
        "UPDATE @conversations SET active = 1 WHERE status = 'running'",
        "ALTER TABLE @conversations ADD COLUMN owner TEXT",
        "ALTER TABLE @conversations ADD COLUMN indexed INTEGER NOT NULL DEFAULT 0",
        "DROP INDEX @running",
        "CREATE INDEX by_status ON @conversations (status, updated)",
        "CREATE INDEX by_owner ON @conversations (owner, updated) WHERE owner IS NOT NULL",
        "CREATE INDEX unindexed ON @conversations (id) WHERE indexed = 0",
        *own,
        "CREATE INDEX active ON @conversations (id) WHERE active = 1",
        """CREATE TABLE @feed (
            shard INTEGER NOT NULL, number BIGINT NOT NULL, conversation TEXT NOT NULL, seq BIGINT NOT NULL,
            at DOUBLE PRECISION NOT NULL, PRIMARY KEY (shard, number))""",
        "CREATE INDEX feed_by_conversation ON @feed (conversation)",
        """CREATE TABLE @pending (
            digest TEXT NOT NULL, conversation TEXT NOT NULL, id TEXT NOT NULL, is_open INTEGER NOT NULL,
            created DOUBLE PRECISION NOT NULL, PRIMARY KEY (digest, id))""",
        "CREATE INDEX pending_by_conversation ON @pending (conversation)",
        "CREATE TABLE @setups (digest TEXT PRIMARY KEY, data BLOB NOT NULL)",
        spending.CREATE_IN_FORMAT_2,
        "CREATE INDEX by_batch ON @spending (batch)",
    ):
        query(statement, ())
    for (id,) in query("SELECT id FROM @conversations WHERE substr(id, 1, ?) = ?", (len(UNLISTED), UNLISTED)):
        _move_bookmark(query, id)
    for row in spending.of_format_1(query):
        query(spending.INSERT_IN_FORMAT_2, row)


def _move_bookmark(query: Query, id: str) -> None:
    """Format 1 kept a bookmark as the data of an unlisted conversation, and an index of them likewise."""
    digest = id.removeprefix(UNLISTED)
    if not digest.startswith("index:"):
        rows = query("SELECT checksum, data FROM @records WHERE conversation = ? ORDER BY number", (id,))
        try:
            place = _place_in(rows)
        except (ValueError, TypeError):
            return  # A damaged one stays as it is, and must not keep the rest of the store closed.
        query("INSERT INTO @bookmarks VALUES (?, ?, ?)", (digest, place.conversation, PLACE.pack(place)))
    query("DELETE FROM @records WHERE conversation = ?", (id,))
    query("DELETE FROM @conversations WHERE id = ?", (id,))


def _place_in(rows: list[Any]) -> Place:
    if any(checksum != zlib.crc32(data) for checksum, data in rows):
        raise ValueError("a row is altered")
    records = chain.from_iterable(RECORDS.unpack(data) for _, data in rows)
    written = (record.data for record in records if isinstance(record, DataSet))
    return Place(**{key: json.loads(value) for data in written for key, value in data.items()})


def _migrate_to_format_3(query: Query, own: Sequence[str]) -> None:
    """Records gain only fields with defaults, so again no conversation's rows are touched."""
    for statement in (
        *spending.MIGRATE_TO_FORMAT_3,
        timings.CREATE,
        "ALTER TABLE @conversations ADD COLUMN tenant TEXT",
        "CREATE INDEX by_tenant ON @conversations (tenant, updated) WHERE tenant IS NOT NULL",
        "ALTER TABLE @feed ADD COLUMN tenant TEXT",
        "CREATE INDEX feed_by_tenant ON @feed (tenant, shard, number) WHERE tenant IS NOT NULL",
        """CREATE TABLE @quotas (
            tenant TEXT PRIMARY KEY, cost DOUBLE PRECISION, per TEXT NOT NULL, concurrent BIGINT)""",
        "ALTER TABLE @owners ADD COLUMN began DOUBLE PRECISION NOT NULL DEFAULT 0",
        "ALTER TABLE @owners ADD COLUMN alive DOUBLE PRECISION NOT NULL DEFAULT 0",
        *own,
        # The index of format 2 lacks the ends of long messages, so the next search makes it anew.
        "UPDATE @conversations SET indexed = 0 WHERE indexed = 1",
        PRUNE_FEED,
    ):
        query(statement, ())
    _count_waiting_calls(query)
    _mark_failures(query)


def failure_of(summary: Summary) -> str | None:
    """A closed conversation cannot be retried, so it is not listed as failed."""
    return (summary.error.code or "error") if summary.error and summary.status == "idle" else None


def _mark_failures(query: Query) -> None:
    query("ALTER TABLE @conversations ADD COLUMN failure TEXT", ())
    for id, summary in query("SELECT id, summary FROM @conversations WHERE status = 'idle'", ()):
        with suppress(ValueError, TypeError):  # A damaged one must not keep the store closed.
            if failure := failure_of(SUMMARY.unpack(summary)):
                query("UPDATE @conversations SET failure = ? WHERE id = ?", (failure, id))
    query("CREATE INDEX failed ON @conversations (updated) WHERE failure IS NOT NULL", ())


def _count_waiting_calls(query: Query) -> None:
    for column in ("undecided", "pending", "for_clients"):
        query(f"ALTER TABLE @conversations ADD COLUMN {column} INTEGER NOT NULL DEFAULT 0", ())
    counted: defaultdict[Waiting, list[str]] = defaultdict(list)
    for id, summary in query("SELECT id, summary FROM @conversations WHERE approvals > 0", ()):
        with suppress(ValueError, TypeError):  # A damaged one must not keep the store closed.
            counted[Waiting.of(SUMMARY.unpack(summary))].append(id)
    for counts, ids in counted.items():
        for among, part in in_lists(ids):
            change = "undecided = ?, pending = ?, for_clients = ?"
            query(f"UPDATE @conversations SET {change} WHERE id {among}", (*counts, *part))
    for statement in (
        "DROP INDEX @with_approvals",
        *(
            f"CREATE INDEX waiting_for_{name} ON @conversations (updated, id) WHERE {test}"
            for name, test in WAITS_FOR.items()
        ),
        "CREATE INDEX waiting_by_tenant ON @conversations (tenant) WHERE approvals > 0",
        """CREATE TABLE @waiting (
            shard INTEGER PRIMARY KEY, approvals BIGINT NOT NULL, pending BIGINT NOT NULL,
            for_clients BIGINT NOT NULL)""",
        """INSERT INTO @waiting
           SELECT 0, coalesce(sum(undecided), 0), coalesce(sum(pending), 0), coalesce(sum(for_clients), 0)
           FROM @conversations""",
    ):
        query(statement, ())


_STEPS = (_create_format_1, _migrate_to_format_2, _migrate_to_format_3)
FORMAT = len(_STEPS)


def migrate(query: Query, present: int, search_statements: Mapping[int, Sequence[str]]) -> None:
    """Bring a store to `FORMAT`, inside the caller's transaction. An empty one has format 0.

    Each database has its own statements for the search index, by the format that they lead to.
    """
    for format, step in enumerate(_STEPS[present:], present + 1):
        step(query, search_statements.get(format, ()))
