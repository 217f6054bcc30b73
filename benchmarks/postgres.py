"""A throwaway PostgreSQL server with its default settings. As a child process, its time is counted."""

import os
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def server(folder: str) -> Iterator[str]:
    """Gives its URL. It listens only on a Unix socket in the folder."""
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    programs, data = Path(initdb).resolve().parent, f"{folder}/data"
    not_root = ["unshare", "--map-user=1000"] if os.geteuid() == 0 else []  # It refuses to run as root.
    making = [*not_root, programs / "initdb", "-D", data, "-U", "bench", "-A", "trust", "-E", "UTF8", "-N"]
    subprocess.run(making, check=True, capture_output=True)
    serving = [*not_root, programs / "postgres", "-D", data, "-k", folder, "-h", ""]
    with subprocess.Popen(serving, stderr=subprocess.DEVNULL) as postgres:
        try:
            while subprocess.run([programs / "pg_isready", "-q", "-h", folder, "-U", "bench"]).returncode:
                assert postgres.poll() is None, "PostgreSQL did not start"
                time.sleep(0.1)
            yield f"postgresql://bench@/postgres?host={folder}"
        finally:
            postgres.send_signal(signal.SIGINT)
