"""A small real model for trying Callboard without a key, served quietly on loopback by llama.cpp."""

import http.client
import importlib.util
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO

from callboard.child_processes import child_process, script
from callboard.demo import llama_wheel
from callboard.demo.weights import MODEL_NAME, ensure_weights
from callboard.messages.errors import CallboardError
from callboard.team.checks import install_extra
from callboard.team.model import Model, Price

HOST = "127.0.0.1"
CONTEXT_TOKENS = 8192
OUTPUT_TOKENS = 512  # A model this small sometimes repeats itself for ever.
PROMPT_CACHE_MIB = 512
MOST_THREADS = 4
START_SECONDS = 120

TUNING = {
    # Idle threads should sleep, not spin: the cores are shared with Ray.
    "OMP_WAIT_POLICY": "passive",
    "KMP_BLOCKTIME": "0",
    # conda-forge builds llama-server without AVX, and there the default attention is five times slower.
    "LLAMA_ARG_FLASH_ATTN": "off",
    "LLAMA_ARG_CACHE_TYPE_K": "f32",
    "LLAMA_ARG_CACHE_TYPE_V": "f32",
}


@contextmanager
def local_model() -> Iterator[Model]:
    """Serve the model on a free loopback port until the block ends. The first use downloads it."""
    server = find_server()  # First, so that nobody downloads what they cannot run.
    with serve(server, ensure_weights()) as base_url:
        yield Model(
            MODEL_NAME,
            # On its Responses API, llama.cpp ignores output schemas and reports a cut-off reply as whole.
            api="chat",
            price=Price(0, 0),
            base_url=base_url,
            vendor="llama.cpp",
            settings={"temperature": 0, "max_tokens": OUTPUT_TOKENS},
            context_window=CONTEXT_TOKENS,
        )


def find_server() -> list[str]:
    """The command of `llama-server` on PATH, or else of the one in the `local` extra."""
    if program := shutil.which("llama-server"):
        return [program]
    if importlib.util.find_spec("xllamacpp"):
        return script(llama_wheel.__file__)
    raise CallboardError(
        f"The local model needs a server, and llama-server is not on PATH. {install_extra('local')}"
    )


@contextmanager
def serve(server: Sequence[str], weights: Path, *, timeout: float = START_SECONDS) -> Iterator[str]:
    """Run a server until the block ends, and give its base URL once it answers."""
    port = _free_port()
    command = [*server, *_options(weights, port)]
    with (
        tempfile.TemporaryFile() as log,
        child_process(command, env=_environment(), stdout=log, stderr=log) as process,
    ):
        if trouble := _wait_until_healthy(process, port, timeout):
            raise CallboardError(
                f"The local model's server ({server[-1]}) {trouble}.{_log_tail(log)}\n"
                f"If the model is damaged, delete {weights} to fetch it again. Otherwise check that 1 GB of "
                "memory is free, and put a recent llama-server on PATH."
            )
        yield f"http://{HOST}:{port}/v1"


def _options(weights: Path, port: int) -> list[str]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return [
        *("--model", str(weights), "--host", HOST, "--port", str(port)),
        *("--ctx-size", str(CONTEXT_TOKENS), "--threads", str(min(cores, MOST_THREADS))),
        # Requests take turns, so each has the whole context. The cache keeps every agent's prefix.
        *("--parallel", "1", "--cache-ram", str(PROMPT_CACHE_MIB)),
        *("--poll", "0", "--jinja", "--offline", "--no-webui", "--no-slots"),
    ]


def _environment() -> dict[str, str]:
    # LLAMA_* variables are meant for the user's own server: they could ask for a key or another model.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    return {**TUNING, **inherited}


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])


def _wait_until_healthy(process: subprocess.Popen[bytes], port: int, timeout: float) -> str | None:
    """Says what went wrong, if anything did."""
    deadline = time.monotonic() + timeout
    while not _is_healthy(port):
        if process.poll() is not None:
            return f"stopped while starting, with status {process.returncode}"
        if time.monotonic() > deadline:
            return f"did not answer within {timeout:g} seconds"
        time.sleep(0.05)
    return None


def _is_healthy(port: int) -> bool:
    # Not urllib, which would send this through the user's proxy.
    with closing(http.client.HTTPConnection(HOST, port, timeout=2)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == http.client.OK
        except (OSError, http.client.HTTPException):
            return False


def _log_tail(log: IO[bytes]) -> str:
    log.seek(0)
    lines = log.read().decode(errors="replace").strip().splitlines()[-5:]
    return "\n    ".join([" Its last words:", *lines]) if lines else ""
