"""The images and files in what a tool returns. The model gets them beside the result's text."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence, ValuesView
from dataclasses import fields, is_dataclass
from typing import Any

from pydantic import BaseModel

from callboard.actors.tools.results import listed, pairs
from callboard.messages import bounds
from callboard.messages.transcript import Attachment, Entry
from callboard.messages.values import well_formed_json
from callboard.models.view import attachment_label


def separate(value: object, keep_shape: bool = False) -> tuple[object, tuple[Attachment, ...]]:
    """The value with a label in place of each attachment, and those. Raises if they are too large."""
    found: list[Attachment] = []
    value = _unrolled(value)
    labelled = _labelled(value, found)
    if not found:
        return value, ()
    bounds.check_entry(Entry(role="note", text="", attachments=tuple(found)))
    is_prose = isinstance(labelled, list) and all(isinstance(part, str) for part in labelled)
    return "\n".join(labelled) if is_prose and not keep_shape else labelled, tuple(found)


def put_back(data: object, attachments: Sequence[Attachment]) -> object:
    """Undoes `separate` in the JSON data of what it left."""
    waiting = deque(attachments)

    def restore(part: object) -> object:
        if isinstance(part, list):
            return [restore(item) for item in part]
        if isinstance(part, dict):
            return {name: restore(item) for name, item in part.items()}
        return waiting.popleft() if waiting and part == _label(waiting[0]) else part

    return restore(data)


def _label(attachment: Attachment) -> str:
    return f"[Attached {attachment.kind}: {attachment_label(attachment)}]"


def _unrolled(value: Any) -> Any:
    """A generator can be read only once, so it becomes a list before it is searched."""
    if isinstance(value, Iterator | ValuesView | deque | set | frozenset) or type(value) in (list, tuple):
        return [_unrolled(item) for item in listed(value)]
    return {name: _unrolled(item) for name, item in pairs(value)} if isinstance(value, Mapping) else value


def _labelled(value: Any, found: list[Attachment]) -> Any:
    """What holds no attachment stays the same object, and so keeps its own way of becoming JSON."""
    before = len(found)
    labelled: Any = None
    if isinstance(value, Attachment):
        found.append(Attachment(**well_formed_json(dict(value))))
        labelled = _label(found[-1])
    elif isinstance(value, list | tuple):
        labelled = [_labelled(item, found) for item in value]
    elif isinstance(value, dict):
        labelled = {name: _labelled(item, found) for name, item in value.items()}
    elif isinstance(value, BaseModel):
        shown = (name for name, field in type(value).model_fields.items() if not field.exclude)
        labelled = {name: _labelled(getattr(value, name), found) for name in shown}
    elif is_dataclass(value) and not isinstance(value, type):
        labelled = {field.name: _labelled(getattr(value, field.name), found) for field in fields(value)}
    return labelled if len(found) > before else value
