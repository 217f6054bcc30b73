"""Callboard on `ray start` nodes, as many as the variant says, each in a network namespace of its own.

The head has the program and the supervisor. The agents are on the other nodes, if there are any.
"""

import os
import secrets
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks.overhead.systems import direct
from callboard import Runtime

SETTLE_SECONDS = 3
_HEAD = "10.77.0.1"


def _ip(*commands: str, inside: tuple[str, ...] = ()) -> None:
    for command in commands:
        subprocess.run([*inside, "ip", *command.split()], check=True)


def _new_namespace(number: int) -> tuple[str, ...]:
    """Joined to the bridge. Gives the start of a command that runs inside it."""
    holder = subprocess.Popen(
        ["unshare", "--net", "sh", "-c", "echo; exec sleep 3600"], stdout=subprocess.PIPE
    )
    assert holder.stdout and holder.stdout.readline()
    inside = ("nsenter", f"--net=/proc/{holder.pid}/ns/net")
    _ip(
        f"link add to{number} type veth peer name cable netns {holder.pid}",
        f"link set to{number} master hub up",
    )
    _ip("link set lo up", f"addr add 10.77.0.{number}/24 dev cable", "link set cable up", inside=inside)
    return inside


def _start_node(number: int, *options: str, inside: tuple[str, ...] = ()) -> None:
    command = [
        *(*inside, sys.executable, "-u", "-m", "ray.scripts.scripts", "start", "--block", *options),
        *(f"--node-ip-address=10.77.0.{number}", "--object-store-memory=100000000", "--disable-usage-stats"),
    ]
    node = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert node.stdout and any("Ray runtime started" in line for line in node.stdout), "Ray did not start"


@asynccontextmanager
async def running(url: str, folder: str, variant: str) -> AsyncIterator[Callable[[], Any]]:
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Run this through benchmarks/offline."
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")  # Or Ray asks for cloud metadata.
    os.environ.update(HOME=folder, RAY_TMPDIR=folder, RAY_USAGE_STATS_REPORT_URL="off:")
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    import ray  # It reads the mode as it is imported.

    others, address = range(2, int(variant) + 1), f"{_HEAD}:6379"
    _ip("link add hub type bridge", f"addr add {_HEAD}/24 dev hub", "link set hub up")
    try:
        _start_node(1, "--head", f"--num-cpus={0 if others else 2}", "--include-dashboard=false")
        for number in others:
            _start_node(number, f"--address={address}", "--num-cpus=2", inside=_new_namespace(number))
        team = direct.team(url.replace("0.0.0.0", _HEAD))
        async with Runtime(team, address=address, store=os.path.join(folder, "bench.db")) as runtime:
            await runtime.ready()
            yield lambda: partial(direct.talk, runtime.conversation())
            actors = (await runtime.status()).actors
            assert len({one.node for one in actors}) == int(variant) and not any(
                one.restarts for one in actors
            )
    finally:
        ray.shutdown()
        for _, name in socket.if_nameindex()[1:]:
            _ip(f"link delete {name}")
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()
