"""What a workflow's function is given."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar, overload

from pydantic import BaseModel

from callboard.messages.transcript import Entry
from callboard.team.agent import Agent

T = TypeVar("T")


class WorkflowContext(ABC):
    """All that a workflow does goes through here, so that it is recorded and never done twice."""

    conversation_id: str
    owner: str | None
    tenant: str | None

    @overload
    async def assign(self, worker: Agent[T], task: str | BaseModel, *, session: str | None = None) -> T: ...
    @overload
    async def assign(self, worker: str, task: str | BaseModel, *, session: str | None = None) -> Any: ...
    @abstractmethod
    async def assign(self, worker: Agent | str, task: str | BaseModel, *, session: str | None = None) -> Any:
        """The worker's answer, as its `output` type or as text. Raises `WorkerFailed`.

        Assignments with the same `session` name run one after the other, and the worker remembers them.
        """

    @overload
    async def call(self, tool: Callable[..., Awaitable[T]], /, **arguments: Any) -> T: ...
    @overload
    async def call(self, tool: Callable[..., T], /, **arguments: Any) -> T: ...
    @overload
    async def call(self, tool: str, /, **arguments: Any) -> Any: ...
    @abstractmethod
    async def call(self, tool: Callable[..., Any] | str, /, **arguments: Any) -> Any:
        """Run one of the workflow's tools, and give its result as its annotated type. Raises `ToolFailed`."""

    @abstractmethod
    async def sleep(self, seconds: float) -> None:
        """A timer that outlives every process."""

    @abstractmethod
    async def now(self) -> float:
        """Seconds since 1970. A replay reads the same time as the first run did."""

    @abstractmethod
    async def say(self, text: str) -> None:
        """Tell the user how the work is going. The message is no part of any transcript."""

    @abstractmethod
    def patched(self, name: str) -> bool:
        """False in a turn that had passed this point before the code had this name, and True otherwise."""

    @abstractmethod
    def handoff(self, target: Agent | str, input: BaseModel | None = None) -> None:
        """Hand the conversation over once the function returns."""

    @property
    @abstractmethod
    def transcript(self) -> tuple[Entry, ...]: ...

    @property
    @abstractmethod
    def data(self) -> Mapping[str, Any]:
        """The conversation's data. To change it, call a tool."""
