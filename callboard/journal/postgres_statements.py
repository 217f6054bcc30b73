"""The statements with which PostgreSQL does in one round trip what would take a transaction of many."""

from functools import lru_cache
from typing import Any

from callboard.journal.commit import Rows, Table

FENCE = """UPDATE @owners SET batch = ? WHERE shard = ? AND run = ? AND attempt = ?
    AND batch >= ? AND batch < ? RETURNING 1"""
"""Gives no row if the shard is another's, or the store has lost a commit, or already has this one."""

INDEXING = """
    WITH given AS (SELECT * FROM unnest(?::text[], ?::float8[], ?::text[]) AS given (id, at, terms)),
    free AS (
        SELECT c.id, updated, terms FROM @conversations AS c JOIN given USING (id) WHERE updated <= at
        FOR UPDATE OF c SKIP LOCKED),
    marked AS (UPDATE @conversations SET indexed = 1 WHERE id IN (SELECT id FROM free)),
    added AS (
        INSERT INTO @search SELECT id, updated, string_to_array(terms, ' ') FROM free
        ON CONFLICT (conversation) DO UPDATE SET updated = excluded.updated, terms = excluded.terms)
    SELECT id FROM @conversations JOIN given USING (id) EXCEPT SELECT id FROM free"""
"""It waits for no lock, so it cannot deadlock with a commit. It gives the ids that it passed over."""

_TYPES = {
    "bytea": "data summary place",
    "float8": "due updated at created cost seconds",
    "text": "conversation id status owner reference digest day agent model batch "
    "tenant release failure per kind name error",
}
_TYPE_OF = {column: kind for kind, columns in _TYPES.items() for column in columns.split()}


def insertion(rows: Rows, condition: str) -> str:
    """Adds all the rows if the condition gives one, and gives that. Its parameters come first."""
    return _insertion(tuple((table, len(values) > 1) for table, values in rows.items()), condition)


@lru_cache(maxsize=256)
def _insertion(tables: tuple[tuple[Table, bool], ...], condition: str) -> str:
    parts = [f"allowed AS ({condition})"]
    for table, has_several in tables:
        kinds = [_TYPE_OF.get(column, "int8") for column in table.columns]
        if has_several:
            source = f"* FROM unnest({', '.join(f'%b::{kind}[]' for kind in kinds)})"
        else:  # Arrays cost more at both ends.
            source = ", ".join(f"%b::{kind}" for kind in kinds)
        parts.append(f"new_{table.name} AS ({table.insert(f'SELECT {source} WHERE EXISTS (TABLE allowed)')})")
    return f"WITH {', '.join(parts)} TABLE allowed"


def parameters_of(rows: Rows) -> list[Any]:
    return [
        parameter
        for values in rows.values()
        for parameter in (map(list, zip(*values, strict=True)) if len(values) > 1 else values[0])
    ]
