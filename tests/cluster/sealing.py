"""Runs a file of tests where the only network is loopback, since `ray start` would otherwise reach outside.

    python tests/cluster/sealing.py partition.py [pytest's options]

The tests also get process ids of their own, so nothing that they start can outlive them.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/sbin"])


def _seal() -> list[str]:
    as_root = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
    namespaces = ["--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    # The shell stays, as process 1, to reap orphans.
    return ["unshare", *as_root, *namespaces, "sh", "-c", 'ip link set lo up && "$@"; exit $?', "sealed"]


def can_seal() -> bool:
    if not (shutil.which("unshare", path=PATH) and shutil.which("ip", path=PATH)):
        return False
    return subprocess.run([*_seal(), "true"], env={"PATH": PATH}, capture_output=True).returncode == 0


def run_sealed(file: str, store: str, *options: str) -> int:
    with tempfile.TemporaryDirectory(prefix="cb-", dir="/tmp") as home:  # Ray's sockets need a short path.
        # Ray asks cloud metadata addresses where it runs, unless this file exists.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith("RAY_")},
            "PATH": PATH,
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "off:",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": os.urandom(32).hex(),
            "SEALED_STORE": store,
        }
        pytest = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", f"--basetemp={home}/tests"]
        return subprocess.run([*_seal(), *pytest, HERE / file, *options], env=environment).returncode


if __name__ == "__main__":
    sys.path.insert(0, str(HERE.parent))
    from postgres_server import Postgres

    with Postgres() as postgres:
        sys.exit(run_sealed(sys.argv[1], postgres.url(), *sys.argv[2:]))
