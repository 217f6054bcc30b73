"""Where a replay steps into an agent's work. Outside a replay, a role has no playback."""

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from callboard.actors.job import JobContext
    from callboard.actors.session.exchanges import CallState
    from callboard.actors.tools.execution import ToolResult


class Playback(Protocol):
    async def before_job(self, job: "JobContext") -> None: ...

    async def before_model_call(self, job: "JobContext") -> None: ...

    async def result(self, job: "JobContext", call: "CallState") -> "ToolResult":
        """In place of running the tool."""

    def now(self, job: "JobContext") -> float | None:
        """In place of a workflow's clock."""
