"""An agent's private log. A session is these changes, applied in order; the supervisor never reads them."""

from typing import Annotated, Literal

from pydantic import Field

from callboard.messages.codec import Codec
from callboard.messages.envelopes import Outcome
from callboard.messages.errors import FailureCode
from callboard.messages.files.values import File, FileWrite
from callboard.messages.steps import DataWrite, Scheduled
from callboard.messages.transcript import Omitted
from callboard.messages.values import Value
from callboard.models.view import Cursor, Output

Stage = Literal[
    "new",
    "announced",
    "asked",
    "approved",
    "started",
    "writing",
    "merging",
    "doubted",
    "cleared",
    "deferred",
    "eliciting",
    "questioned",
    "asking",
    "assigned",
    "chosen",
    "sleeping",
    "cancelling",
]
"""Where an unanswered call stands.

`writing` has returned, and its files are yet to be committed. `merging` waits likewise for its data.
`doubted` asks a person after a crash, `cleared` passed its checks before it went to the background,
`eliciting` waits for input that an MCP server has asked for, and is `cleared` again by the answer.
`questioned` waits for a `Person`, `asking` for the assigner, and `chosen` is the winning handoff.
"""
ResultForm = Literal["json", "none", "lost", "asked", "failed", "cancelled"]
"""What a result's text stands for, unless it is plain text. A `lost` one is of a tool that did its work."""


class JobStarted(Value):
    """A new job begins. Every call of the one before has been answered."""

    kind: Literal["joined"] = "joined"
    job: str
    task: str | None = None
    """Names a worker's task, which is the same for every attempt at it."""
    resumes: bool | None = None
    """The job goes on where the last one stopped, and has no new message or task."""
    redo: tuple[str, ...] | None = None
    """The calls of a workflow that the end of the last job cut short."""
    call: str | None = None
    """In a named session: the assigner's call, after which a shared answer is named."""
    compensates: bool | None = None
    """It only lets a workflow that was cancelled run its `finally` blocks."""
    follows: bool | None = None
    """It continues a supervised assignment, whose question may still be open."""


class InputBlocked(Value):
    """The job's message or task did not pass the guardrails, so there is nothing to resume."""

    kind: Literal["input_blocked"] = "input_blocked"


class GuardrailBroke(Value):
    """On this entry or envelope. The job has failed, and has taken in nothing."""

    kind: Literal["guardrail_broke"] = "guardrail_broke"
    id: str


class TranscriptSet(Value):
    """The transcript becomes its first `keep` entries, then `ids`.

    A worker's starts as its assignment's, which the supervisor keeps, so none is stored twice.
    """

    kind: Literal["took"] = "took"
    keep: int
    ids: tuple[str, ...]


class NoteAdded(Value):
    """Words for this agent alone: a task, a handoff's input, or a request to repair an answer."""

    kind: Literal["briefed"] = "briefed"
    author: str
    text: str
    input: str | None = None


class Corrected(Value):
    """A message has reached a worker at work."""

    kind: Literal["corrected"] = "corrected"
    author: str
    text: str
    result: str | None = None
    """The id of the note, if it is the outcome of the worker's own background worker."""
    omitted: Omitted | None = None


class ReminderAdded(Value):
    kind: Literal["cued"] = "cued"
    text: str


class Excerpt(Value):
    """`text`, followed by the part `start:end` of a known text."""

    text: str = ""
    start: int = 0
    end: int = 0

    def whole(self, known: str) -> str:
        return self.text + known[self.start : self.end]


class Prompted(Value):
    """A model was called, and shown the view as it stands. What is None is as in the session's last call."""

    kind: Literal["prompted"] = "prompted"
    ms: int
    waited_ms: int | None = None
    setup: str | None = None
    """The digest of a `Setup`."""
    private: tuple[int, str, int] | None = None
    """A `PrivateSetup` as JSON: so many characters of the last one, new text, and so many of its end."""
    error: FailureCode | None = None
    trial: bytes | None = None
    """Further changes, which were made for this call alone."""
    summarised: Excerpt | None = None
    """In place of the view: the text to be summarised, against that of the view."""
    summary: str | None = None

    def private_setup(self, last: str) -> str:
        head, text, tail = self.private or (len(last), "", 0)
        return last[:head] + text + last[len(last) - tail :]


class Responded(Value):
    """The model's response. If it has an `entry`, that holds its text and citations."""

    kind: Literal["responded"] = "responded"
    position: int
    output: Output
    entry: str | None = None
    refs: tuple[str, ...] = ()
    """Our id for each call, since a provider's may repeat."""
    cursor: Cursor | None = None
    conversation: str
    tokens: int = 0
    input_tokens: int | None = None


class Staged(Value):
    kind: Literal["staged"] = "staged"
    ref: str
    stage: Stage
    arguments: str | None = None
    key: str | None = None
    handoff: str | None = None
    """What a deferred call's function asked for."""
    pinned: str | None = None
    """The validated values of the arguments, which are the ones to run."""
    resume: str | None = None
    """What a call that has asked for input is to go on from."""


class CallOpened(Value):
    """The one call of a job that no model drives: a background call, or the question to a person."""

    kind: Literal["call_opened"] = "call_opened"
    ref: str
    name: str
    arguments: str = ""
    input: str | None = None


class Detached(Value):
    """A call goes to the background under this key."""

    kind: Literal["detached"] = "detached"
    ref: str
    key: str


class Resolved(Value):
    kind: Literal["resolved"] = "resolved"
    ref: str
    outcome: Outcome
    text: str
    entry: str | None = None
    """Holds a long result or one with attachments, in place of `text`."""
    note: str | None = None
    handoff: str | None = None
    form: ResultForm | None = None
    code: FailureCode | None = None
    exact: str | None = None
    """For a workflow: the result's exact form."""
    handle: str | None = None
    """Of the supervised worker that the call concerned."""
    is_kept: bool | None = None
    """It stays word for word."""
    version: str | None = None
    """Of the part of the team that it gives, such as a skill."""
    finds: tuple[str, ...] | None = None
    """The tools on demand that a search has found."""

    @property
    def has_done_its_work(self) -> bool:
        """Then a retry must not make the call again, even if its result was lost."""
        return self.outcome == "ok" or self.form == "lost"


class Returned(Value):
    """What a tool gave, and asked for. It stands once what it wrote to the conversation's data has merged."""

    kind: Literal["returned"] = "returned"
    ref: str
    text: str
    entry: str | None = None
    """Holds its attachments, and a long text."""
    form: ResultForm | None = None
    exact: str | None = None
    handoff: str | None = None
    close: bool = False
    notes: tuple[Scheduled, ...] = ()
    memo: dict[str, str] | None = None
    files: tuple[FileWrite, ...] | None = None
    write: DataWrite | None = None
    """With `files`: what is to be merged after them."""


class Noted(Value):
    """What a tool wrote to `ctx.memo`."""

    kind: Literal["noted"] = "noted"
    memo: dict[str, str]


class Opened(Value):
    """What the agent's toolkits tell the model ahead of all else, if anything."""

    kind: Literal["opened"] = "opened"
    text: str


class CursorDropped(Value):
    kind: Literal["cursor_dropped"] = "cursor_dropped"


class Compacted(Value):
    """The model sees `summary` in place of everything up to `position`."""

    kind: Literal["compacted"] = "compacted"
    position: int
    summary: str
    kept: tuple[int, ...] | None = None
    """The positions of the request or the task that is being worked on, which stays word for word."""


class ContentHidden(Value):
    """The provider refused part of the view, so remarks stand in for it."""

    kind: Literal["withheld"] = "withheld"
    part: Literal["results", "arguments", "result_attachments", "messages", "attachments", "opening"] = (
        "results"
    )
    """The first two are those of the last response, and the notes since then count as results.

    `result_attachments` are those of every result so far.
    """
    originals: tuple[str, ...] = ()
    """For the last two: whose."""


class MessageRejected(Value):
    """The provider refused a message, so no later transfer brings it back."""

    kind: Literal["shunned"] = "shunned"
    originals: tuple[str, ...]


class ResultsClipped(Value):
    """The model sees only so many characters of each result and note at `position`."""

    kind: Literal["clipped"] = "clipped"
    position: int
    characters: int


class SetAside(Value):
    """Each of these results gets an id, and the model sees only so many `characters` of it."""

    kind: Literal["set_aside"] = "set_aside"
    keys: tuple[str, ...]
    """The refs of calls, and the ids of notes."""
    characters: int
    reader: str


class Outdated(Value):
    """The team has changed, so a remark stands in place of the results that have these versions."""

    kind: Literal["outdated"] = "outdated"
    versions: tuple[str, ...]


class RunStarted(Value):
    """A workflow's function is called."""

    kind: Literal["run_started"] = "run_started"
    input: str
    exact: str | None = None
    turn: str | None = None
    """If the workflow is in control."""


class CallMade(Value):
    """A workflow's call. If the run already has this one, that was cut short and is made again."""

    kind: Literal["call_made"] = "call_made"
    ref: str
    name: str
    arguments: str
    session: str | None = None
    number: int
    """How many equal calls came before it."""
    position: int
    exact: str | None = None


class CallCancelled(Value):
    kind: Literal["call_cancelled"] = "call_cancelled"
    ref: str


class ResultReused(Value):
    """A workflow asks again for a call whose result it has not been given since a retry."""

    kind: Literal["result_reused"] = "result_reused"
    ref: str


class Marked(Value):
    """What else a replay must find as it was: the time, the data, a patch or a message."""

    kind: Literal["marked"] = "marked"
    key: str
    value: str = ""


class RunFailed(Value):
    kind: Literal["run_failed"] = "run_failed"
    causes: tuple[str, ...]
    """The failed calls that a retry makes again."""
    has_tasks: bool | None = None
    """Tasks of the function were still waiting."""


class RunCancelled(Value):
    """The function's tasks are cancelled here. The calls that follow are its clean-up."""

    kind: Literal["run_cancelled"] = "run_cancelled"


class FilesRead(Value):
    """What code outside a tool found, and the session had not seen so. Only a replay needs it."""

    kind: Literal["files_read"] = "files_read"
    workspace: str
    files: tuple[tuple[str, File | None], ...] = ()
    contents: dict[str, bytes] | None = None
    """By digest."""


class RemoteStep(Value):
    """Where a `Remote` stands with the agent elsewhere."""

    kind: Literal["remote_step"] = "remote_step"
    conversation: str
    stage: Literal["sending", "working", "unsent", "doubted", "ended"]
    """An `unsent` message is known not to have arrived, and a `doubted` one may have."""
    message: str = ""
    keys: tuple[str, ...] = ()
    """Of the entries that the message is made of."""
    context: str | None = None
    task: str | None = None
    question: str | None = None
    """Names the task's question, until the answer has led to something new."""
    questions: int = 0
    is_overtaken: bool = False
    """The task has gone on from an answer that was in doubt, and not from the newest message."""

    @property
    def is_open(self) -> bool:
        """Whether a task may be running there."""
        return self.stage in ("sending", "working")


RunChange = CallMade | CallCancelled | ResultReused | Marked | RunFailed | RunCancelled
Change = (
    JobStarted
    | TranscriptSet
    | NoteAdded
    | Corrected
    | ReminderAdded
    | Prompted
    | Responded
    | Staged
    | CallOpened
    | Detached
    | Returned
    | Noted
    | Opened
    | Resolved
    | CursorDropped
    | Compacted
    | ContentHidden
    | MessageRejected
    | ResultsClipped
    | SetAside
    | Outdated
    | InputBlocked
    | GuardrailBroke
    | RunStarted
    | RunChange
    | RemoteStep
    | FilesRead
)

CHANGES: Codec[list[Change]] = Codec(list[Annotated[Change, Field(discriminator="kind")]])
