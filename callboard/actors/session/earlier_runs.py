"""What a workflow in control has done already, when its function runs from the top once more.

That happens when it is handed the same message again, and when it hears how its background work ended.
"""

from callboard.actors.session.run_record import RunRecord, Signatures


class EarlierRuns:
    def __init__(self) -> None:
        self._last: RunRecord | None = None
        self._message: str | None = None
        """The user's newest, when the last run began."""
        self._turn: str | None = None
        self._since_message: set[tuple[str, str]] = set()
        self._before_outcome: dict[str, Signatures] = {}
        """By the entry that will tell how background work ended."""

    def begin(self, run: RunRecord, turn: str | None) -> None:
        self._take_in_last()
        said = (one.originals[-1] for one in reversed(run.transcript) if one.role == "user")
        # A filter may have removed the message, and then only the turn can tell.
        message = next(said, self._message if turn == self._turn else turn)
        if message != self._message or not message:
            self._since_message = set()
        self._last, self._message, self._turn = run, message, turn
        given = (one for one in reversed(run.transcript) if one.text == run.input and one.role != "assistant")
        if (source := next(given, None)) and source.role == "note":
            run.done_before = self._before_outcome.pop(source.originals[-1], frozenset())
        elif source or not run.input:
            run.done_before = frozenset(self._since_message)

    def _take_in_last(self) -> None:
        if not (last := self._last):
            return
        results = [(call, call.result) for call in last.calls.values() if call.result]
        ran = (call for call, result in results if result.has_done_its_work or result.outcome == "unknown")
        done = last.done_before.union(*(call.signatures for call in ran))
        self._since_message |= done
        # A background call's result is the id of its work.
        works = (result.text for _, result in results if result.text.startswith("assignment_"))
        self._before_outcome |= {f"{work}.entry": done for work in works}
