"""Keeps a reader's text true: the deltas since the last reset always add up to the stored message."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from callboard.messages.events import Event

_BESIDE_TEXT = ("correction", "progress", "reasoning", "compaction")
"""These may come while a text is being streamed, and do not end it."""


@dataclass(slots=True)
class _Draft:
    source: Event
    shown: list[str]
    resent: str | None = None
    """After a new connection: the text that has come again, while it is still behind what was shown."""


class Drafts:
    def __init__(self, *, always_text: bool) -> None:
        """With `always_text`, a message that was never streamed is first given as one delta."""
        self._always_text = always_text
        self._drafts: dict[tuple[str, str | None], _Draft] = {}

    def take(self, event: Event | None) -> Iterable[Event]:
        if event is None:
            for one in self._drafts.values():
                one.resent = ""
            return ()
        if event.type in _BESIDE_TEXT:
            return (event,)
        key = (event.turn, event.assignment)
        if event.type != "text":
            return self._end(self._drafts.pop(key, None), event)
        draft = self._drafts.get(key) or self._drafts.setdefault(key, _Draft(event, []))
        if draft.resent is not None:
            return _catch_up(draft, draft.resent + (event.delta or ""))
        draft.shown.append(event.delta or "")
        return (event,)

    def _end(self, ended: _Draft | None, event: Event) -> Iterator[Event]:
        if event.type == "message" and (ended or self._always_text):
            yield from _bring_to(ended or _Draft(event, []), event.text or "")
        elif ended:
            yield from _bring_to(ended, "")
        if event.type != "text_reset":
            yield event

    def finish(self, ending: Event | None) -> Iterator[Event]:
        for draft in self._drafts.values():
            yield from _bring_to(draft, "")
        if ending:
            yield ending


def _catch_up(draft: _Draft, resent: str) -> Iterator[Event]:
    draft.resent = resent
    if not "".join(draft.shown).startswith(resent):
        yield from _bring_to(draft, resent)
        draft.shown, draft.resent = [resent], None


def _bring_to(draft: _Draft, text: str) -> Iterator[Event]:
    source, shown = draft.source, "".join(draft.shown)
    if not text.startswith(shown):
        yield Event(type="text_reset", turn=source.turn, agent=source.agent, assignment=source.assignment)
        shown = ""
    if rest := text[len(shown) :]:
        yield Event(
            type="text",
            turn=source.turn,
            agent=source.agent,
            assignment=source.assignment,
            delta=rest,
            outcome=source.outcome,
        )
