"""Entries by id. One that repeats the whole of another is kept as the difference.

`nest()` makes an entry that extends the one that it made last time, and a shared tool result is a note that
ends with that result. Kept whole, the first would grow with the square of a conversation's length.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain

from callboard.messages.transcript import Entry
from callboard.messages.values import Value

_SEQUENCES = ("attachments", "citations", "replaces")
_CANDIDATES = 6


def result_id(call: str) -> str:
    return f"{call}.result"


def note_id(call: str) -> str:
    return f"{call}.note"


class Splice(Value):
    """What is left out of a stored entry."""

    extends: str | None = None
    """The entry whose text, attachments, citations and `replaces` come before its own."""
    ends_with: str | None = None
    """The entry whose text comes after its own."""


Splices = dict[str, Splice]


@dataclass(slots=True)
class EntryStore:
    stored: dict[str, Entry] = field(default_factory=dict)
    splices: Splices = field(default_factory=dict)
    extensible: list[str] = field(default_factory=list)
    """The newest entries that stand for several others."""

    def __contains__(self, id: str) -> bool:
        return id in self.stored

    def __getitem__(self, id: str) -> Entry:
        entry = self.stored[id]
        if not (splice := self.splices.get(id)):
            return entry
        if splice.ends_with:
            return entry.model_copy(update={"text": entry.text + self.stored[splice.ends_with].text})
        pieces = [entry]
        while splice and splice.extends:
            pieces.append(self.stored[splice.extends])
            splice = self.splices.get(splice.extends)
        pieces.reverse()
        joined = {name: tuple(chain(*(getattr(piece, name) for piece in pieces))) for name in _SEQUENCES}
        return entry.model_copy(update={"text": "".join(piece.text for piece in pieces), **joined})

    def add(self, entries: Iterable[Entry], splices: Mapping[str, Splice] | None = None) -> None:
        """Takes what `shortened` or `as_stored` gave."""
        self.splices |= splices or {}
        for entry in entries:
            self.stored[entry.id] = entry
            if len(entry.replaces) > 1 or (entry.id in self.splices and self.splices[entry.id].extends):
                self.extensible = [entry.id, *self.extensible[: _CANDIDATES - 1]]

    def shortened(self, entries: Iterable[Entry]) -> tuple[tuple[Entry, ...], Splices]:
        """Those of the entries that are new here, less what they repeat."""
        new = {entry.id: entry for entry in entries if entry.id not in self.stored}
        splices: Splices = {}
        for id, entry in new.items():
            if len(entry.replaces) > 1 and (base := self._extended_by(entry)):
                rest = {
                    name: getattr(entry, name)[len(getattr(base, name)) :] for name in ("text", *_SEQUENCES)
                }
                new[id], splices[id] = entry.model_copy(update=rest), Splice(extends=base.id)
            elif entry.role == "note":
                source = result_id(id.removesuffix(note_id("")))
                result = new.get(source) or self.stored.get(source)
                if result and result.text and not result.attachments and entry.text.endswith(result.text):
                    head = entry.text.removesuffix(result.text)
                    new[id], splices[id] = entry.model_copy(update={"text": head}), Splice(ends_with=source)
        return tuple(new.values()), splices

    def _extended_by(self, entry: Entry) -> Entry | None:
        for base in map(self.__getitem__, self.extensible):
            if entry.text.startswith(base.text) and all(
                getattr(entry, name)[: len(getattr(base, name))] == getattr(base, name) for name in _SEQUENCES
            ):
                return base
        return None

    def as_stored(self, ids: Iterable[str]) -> tuple[tuple[Entry, ...], Splices]:
        """For another store: these entries and those that they repeat, whose text is therefore no news."""
        found: dict[str, Entry] = {}
        splices: Splices = {}
        wanted = list(ids)
        while wanted:
            if (id := wanted.pop()) not in found:
                found[id] = self.stored[id]
                if splice := self.splices.get(id):
                    splices[id] = splice
                    wanted.append(splice.extends or splice.ends_with or id)
        return tuple(found.values()), splices
