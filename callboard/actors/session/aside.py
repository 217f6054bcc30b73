"""The results that the model sees only in part, each under an id by which it can read the rest."""

from dataclasses import dataclass, field
from typing import TypeVar

from callboard.actors import prompts
from callboard.actors.session.changes import SetAside
from callboard.messages.large_texts import size_of
from callboard.messages.transcript import Entry, Omitted
from callboard.models.view import Result

Viewed = TypeVar("Viewed", Entry, Result)


def holds_result(entry: Entry) -> bool:
    """Whether it is a shared result, or the outcome of background work."""
    (original, *others) = entry.originals
    is_outcome = original.startswith("assignment_") and original.endswith(".entry")
    return entry.role == "note" and not others and (is_outcome or original.endswith(".note"))


@dataclass(slots=True)
class Aside:
    """A result is known by the ref of its call, or by the id of its note."""

    ids: dict[str, str] = field(default_factory=dict)
    shown: dict[str, int] = field(default_factory=dict)
    """How many characters of each. 0 for one that was cleared."""
    reader: str | None = None
    """The name of the tool that reads them."""

    def apply(self, change: SetAside) -> None:
        self.reader = self.reader or change.reader
        for key in change.keys:
            self.ids.setdefault(key, f"result-{len(self.ids) + 1}")
            self.shown[key] = change.characters

    def over(self, key: str, item: Viewed, omitted: Omitted | None) -> Viewed:
        if key not in self.ids:
            return item
        assert self.reader
        id, size = self.ids[key], size_of(item.text, omitted)
        if shown := self.shown[key]:
            return item.model_copy(update={"text": prompts.in_part(item.text, size, shown, id, self.reader)})
        text = prompts.cleared(item.text, size, len(item.attachments), id, self.reader)
        return item.model_copy(update={"text": text, "attachments": ()})
