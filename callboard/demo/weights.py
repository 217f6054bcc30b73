"""The local model's file in the user's cache. It is either whole or absent, and is made only once."""

import importlib.util
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock
import platformdirs

from callboard.child_processes import child_process, script
from callboard.demo import download
from callboard.messages.errors import CallboardError
from callboard.team.checks import install_extra

MODEL_NAME = "granite-4.0-350m"

DOWNLOAD_MB = 715
CONVERTED_MB = 380


def weights_path() -> Path:
    """Where the converted model is kept, whether or not it is there yet."""
    cache = os.environ.get("CALLBOARD_CACHE") or platformdirs.user_cache_dir("callboard", appauthor=False)
    return Path(cache).expanduser().absolute() / f"{MODEL_NAME}-{download.REVISION[:8]}-q8_0.gguf"


def ensure_weights() -> Path:
    """The converted model, which is fetched first if it is not cached. Otherwise nothing is contacted."""
    weights = weights_path()
    try:
        if not weights.is_file():
            _require_extra()
            weights.parent.mkdir(parents=True, exist_ok=True)
            with _one_at_a_time(weights.with_suffix(".lock")):
                if not weights.is_file():
                    _make(weights)
    except OSError as error:
        raise _cannot_write(weights.parent, str(error)) from error
    return weights


def _require_extra() -> None:
    missing = [name for name in ("huggingface_hub", "gguf", "numpy") if not importlib.util.find_spec(name)]
    if missing:
        raise CallboardError(f"Fetching the local model needs {', '.join(missing)}. {install_extra('local')}")


@contextmanager
def _one_at_a_time(path: Path) -> Iterator[None]:
    lock = filelock.FileLock(path)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        _say("Waiting for another process that is fetching the local model.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _make(weights: Path) -> None:
    from callboard.demo.convert import convert  # Needs the extra.

    scratch = weights.with_suffix(".partial")
    shutil.rmtree(scratch, ignore_errors=True)  # What a killed process left.
    free_mb = shutil.disk_usage(weights.parent).free // 10**6
    if free_mb < DOWNLOAD_MB + CONVERTED_MB:
        raise _cannot_write(weights.parent, f"only {free_mb} MB are free")
    try:
        scratch.mkdir()
        _say(f"Downloading {download.REPOSITORY} ({DOWNLOAD_MB} MB), once, into {weights.parent}")
        _download(scratch)
        _say("Converting it for llama.cpp.")
        draft = scratch / weights.name
        try:
            convert(scratch, draft)
        except (ValueError, LookupError) as error:
            raise CallboardError(
                f"The download of {download.REPOSITORY} is damaged ({error}) and was discarded. Try again."
            ) from error
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.replace(weights)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _download(folder: Path) -> None:
    with tempfile.TemporaryFile() as report:
        with child_process(
            [*script(download.__file__), str(folder)], env=os.environ, stdout=report
        ) as process:
            status = process.wait()
        report.seek(0)
        reason = report.read().decode(errors="replace").strip() or f"stopped with status {status}"
    if status == download.CANNOT_WRITE:
        raise _cannot_write(folder.parent, reason)
    if status != 0:
        raise CallboardError(
            f"Could not download {download.REPOSITORY} ({reason}). Check that huggingface.co can be reached, "
            "or name a mirror in HF_ENDPOINT, and try again. `callboard demo --scripted` needs no download."
        )


def _cannot_write(cache: Path, reason: str) -> CallboardError:
    return CallboardError(
        f"Cannot keep the local model in {cache} ({reason}). It needs {DOWNLOAD_MB + CONVERTED_MB} MB while "
        f"it is fetched and {CONVERTED_MB} MB afterwards. Free some space, or set CALLBOARD_CACHE to a "
        "folder that you can write to."
    )


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
