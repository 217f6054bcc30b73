"""Which entries cross an edge, and how a receiver adds them to those it holds."""

import hashlib
from collections.abc import Iterable, Sequence

from callboard.messages.transcript import Entry


def seal(before: Sequence[Entry], after: object) -> tuple[Entry, ...]:
    """Check a filter's output, and give each entry that it made an id and the originals it replaces.

    The ids depend only on content, so the same filter makes the same entries at every transfer.
    """
    if not isinstance(after, Iterable) or isinstance(after, str | bytes | dict | set | Entry):
        raise TypeError(f"it returned {type(after).__name__}, not a sequence of entries")
    output = list(after)
    for item in output:
        if not isinstance(item, Entry):
            raise TypeError(f"it returned a sequence that holds {type(item).__name__}, not only entries")
    given = {entry.id: entry for entry in before}
    positions = {original: entry.position for entry in before for original in entry.originals}
    kept = {original for entry in output for original in _originals(entry, given)}
    dropped = tuple(original for original in positions if original not in kept)

    sealed: dict[str, Entry] = {}
    position = 0
    for entry in output:
        if entry is not given.get(entry.id) and entry != given.get(entry.id):
            # A new entry that names nothing stands for whatever the filter dropped, as a summary does.
            replaces = _originals(entry, given) or dropped
            position = min((positions[id] for id in replaces if id in positions), default=position)
            entry = _derived(entry, replaces, position)
        position = entry.position
        sealed.setdefault(entry.id, entry)
    return tuple(sealed.values())


def _originals(entry: Entry, given: dict[str, Entry]) -> tuple[str, ...]:
    if entry.id in given:
        return given[entry.id].originals
    return tuple(
        id for named in entry.replaces for id in (given[named].originals if named in given else [named])
    )


def _derived(entry: Entry, replaces: tuple[str, ...], position: int) -> Entry:
    # Validated afresh, since `model_copy` lets anything into a field.
    fields = {**dict(entry), "id": "", "replaces": replaces, "position": position}
    checked = Entry.model_validate(fields)
    digest = hashlib.sha256(checked.model_dump_json().encode()).hexdigest()[:20]
    return checked.model_copy(update={"id": f"entry_{digest}"})


def merge(held: Sequence[Entry], incoming: Iterable[Entry]) -> list[Entry]:
    """Add the entries that are not yet held in any form, each in its place."""
    merged = list(held)
    covered = {original for entry in held for original in entry.replaces or (entry.id,)}
    for entry in incoming:
        originals = entry.originals
        if covered.issuperset(originals):
            continue
        if not covered.isdisjoint(originals):
            # It stands for some held entries and some new ones: keeping both would say things twice.
            absorbed = set(originals)
            merged = [old for old in merged if not absorbed.issuperset(old.originals)]
        covered.update(originals)
        insert_in_place(merged, entry)
    return merged


def insert_in_place(entries: list[Entry], entry: Entry) -> None:
    index = len(entries)
    while index and entries[index - 1].position > entry.position:
        index -= 1
    entries.insert(index, entry)


def common_prefix(old: Sequence[str], new: Sequence[str]) -> int:
    """How many leading ids two transcripts share. Storing only the rest keeps the journal linear."""
    if new[: len(old)] == old:
        return len(old)
    return next(
        (i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new))
    )
