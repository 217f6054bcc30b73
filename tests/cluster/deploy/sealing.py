"""Runs a file of tests where the only network is loopback, since `ray start` would otherwise reach outside.

    python tests/cluster/deploy/sealing.py partition.py [pytest's options]

The tests also get process ids of their own, so nothing that they start can outlive them.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

HERE = Path(__file__).parent
_SEAL = [
    HERE.parents[2] / "benchmarks/offline",
    *("unshare", "--pid", "--fork", "--kill-child", "--mount-proc"),
    *("sh", "-c", '"$@"; exit $?', "sealed"),  # The shell stays, as process 1, to reap orphans.
]


def can_seal() -> bool:
    return subprocess.run([*_SEAL, "true"], capture_output=True).returncode == 0


def run_sealed(file: str, store: str, *options: str) -> int:
    pytest = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider"]
    return run_command_sealed(
        lambda home: [*pytest, f"--basetemp={home}/tests", HERE / file, *options], store
    )


def run_command_sealed(command_for: Callable[[str], list], store: str) -> int:
    """`command_for` is given the home folder."""
    with tempfile.TemporaryDirectory(prefix="cb-", dir="/tmp") as home:  # Ray's sockets need a short path.
        # Ray asks cloud metadata addresses where it runs, unless this file exists.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith("RAY_")},
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "off:",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": os.urandom(32).hex(),
            # Ray would start idle workers on each node, and again for each program that joins.
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "SEALED_STORE": store,
        }
        return subprocess.run([*_SEAL, *command_for(home)], env=environment).returncode


if __name__ == "__main__":
    sys.path.insert(0, str(HERE.parents[1]))
    from postgres_server import Postgres

    with Postgres() as postgres:
        sys.exit(run_sealed(sys.argv[1], postgres.url(), *sys.argv[2:]))
