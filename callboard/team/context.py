"""What user code is given while it runs in an agent."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from callboard.messages.transcript import Entry
from callboard.team.names import suggestion


@dataclass(kw_only=True)
class Context:
    """Passed to tools that ask for it, and to instructions, conditions, guardrails and hooks."""

    conversation_id: str = ""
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
    """The conversation's data. A tool's writes are stored with its result; others' are discarded."""
    resources: Mapping[str, Any] = field(default_factory=dict)

    _targets: Sequence[str] = field(default=(), repr=False)
    _handoff: str | None = field(default=None, repr=False)
    _close: bool = field(default=False, repr=False)

    def handoff(self, target: str) -> None:
        """From a tool: once this response's calls are answered, hand over to one of the agent's targets."""
        if target not in self._targets:
            hint = "A worker cannot hand off." if self.assignment else suggestion(target, self._targets)
            raise ValueError(f"{self.agent!r} has no handoff to {target!r}. {hint}")
        self._handoff = target

    def close(self) -> None:
        """From a tool: close the conversation when this turn ends."""
        self._close = True


def wishes_of(ctx: Context | None) -> tuple[str | None, bool]:
    """The handoff that a tool asked for, and whether it asked to close. A method would be public."""
    return (ctx._handoff, ctx._close) if ctx else (None, False)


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
"""Returns None to pass, or a replacement. Raising, or returning False, blocks."""
Condition = Callable[[Context], bool | Awaitable[bool]]
