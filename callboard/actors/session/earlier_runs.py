"""What a workflow in control has done already, when its function runs from the top once more.

That happens when it is handed the same message again, and when it hears how its background work ended.
"""

from collections.abc import Sequence

from callboard.actors.session.exchanges import CallState
from callboard.actors.session.run_record import RunRecord


class EarlierRuns:
    def __init__(self) -> None:
        self._last: RunRecord | None = None
        self._last_had_message = False
        self._message: str | None = None
        """The newest of the user's that a run was given."""
        self._turn: str | None = None
        self._done: dict[str | None, Sequence[CallState]] = {}
        """By the entry that would bring them up again: that message, or the outcome of background work."""

    def begin(self, run: RunRecord, turn: str | None) -> None:
        self._take_in_last()
        given = (one for one in reversed(run.transcript) if one.text == run.input and one.role != "assistant")
        source = next(given, None)
        self._last, self._last_had_message = run, source.role == "user" if source else not run.input
        if self._last_had_message:
            # A filter may have removed the message, and then only the turn can tell.
            id = source.originals[-1] if source else self._message if turn and turn == self._turn else turn
            if id != self._message:
                self._done.pop(self._message, None)
            self._message, self._turn, run.done_before = id, turn, self._done.get(id, ()) if id else ()
        elif source:
            run.done_before = self._done.pop(source.originals[-1], ())

    def _take_in_last(self) -> None:
        if not (last := self._last):
            return
        results = [(call, call.result) for call in last.calls.values() if call.result]
        ran = (call for call, result in results if result.has_done_its_work or result.outcome == "unknown")
        done = (*last.done_before, *ran)
        if self._last_had_message:
            self._done[self._message] = done
        # A background call's result is the id of its work.
        works = (result.text for _, result in results if result.text.startswith("assignment_"))
        self._done |= {f"{work}.entry": done for work in works}
