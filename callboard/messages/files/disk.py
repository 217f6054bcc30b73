"""Reading a folder on disk, and writing into one. No link is followed."""

import os
import stat
import unicodedata
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from callboard.messages.errors import InvalidInput

_CACHES = frozenset({"__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache"})
_NO_LINK = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_BINARY", 0)


def walk(
    folder: str,
    leave_out: Callable[[str, bool], None],
    inside: str = "",
    skip: Collection[str] = (),
    *,
    unlock: bool = False,
) -> Iterator[tuple[str, str, os.stat_result]]:
    """Each file and empty folder: its path in a workspace, its place on disk, and its status.

    `leave_out` is given the place of all else, and whether that is only a cache.
    With `unlock`, each folder is first given back to its owner, whatever a program has made of its mode.
    """
    if unlock and (mode := os.lstat(folder).st_mode) & stat.S_IRWXU != stat.S_IRWXU:
        os.chmod(folder, mode | stat.S_IRWXU)
    is_empty = True
    with os.scandir(folder) as found:
        entries = [entry for entry in found if entry.name not in skip]
    for entry in entries:
        name = entry.name if entry.name.isascii() else unicodedata.normalize("NFC", entry.name)
        status = entry.stat(follow_symlinks=False)
        if stat.S_ISREG(status.st_mode):
            is_empty = False
            yield inside + name, entry.path, status
        elif stat.S_ISDIR(status.st_mode) and name not in _CACHES:
            is_empty = False
            yield from walk(entry.path, leave_out, f"{inside}{name}/", skip, unlock=unlock)
        else:
            leave_out(entry.path, name in _CACHES)
    if is_empty and inside:
        yield inside, folder, os.lstat(folder)


def is_executable(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and bool(status.st_mode & stat.S_IXUSR)


def read(place: str) -> bytes:
    with open(os.open(place, os.O_RDONLY | _NO_LINK), "rb") as file:
        return file.read()


def write(root: Path, path: str, content: bytes, executable: bool) -> Path:
    """What is there is replaced and not written to, since it may be a link."""
    place = root / path
    folder = place if path.endswith("/") else place.parent
    if not folder.resolve().is_relative_to(root):
        raise InvalidInput(f"{folder} leads outside {root}, so {path!r} was not written.")
    folder.mkdir(parents=True, exist_ok=True)
    if not path.endswith("/"):
        place.unlink(missing_ok=True)
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | _NO_LINK
        with open(os.open(place, flags, 0o777 if executable else 0o666), "wb") as file:
            file.write(content)
    return place
