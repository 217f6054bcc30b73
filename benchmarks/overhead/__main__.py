"""The framework's overhead, against peers and against itself: `make bench`.

Each system runs in a process of its own, one after the other, and every figure is a median of the rounds.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.overhead import plot
from benchmarks.overhead.drive import allow_many_sockets

Figures = dict[str, Any]

OURS = {"Callboard": "direct", "Callboard, served": "served"}
PEERS = {
    "openai-agents": "openai_agents",
    "openai-agents, SQLite": "openai_agents:sqlite",
    "agent-framework": "microsoft",
    "langgraph-swarm": "swarm",
}


@contextmanager
def model_server(delay: float = 0, module: str = "model_server") -> Iterator[str]:
    command = [sys.executable, "-m", f"benchmarks.overhead.{module}", str(delay)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout
        yield server.stdout.readline().strip()


def measure(module: str, *arguments: str, python: str = sys.executable) -> list[Figures]:
    printed = subprocess.check_output([python, "-m", f"benchmarks.overhead.{module}", *arguments], text=True)
    return [json.loads(line) for line in printed.splitlines()]


def medians(rounds: list[Figures]) -> Figures:
    return {
        key: statistics.median(one[key] for one in rounds)
        for key, value in rounds[0].items()
        if isinstance(value, float)
    }


def _ratio(what: str, figure: float, base: float) -> None:
    print(f"{what}: {figure:.2f} / {base:.2f} = {figure / base:.2f}")


def compare(options: argparse.Namespace) -> None:
    peers = {name: PEERS[name] for name in options.peer or PEERS}
    runs: dict[str, list[list[Figures]]] = {name: [] for name in OURS | peers}
    systems = OURS | peers
    for _ in range(options.rounds):
        for name, system in systems.items():
            # Ours gets more conversations, so that its run is not too short to measure.
            python, load = (sys.executable, "200x400") if name in OURS else (options.python, "200x200")
            with model_server() as url:
                runs[name].append(measure("drive", system, url, "1x10", load, python=python))
            print(name, runs[name][-1], file=sys.stderr, flush=True)
        # The slower peers take minutes and enter no ratio, so they run once.
        fastest = max(peers, key=lambda name: runs[name][0][1]["turns_per_second"])
        systems = OURS | {fastest: peers[fastest]}
    alone, busy = (
        {name: medians([run[shape] for run in rounds]) for name, rounds in runs.items()} for shape in (0, 1)
    )
    panels = {
        "Turns a second, 200 at once": {name: one["turns_per_second"] for name, one in busy.items()},
        "CPU ms a turn, 200 at once": {name: one["cpu_ms_per_turn"] for name, one in busy.items()},
        "ms a turn, 1 conversation": {name: one["median_turn_ms"] for name, one in alone.items()},
        "MB, 200 at once": {name: one["megabytes"] for name, one in busy.items()},
    }
    print("| |", " | ".join(panels), "|\n|" + "---|" * (len(panels) + 1))
    for name in runs:
        print(f"| {name} |", " | ".join(f"{panel[name]:.1f}" for panel in panels.values()), "|")
    rate, cpu, latency, _ = panels.values()
    _ratio("Turns a second, to the fastest peer's", rate["Callboard"], max(rate[name] for name in peers))
    _ratio("CPU ms a turn, to the leanest peer's", cpu["Callboard"], min(cpu[name] for name in peers))
    _ratio(
        "ms a lone turn, to the fastest peer's", latency["Callboard"], min(latency[name] for name in peers)
    )
    _ratio("Turns a second, served to direct", rate["Callboard, served"], rate["Callboard"])
    if options.plot:
        Path(options.plot).write_text(plot.svg(panels))


def crowd(options: argparse.Namespace) -> None:
    with model_server(delay=1) as url:
        (run,) = measure("drive", "direct", url, "2000x2000")
    rate, size = run["turns_per_second"], run["megabytes"]
    print(f"2,000 at once, 1 s a call: {rate:.0f} turns a second, {size:.0f} MB, no error or restart")


def growth(options: argparse.Namespace) -> None:
    with model_server() as url:
        run = medians([measure("growth", url)[0] for _ in range(options.rounds)])
    for what, key in (("CPU ms", "cpu_ms"), ("Journal bytes", "bytes")):
        _ratio(f"{what} a turn, at turn 500 to turn 50", run[f"{key}_at_500"], run[f"{key}_at_50"])


def startup(options: argparse.Namespace) -> None:
    with model_server() as url, tempfile.TemporaryDirectory() as folder:
        stores = {size: os.path.join(folder, f"{size}.db") for size in (1, 100_000)}
        for size, store in stores.items():
            measure("growth", url, "--fill", store, str(size))
        rounds = [
            [measure("startup", url, *store)[0] for store in ([], [stores[1]], [stores[100_000]])]
            for _ in range(options.rounds)
        ]
    bare, empty, full = (medians(list(runs)) for runs in zip(*rounds, strict=True))
    _ratio("Seconds to the first token, to bare Ray's", empty["seconds"], bare["seconds"])
    for what, key in (("Seconds to the first token", "seconds"), ("Idle MB", "idle_megabytes")):
        _ratio(f"{what}, with 100,000 conversations to 1", full[key], empty[key])


def large(options: argparse.Namespace) -> None:
    with model_server(module="chat_server") as url:
        subprocess.run([sys.executable, "-m", "benchmarks.overhead.large", url], check=True)


def workflows(options: argparse.Namespace) -> None:
    with model_server(module="chat_server") as url:
        rounds = [
            (measure("workflows", url)[0], measure("langgraph_send", url, python=options.python)[0])
            for _ in range(options.rounds)
        ]
    ours, peer = (medians(list(runs)) for runs in zip(*rounds, strict=True))
    for what, key in (("ms", "ms"), ("CPU ms", "cpu_ms")):
        _ratio(f"{what} an assignment, at a fan-out of 1,000 to 10", ours[f"{key}_1000"], ours[f"{key}_10"])
        _ratio(
            f"{what} an assignment at a fan-out of 200, to LangGraph's",
            ours[f"{key}_200"],
            peer[f"{key}_200"],
        )
    _ratio("ms for step 1,000 of a workflow, to step 10", ours["step_ms_1000"], ours["step_ms_10"])


PARTS: dict[str, Callable[[argparse.Namespace], None]] = {
    part.__name__: part for part in (compare, crowd, growth, startup, large, workflows)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--peer", action="append", choices=PEERS, help="compare only with these")
    parser.add_argument("--python", default=".venv-peers/bin/python", help="the peers' Python")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", help="write the comparison to this SVG file")
    chosen = parser.parse_args()
    if unknown := set(chosen.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(unknown)}")
    allow_many_sockets()
    for part in chosen.parts or PARTS:
        PARTS[part](chosen)
