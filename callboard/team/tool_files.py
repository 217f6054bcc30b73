"""What `ctx.files` offers."""

from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from callboard.messages.files.files import Folder


@dataclass(slots=True)
class OnDisk:
    path: Path
    changed: list[str] = field(default_factory=list)
    """Once the block has ended: the paths that were written or removed in it."""
    left_out: list[str] = field(default_factory=list)
    """Likewise what a workspace cannot hold, such as links."""


class ToolFiles(Protocol):
    """The methods of `Files`. An async function awaits them, and a plain one just calls them.

    What a tool changes is stored with its result, and only if it succeeds.
    """

    can_write: bool
    since: float
    """When the agent took up this turn or assignment, to compare with a file's `changed_at`."""

    def get(self, path: str, /) -> Any: ...
    def put(self, path: str, content: bytes | str, /) -> Any: ...
    def delete(self, path: str, /) -> Any: ...
    def info(self, path: str, /) -> Any: ...
    def list(self, folder: str = "", /) -> Any: ...
    def details(self, folder: str = "", /) -> Any: ...
    def put_folder(self, folder: Folder, /) -> Any: ...
    def save(self, folder: Folder, /) -> Any: ...
    def contents(self, wanted: Iterable[str], /) -> AsyncIterator[tuple[str, bytes]]: ...

    def on_disk(self) -> AbstractAsyncContextManager[OnDisk]:
        """The files in a temporary folder, for a program. Its changes go into the workspace."""
