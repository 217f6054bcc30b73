"""What user code is given while it runs in an agent."""

import hashlib
from collections.abc import Awaitable, Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal, Unpack

from callboard.messages import bounds
from callboard.messages.errors import TeamError
from callboard.messages.schedules import When, checked_schedule
from callboard.messages.steps import Scheduled
from callboard.messages.transcript import Entry
from callboard.team.names import suggestion
from callboard.team.tool_files import ToolFiles


class ReadOnlyData(dict[str, Any]):
    """`ctx.data` outside a tool, where a write would be lost. A dict, so that `json.dumps` takes it."""

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise TypeError("Only a tool can write to ctx.data.")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # A copy may be changed.


@dataclass(kw_only=True)
class Context:
    """Passed to tools that ask for it, and to instructions, conditions, guardrails and hooks."""

    conversation_id: str = ""
    owner: str | None = None
    """Whose conversation it is. A tool should look up that customer's records alone."""
    tenant: str | None = None
    """The account that pays for it."""
    turn: str = ""
    agent: str = ""
    assignment: str | None = None
    key: str = ""
    """In a tool: the same for every attempt at one call. Pass it on as an idempotency key."""
    transcript: tuple[Entry, ...] = ()
    """What this agent holds, which a filter may have narrowed."""
    input: Any = None
    """The typed input of the transfer that brought this agent into the turn, as JSON data."""
    data: dict[str, Any] = field(default_factory=dict)
    """The conversation's data. Only a tool can write to it. Its writes are stored with its result."""
    resources: Mapping[str, Any] = field(default_factory=dict)
    memo: MutableMapping[str, str] = field(default_factory=dict)
    """What this agent's tools have noted in this session. No model sees it. It is written as `data` is."""

    _targets: Sequence[str] = field(default=(), repr=False)
    _handoff: str | None = field(default=None, repr=False)
    _close: bool = field(default=False, repr=False)
    _scheduled: list[Scheduled] = field(default_factory=list, repr=False)
    _timers: int = field(default=0, repr=False)
    _unprompted: int = field(default=0, repr=False)
    _input: str | None = field(default=None, repr=False)
    _on_progress: Callable[[str], None] | None = field(default=None, repr=False)
    _workspaces: Callable[[str | None], ToolFiles] | None = field(default=None, repr=False)

    @property
    def files(self) -> ToolFiles:
        """Those of the agent's default workspace."""
        return self.workspace()

    def workspace(self, name: str | None = None) -> ToolFiles:
        if not self._workspaces:
            raise TeamError("Files are in the store, so this tool needs a team that runs, as in `rehearse`.")
        return self._workspaces(name)

    def progress(self, text: str) -> None:
        """From a tool: a `progress` event for those who watch now. It is not stored, and no model sees it."""
        if self.conversation_id and not self.key:
            raise TeamError("ctx.progress works only in a tool.")
        if self._on_progress:
            self._on_progress(str(text))

    def handoff(self, target: str) -> None:
        """From a tool: once this response's calls are answered, hand over to one of the agent's targets."""
        if target not in self._targets:
            hint = (
                "A worker or a background call cannot hand off."
                if self.assignment
                else suggestion(target, self._targets)
            )
            raise ValueError(f"{self.agent!r} has no handoff to {target!r}. {hint}")
        self._handoff = target

    def close(self) -> None:
        """From a tool: close the conversation when this turn ends."""
        self._close = True

    def schedule(self, text: str, *, delay: float | timedelta = 0, **when: Unpack[When]) -> str:
        """From a tool: a note that starts a turn whenever it falls due. It is set if the tool succeeds.

        Gives an id for `chat.wait` and `chat.cancel`.
        """
        if self.conversation_id and not self.key:
            raise TeamError("ctx.schedule works only in a tool.")
        text, seconds = bounds.check_note(text, delay)
        schedule = checked_schedule(seconds, **when)
        bounds.check_timers(self._timers + len(self._scheduled))
        bounds.check_unprompted(self._unprompted)
        # The same in every attempt at the call, as the tool may have given it to another service.
        digest = hashlib.sha256(f"{self.key} {len(self._scheduled)}".encode()).hexdigest()
        self._scheduled.append(
            Scheduled(turn=f"note_{digest[:20]}", text=text, delay=seconds, schedule=schedule)
        )
        return self._scheduled[-1].turn


def requests_of(ctx: Context | None) -> tuple[str | None, bool, Sequence[Scheduled]]:
    """What a tool asked for: a handoff, to close, and notes. A method would be public."""
    return (ctx._handoff, ctx._close, ctx._scheduled) if ctx else (None, False, ())


@dataclass(frozen=True)
class ModelCall:
    model: str
    instructions: str
    tools: tuple[str, ...]


@dataclass(frozen=True)
class ToolCall:
    tool: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Transfer:
    kind: Literal["handoff", "assignment"]
    target: str


Action = ModelCall | ToolCall | Transfer
Hook = Callable[[Context, Action, Callable[[], Awaitable[Any]]], Awaitable[Any]]
"""`async def hook(ctx, action, proceed)`, which returns `await proceed()`."""
Guardrail = Callable[[Context, Any], Any]
"""Returns None to pass, or a replacement. Raising `Blocked`, or returning False, blocks."""
Condition = Callable[[Context], bool | Awaitable[bool]]
