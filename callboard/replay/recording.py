"""A conversation as a replay needs it: what came from outside, and what the team did. It is kept as JSON."""

import json
import re
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from callboard.actors.session.changes import ResultForm
from callboard.messages.envelopes import Outcome
from callboard.messages.errors import InvalidInput, Problem
from callboard.messages.files.values import File
from callboard.messages.steps import Scheduled
from callboard.messages.transcript import Attachment, Entry
from callboard.messages.usage import Usage
from callboard.messages.values import Data
from callboard.messages.waits import Takeover
from callboard.team.signatures import mismatches

_OUR_IDS = re.compile(r"\b(assignment|note)_[0-9a-f]{20}\b")


def canonical_json(value: Any) -> str:
    """The same for equal JSON. The ids that Callboard gives a model are new in each run, so are left out."""
    return _OUR_IDS.sub(r"\1", json.dumps(value, sort_keys=True))


def call_text(tool: str, arguments: Any) -> str:
    return f"{tool}({json.dumps(arguments, ensure_ascii=False)})"


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class TraceStep(_Part):
    """Something that a member did."""

    kind: Literal["tool_call", "approval", "handoff", "assignment", "return"]
    agent: str
    name: str
    """The tool, the target, or how an assignment ended."""
    arguments: dict[str, Any] | None = None
    text: str | None = None
    steps: list["TraceStep"] = Field(default_factory=list)
    """Those of an assignment's worker."""
    ends_response: bool | None = None
    """Whether the model's response led to no further step. None if a cut leaves that open."""


class RecordedInput(_Part):
    """A user's message or a note."""

    turn: str
    entry: Entry
    data: Data | None = None
    client_tools: str | None = None
    after_calls: int = 0
    """For one that steered a turn: how many model calls the members in control had made in it."""
    takeover: Takeover | None = None


class RecordedResult(_Part):
    """What a tool's function gave, and what it asked for through its context."""

    tool: str
    arguments: dict[str, Any]
    outcome: Outcome
    text: str
    form: ResultForm | None = None
    exact: str | None = None
    attachments: tuple[Attachment, ...] = ()
    handoff: str | None = None
    written: Data = Field(default_factory=dict)
    erased: tuple[str, ...] = ()
    memo: dict[str, str] | None = None
    close: bool = False
    notes: tuple[Scheduled, ...] = ()
    asker: str | None = None
    """The name of the assignment that called it, if it was one."""
    was_cut: bool = False
    """Its worker was stopped while it ran. It is listed so that it takes no other call's result."""


class RecordedAnswer(_Part):
    """What came of an approval or a pending call."""

    to: Literal["approval", "pending"]
    name: str
    """The tool, or the person."""
    arguments: dict[str, Any] | None = None
    """None for a person, whose task is free text."""
    asker: str | None = None
    """The name of the assignment that waited, if it was one."""
    outcome: Literal["approved", "denied", "ok", "error", "expired"] | None = None
    text: str | None = None
    """The reason, the error, or the result as JSON."""
    exact: str | None = None
    edited: str | None = None
    handoff: str | None = None
    by: str | None = None
    messages: list[RecordedInput] = Field(default_factory=list)
    """Those that reached the person before they answered."""


class RecordedWork(_Part):
    """The nth piece of background work of its kind in the conversation."""

    assigner: str
    worker: str
    tool: str | None = None
    nth: int
    was_cancelled: bool = False
    reached: int = 0
    """Its place when it was cancelled. Its assigner hears what it had done, and may follow it up."""
    alarms: int | None = None
    """How many of its timers had rung by then."""


class RecordedCue(_Part):
    """What happened beside a member at a place in its work: staff wrote to it, or its worker went on."""

    member: str
    """The name of an assignment, or for the members in control, the id of the turn."""
    is_worker: bool = False
    at: int
    text: str | None = None
    by: str | None = None
    work: str | None = None
    until: int | None = None
    """The place that this work had reached. None for its end."""
    stop: Literal["cancel", "withdraw", "hold", "drop"] | None = None
    """With "hold", a worker waits until its assigner is cut off. With "drop", until that gives up on it."""
    turn: str | None = None
    """The turn that its outcome was waiting to begin."""
    failure: Problem | None = None
    """A timeout or an outage of the member itself. Without `work`, `stop` is its own too."""
    alarms: int | None = None
    """For a workflow that was cut off: how many of its timers had rung."""

    @property
    def is_ending(self) -> bool:
        return bool(self.failure or (self.stop and not self.work))


class RecordedRead(_Part):
    """How the files differed from what a session's code had last seen of them outside a tool."""

    member: str
    """As a cue's."""
    agent: str
    visit: int
    """Which of that agent's jobs it was, counting from 1."""
    at: int
    """After so many responses and results in that job."""
    workspace: str
    files: dict[str, File | None]


class RecordedTurn(_Part):
    """A turn with its retries. One that background work starts also holds that work."""

    id: str
    input: RecordedInput | None = None
    work: RecordedWork | None = None
    data: Data = Field(default_factory=dict)
    """What the application had set since the turn before."""
    retries: int = 0
    steering: list[RecordedInput] = Field(default_factory=list)
    results: list[RecordedResult] = Field(default_factory=list)
    answers: list[RecordedAnswer] = Field(default_factory=list)
    times: list[float] = Field(default_factory=list)
    """What workflows read from their clock."""
    openings: dict[str, list[str]] = Field(default_factory=dict)
    """By agent: what its toolkits told it as each of its sessions began."""
    opening_memos: dict[str, list[dict[str, str]]] = Field(default_factory=dict)
    """What they wrote to `ctx.memo` at each of those."""

    steps: list[TraceStep] = Field(default_factory=list)
    calls: dict[str, int] = Field(default_factory=dict)
    """By agent: the model calls that no outage ended."""
    usage: Usage = Usage()
    status: Literal["done", "failed", "cut_short"] = "cut_short"
    """A turn is cut short by a cancel or an outage, or by being still open."""
    code: str | None = None
    agent: str = ""
    text: str = ""
    output: Any = None


class Recording(_Part):
    format: Literal[1]
    conversation: str
    owner: str | None = None
    tenant: str | None = None
    history: tuple[Entry, ...] = ()
    turns: list[RecordedTurn]
    cues: list[RecordedCue] = Field(default_factory=list)
    reads: list[RecordedRead] = Field(default_factory=list)
    contents: dict[str, str] = Field(default_factory=dict)
    """Of the files that were so read: by digest, in base64."""

    def save(self, path: Path) -> None:
        path.write_text(self.model_dump_json(indent=2, exclude_defaults=True) + "\n", encoding="utf-8")


def load_recording(path: Path) -> Recording:
    try:
        return Recording.model_validate(json.loads(path.read_bytes()))
    except OSError as error:
        raise InvalidInput(f"{path} cannot be read: {error.strerror}.") from None
    except ValueError as error:
        why = mismatches(error) if isinstance(error, ValidationError) else error
        raise InvalidInput(
            f"{path} is not a file that `callboard replay --save` wrote ({why!s:.300})."
        ) from None
