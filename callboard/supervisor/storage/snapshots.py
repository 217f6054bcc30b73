"""Loading a conversation from its newest snapshot and the records after it.

Records stay the truth. A snapshot only saves time, so one that cannot be used is passed over.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain

from callboard.journal.base import Journal, Texts, Unavailable
from callboard.journal.writes import SnapshotRow
from callboard.messages.codec import Codec
from callboard.messages.errors import StoreError
from callboard.supervisor.routing.apply import apply
from callboard.supervisor.routing.state import State

log = logging.getLogger("callboard")

VERSION = 5
"""Raise it in any release in which the same records give another `State`."""
_STATE: Codec[State] = Codec(State)


@dataclass(frozen=True, slots=True)
class Loaded:
    state: State
    rows: int
    covered: int
    """How many of the rows a snapshot stood for."""
    texts: Texts


def load(journal: Journal, conversation: str) -> Loaded:
    state, covered = State(conversation), 0
    texts: Texts = {}
    if snapshot := journal.snapshot(conversation, VERSION):
        try:
            state, covered = (
                _STATE.unpack(snapshot.data, partial(journal.blob, conversation, texts)),
                snapshot.covered,
            )
        except Unavailable:
            raise
        except (ValueError, TypeError, StoreError) as error:
            log.warning(
                "The snapshot of conversation %r is passed over: %s", conversation, type(error).__name__
            )
    rows = journal.read(conversation, covered, texts)
    for record in chain.from_iterable(rows):
        apply(state, record)
    return Loaded(state, covered + len(rows), covered, texts)


def take(state: State, rows: int, refer: Callable[[str], str] | None) -> SnapshotRow:
    return SnapshotRow(state.id, VERSION, rows, _STATE.pack(state, refer))
