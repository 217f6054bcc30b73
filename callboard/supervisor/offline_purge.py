"""Purging a store that no runtime has open. No agent starts, so no open turn goes on and no key is needed."""

import time
from contextlib import closing

from callboard.messages.errors import StoreError
from callboard.messages.requests import Browse
from callboard.messages.values import new_id
from callboard.supervisor.journal.base import Claimant
from callboard.supervisor.journal.store import Store
from callboard.supervisor.journal.writes import Erasure, OwnerErasure


def purge_store(store: Store, wanted: Browse) -> int:
    with store.owned(), closing(store.open()) as journal:
        journal.claim(Claimant(shard=0, run=new_id("purge"), attempt=0, began=time.time()), take_over=True)
        count = 0
        while summaries := journal.browse(wanted):
            journal.write([Erasure(summary.id) for summary in summaries])
            count += len(summaries)
        journal.write([OwnerErasure(wanted.owner)])  # For names that an earlier release has left behind.
        is_first = True
        while journal.compact_search(is_first):
            is_first = False
        if not journal.scrub():
            raise StoreError(
                f"The conversations are erased, but a reader of {journal.name} keeps its write-ahead log "
                "from being emptied. Close the reader and purge again."
            )
    return count
