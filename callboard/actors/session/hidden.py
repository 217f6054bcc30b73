"""Remarks in place of entries that this agent's provider refuses. Other agents get the entries whole."""

from dataclasses import dataclass, field

from callboard.actors import prompts
from callboard.messages.transcript import Entry
from callboard.models.view import Output, ViewItem


@dataclass(slots=True)
class HiddenContent:
    """By the ids of originals, so that a mask also covers what a filter makes of one."""

    texts: set[str] = field(default_factory=set)
    attachments: set[str] = field(default_factory=set)

    def over_entry(self, entry: Entry) -> Entry:
        if self.texts.issuperset(entry.originals):
            entry = entry.with_text(prompts.MESSAGE_WITHHELD)
        if entry.attachments and self.attachments.issuperset(entry.originals):
            text = f"{entry.text}\n{prompts.ATTACHMENTS_GONE}"
            entry = entry.model_copy(update={"text": text, "attachments": ()})
        return entry

    def over_exchange(self, entry: str | None, items: list[ViewItem]) -> list[ViewItem]:
        if entry not in self.texts:
            return items
        remark = {"text": prompts.MESSAGE_WITHHELD, "citations": (), "edited": True}
        return [item.model_copy(update=remark) if isinstance(item, Output) else item for item in items]
