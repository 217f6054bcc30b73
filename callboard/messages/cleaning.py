"""Which entries cross an edge, and how a receiver adds them to those it holds."""

import hashlib
from collections.abc import Container, Iterable, Sequence

from callboard.messages import bounds
from callboard.messages.blobs import large_urls_in, with_urls
from callboard.messages.transcript import Entry
from callboard.messages.values import well_formed_json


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
    dropped = [entry.originals for entry in before if not kept.issuperset(entry.originals)]
    everything_dropped = tuple(
        dict.fromkeys(id for originals in dropped for id in originals if id not in kept)
    )

    # New entries that name nothing stand for what was dropped: one each, or else all together, as a summary.
    unnamed = sum(not _originals(entry, given) for entry in output)
    one_each = iter(dropped if unnamed == len(dropped) else ())

    # A large attachment that passes through is known by where it came from, which spares hashing it again.
    inherited = {
        url: f"{entry.id}/{n}"
        for entry in before
        if entry.attachments
        for n, url in enumerate(large_urls_in(entry))
    }
    sealed: dict[str, Entry] = {}
    position = 0
    for entry in output:
        if entry is not given.get(entry.id) and entry != given.get(entry.id):
            replaces = _originals(entry, given) or next(one_each, ()) or everything_dropped
            position = min((positions[id] for id in replaces if id in positions), default=position)
            entry = _derived(entry, replaces, position, inherited, taken=sealed)
        position = entry.position
        sealed.setdefault(entry.id, entry)
    return tuple(sealed.values())


def _originals(entry: Entry, given: dict[str, Entry]) -> tuple[str, ...]:
    if entry.id in given:
        return given[entry.id].originals
    return tuple(
        id for named in entry.replaces for id in (given[named].originals if named in given else [named])
    )


def _derived(
    entry: Entry, replaces: tuple[str, ...], position: int, inherited: dict[str, str], taken: Container[str]
) -> Entry:
    # Validated afresh and all the way down, since `model_copy` lets anything into a field.
    fields = well_formed_json(entry.model_dump(warnings=False))
    checked = Entry.model_validate(fields | {"id": "", "replaces": replaces, "position": position})
    bounds.check_entry(checked, text_limit=2 * bounds.RESULT_CHARACTERS)
    id = with_urls(checked, inherited).model_dump_json(exclude={"omitted"})
    while (id := f"entry_{hashlib.sha256(id.encode()).hexdigest()[:20]}") in taken:
        pass  # The same words twice are two entries.
    return checked.model_copy(update={"id": id})


def merge(held: Sequence[Entry], incoming: Iterable[Entry]) -> list[Entry]:
    """Add the entries that are not yet held in any form, each in its place."""
    covered = {original for entry in held for original in entry.replaces or (entry.id,)}
    new = [entry for entry in incoming if not covered.issuperset(entry.originals)]
    # One may stand for some held entries and some new ones. Keeping both would say things twice.
    absorbed = {original for entry in new for original in entry.replaces}
    merged = [old for old in held if not absorbed.issuperset(old.originals)] if absorbed else list(held)
    for entry in new:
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
