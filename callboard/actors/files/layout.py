"""A tree of files laid out in a folder, for programs. It is kept between uses, so only changes are moved."""

import asyncio
import hashlib
import os
import stat
import threading
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

from callboard.messages.files import disk, paths, temporary
from callboard.messages.files.client import ContentGone
from callboard.messages.files.draft import Draft, check_file, check_room
from callboard.messages.files.files import write_out
from callboard.messages.files.values import File
from callboard.team.tool_files import OnDisk

_IDLE_SECONDS = 300
_CLOCK_STEP = 20_000_000
"""Nanoseconds. Two writes that are closer together may leave a file with the same times."""
_READ_WRITE = stat.S_IRUSR | stat.S_IWUSR
_EMPTY = File.of(b"")

Signature = tuple[int, int, int, int]


class Layout:
    def __init__(self) -> None:
        self._root: Path | None = None
        self._files: dict[str, File] = {}
        self._signatures: dict[str, Signature] = {}
        """Of the files that are known to be as `_files` has them."""
        self._lock = asyncio.Lock()
        self._owned = ExitStack()
        self._idle: asyncio.TimerHandle | None = None

    @asynccontextmanager
    async def use(self, draft: Draft) -> AsyncIterator[OnDisk]:
        """What is changed in the block goes into the draft, unless that may not be written to."""
        async with self._lock:
            if self._idle:
                self._idle.cancel()
            try:
                folder = OnDisk(await self._bring_up_to_date(draft))
                yield folder
                await self._read_back(draft, folder)
            except BaseException:
                self.close()
                raise
            self._idle = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self.close)

    def close(self) -> None:
        if self._idle:
            self._idle.cancel()
        if self._root:
            threading.Thread(target=temporary.remove, args=(self._root.parent,)).start()
        self._owned.close()
        self._root, self._files, self._signatures = None, {}, {}

    async def _bring_up_to_date(self, draft: Draft) -> Path:
        if not self._root:
            self._root = temporary.new_folder(self._owned)
        gone = None
        while True:
            wanted = await draft.listing()
            stale = [path for path, file in self._files.items() if wanted.get(path, ())[:3] != file[:3]]
            if stale:
                await asyncio.to_thread(self._unlink, self._root, stale)
            if not (missing := {path: file for path, file in wanted.items() if path not in self._files}):
                return self._root
            try:
                await write_out(draft, self._root, missing)
            except ContentGone:
                if wanted == gone:
                    raise
                gone = wanted
                await asyncio.to_thread(self._unlink, self._root, list(missing))
            else:
                self._files |= missing
                await asyncio.to_thread(self._sign, self._root, list(missing))
                return self._root

    def _unlink(self, root: Path, stale: list[str]) -> None:
        for path in stale:
            self._files.pop(path, None)
            self._signatures.pop(path, None)
            if not path.endswith("/"):
                (root / path).unlink(missing_ok=True)
            for folder in paths.folders_of(path):
                if f"{folder}/" not in self._files:
                    with suppress(OSError):  # It has other files.
                        (root / folder).rmdir()

    def _sign(self, root: Path, written: list[str]) -> None:
        for path in written:
            self._trust(path, os.lstat(f"{root}/{path}"))

    def _trust(self, path: str, status: os.stat_result) -> None:
        if time.time_ns() - status.st_ctime_ns > _CLOCK_STEP:
            self._signatures[path] = _signature(status)

    async def _read_back(self, draft: Draft, folder: OnDisk) -> None:
        before = self._files
        self._files, places = await asyncio.to_thread(self._scan, draft, folder)
        removed = before.keys() - self._files.keys()
        folder.changed = sorted(path for path in (*places, *removed) if not path.endswith("/"))
        if draft.refusal:
            return
        for path in (*removed, *places):
            # An empty folder is only a mark, which any number of commands may set or take away.
            if not path.endswith("/"):
                draft.rely_on(path, before.get(path))
            if path in removed or path.endswith("/"):
                draft.change(path, self._files.get(path))
            else:
                content = await asyncio.to_thread(disk.read, places[path])
                await draft.put(path, content, self._files[path].is_executable)

    def _scan(self, draft: Draft, folder: OnDisk) -> tuple[dict[str, File], dict[str, str]]:
        """The files as they are now, and the place of each that is new or changed."""
        root, files, places = str(folder.path), {}, {}

        def leave_out(place: str, is_cache: bool = False) -> None:
            folder.left_out += [] if is_cache else [os.path.relpath(place, root)]
            temporary.remove(Path(place))

        found = list(disk.walk(root, leave_out, unlock=True))
        size = sum(status.st_size for path, _, status in found if not path.endswith("/"))
        if size > sum(file.size for file in self._files.values()) or len(found) > len(self._files):
            check_room(draft.client.location.workspace, len(found), size)
        for path, place, status in found:
            if self._signatures.get(path) == _signature(status):
                files[path] = self._files[path]
            elif path in files or not (path in self._files or paths.is_clean(path)):
                leave_out(place)
            else:
                place, files[path] = _examined(root, path, place, status)
                self._signatures.pop(path, None)
                self._trust(path, status)
                if files[path][:3] != self._files.get(path, ())[:3]:
                    places[path] = place
        self._signatures = {path: one for path, one in self._signatures.items() if path in files}
        return files, places


def _examined(root: str, path: str, place: str, status: os.stat_result) -> tuple[str, File]:
    if path.endswith("/"):
        return place, _EMPTY
    check_file(path, status.st_size)
    if place != (spelled := f"{root}/{path}"):  # In another form of Unicode, which a later step would miss.
        os.renames(place, place := spelled)
    # The store keeps no such mode, so neither does the folder.
    if status.st_mode & _READ_WRITE != _READ_WRITE:
        os.chmod(place, status.st_mode | _READ_WRITE)
    with open(place, "rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return place, File(digest, status.st_size, disk.is_executable(status))


def _signature(status: os.stat_result) -> Signature:
    return status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino
