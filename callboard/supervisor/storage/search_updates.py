"""Updates the search index away from the turns: when a conversation leaves memory, and before a search."""

import logging
from collections.abc import Callable
from functools import partial

from callboard.journal.base import Journal, Unavailable
from callboard.journal.search_terms import terms
from callboard.journal.writes import SearchRow
from callboard.supervisor.routing.state import State
from callboard.supervisor.storage import snapshots
from callboard.supervisor.storage.cache import ConversationCache

log = logging.getLogger("callboard")

_AT_ONCE = 50
_LONG = 100_000
"""Characters. The terms of so many take up to 40 ms, which the commits of other conversations wait for."""


def search_texts(state: State) -> list[str]:
    entries = (*state.transcript, *(queued.entry for queued in state.queue if queued.entry.role == "user"))
    files = (one.filename for entry in entries for one in entry.attachments if one.filename)
    return [*(entry.text for entry in entries), *files]


def search_row(state: State) -> SearchRow:
    try:
        return SearchRow(state.id, state.now, search_texts(state))
    except Exception:  # One conversation must not fail every search.
        log.exception("Conversation %r could not be indexed", state.id)
        return SearchRow(state.id, state.now, [])


def index_on_leaving(cache: ConversationCache, state: State) -> None:
    row = search_row(state)
    if _is_long(row):
        cache.spawn(_index(cache, row))
    else:
        cache.write(row)


def _is_long(row: SearchRow) -> bool:
    return sum(map(len, row.texts)) > _LONG


async def _index(cache: ConversationCache, row: SearchRow) -> None:
    if not _is_long(row):
        return cache.write(row)
    resets, found = cache.resets, set[str]()
    for text in row.texts:  # One at a time, so that commits come between.
        found.update(await cache.blocking(partial(terms, [text], owner=None, status=None)))
    if cache.resets == resets:
        cache.write(SearchRow(row.conversation, row.at, (), found))
    return None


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
                await _index(cache, search_row(cached.state))
            else:
                stored.append(id)
        for row in await cache.blocking(_load_rows, cache.journal, stored, now):
            await _index(cache, row)
        await cache.committed()


def _load_rows(journal: Journal, ids: list[str], now: float) -> list[SearchRow]:
    rows = []
    for id in ids:
        try:
            rows.append(search_row(snapshots.load(journal, id).state))
        except Unavailable:
            raise
        except Exception:
            log.exception("Conversation %r could not be indexed", id)
            rows.append(SearchRow(id, now, []))
    return rows
