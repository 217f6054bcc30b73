"""A script that becomes an MCP server, and leaves a watcher behind that ends it when its replica is gone.

A killed replica cannot clean up, and a stuck server never notices that its input has closed. The watcher
is the server's child, not its parent, because Ray kills a leaving actor's own children first. It imports
only the standard library, to start at once.
"""

import os
import signal
import sys
import time


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def _watch(replica: int, server: int) -> None:
    os.closerange(0, 3)  # Held open here, the server's pipes would hide its death.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    while os.getppid() == server and _exists(replica):
        time.sleep(0.1)
    # The server leads a process group, which holds whatever it has started and this watcher too.
    os.killpg(server, signal.SIGKILL)


def _become(replica: int, command: list[str]) -> None:
    server = os.getpid()
    if os.fork() == 0:
        try:
            _watch(replica, server)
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
