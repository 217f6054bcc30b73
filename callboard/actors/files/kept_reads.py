"""Reading files outside a tool. What is new to the session goes into its log, for a replay.

The store cannot say afterwards what was read, since it drops a content when its file changes.
"""

from collections.abc import AsyncIterator, Mapping
from typing import TYPE_CHECKING, Any

from callboard.actors.session.changes import FilesRead
from callboard.messages.files.client import FileClient
from callboard.messages.files.values import PART, File

if TYPE_CHECKING:
    from callboard.actors.job import JobContext

STEP_BYTES = PART
"""Of contents, so that no commit is large."""
SESSION_BYTES = 16 * PART
"""A log is held in its shard's memory, and goes to a replica in one frame."""


class KeptReads(FileClient):
    def __init__(self, reader: "JobContext", *args: Any) -> None:
        super().__init__(*args)
        self._reader, self._name = reader, self.location.workspace.name

    async def find(self, path: str) -> File | None:
        self._keep({path: (file := await super().find(path))})
        return file

    async def listing(self) -> dict[str, File]:
        files = await super().listing()
        self._keep({**dict.fromkeys(self._reader.session.files_seen.tree(self._name)), **files})
        return files

    async def contents(self, files: Mapping[str, File]) -> AsyncIterator[tuple[str, bytes]]:
        async for path, content in super().contents(files):
            digest = files[path].digest
            if digest not in self._reader.session.files_seen.digests and len(content) <= self._room():
                self._note(FilesRead(workspace=self._name, contents={digest: content}))
            yield path, content

    def _keep(self, found: Mapping[str, File | None]) -> None:
        seen = self._reader.session.files_seen.tree(self._name)
        if news := tuple((path, file) for path, file in found.items() if seen.get(path) != file):
            self._note(FilesRead(workspace=self._name, files=news))

    def _room(self) -> int:
        reads = (one for one in self._reader.unsaved.changes if isinstance(one, FilesRead))
        unsaved = sum(len(content) for one in reads for content in (one.contents or {}).values())
        return min(STEP_BYTES - unsaved, SESSION_BYTES - self._reader.session.files_seen.size)

    def _note(self, read: FilesRead) -> None:
        if not self._reader.channel.finished:  # Or the session in memory would be ahead of its log.
            self._reader.change(read)
