"""A small process that kills its parent once the parent's event loop stands still.

A deployment's manager watches the other actors, and this watches the manager, which Ray then restarts.
It runs as a script and imports neither Ray nor Callboard, so it costs far less than an actor.
"""

import asyncio
import os
import select
import signal
import subprocess
import sys
from contextlib import suppress

_TICK = 0.25


async def keep_watched(patience: float) -> None:
    """Until cancelled. This process is killed if the running loop stands still for `patience` seconds."""
    command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(patience)]
    while True:
        with suppress(BrokenPipeError):  # The watchdog itself was killed.
            await _feed(command)


async def _feed(command: list[str]) -> None:
    with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0) as watchdog:
        assert watchdog.stdin
        os.set_blocking(watchdog.stdin.fileno(), False)
        try:
            while True:
                await asyncio.sleep(_TICK)
                watchdog.stdin.write(b".")
        finally:
            watchdog.kill()


def _watch(parent: int, patience: float) -> None:
    # Counted in ticks, so a pause of the whole machine is not held against the parent.
    silence = 0.0
    while silence < patience:
        if not select.select([0], [], [], _TICK)[0]:
            silence += _TICK
        elif os.read(0, 4_096):
            silence = 0
        else:
            return
    if os.getppid() == parent:
        os.kill(parent, signal.SIGKILL)


if __name__ == "__main__":
    _watch(int(sys.argv[1]), float(sys.argv[2]))
