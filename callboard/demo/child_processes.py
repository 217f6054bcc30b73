"""Child processes that never outlive their owner, however the owner ends.

A killed owner cannot clean up, so this file also runs as a script between the owner and its child. It
ends the child when the owner says so or is gone. It imports only the standard library, to start at once.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO

PR_SET_PDEATHSIG = 1


def script(path: str) -> list[str]:
    """The command that runs one file, without importing Callboard or putting its folder on `sys.path`."""
    return [sys.executable, "-P", path]


@contextmanager
def child_process(
    command: Sequence[str], *, env: Mapping[str, str], stdout: IO[bytes], stderr: IO[bytes] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """Run `command` until it ends or the block does. The process given ends with the command's status."""
    watchdog = subprocess.Popen(
        [*script(__file__), str(os.getpid()), *command],
        env=env,
        stdin=subprocess.PIPE,
        stdout=stdout,
        stderr=stderr,
        # Ctrl-C is the owner's to interpret: in a chat it may only cancel a turn.
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )
    try:
        yield watchdog
    finally:
        # Closing the pipe is not enough, since a fork of the owner may hold it open.
        watchdog.communicate(b".")


def _watch(owner: int, command: Sequence[str]) -> int:
    try:
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            preexec_fn=_die_with_parent if sys.platform == "linux" else None,
        )
    except OSError as error:
        print(error, file=sys.stderr)
        return 127
    signal.signal(signal.SIGTERM, lambda *_: child.kill())
    release = threading.Thread(target=os.read, args=(sys.stdin.fileno(), 1), daemon=True)
    release.start()
    # On Windows a virtual environment's launcher stands in between, so only the pipe tells.
    while child.poll() is None and release.is_alive() and (os.name == "nt" or os.getppid() == owner):
        release.join(0.1)
    child.kill()
    status = child.wait()
    return status if status >= 0 else 128 - status  # A signal, as a shell reports it.


def _die_with_parent() -> None:
    """Covers the case in which the watchdog itself is killed."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


if __name__ == "__main__":
    sys.exit(_watch(int(sys.argv[1]), sys.argv[2:]))
