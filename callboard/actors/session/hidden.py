"""Remarks in place of what this agent's model cannot be shown. The journal and other agents have it whole."""

from dataclasses import dataclass, field
from typing import TypeVar

from callboard.actors import prompts
from callboard.messages.transcript import Entry
from callboard.models.view import Output, Result, ViewItem

Viewed = TypeVar("Viewed", Entry, Result)


@dataclass(slots=True)
class HiddenContent:
    """By the ids of originals, so that hiding one also covers what a filter makes of one."""

    texts: set[str] = field(default_factory=set)
    attachments: set[str] = field(default_factory=set)
    clips: dict[int, int] = field(default_factory=dict)
    """By position: the most characters of a result or a note."""
    result_attachments_until: int = -1

    def over_entry(self, entry: Entry) -> Entry:
        if self.texts.issuperset(entry.originals):
            entry = entry.with_text(prompts.MESSAGE_WITHHELD).model_copy(update={"omitted": None})
        return _without_attachments(entry) if self.attachments.issuperset(entry.originals) else entry

    def over_exchange(self, entry: str | None, items: list[ViewItem]) -> list[ViewItem]:
        if entry not in self.texts:
            return items
        remark = {"text": prompts.MESSAGE_WITHHELD, "citations": (), "edited": True}
        return [item.model_copy(update=remark) if isinstance(item, Output) else item for item in items]

    def over_block(self, position: int, items: list[ViewItem]) -> list[ViewItem]:
        if longest := self.clips.get(position):
            items = [_clipped(item, longest) if can_clip(item) else item for item in items]
        if position <= self.result_attachments_until:
            items = [_without_attachments(item) if isinstance(item, Result) else item for item in items]
        return items


def can_clip(item: ViewItem) -> bool:
    return isinstance(item, Result) or (isinstance(item, Entry) and item.role == "note")


def _clipped(item: ViewItem, longest: int) -> ViewItem:
    if len(item.text) <= longest:
        return item
    return item.model_copy(update={"text": prompts.clipped(item.text, longest)})


def _without_attachments(item: Viewed) -> Viewed:
    if not item.attachments:
        return item
    return item.model_copy(update={"text": f"{item.text}\n{prompts.ATTACHMENTS_GONE}", "attachments": ()})
