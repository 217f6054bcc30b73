"""Merging what a tool wrote into the conversation's data, which others may have changed meanwhile."""

from collections.abc import Iterator
from typing import Any

from callboard.journal import records as r
from callboard.messages import exact_json
from callboard.messages.envelopes import MergeBody
from callboard.messages.steps import DataWrite
from callboard.messages.typed.data_values import TAG
from callboard.messages.typed.editing import is_same
from callboard.messages.values import Data
from callboard.supervisor.routing import receipts
from callboard.supervisor.routing.job_tree import JobState
from callboard.supervisor.routing.state import State

_ABSENT: Any = object()


class _Collision(Exception):
    pass


def write(state: State, job: JobState, wanted: DataWrite) -> Iterator[r.Record]:
    """All of it or nothing. The call's result waits for the answer."""
    merged: dict[str, str | None] = {}
    collision = None
    for key in (*wanted.after, *wanted.erased):
        try:
            merged[key] = _merge_key(key, wanted, state.data)
        except _Collision:
            collision = key
            break
    else:
        yield r.DataSet(
            data={key: value for key, value in merged.items() if value is not None},
            erased=tuple(key for key, value in merged.items() if value is None) or None,
            call=wanted.call,
        )
    yield receipts.answer(state, job, MergeBody(call=wanted.call, collision=collision))


def _merge_key(key: str, wanted: DataWrite, present: Data) -> str | None:
    ours, theirs = wanted.after.get(key), present.get(key)
    if wanted.before is None or theirs == (base := wanted.before.get(key)):
        return ours
    if key not in wanted.read:  # It was set without regard to what was there.
        if ours != theirs:
            raise _Collision
        return ours
    merged = _merge(*(_ABSENT if text is None else exact_json.loads(text) for text in (base, ours, theirs)))
    return None if merged is _ABSENT else exact_json.dumps(merged, separators=(",", ":"))


def _merge(base: Any, ours: Any, theirs: Any) -> Any:
    if _is_same(ours, base) or _is_same(theirs, base):
        return theirs if _is_same(ours, base) else ours
    if len({TAG in one for one in (ours, theirs) if isinstance(one, dict)}) > 1:  # A set and a dict.
        raise _Collision
    for kind, merge in ((dict, _merge_dicts), (list, _merge_lists)):
        start = kind() if base is _ABSENT or base is None else base
        if all(isinstance(one, kind) for one in (start, ours, theirs)):
            return merge(start, ours, theirs)
    # Two calls that each add to a count, a text or a tagged value agree, and one change would be lost.
    is_addition = type(ours) in (int, float, exact_json.Number) or (
        isinstance(ours, str) and ours.startswith((TAG, base) if isinstance(base, str) and base else TAG)
    )
    if is_addition or not _is_same(ours, theirs):
        raise _Collision
    return ours


def _merge_dicts(base: Any, ours: Any, theirs: Any) -> Any:
    merged = {key: _merge(*(one.get(key, _ABSENT) for one in (base, ours, theirs))) for key in theirs | ours}
    return {key: value for key, value in merged.items() if value is not _ABSENT}


def _merge_lists(base: Any, ours: Any, theirs: Any) -> Any:
    size = len(base)
    if is_same(ours[:size], base):
        return theirs + ours[size:]
    if is_same(theirs[:size], base):
        return ours + theirs[size:]
    # Both have changed its items. That merges only if each item is still an object in its place.
    if all(len(one) == size and _is_in_place(base, one) for one in (ours, theirs)):
        return list(map(_merge, base, ours, theirs))
    raise _Collision


def _is_in_place(base: list[Any], changed: list[Any]) -> bool:
    moved = (new for old, new in zip(base, changed, strict=True) if not is_same(old, new))
    return all(isinstance(item, dict) and item not in base for item in moved)


def _is_same(one: Any, other: Any) -> bool:
    return one is other if one is _ABSENT or other is _ABSENT else is_same(one, other)
