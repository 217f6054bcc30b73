"""Whether a team runs on a PostgreSQL store.

Behind a pooler no lock outlasts its transaction. So each shard notes the server's time in its row of `owners`
every few seconds, and clears it when it stops.
"""

import logging
import time

from callboard.journal.base import InUse
from callboard.journal.formats import Query

log = logging.getLogger("callboard")

BEAT_SECONDS = 2
SILENCE_SECONDS = 30
"""Longer than it takes to replace a supervisor that has frozen."""

_NOW = "extract(epoch FROM clock_timestamp())::float8"
_OWN_ROW = "WHERE shard = ? AND run = ? AND attempt = ?"
BEAT = f"UPDATE @owners SET alive = {_NOW} {_OWN_ROW}"
LEAVE = f"UPDATE @owners SET alive = 0 {_OWN_ROW}"


def in_use(store: str) -> InUse:
    return InUse(
        f"A team is running on the store {store}, and starting another would stop it. Go through its "
        "server, or if it is deployed, use --deployed NAME or Runtime.attach(name). Otherwise stop it first."
    )


def recent_beats(query: Query, own_run: str = "") -> set[float]:
    statement = f"SELECT alive FROM @owners WHERE run <> ? AND alive > {_NOW} - ?"
    return {alive for (alive,) in query(statement, (own_run, SILENCE_SECONDS))}


def is_beating(query: Query) -> bool:
    """A team that was killed has cleared nothing, so wait for a new beat, or for the last to age."""
    first, began, has_told = recent_beats(query), time.monotonic(), False
    # The bound is for a server whose clock has been set back.
    while (beats := recent_beats(query)) and (waited := time.monotonic() - began) < 2 * SILENCE_SECONDS:
        if beats - first:
            return True
        if waited > 2 * BEAT_SECONDS and not has_told:
            log.warning(
                "Waiting up to %s s to be sure that the store's last team has ended.", SILENCE_SECONDS
            )
            has_told = True
        time.sleep(0.1)
    return bool(beats)


def is_polled(query: Query, quoted_schema: str) -> bool:
    """For a store of an older format. Its teams do not beat, but they look for due timers every second.

    Call it in a transaction. A pooler would else give both the same connection, whose last query is this one.
    """
    ((since,),) = query("SELECT clock_timestamp()", ())
    statement = """SELECT 1 FROM pg_stat_activity
                   WHERE datname = current_database() AND query_start > ? AND strpos(query, ?) > 0"""
    for _ in range(30):
        time.sleep(0.1)
        query("SELECT pg_stat_clear_snapshot()", ())
        if query(statement, (since, f"{quoted_schema}.conversations")):
            return True
    return False
