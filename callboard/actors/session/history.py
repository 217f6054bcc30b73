"""What a session's model is shown.

That is a transcript, which may cross to other agents, and the agent's own exchanges, which never do.
The view is the two, interleaved by position.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from callboard.actors.session.aside import Aside, holds_result
from callboard.actors.session.exchanges import Exchange
from callboard.actors.session.hidden import HiddenContent
from callboard.actors.session.kept import KeptResults
from callboard.messages.transcript import Entry
from callboard.models.view import Output, Reminder, Result, View, ViewItem


@dataclass(frozen=True, slots=True)
class PrivateItem:
    """A note or a reminder that is for this agent alone."""

    position: int
    item: Entry | Reminder

    @property
    def outcome(self) -> Entry | None:
        """The note, if it tells a worker how its own background worker ended."""
        return self.item if isinstance(self.item, Entry) and holds_result(self.item) else None


class History:
    def __init__(self) -> None:
        self.transcript: list[Entry] = []
        self.summary: PrivateItem | None = None
        self.request: set[int] = set()
        """The positions of what the job is working on: its task, the user's newest words, or a note."""
        self.aside = Aside()
        self.kept_results = KeptResults()
        self._kept: tuple[int, ...] = ()
        self._late: dict[str, int] = {}
        """The place in the view of each entry that came with a follow-up, and is older than that."""
        self._own: list[Exchange | PrivateItem] = []
        self._hidden = HiddenContent()
        self._spoken: set[str] = set()
        self._shared: set[str] = set()
        # All that is known to stay as it is, so that a long view is not built anew for each call.
        self._settled: View | None = None

    def view(self) -> View:
        """What the model is shown. Every call must have been answered."""
        if self._settled is None:
            self._settled = View(item for _, items in self.blocks() for item in items)
        return self._settled

    def blocks(self) -> Iterator[tuple[int, list[ViewItem]]]:
        """The view, in pieces that must not be split, each with its position."""
        if self.summary:
            kept = (
                item
                for position, items in self._interleaved()
                if position in self._kept
                for item in self._hidden.over_block(position, self._as_kept(position, items))
            )
            yield self.summary.position, [self.summary.item, *kept]
        hidden = self.summary.position if self.summary else -1
        yield from (
            (position, self._hidden.over_block(position, items))
            for position, items in self._interleaved()
            if position > hidden and items
        )

    def _as_kept(self, position: int, items: list[ViewItem]) -> list[ViewItem]:
        if any(isinstance(item, Output) and item.calls for item in items):
            return [*self.kept_results.restated(position, self.aside)]
        return [item for item in items if isinstance(item, Entry)]

    def _interleaved(self) -> Iterator[tuple[int, list[ViewItem]]]:
        held = {entry.id for entry in self.transcript}
        waiting = self._own[::-1]

        def own_before(position: float) -> Iterator[tuple[int, list[ViewItem]]]:
            while waiting and waiting[-1].position < position:
                own = waiting.pop()
                if isinstance(own, PrivateItem):
                    yield own.position, [self._as_shown(own.outcome) if own.outcome else own.item]
                elif own.entry is None or own.entry in held:
                    yield (
                        own.position,
                        self._hidden.over_exchange(own.entry, self._items(own, with_text=True)),
                    )
                else:
                    yield own.position, self._items(own, with_text=False)

        for entry in sorted(self.transcript, key=self._place) if self._late else self.transcript:
            yield from own_before(self._place(entry))
            if self._is_shown(entry):
                yield self._place(entry), [self._as_shown(entry)]
        yield from own_before(float("inf"))

    def _is_shown(self, entry: Entry) -> bool:
        """The agent's own text is shown in its exchange, and its own shared result as that result."""
        return entry.id not in self._spoken and not self._shared.issuperset(entry.originals)

    def _as_shown(self, entry: Entry) -> Entry:
        entry = self._hidden.over_entry(entry)
        return self.aside.over(entry.id, entry, entry.omitted)

    def _items(self, exchange: Exchange, *, with_text: bool) -> list[ViewItem]:
        items = exchange.items(with_text=with_text)
        if not (self.aside.ids and exchange.calls):
            return items
        answered = [call for call in exchange.calls if call.result]
        results = zip(answered, (item for item in items if isinstance(item, Result)), strict=True)
        return [items[0], *(self.aside.over(call.ref, result, call.omitted) for call, result in results)]

    def clearable(self) -> list[tuple[str, Entry | Result]]:
        """The results in the view as they are shown, oldest first, less what the job works on."""
        found: list[tuple[int, str, Entry | Result]] = [
            (self._place(entry), entry.id, self._as_shown(entry))
            for entry in self.transcript
            if holds_result(entry) and self._is_shown(entry) and self._place(entry) not in self.request
        ]
        for own in self._own:
            if isinstance(own, Exchange):
                results = (item for item in self._items(own, with_text=True) if isinstance(item, Result))
                calls = zip(own.calls, results, strict=True)
                found += ((own.position, call.ref, result) for call, result in calls if not call.is_kept)
            elif own.outcome:
                found.append((own.position, own.outcome.id, self._as_shown(own.outcome)))
        hidden = self.summary.position if self.summary else -1
        return [(key, item) for at, key, item in sorted(found, key=lambda one: one[0]) if at > hidden]

    def _is_summarised(self, entry: Entry) -> bool:
        return self.summary is not None and self._place(entry) <= self.summary.position

    def has_responded_since(self, entry: Entry) -> bool:
        return any(isinstance(own, Exchange) and own.position > self._place(entry) for own in self._own)

    def _place(self, entry: Entry) -> int:
        return self._late.get(entry.id, entry.position)
