"""Questions that the journal answers by itself, with no conversation in memory."""

from itertools import chain
from typing import assert_never

from callboard.messages import requests as q
from callboard.supervisor.journal.base import Journal
from callboard.supervisor.journal.records import RECORDS


def answer(journal: Journal, request: q.CallerRequest, ask: q.StoreQuery) -> q.CallerResponse:
    """Blocks."""
    match ask:
        case q.GetSpending():
            return q.CallerResponse(id=request.id, spending=tuple(journal.spending(ask)))
        case q.GetRecords():
            records = list(chain.from_iterable(journal.read(request.conversation)))
            return q.CallerResponse(id=request.id, records=RECORDS.pack(records))
        case q.GetSetups():
            return q.CallerResponse(id=request.id, setups=journal.setups(ask.digests))
        case _:
            assert_never(ask)
