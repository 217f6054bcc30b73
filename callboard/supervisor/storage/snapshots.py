"""Loading a conversation from its newest snapshot and the records after it.

Records stay the truth. A snapshot only saves time, so one that cannot be used is passed over.
"""

import logging
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from callboard.journal.base import Fetched, Journal, Texts, Unavailable
from callboard.journal.writes import SnapshotRow
from callboard.messages.codec import Codec
from callboard.messages.errors import StoreError
from callboard.messages.events import Waiting
from callboard.supervisor.routing.apply import apply
from callboard.supervisor.routing.state import State

log = logging.getLogger("callboard")

VERSION = 19
"""Raise it in any release in which the same records give another `State`."""
_STATE: Codec[State] = Codec(State)


@dataclass(frozen=True, slots=True)
class Loaded:
    state: State
    rows: int
    covered: int
    """How many of the rows a snapshot stood for."""
    texts: Texts
    waiting: Waiting
    has_blobs: bool


def load(journal: Journal, conversation: str) -> Loaded:
    return unpack(journal, journal.fetch([conversation], VERSION)[conversation])


def unpack(journal: Journal, stored: Fetched) -> Loaded:
    id, state, covered = stored.conversation, State(stored.conversation), 0
    texts: Texts = {}
    rows = None
    if stored.snapshot:
        number, checksum, data = stored.snapshot
        try:
            if checksum != zlib.crc32(data):
                raise ValueError("it is altered")
            state, covered = _STATE.unpack(data, partial(journal.blob, id, texts)), number
        except Unavailable:
            raise
        except (ValueError, TypeError, StoreError) as error:
            log.warning("The snapshot of conversation %r is passed over: %s", id, type(error).__name__)
            rows = journal.rows(id)
    if rows is None:
        rows = journal.checked(id, covered, stored.rows)
    for row in rows:  # One by one, so that other threads get their turn.
        for record in journal.unpacked(id, row, texts):
            apply(state, record)
    waiting = Waiting.of(state.summary()) if state.trees else Waiting()
    return Loaded(state, covered + len(rows), covered, texts, waiting, stored.has_blobs)


def take(state: State, rows: int, refer: Callable[[str], str] | None) -> SnapshotRow:
    return SnapshotRow(state.id, VERSION, rows, _STATE.pack(state, refer))
