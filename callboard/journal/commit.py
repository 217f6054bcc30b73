"""The statements of one commit."""

import hashlib
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from callboard.journal import spending
from callboard.journal.formats import PLACE
from callboard.journal.writes import (
    BlobRow,
    BookmarkRow,
    Erasure,
    FeedRow,
    PendingRow,
    RecordsRow,
    SetupRow,
    SnapshotRow,
    SpendingRow,
    Write,
)
from callboard.messages.codec import Codec
from callboard.messages.events import Summary

SUMMARY: Codec[Summary] = Codec(Summary)

Each = Callable[[str, Sequence[Sequence[Any]]], None]
"""Runs a statement for each row of parameters."""


def insert(each: Each, writes: Sequence[Write], shard: int) -> None:
    _erase(each, writes)
    _add_to_conversations(each, writes)
    _add_to_indexes(each, writes, shard)
    _add_to_store(each, writes, shard)


def _erase(each: Each, writes: Sequence[Write]) -> None:
    erased = [(w.conversation,) for w in writes if isinstance(w, Erasure)]
    for table in ("records", "blobs", "snapshots", "bookmarks", "pending") if erased else ():
        each(f"DELETE FROM @{table} WHERE conversation = ?", erased)
    each("DELETE FROM @conversations WHERE id = ?", erased)
    # Its numbers stay taken, or a reader's cursor would pass over the items that got them next.
    each("UPDATE @feed SET conversation = '' WHERE conversation = ?", erased)


def _add_to_conversations(each: Each, writes: Sequence[Write]) -> None:
    rows = [w for w in writes if isinstance(w, RecordsRow)]
    each(
        "INSERT INTO @records VALUES (?, ?, ?, ?)",
        [(w.conversation, w.number, zlib.crc32(w.data), w.data) for w in rows],
    )
    each(
        """INSERT INTO @conversations (id, status, approvals, due, updated, summary, active, owner)
           VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET
           status = excluded.status, approvals = excluded.approvals, due = excluded.due,
           updated = excluded.updated, summary = excluded.summary, active = excluded.active, indexed = 0""",
        [
            (
                w.conversation,
                s.status,
                len(s.approvals + s.pending),
                w.due,
                s.updated_at,
                SUMMARY.pack(s),
                int(w.is_active),
                s.owner,
            )
            for w in rows
            if (s := w.summary)
        ],
    )
    each(
        "INSERT INTO @blobs VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING",
        [(w.conversation, w.reference, w.part, w.text.encode()) for w in writes if isinstance(w, BlobRow)],
    )
    each(
        """INSERT INTO @snapshots VALUES (?, ?, ?, ?, ?) ON CONFLICT (conversation) DO UPDATE SET
           version = excluded.version, covered = excluded.covered, checksum = excluded.checksum,
           data = excluded.data""",
        [
            (w.conversation, w.version, w.covered, zlib.crc32(w.data), w.data)
            for w in writes
            if isinstance(w, SnapshotRow)
        ],
    )


def _add_to_indexes(each: Each, writes: Sequence[Write], shard: int) -> None:
    # Each shard numbers its own items, since commits of different shards become visible in any order.
    # The numbers keep up with the clock. A store that has lost its newest items then does not give theirs out
    # again, which a reader's cursor would pass over.
    each(
        """INSERT INTO @feed SELECT ?, CASE WHEN newest >= ? THEN newest + 1 ELSE ? END, ?, ?, ?
           FROM (SELECT COALESCE(MAX(number), 0) AS newest FROM @feed WHERE shard = ?) AS present""",
        [
            (shard, int(w.at * 1e6), int(w.at * 1e6), w.conversation, w.seq, w.at, shard)
            for w in writes
            if isinstance(w, FeedRow)
        ],
    )
    each(
        """INSERT INTO @pending VALUES (?, ?, ?, ?, ?)
           ON CONFLICT (digest, id) DO UPDATE SET is_open = excluded.is_open""",
        [
            (digest_of(w.name), w.conversation, w.id, int(w.is_open), w.created)
            for w in writes
            if isinstance(w, PendingRow)
        ],
    )
    # In order, as any shard may write any bookmark, and two must not wait for each other.
    bookmarks = sorted({w.digest: w.place for w in writes if isinstance(w, BookmarkRow)}.items())
    # One that comes after its conversation was erased is dropped.
    each(
        """INSERT INTO @bookmarks SELECT ?, id, ? FROM @conversations WHERE id = ?
           ON CONFLICT (digest) DO UPDATE SET
           conversation = excluded.conversation, place = excluded.place""",
        [(digest, PLACE.pack(place), place.conversation) for digest, place in bookmarks],
    )


def _add_to_store(each: Each, writes: Sequence[Write], shard: int) -> None:
    """What belongs to no conversation."""
    each(
        "INSERT INTO @setups VALUES (?, ?) ON CONFLICT DO NOTHING",
        sorted({(w.digest, w.data) for w in writes if isinstance(w, SetupRow)}),
    )
    spent = (w for w in writes if isinstance(w, SpendingRow))
    each(spending.ADD, spending.additions(spent, shard))


def digest_of(name: str) -> str:
    """A reference may be of any length, which an index may not."""
    return hashlib.sha256(name.encode()).hexdigest()
