"""`ray start` nodes and the `callboard` command, for tests that sealing.py runs."""

import asyncio
import json
import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
from helpers import until

_QUICK_HEALTH_CHECKS = {
    "health_check_initial_delay_ms": 1_000,
    "health_check_period_ms": 1_000,
    "health_check_timeout_ms": 5_000,
    "health_check_failure_threshold": 3,
}


def wait_until(condition):
    return asyncio.run(until(condition, seconds=300))


class Nodes:
    def __init__(self, head: str, autoscaling: Path | None = None) -> None:
        assert "SEALED_STORE" in os.environ, "Run this file through sealing.py."
        assert [name for _, name in socket.if_nameindex() if not name.startswith("cable")] == ["lo"]
        self.address = f"{head}:6379"
        self._processes: dict[str, subprocess.Popen] = {}
        settings = f"--system-config={json.dumps(_QUICK_HEALTH_CHECKS)}"
        monitor = f"--autoscaling-config={autoscaling}" if autoscaling else "--no-monitor"
        self._start(
            head, ["--head", "--port=6379", "--num-cpus=0", "--include-dashboard=false", monitor, settings]
        )

    def add(self, ip: str, *options: str, inside: tuple[str, ...] = ()) -> None:
        self._start(ip, [f"--address={self.address}", "--num-cpus=2", *options], inside)

    def _log(self, ip: str) -> Path:
        return Path.home() / f"{ip}.log"

    def _start(self, ip: str, options: list[str], inside: tuple[str, ...] = ()) -> None:
        first_port = 20_000 + 1_000 * len(self._processes)
        command = [
            *(*inside, sys.executable, "-u", "-m", "ray.scripts.scripts", "start", "--block", *options),
            *(f"--node-ip-address={ip}", "--object-store-memory=100000000", "--disable-usage-stats"),
            *(f"--min-worker-port={first_port}", f"--max-worker-port={first_port + 999}"),
            *("--dashboard-agent-listen-port=0", "--include-log-monitor=false"),
        ]
        with self._log(ip).open("w") as log:
            node = self._processes[ip] = subprocess.Popen(command, cwd=Path.home(), stdout=log, stderr=log)
        # One at a time: nodes that start together on one machine choose the same names for their sockets.
        wait_until(lambda: node.poll() is not None or "Ray runtime started" in self._log(ip).read_text())
        assert node.poll() is None, self._log(ip).read_text()

    def kill(self, ip: str) -> None:
        """As a power cut would: every process of the node at once."""
        starter = psutil.Process(self._processes[ip].pid)
        for process in [starter, *starter.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._processes[ip].wait()


def callboard(*arguments, cwd=None, fails=False, prelude="", **environment) -> str:
    program = f"{prelude}\nfrom callboard.cli.main import main\nmain()"
    ran = subprocess.run(
        [sys.executable, "-P", "-c", program, *map(str, arguments)],
        cwd=cwd or Path.home(),
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == int(fails) and "Traceback" not in ran.stderr, ran.stdout + ran.stderr
    return ran.stderr if fails else ran.stdout
