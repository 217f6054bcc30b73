"""Several tools that belong together, declared as one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from callboard.messages.files.values import WorkspaceTerms
from callboard.team.context import Context
from callboard.team.tools import Tool


class Toolkit:
    """Goes into an agent's `tools`. It travels to the replicas with the team."""

    workspace: WorkspaceTerms | None = None
    sets_timers = False
    """The model then also gets the tools that list and cancel them."""

    def tools(self) -> Sequence[Tool[..., Any]]:
        return ()

    def instructions(self) -> str:
        """Added to the agent's own."""
        return ""

    def resources(self) -> Mapping[str, Callable[[], Any]]:
        """Made once in each replica, as the agent's own are."""
        return {}

    def check(self) -> None:
        """Raises `TeamError` if the tools cannot work on this machine. It may block."""

    async def opening(self, ctx: Context) -> str | None:
        """A note for the model, at the start of each session."""
        return None


def check_toolkits(toolkits: Iterable[Toolkit]) -> None:
    for toolkit in dict.fromkeys(toolkits):
        toolkit.check()
