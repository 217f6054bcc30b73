"""An agent's own responses, each with its calls and their results. These never enter a transcript."""

from dataclasses import dataclass, field

from callboard.actors import prompts
from callboard.actors.session.changes import Resolved, Returned, Stage, Staged
from callboard.messages import exact_json
from callboard.messages.transcript import Attachment, Entry, Omitted
from callboard.models.view import FunctionCall, Output, Result, ViewItem

_WAITING = (
    "asked",
    "doubted",
    "deferred",
    "eliciting",
    "questioned",
    "asking",
    "assigned",
    "chosen",
    "sleeping",
    "cancelling",
    "merging",
)


@dataclass(slots=True, eq=False)
class CallState:
    """One call, from the model's response to its result."""

    ref: str
    call: FunctionCall
    position: int
    arguments: str
    """The call's, unless a person or a guardrail has changed them."""
    stage: Stage = "new"
    asked_about: str | None = None
    """The arguments as they were before any edit that is yet to be checked."""
    pinned: str | None = None
    resume: str | None = None
    key: str | None = None
    handoff: str | None = None
    returned: Returned | None = None
    loads: tuple[str, ...] = ()
    """Those of its finds that are new to the session."""
    first_conflict: float | None = None
    """When this replica first found that someone else had changed its files. It is no part of the log."""
    result: Resolved | None = None
    attachments: tuple[Attachment, ...] = ()
    """Of its result."""
    omitted: Omitted | None = None
    noted: tuple[str, ...] = ()
    """The keys that came into the session's memo with a result that is kept."""

    # The rest is for a workflow's calls.
    session: str | None = None
    exact: str | None = None
    """The exact form of the arguments as they were given."""
    whole_text: str | None = None
    """Of a result with an omitted part, once that has been fetched."""
    is_cancelled: bool = False
    first_ref: str | None = None
    """That of the first call, where this one repeats it after a retry."""
    earlier: "CallState | None" = None
    """The call that this one repeats."""
    begins_as: Stage = "announced"
    """A repeat keeps an approval, and an unknown outcome."""

    @property
    def is_kept(self) -> bool:
        """Whether its result is spared when others are set aside, cleared or summarised."""
        return self.stage == "asking" or bool(self.result and self.result.is_kept)

    @property
    def session_name(self) -> str:
        """For an assignment to a supervised worker. It is the same when a workflow repeats the call."""
        return self.session or self.first_ref or self.ref

    @property
    def is_edited_repeat(self) -> bool:
        """Whether other values are approved than those that failed. One key stands for one set."""
        if not (self.stage == "approved" and self.earlier and self.earlier.key):
            return False
        return self.signatures[0] != self.earlier.signatures[0]

    @property
    def signatures(self) -> list[tuple[str, str]]:
        """What makes a later call the same call, however its JSON is laid out."""
        return [
            (self.call.name, _canonical(text))
            for text in dict.fromkeys((self.arguments, self.call.arguments))
        ]


def _canonical(arguments: str) -> str:
    try:
        return exact_json.canonical(exact_json.loads(arguments or "{}"))
    except (ValueError, RecursionError):
        return arguments


@dataclass(slots=True, eq=False)
class Exchange:
    position: int
    output: Output
    entry: str | None
    calls: list[CallState]
    _results: list[ViewItem] = field(default_factory=list)
    _open: dict[str, CallState] = field(init=False)
    _actionable: dict[str, CallState] = field(init=False)

    def __post_init__(self) -> None:
        self._open = {call.ref: call for call in self.calls}
        self._actionable = dict(self._open)

    @property
    def is_answered(self) -> bool:
        return not self._open

    @property
    def unanswered(self) -> list[CallState]:
        return list(self._open.values())

    @property
    def actionable(self) -> list[CallState]:
        """The unanswered calls that wait for nobody else."""
        return list(self._actionable.values())

    def find(self, ref: str) -> CallState | None:
        """None once it is answered."""
        return self._open.get(ref)

    def add(self, call: CallState) -> None:
        self.calls.append(call)
        self._open[call.ref] = self._actionable[call.ref] = call

    def stage(self, change: Staged) -> CallState:
        call = self._open[change.ref]
        call.stage, call.key = change.stage, change.key or call.key
        call.arguments, call.handoff = change.arguments or call.arguments, change.handoff
        call.pinned, call.resume = change.pinned or call.pinned, change.resume or call.resume
        if change.pinned or change.stage in ("asked", "doubted"):
            call.asked_about = call.arguments or "{}"
        if change.stage in _WAITING:
            self._actionable.pop(call.ref, None)
        else:
            self._actionable[call.ref] = call
        return call

    def cancel(self, ref: str) -> None:
        call = self._actionable[ref] = self._open[ref]
        call.is_cancelled = True

    def resolve(self, result: Resolved, entry: Entry | None) -> CallState:
        call = self._open.pop(result.ref)
        self._actionable.pop(result.ref, None)
        call.result = result.model_copy(update={"text": entry.text}) if entry else result
        call.attachments, call.omitted = (entry.attachments, entry.omitted) if entry else ((), None)
        return call

    def has_handoff_before(self, call: CallState) -> bool:
        """Whether the model called for one earlier in this response, or another tool has asked for one."""
        chosen = any(other.stage == "chosen" for other in self.calls[: self.calls.index(call)])
        return chosen or any(other.result and other.result.handoff for other in self.calls)

    def withhold_results(self) -> None:
        for call in self.calls:
            if call.result:
                self.replace_result(call, prompts.result_withheld(call.result.outcome))

    def replace_result(self, call: CallState, remark: str) -> None:
        assert call.result
        call.result = call.result.model_copy(update={"text": remark, "version": None})
        call.attachments, call.omitted, self._results = (), None, []

    def withhold_arguments(self) -> None:
        if self.calls:
            calls = tuple(call.model_copy(update={"arguments": "{}"}) for call in self.output.calls)
            self.output = self.output.model_copy(update={"calls": calls, "edited": True})

    def items(self, *, with_text: bool) -> list[ViewItem]:
        """As the model sees it. Its text is part of the transcript, so a filter may have removed that."""
        if len(self._results) < len(self.calls):
            self._results = [
                Result(
                    call=call.call.id,
                    text=call.result.text,
                    attachments=call.attachments,
                    is_error=call.result.outcome != "ok",
                    finds=call.result.finds or (),
                    loads=call.loads,
                )
                for call in self.calls
                if call.result
            ]
        if with_text:
            return [self.output, *self._results]
        if not self.calls:
            return []
        return [self.output.model_copy(update={"text": "", "citations": (), "edited": True}), *self._results]
