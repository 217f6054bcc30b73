"""Child processes that never outlive their owner, however the owner ends.

A killed owner cannot clean up, and a stuck child never notices that its input has closed. So this file also
runs as a script, which forks a watcher and then becomes the child. The watcher is not the child's parent,
because Ray kills an exiting actor's own children first. Only the standard library is imported, for speed.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO


def watched(command: Sequence[str]) -> list[str]:
    """The command, made to end with this process. Start it in a new session. Windows gets no watcher."""
    watcher = [] if os.name == "nt" else [sys.executable, "-I", "-S", __file__, str(os.getpid())]
    return [*watcher, *command]


def script(path: str) -> list[str]:
    """The command that runs one file, without importing Callboard or putting its folder on `sys.path`."""
    return [sys.executable, "-P", path]


@contextmanager
def child_process(
    command: Sequence[str], *, env: Mapping[str, str], stdout: IO[bytes], stderr: IO[bytes] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """Run `command` until it ends or the block does."""
    with subprocess.Popen(
        watched(command),
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=stderr,
        # These also keep Ctrl-C from the child: in a chat it may only cancel a turn.
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    ) as child:
        try:
            yield child
        finally:
            child.kill()


def _is_alive(pid: int) -> bool:
    with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as stat:
        return stat.read().rpartition(b") ")[2][:1] != b"Z"  # A zombie would still take the signal below.
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def _watch(owner: int, child: int) -> None:
    os.closerange(0, 3)  # Held open here, the child's pipes would hide its death.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    while os.getppid() == child and _is_alive(owner):
        time.sleep(0.1)
    # The child leads a process group, which holds whatever it has started and this watcher too.
    os.killpg(child, signal.SIGKILL)


def _become(owner: int, command: list[str]) -> None:
    child = os.getpid()
    if os.fork() == 0:
        try:
            _watch(owner, child)
        finally:
            os._exit(0)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"{command[0]} cannot be run: {error.strerror}.")


if __name__ == "__main__":
    _become(int(sys.argv[1]), sys.argv[2:])
