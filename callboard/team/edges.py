"""The edges of a team's graph: whom an agent may hand off to, and whom it may give work."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, get_args

from pydantic import BaseModel

from callboard.messages.errors import TeamError
from callboard.messages.files.values import Grant
from callboard.messages.filters import Filter, Redact
from callboard.team.checks import check_choice, check_count, check_seconds
from callboard.team.context import Condition
from callboard.team.limits import Limits
from callboard.team.names import check_name, tool_name
from callboard.team.signatures import check_schema, name_of


@dataclass(frozen=True)
class Edge:
    _prefix: ClassVar[str]

    target: str
    _: KW_ONLY
    filter: Filter | Sequence[Filter] | None = None
    """Narrows the transcript that crosses this edge. Several run in order."""
    input: type[BaseModel] | None = None
    """Takes the place of the tool's usual arguments."""
    when: Condition | None = None
    """The edge is offered to the model only while this holds."""
    files: Grant | None = None
    """What the receiver may do with the sender's files. With `"none"`, it has files of its own.

    By default a handoff may write and a worker may read, but an edge with a filter passes none.
    """

    def __post_init__(self) -> None:
        check_name(f"The target of a {type(self).__name__}", self.target)
        what = f"{type(self).__name__}({self.target!r})"
        for function in (*self.filters, *([] if self.when is None else [self.when])):
            if not callable(function):
                raise TeamError(f"{what}: filters and conditions must be functions, not {function!r}.")
            if getattr(function, "__module__", "") == "callboard.messages.filters" and hasattr(
                function, "__name__"
            ):
                raise TeamError(
                    f"{what}: call the filter to make it, as in filters.{function.__name__}(...)."
                )
        if self.files is not None:
            check_choice(f"{what}: files", self.files, get_args(Grant))
        if self.input is not None:
            check_schema(f"{what}: input", self.input)

    @property
    def tool_name(self) -> str:
        return tool_name(self._prefix, self.target)

    @property
    def filters(self) -> tuple[Filter, ...]:
        if isinstance(self.filter, list | tuple):
            return tuple(self.filter)
        return () if self.filter is None else (self.filter,)  # type: ignore[return-value]

    @property
    def redactions(self) -> tuple[Redact, ...]:
        """The filters that also apply to a task, an input or a correction."""
        return tuple(one for one in self.filters if isinstance(one, Redact))

    @property
    def filter_name(self) -> str | None:
        return ", ".join(map(name_of, self.filters)) or None


@dataclass(frozen=True)
class Handoff(Edge):
    """The target takes over the conversation, on later turns too."""

    _prefix = "transfer_to"


@dataclass(frozen=True, kw_only=True)
class Worker(Edge):
    """The target does one task, and its answer comes back to the assigner."""

    _prefix = "assign_to"

    share: Sequence[str] = ()
    """Names the assigner's tools whose results this worker is given."""
    timeout: float | None = None
    """Seconds for each attempt."""
    retries: int = 0
    """How often the worker goes on after a model's failure, an invalid answer or a timeout."""
    limits: Limits | None = None
    """Bounds one assignment and those below it, within the turn's own limits."""
    share_result: bool = False
    """Puts the answer into the assigner's transcript as a note, so that it travels with later transfers."""
    background: bool = False
    """The call is answered at once, and the worker's answer comes later, as a note."""
    supervise: bool = False
    """The assigner can correct the worker, check on it and send it back, and the worker can ask questions."""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "share", (self.share,) if isinstance(self.share, str) else tuple(self.share))
        if self.timeout is not None:
            check_seconds(f"Worker({self.target!r}): timeout", self.timeout)
        check_count(f"Worker({self.target!r}): retries", self.retries, least=0)
        if not isinstance(self.limits, Limits | None):
            raise TeamError(f"Worker({self.target!r}): limits must be Limits(...), not {self.limits!r}.")
