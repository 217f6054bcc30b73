"""The requests about one tree of files, in frames of a bounded size."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from callboard.messages import requests as q
from callboard.messages.errors import Conflict, InvalidInput, StoreError
from callboard.messages.files.values import (
    PART,
    Access,
    File,
    FileWrite,
    Listing,
    Location,
    WorkspaceTerms,
    memory_of,
)
from callboard.messages.ownership import Ownership

Ask = Callable[[Location, q.Request[Any]], Awaitable[Any]]

_FILES_AT_ONCE = 400


def locate(workspace: WorkspaceTerms, access: Access, conversation: str, whose: Ownership) -> Location:
    owner, tenant = whose
    if workspace.scope == "conversation":
        return Location(
            conversation=conversation, owner=owner, tenant=tenant, space=access.space, workspace=workspace
        )
    if owner is None:
        raise InvalidInput(
            f"The workspace {workspace.name!r} belongs to the conversation's owner, and this one has none. "
            "Begin it with runtime.conversation(id, owner=...)."
        )
    return Location(
        conversation=memory_of(owner, tenant),
        owner=owner,
        tenant=tenant,
        space=access.member,
        workspace=workspace,
    )


class ContentGone(Conflict):
    """The file was replaced while it was being read."""


@dataclass(slots=True)
class TreeCopy:
    """A tree as it was last listed, so that the next listing need only have the changes."""

    version: str | None = None
    files: dict[str, File] = field(default_factory=dict)


class FileClient:
    def __init__(
        self, ask: Ask, location: Location, job: str | None = None, copy: TreeCopy | None = None
    ) -> None:
        """With `job`, nothing is stored once that is over."""
        self.location = location
        self._ask = ask
        self._job = job if location.workspace.scope == "conversation" else None
        self._copy = copy or TreeCopy()
        self._unsent: list[tuple[str, int, bytes]] = []
        self._unsent_bytes = 0

    async def find(self, path: str) -> File | None:
        listing = await self._ask(self.location, q.ListFiles(tree=self.location.tree, path=path))
        file: File | None = listing.files.get(path)
        return file

    async def listing(self) -> dict[str, File]:
        version, files = self._copy.version, self._copy.files
        request = q.ListFiles(tree=self.location.tree, since=version)
        listing: Listing = await self._ask(self.location, request)
        files = listing.files if listing.removed is None else files | listing.files
        for path in listing.removed or ():
            files.pop(path, None)
        self._copy.version, self._copy.files = listing.version, files
        return files

    async def contents(self, files: Mapping[str, File]) -> AsyncIterator[tuple[str, bytes]]:
        for group in groups_of(files.items()):
            parts: dict[str, list[bytes]] = {file.digest: [] for _, file in group}
            for part in range(max(len(file.parts) for _, file in group)):
                found = await self._ask(self.location, q.GetContents(digests=tuple(parts), part=part))
                for digest, data in found.items():
                    parts[digest].append(data)
            for path, file in group:
                yield path, await _verified(path, file, parts[file.digest])

    async def upload(self, write: str, file: File, content: bytes) -> None:
        """The last few are sent by `flush`."""
        for part in file.parts:
            self._unsent.append((file.digest, part, content[part * PART : (part + 1) * PART]))
            self._unsent_bytes += len(self._unsent[-1][2])
            if self._unsent_bytes >= PART or len(self._unsent) >= _FILES_AT_ONCE:
                await self.flush(write)

    async def flush(self, write: str) -> None:
        parts, self._unsent, self._unsent_bytes = self._unsent, [], 0
        if parts:
            await self._ask(self.location, q.PutContents(write=write, parts=tuple(parts), job=self._job))

    async def write(self, write: FileWrite) -> None:
        """Raises `Conflict` if a file is no longer as it was read, and `InvalidInput` past a limit."""
        await self._ask(self.location, q.WriteFiles(write=write, job=self._job))

    async def give_up(self, write: str) -> bool:
        """Frees what was uploaded for it. Gives False if it is too late, since the write stands."""
        nothing = FileWrite(id=write, location=self.location, changes=())
        return not await self._ask(self.location, q.WriteFiles(write=nothing))


def groups_of(files: Iterable[tuple[str, File]]) -> Iterator[list[tuple[str, File]]]:
    group: list[tuple[str, File]] = []
    size = 0
    for path, file in files:
        if group and (size + file.size > PART or len(group) >= _FILES_AT_ONCE):
            yield group
            group, size = [], 0
        group.append((path, file))
        size += file.size
    yield from [group] if group else ()


async def _verified(path: str, file: File, parts: list[bytes]) -> bytes:
    if len(parts) < len(file.parts):
        raise ContentGone(f"The file {path!r} was changed while it was being read. Try again.")
    digest = hashlib.sha256()
    for number, part in enumerate(parts):
        digest.update(part)
        if number:
            await asyncio.sleep(0)
    if digest.hexdigest() != file.digest:
        raise StoreError(f"The file {path!r} has been altered in the store. Restore it from a backup.")
    return b"".join(parts)
