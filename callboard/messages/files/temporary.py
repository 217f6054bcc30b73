"""Temporary folders that are removed even if their process is killed: by the next one that starts."""

import shutil
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

_PREFIX = "callboard-files-"


def new_folder(owned: ExitStack) -> Path:
    """It counts as in use until `owned` is closed. Remove its parent, which only this user can enter."""
    root = Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve() / "workspace"
    owned.enter_context(_lock_of(root))
    root.mkdir()
    return root


def _unlock(folder: Path) -> None:
    folder.chmod(0o700)
    for inner in folder.iterdir():
        if inner.is_dir() and not inner.is_symlink():
            _unlock(inner)


def remove(place: Path) -> None:
    with suppress(OSError, RecursionError):
        if place.is_symlink() or not place.is_dir():
            place.unlink()
        else:
            _unlock(place)
            shutil.rmtree(place)


def remove_abandoned() -> None:
    """The folders of processes that were killed."""
    for root in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/workspace"):
        with suppress(Timeout, OSError), _lock_of(root):
            remove(root.parent)


def _lock_of(root: Path) -> BaseFileLock:
    return FileLock(root.with_name("lock"), timeout=0, thread_local=False)
