"""A conversation's events. Most are never read again, so those from a snapshot are checked only when read."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from callboard.messages.events import Event


@dataclass(slots=True, eq=False)
class EventLog:
    items: list[Any] = field(default_factory=list)
    """Each is an `Event`, or still its plain data."""

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Event]:
        return iter(self.after(0))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, EventLog) and self.after(0) == other.after(0)

    def append(self, event: Event) -> None:
        self.items.append(event)

    def at(self, seq: int) -> Event:
        if not isinstance(event := self.items[seq - 1], Event):
            event = self.items[seq - 1] = Event.model_validate(event)
        return event

    def after(self, seq: int) -> list[Event]:
        return [self.at(later) for later in range(seq + 1, len(self.items) + 1)]
