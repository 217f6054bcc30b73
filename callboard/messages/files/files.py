"""A workspace's files, as an application or a tool uses them."""

import asyncio
import builtins
import logging
import os
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from pathlib import Path

from callboard.messages.errors import InvalidInput, NotFound
from callboard.messages.files import disk, paths
from callboard.messages.files.draft import Draft, check_file, check_room
from callboard.messages.files.values import PART, File

Folder = str | os.PathLike[str]

log = logging.getLogger("callboard")


class Files:
    """Paths are relative, with slashes, as in `src/app.py`."""

    def __init__(self, draft: Callable[[], AbstractAsyncContextManager[Draft]]) -> None:
        """An application's draft is committed as each method ends, and a tool's with its result."""
        self._draft = draft

    async def get(self, path: str) -> bytes:
        """Raises `NotFound`."""
        async with self._draft() as draft:
            return await draft.get(paths.checked(path))

    async def put(self, path: str, content: bytes | str) -> None:
        """Text is stored as UTF-8. A file that could be run stays so."""
        if not isinstance(content, bytes | bytearray | memoryview | str):
            raise InvalidInput(f"A file's content is bytes or text, not {type(content).__name__}.")
        try:
            data = content.encode() if isinstance(content, str) else bytes(content)
        except UnicodeEncodeError as error:
            raise InvalidInput(f"The text for {path!r:.200} cannot be UTF-8 ({error}). Give bytes.") from None
        async with self._draft() as draft:
            old = await draft.client.find(path := paths.checked(path))
            await draft.put(path, data, bool(old and old.is_executable))

    async def delete(self, path: str) -> None:
        """Raises `NotFound`."""
        async with self._draft() as draft:
            if not await draft.find(path := paths.checked(path)):
                raise NotFound(f"There is no file {path!r}.")
            draft.change(path, None)

    async def info(self, path: str) -> File | None:
        """Its `size`, its SHA-256 `digest` and when it was `changed_at`. None if there is no such file."""
        async with self._draft() as draft:
            return await draft.find(paths.checked(path))

    async def list(self, folder: str = "") -> builtins.list[str]:
        """The sorted paths of all files, or of those below a folder."""
        return [*await self.details(folder)]

    async def details(self, folder: str = "") -> dict[str, File]:
        """As `list`, with the `info` of each."""
        inside = paths.checked(folder, may_be_root=True)
        async with self._draft() as draft:
            found = await draft.listing()
        below = (path for path in found if not inside or f"{path}/".startswith(f"{inside}/"))
        return {path: found[path] for path in sorted(below) if not path.endswith("/")}

    async def contents(self, wanted: Iterable[str]) -> AsyncIterator[tuple[str, bytes]]:
        """Each of these files that exists, with its path. For many files it is much faster than `get`."""
        async with self._draft() as draft:
            found = await draft.listing()
            async for pair in draft.contents(
                {path: found[path] for path in map(paths.checked, wanted) if path in found}
            ):
                yield pair

    async def put_folder(self, folder: Folder) -> None:
        """Add all of a folder on this machine, or else nothing. Links and Python's caches stay out."""
        async with self._draft() as draft:
            with _explained(folder, "read"):
                found = await asyncio.to_thread(_files_in, os.fspath(folder))
                check_room(
                    draft.client.location.workspace, len(found), sum(status.st_size for *_, status in found)
                )
                while found:
                    for path, content, is_executable in await asyncio.to_thread(_read_some, found):
                        await draft.put(path, content, is_executable)

    async def save(self, folder: Folder) -> None:
        """Write all files into a folder on this machine. Other files that are in it stay."""
        async with self._draft() as draft:
            found = await draft.listing()
            with _explained(folder, "written"):
                Path(folder).mkdir(parents=True, exist_ok=True)
                await write_out(draft, Path(folder).resolve(), found)


async def put_all(files: Files, found: Iterable[tuple[str, bytes, bool]]) -> None:
    """All or nothing. Each is a checked path, its content, and whether it can be run."""
    async with files._draft() as draft:
        for path, content, is_executable in found:
            await draft.put(path, content, is_executable)


async def get_all(files: Files) -> AsyncIterator[tuple[str, File, bytes]]:
    """From one listing: the folders that were stored empty, whose paths end with a slash, then the files."""
    async with files._draft() as draft:
        found = dict(sorted((await draft.listing()).items()))
        for path in [path for path in found if path.endswith("/")]:
            yield path, found.pop(path), b""
        async for path, content in draft.contents(found):
            yield path, found[path], content


async def write_out(draft: Draft, root: Path, files: dict[str, File]) -> None:
    def write(some: builtins.list[tuple[str, bytes]]) -> None:
        for path, content in some:
            disk.write(root, path, content, files[path].is_executable)

    some, size = [], 0
    async for path, content in draft.contents(files):
        some.append((path, content))
        if (size := size + len(content)) >= 4 * PART:
            await asyncio.to_thread(write, some)
            some, size = [], 0
    await asyncio.to_thread(write, some)


def _files_in(folder: str) -> builtins.list[tuple[str, str, os.stat_result]]:
    def leave_out(place: str, is_cache: bool) -> None:
        if not is_cache:
            log.warning("%s is a link or a device, so it was not put into the workspace.", place)

    found = builtins.list(disk.walk(folder, leave_out))
    for path, _, status in found:
        paths.checked(path)
        check_file(path, status.st_size)
    return found


def _read_some(
    found: builtins.list[tuple[str, str, os.stat_result]],
) -> builtins.list[tuple[str, bytes, bool]]:
    some, size = [], 0
    while found and size < 4 * PART:
        path, place, status = found.pop()
        some.append((path, b"" if path.endswith("/") else disk.read(place), disk.is_executable(status)))
        size += status.st_size
    return some


@contextmanager
def _explained(folder: Folder, done: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidInput(f"{error.filename or folder} cannot be {done}: {error.strerror}.") from None
