"""What a workspace needs of whatever runs its commands."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, slots=True)
class CommandResult:
    output: str
    """Standard output and error, as they came."""
    exit_code: int | None
    stopped: str | None = None
    """The bound that ended the command, in words for the model."""


class Sandbox(ABC):
    """Subclass it to run commands in a container, say. An instance travels to the replicas with the team."""

    seconds: float = 120
    """The longest that a command runs."""
    network: bool = False
    """Whether a command can have effects outside its folder. It is then never run twice."""

    @abstractmethod
    def check(self) -> None:
        """Raises `TeamError`, with the remedy, if no command could be confined on this machine."""

    @abstractmethod
    async def run(self, command: str, folder: Path, read_only: Mapping[str, Path]) -> CommandResult:
        """Run a shell command in `folder`, which it sees as `/workspace`.

        `read_only` has further folders, by the path at which it sees each. No process of the command may
        be left when this returns or is cancelled.
        """
