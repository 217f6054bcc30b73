"""One writer's view of a tree: the stored files, and over them the changes that it has yet to commit."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress

from callboard.messages.errors import CallboardError, InvalidInput, NotFound
from callboard.messages.files.client import ContentGone, FileClient
from callboard.messages.files.values import (
    ABSENT,
    FILE_BYTES,
    FILES,
    PART,
    File,
    FileChange,
    FileWrite,
    WorkspaceTerms,
)
from callboard.messages.values import new_id


def check_room(workspace: WorkspaceTerms, count: int, size: int) -> None:
    if size > workspace.max_bytes:
        raise InvalidInput(
            f"The workspace {workspace.name!r} would hold {size:,} bytes, and its limit is "
            f"{workspace.max_bytes:,} (max_bytes)."
        )
    if count > FILES:
        raise InvalidInput(
            f"The workspace {workspace.name!r} would hold {count:,} files, and the limit is {FILES:,}."
        )


def check_file(path: str, size: int) -> None:
    if size > FILE_BYTES:
        raise InvalidInput(f"The file {path!r} has {size:,} bytes, and the limit for one is {FILE_BYTES:,}.")


class Draft:
    def __init__(self, client: FileClient, refusal: str | None = None) -> None:
        """`refusal` says why nothing may be written."""
        self.client, self.refusal = client, refusal
        self.id = new_id("write")
        self._changes: dict[str, File | None] = {}
        self._read: dict[str, str] = {}
        self._size = 0
        self._has_uploaded = False

    async def find(self, path: str) -> File | None:
        """A later change to the file stands only if nobody else has changed it since."""
        if path in self._changes:
            return self._changes[path]
        file = await self.client.find(path)
        self.rely_on(path, file)
        return file

    def rely_on(self, path: str, file: File | None) -> None:
        if path not in self._changes:
            self._read.setdefault(path, file.digest if file else ABSENT)

    async def listing(self) -> dict[str, File]:
        stored = await self.client.listing()
        if not self._changes:
            return stored
        return {path: file for path, file in (stored | self._changes).items() if file}

    async def get(self, path: str) -> bytes:
        gone = None
        while (file := await self.find(path)) and file != gone:
            with suppress(ContentGone):
                return (await anext(self.contents({path: file})))[1]
            gone = file
        raise NotFound(f"There is no file {path!r} in the workspace {self.client.location.workspace.name!r}.")

    async def contents(self, files: Mapping[str, File]) -> AsyncIterator[tuple[str, bytes]]:
        await self.client.flush(self.id)
        async for found in self.client.contents(files):
            yield found

    async def put(self, path: str, content: bytes, is_executable: bool = False) -> File:
        check_file(path, len(content))
        is_large = len(content) > PART
        file = (
            await asyncio.to_thread(File.of, content, is_executable)
            if is_large
            else File.of(content, is_executable)
        )
        self.change(path, file)
        self._has_uploaded = True
        await self.client.upload(self.id, file, content)
        return file

    def change(self, path: str, file: File | None) -> None:
        """The store must already have its content, or be given it."""
        if self.refusal:
            raise InvalidInput(self.refusal)
        size = self._size + (file.size if file else 0) - getattr(self._changes.get(path), "size", 0)
        check_room(self.client.location.workspace, 0, size)
        self._changes[path], self._size = file, size

    async def finish(self) -> FileWrite | None:
        """Uploads the rest. The write can then be committed from any process."""
        await self.client.flush(self.id)
        changes = tuple(FileChange(path, file, self._read.get(path)) for path, file in self._changes.items())
        return FileWrite(id=self.id, location=self.client.location, changes=changes) if changes else None

    async def discard(self) -> None:
        """Frees what was uploaded. Without this, the store does so when the job ends, or after a day."""
        if self._has_uploaded:
            with suppress(CallboardError):
                await self.client.give_up(self.id)
