"""Telling a repeat of a message or a note, which does nothing, from another one under the same id."""

import hashlib
import json

from callboard.messages import blobs, exact_json
from callboard.messages.errors import Conflict
from callboard.messages.requests import Note, Send
from callboard.messages.steps import Data
from callboard.messages.transcript import Entry
from callboard.supervisor.routing.state import State

_SAME_TIME = 60
"""Seconds. A note's sender may work out its delay anew for each try."""


def digest_of(entry: Entry, data: Data | None = None) -> str:
    """That of a message with data begins with that of the same message without."""
    said = entry.text
    if entry.attachments:
        references = {url: _reference(url) for url in blobs.large_urls_in(entry)}
        said = json.dumps([said, *map(dict, blobs.with_urls(entry, references).attachments)])
    values = [exact_json.canonical({key: exact_json.loads(one) for key, one in data.items()})] if data else []
    return "".join(hashlib.blake2s(part.encode(), digest_size=8).hexdigest() for part in (said, *values))


def _reference(url: str) -> str:
    """Format 1 has a large attachment itself where later ones have its reference."""
    return url if len(url) < blobs.LARGE_URL else blobs.Digest(blobs.parts_of(url)).reference


def is_repeated_message(state: State, send: Send) -> bool:
    if not state.knows(send.turn):
        return False
    if send.turn in state.notes:
        raise _taken(state, send.turn, "a note or of background work")
    if not state.digests.get(send.turn, "").startswith(digest_of(send.entry, send.data)):
        raise _taken(state, send.turn, "another message")
    return True


def is_repeated_note(state: State, note: Note, now: float) -> bool:
    """The id of a note that was cancelled is free again."""
    if note.turn in state.turns and note.turn not in state.notes:
        raise _taken(state, note.turn, "a message")
    if not state.knows(note.turn) or note.entry.id in state.handled:
        return state.knows(note.turn)
    if note.turn in state.withdrawn:
        return False
    if state.digests.get(note.turn) != digest_of(note.entry):
        raise _taken(state, note.turn, "another note")
    if (timer := state.timers.get(note.turn)) and timer.due:
        is_same_delay = abs(timer.due - state.scheduled_at[note.turn] - note.delay) < 1e-3
        if not is_same_delay and abs(timer.due - now - note.delay) > _SAME_TIME:
            raise _taken(state, note.turn, "a note that is due at another time", "Cancel that one first.")
    return True


def _taken(state: State, id: str, owner: str, remedy: str = "Choose another.") -> Conflict:
    return Conflict(f"{id!r} is the id of {owner} in conversation {state.id!r}. {remedy}")
