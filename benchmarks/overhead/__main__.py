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

from benchmarks.overhead import plot, workload
from benchmarks.overhead.drive import allow_many_sockets

Figures = dict[str, Any]

ARRIVAL = "--arrival=1.3"
"""About one lifelike turn. Users who all began at once would be served in step, which costs less."""
OURS = {"Callboard": "direct", "Callboard, inline": "direct:inline", "Callboard, served": "served"}
PEERS = {
    "Agno": "agno_agents",
    "Agno, with sessions": "agno_agents:sessions",
    "Pydantic AI": "pydantic_agents",
    "openai-agents": "openai_agents",
    "openai-agents, SQLite": "openai_agents:sqlite",
    "agent-framework": "microsoft",
    "langgraph-swarm": "swarm",
}
DURABLE_PEERS = {"DBOS": "dbos_steps", "LangGraph": "swarm:postgres"}


@contextmanager
def model_server(*arguments: object, module: str = "model_server") -> Iterator[str]:
    command = [sys.executable, "-m", f"benchmarks.overhead.{module}", *map(str, arguments)]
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


def _rounds(
    options: argparse.Namespace, systems: dict[str, str], pause: float, *arguments: str
) -> list[dict[str, Figures]]:
    """For each shape of load, each system's figures. They take turns, as the machine's speed drifts."""
    runs: dict[str, list[list[Figures]]] = {name: [] for name in systems}
    for _ in range(options.rounds):
        for name, system in systems.items():
            with model_server(pause, "0.0.0.0" if system.startswith("nodes") else "127.0.0.1") as url:
                python = sys.executable if name.startswith(("Callboard", "One", "Three")) else options.python
                runs[name].append(measure("drive", system, url, *arguments, python=python))
            print(name, runs[name][-1], f"load {os.getloadavg()[0]:.1f}", file=sys.stderr, flush=True)
        # The slower peers take minutes and enter no ratio, so they run once.
        peers = sorted(
            systems.keys() & (PEERS | DURABLE_PEERS), key=lambda name: runs[name][0][-1]["cpu_ms_per_turn"]
        )
        systems = {name: system for name, system in systems.items() if name not in peers[1:]}
        for ours in [name for name in systems if name.startswith("Callboard")] if peers else ():
            pairs = zip(runs[ours][-1], runs[peers[0]][-1], strict=True)
            ratios = (f"{one['cpu_ms_per_turn'] / other['cpu_ms_per_turn']:.2f}" for one, other in pairs)
            print(f"CPU in this round, {ours} to {peers[0]}:", *ratios, flush=True)
    shapes = range(len(next(iter(runs.values()))[0]))
    return [
        {name: medians([run[shape] for run in rounds]) for name, rounds in runs.items()} for shape in shapes
    ]


def _panel(shape: dict[str, Figures], key: str) -> dict[str, float]:
    return {name: figures[key] for name, figures in shape.items()}


def _table(panels: dict[str, dict[str, float]]) -> None:
    print("| |", " | ".join(panels), "|\n|" + "---|" * (len(panels) + 1))
    for name in next(iter(panels.values())):
        print(f"| {name} |", " | ".join(f"{panel[name]:.1f}" for panel in panels.values()), "|")


def _against_peers(what: str, panel: dict[str, float], best: Callable[..., float]) -> None:
    base = best(panel[name] for name in panel.keys() & (PEERS | DURABLE_PEERS))
    for name in panel.keys() & OURS:
        _ratio(f"{what}, {name} to the best peer", panel[name], base)


def compare(options: argparse.Namespace) -> None:
    """The lifelike workload."""
    systems = OURS | {name: PEERS[name] for name in options.peer or PEERS} | {"No framework": "bare"}
    calm, busy = _rounds(options, systems, workload.TOKEN_SECONDS, ARRIVAL, "20x40", "400x400x2")
    panels = {
        "CPU ms a turn, 20 at once": _panel(calm, "cpu_ms_per_turn"),
        "CPU ms a turn, 400 at once": _panel(busy, "cpu_ms_per_turn"),
        "Turns a second, 400 at once": _panel(busy, "turns_per_second"),
        "MB, 400 at once": _panel(busy, "megabytes"),
    }
    delays = {
        "95% of tokens within ms, 20 at once": _panel(calm, "token_delay_ms"),
        "95% of first tokens within ms": _panel(calm, "first_token_delay_ms"),
    }
    _table(panels | delays)
    for what, panel in panels.items():
        _against_peers(what, panel, max if what.startswith("Turns") else min)
    if options.plot:
        Path(options.plot).write_text(plot.svg(panels))


def durable(options: argparse.Namespace) -> None:
    """The lifelike workload on PostgreSQL, whose time counts too."""
    systems = {"Callboard": "direct:postgres", "Callboard, inline": "direct:inline,postgres"} | DURABLE_PEERS
    shapes = _rounds(options, systems, workload.TOKEN_SECONDS, ARRIVAL, "20x40", "400x400x2")
    panels = {
        f"CPU ms a turn, {count} at once": _panel(shape, "cpu_ms_per_turn")
        for count, shape in zip((20, 400), shapes, strict=True)
    }
    _table(panels)
    for what, panel in panels.items():
        _against_peers(what, panel, min)


def instant(options: argparse.Namespace) -> None:
    """A model that sends its whole answer at once."""
    systems = {"Callboard": "direct"} | {name: PEERS[name] for name in options.peer or ["Agno"]}
    alone, busy = _rounds(options, systems, 0, "1x10", "200x200")
    panels = {
        "Turns a second, 200 at once": _panel(busy, "turns_per_second"),
        "CPU ms a turn, 200 at once": _panel(busy, "cpu_ms_per_turn"),
        "ms a turn, 1 conversation": _panel(alone, "median_turn_ms"),
    }
    _table(panels)
    for what, panel in panels.items():
        _against_peers(what, panel, max if what.startswith("Turns") else min)


def idle(options: argparse.Namespace) -> None:
    with model_server() as url:
        rounds = [(measure("idle", url)[0], measure("idle", url, "27")[0]) for _ in range(options.rounds)]
    three, thirty = (medians(list(runs)) for runs in zip(*rounds, strict=True))
    for what, key in (("Percent of a core", "percent_of_a_core"), ("MB", "megabytes")):
        _ratio(
            f"{what} for 30 agents with replicas=(0, 1) and three in use, to three", thirty[key], three[key]
        )


def crowd(options: argparse.Namespace) -> None:
    with model_server(workload.TOKEN_SECONDS) as url:
        (run,) = measure("drive", "direct", url, "--peak", "10000x10000x1")
    rate, size = run["turns_per_second"], run["peak_megabytes"]
    print(f"10,000 at once: {rate:.0f} turns a second, at most {size:.0f} MB, no error or restart")


def nodes(options: argparse.Namespace) -> None:
    systems = {"One node": "nodes:1", "Three nodes": "nodes:3"}
    shapes = _rounds(options, systems, workload.TOKEN_SECONDS, ARRIVAL, "20x40", "200x200x3")
    for count, shape in zip((20, 200), shapes, strict=True):
        cpu = _panel(shape, "cpu_ms_per_turn")
        _ratio(
            f"CPU ms a turn with {count} at once, on three nodes to one", cpu["Three nodes"], cpu["One node"]
        )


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


def _on_chat_server(module: str, *arguments: str) -> None:
    with model_server(module="chat_server") as url:
        subprocess.run([sys.executable, "-m", f"benchmarks.overhead.{module}", url, *arguments], check=True)


def large(options: argparse.Namespace) -> None:
    _on_chat_server("large")


def floods(options: argparse.Namespace) -> None:
    _on_chat_server("floods")


def network(options: argparse.Namespace) -> None:
    _on_chat_server("network")


def reads(options: argparse.Namespace) -> None:
    _on_chat_server("reads")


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
    part.__name__: part
    for part in (
        compare,
        durable,
        instant,
        idle,
        crowd,
        nodes,
        growth,
        startup,
        large,
        floods,
        network,
        reads,
        workflows,
    )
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
