"""Running a program until it ends or passes a bound.

The bounds are watched from outside. The kernel's own count each process alone, or do not bind root.
"""

import os
import selectors
import shutil
import subprocess
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from callboard.toolkits.sandbox import CommandResult

_PAUSE = 0.05


class Bounds(NamedTuple):
    seconds: float
    memory: int
    processes: int
    disk: int
    output: int


def run_bounded(
    arguments: Sequence[str], files: Sequence[int], folder: Path, bounds: Bounds, cancel: threading.Event
) -> CommandResult:
    """The program's one child must be the first process of a namespace, whose end is the end of them all."""
    began, output, stopped = time.monotonic(), bytearray(), None
    disk, next_look = _DiskWatch(folder, bounds.disk), began + _PAUSE
    with (
        subprocess.Popen(
            arguments,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={"PATH": os.defpath},
            cwd="/",
            pass_fds=files,
            start_new_session=True,
        ) as process,
        selectors.DefaultSelector() as selector,
    ):
        assert process.stdout
        selector.register(process.stdout, selectors.EVENT_READ)
        try:
            while not (stopped or cancel.is_set()):
                if selector.select(_PAUSE):
                    # The program itself holds the pipe open until it ends.
                    if not (more := os.read(process.stdout.fileno(), 1 << 16)):
                        process.wait()
                        break
                    output += more
                if len(output) > bounds.output:
                    stopped = f"it printed more than {bounds.output:,} bytes."
                elif (now := time.monotonic()) - began > bounds.seconds:
                    stopped = f"it ran for more than {bounds.seconds:g} seconds."
                elif now >= next_look:
                    stopped = _excess(process.pid, bounds) or disk.excess()
                    next_look = time.monotonic() + _PAUSE
        finally:
            _end(process)
    text = output[: bounds.output].decode(errors="replace")
    return CommandResult(text, None if stopped else process.returncode, stopped)


def _end(process: subprocess.Popen[bytes]) -> None:
    while process.poll() is None:
        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children():
                child.kill()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_PAUSE)


def _excess(pid: int, bounds: Bounds) -> str | None:
    found = psutil.Process(pid).children(recursive=True)[1:]
    threads = resident = 0
    for one in found:
        with suppress(psutil.Error):
            threads += one.num_threads()
            resident += one.memory_info().rss
        if threads > bounds.processes:
            return f"it had more than {bounds.processes:,} processes and threads."
    # Counting each shared page once is slow, so it is done only in doubt.
    if resident > bounds.memory and sum(map(_own_memory, found)) > bounds.memory:
        return f"it took more than {bounds.memory:,} bytes of memory."
    return None


def _own_memory(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        return process.memory_full_info().pss
    with suppress(psutil.Error):
        return process.memory_info().rss
    return 0


class _DiskWatch:
    """Others write to the same disk, so its free space only says when to measure the folder."""

    def __init__(self, folder: Path, bound: int) -> None:
        self._folder, self._bound = folder, bound
        self._free = shutil.disk_usage(folder).free

    def excess(self) -> str | None:
        free = shutil.disk_usage(self._folder).free
        self._free = max(self._free, free)
        if self._free - free < self._bound // 8:
            return None
        self._free, size = free, 0
        for inside, _, names in os.walk(self._folder):
            for name in names:
                with suppress(OSError):
                    size += os.lstat(os.path.join(inside, name)).st_blocks * 512
        return f"its files took more than {self._bound:,} bytes." if size > self._bound else None
