"""Updates the search index away from the turns: when a conversation leaves memory, and before a search."""

import logging
from collections.abc import Callable

from callboard.messages.errors import StoreError
from callboard.supervisor import snapshots
from callboard.supervisor.cache import ConversationCache
from callboard.supervisor.journal.base import Journal
from callboard.supervisor.journal.writes import SearchRow
from callboard.supervisor.routing.state import State

log = logging.getLogger("callboard")

_AT_ONCE = 50


def search_row(state: State) -> SearchRow:
    entries = (*state.transcript, *(queued.entry for queued in state.queue if queued.entry.role == "user"))
    files = (one.filename for entry in entries for one in entry.attachments if one.filename)
    return SearchRow(state.id, state.now, [*(entry.text for entry in entries), *files])


async def update_search(cache: ConversationCache, owns: Callable[[str], bool], now: float) -> None:
    await cache.committed()
    flagged = [id for id in await cache.blocking(cache.journal.unindexed) if owns(id)]
    # The store flags a conversation only when its summary changes, which a message in mid-turn does not do.
    changed = [id for id, cached in cache.conversations.items() if cached.is_unindexed]
    ids = list(dict.fromkeys(flagged + changed))
    for start in range(0, len(ids), _AT_ONCE):
        stored = []
        for id in ids[start : start + _AT_ONCE]:
            if cached := cache.conversations.get(id):
                cached.is_unindexed = False
                cache.write(search_row(cached.state))
            else:
                stored.append(id)
        for row in await cache.blocking(_load_rows, cache.journal, stored, now):
            cache.write(row)
        await cache.committed()


def _load_rows(journal: Journal, ids: list[str], now: float) -> list[SearchRow]:
    rows = []
    for id in ids:
        try:
            rows.append(search_row(snapshots.load(journal, id).state))
        except StoreError as error:  # One damaged conversation must not fail every search.
            log.error("%s", error)
            rows.append(SearchRow(id, now, []))
    return rows
