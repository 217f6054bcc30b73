"""What goes into a batch and what comes out, and how an item is known again in a later run."""

import hashlib
import json
import re
import sqlite3
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from callboard.messages.errors import CallboardError
from callboard.messages.events import Reply
from callboard.messages.requests import Send
from callboard.messages.usage import Usage
from callboard.messages.values import well_formed
from callboard.runtime.inputs import Attachable
from callboard.team.names import tool_name


@dataclass(frozen=True)
class Item:
    """One message of a batch. Without a `key`, it is known by its content."""

    message: str
    key: str | int | None = None
    data: Mapping[str, Any] | None = None
    attachments: Iterable[Attachable] = ()


@dataclass(frozen=True)
class PaddedItem(Item):
    """A row of a file. The space around its cells is sent, but does not make it another row."""

    bare: str | None = None
    """The message without that space."""


@dataclass(frozen=True)
class Outcome:
    """How one item ended. It has a `reply` or an `error`."""

    index: int
    """The item's place in the input, from 0."""
    key: str | int | None
    conversation: str | None
    """None if the item was refused before it became one."""
    reply: Reply | None
    error: CallboardError | None
    usage: Usage
    """Of all runs of the item."""
    is_from_earlier_run: bool = False


class ItemTurn(NamedTuple):
    """What the id of an item's turn says. Both are None for a turn that no batch began."""

    content: str | None
    digest: str | None
    """Of the team that the turn was sent to."""

    @classmethod
    def of(cls, turn: str) -> Self:
        found = re.fullmatch(r"item_([0-9a-f]+)(?:-([0-9a-f]+))?(?:_\d+)?", turn)
        return cls(*found.groups()) if found else cls(None, None)


def turn_id(content: str | None, digest: str | None) -> str:
    return f"item_{content}-{digest}" if digest else f"item_{content}"


def rerun_of(conversation: str, number: int) -> str:
    return f"{conversation}-{number}"


def first_run_of(conversation: str) -> str:
    return re.sub(r"-\d+$", "", conversation)


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def content_of(send: Send, text: str | None = None) -> str:
    data = {key: json.loads(value) for key, value in (send.data or {}).items()}
    return _digest(
        send.entry.text if text is None else well_formed(text),
        data,
        [one.model_dump(exclude_none=True) for one in send.entry.attachments],
    )


def conversation_prefix(batch: str) -> str:
    return f"{tool_name('batch', batch)[:40]}_{_digest(batch)[:6]}_"


def conversation_of(batch: str, identity: str, equals_before: int) -> str:
    return conversation_prefix(batch) + _digest(batch, identity, equals_before)


class Occurrences:
    """Counts equal items in a temporary file, so that memory does not grow with the input."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.execute("CREATE TABLE seen (digest TEXT PRIMARY KEY, count INTEGER) WITHOUT ROWID")

    def add(self, identity: str) -> int:
        """Gives the number of equal ones before it."""
        key = (_digest(identity),)
        add = "INSERT INTO seen VALUES (?, 0) ON CONFLICT (digest) DO UPDATE SET count = count + 1"
        self._db.execute(add, key)
        return int(self._db.execute("SELECT count FROM seen WHERE digest = ?", key).fetchone()[0])

    def close(self) -> None:
        self._db.close()
