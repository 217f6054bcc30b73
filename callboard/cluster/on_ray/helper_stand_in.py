"""Takes the place of one of the two helper processes that a Ray node insists on, at a tenth of its memory.

The dashboard's helper has nothing to do in an embedded Ray. The one that sets up runtime environments
replaces this process when it is first called, and Ray repeats that call. This runs as a script, with the
helper's own command as its arguments, and imports neither Ray nor Callboard.
"""

import os
import select
import socket
import sys

_DASHBOARD_PORTS = ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port")
_ON_DEMAND = "--runtime-env-agent-port"
_UNUSED = -1


def _stand_in(command: list[str]) -> None:
    options = dict(argument.split("=", 1) for argument in command if "=" in argument)
    listeners = [socket.create_server(("127.0.0.1", 0))] if _ON_DEMAND in options else []
    port = listeners[0].getsockname()[1] if listeners else _UNUSED
    for name in ("runtime_env_agent_port",) if listeners else _DASHBOARD_PORTS:
        path = os.path.join(options["--session-dir"], f"{name}_{options['--node-id']}")
        with open(f"{path}.new", "w") as file:
            file.write(str(port))
        os.replace(file.name, path)  # The node waits for this file.
    # Standard input is a pipe from the node, which becomes readable only when the node is gone.
    if sys.stdin not in select.select([sys.stdin, *listeners], [], [])[0]:
        os.execv(sys.executable, [sys.executable, "-u", *command, f"{_ON_DEMAND}={port}"])


if __name__ == "__main__":
    _stand_in(sys.argv[1:])
