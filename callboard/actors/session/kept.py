"""What outlasts a summary: the results of a tool with `keep`, and the answers to a worker's questions."""

from collections.abc import Iterator

from callboard.actors import prompts
from callboard.actors.session.aside import Aside
from callboard.actors.session.exchanges import CallState, Exchange
from callboard.messages.transcript import Entry


class KeptResults:
    """One that is given up stays listed, so that its id or a remark can stand in for it."""

    def __init__(self) -> None:
        self._calls: dict[str, tuple[Exchange, CallState]] = {}

    def __iter__(self) -> Iterator[tuple[Exchange, CallState]]:
        """Oldest first."""
        return iter(self._calls.values())

    def add(self, exchange: Exchange, call: CallState) -> None:
        self._calls[call.ref] = exchange, call

    def positions(self) -> set[int]:
        """Those of the results that tools still keep."""
        return {exchange.position for exchange, call in self if call.result and call.result.is_kept}

    def restated(self, position: int, aside: Aside) -> list[Entry]:
        """As notes, for when a summary has taken the place of their calls."""
        return [_note(call, aside) for exchange, call in self if exchange.position == position]

    def give_up(self, ref: str, memo: dict[str, str]) -> None:
        """Its tool must no longer think that the model sees it."""
        _, call = self._calls.get(ref, (None, None))
        if call and call.result:
            for key in call.noted:
                memo.pop(key, None)
            call.result, call.noted = call.result.model_copy(update={"is_kept": None}), ()

    def longer_than(self, characters: int, position: int) -> list[str]:
        """The refs of those at this position that tools still keep."""
        calls = (call for exchange, call in self if exchange.position == position)
        return [
            one.ref
            for one in calls
            if one.result and one.result.is_kept and len(one.result.text) > characters
        ]

    def forget(self, exchange: Exchange, memo: dict[str, str]) -> None:
        """A summary must not bring these back."""
        for call in exchange.calls:
            self.give_up(call.ref, memo)
            self._calls.pop(call.ref, None)


def _note(call: CallState, aside: Aside) -> Entry:
    assert call.result
    note = Entry(id="kept", role="note", author="callboard", text=call.result.text)
    if call.stage == "asking":
        return note.with_text(prompts.answered_question(call.arguments, note.text))
    shown = note if call.is_kept else aside.over(call.ref, note, call.omitted)
    return note.with_text(prompts.shared_result(call.call.name, call.arguments, shown.text))
