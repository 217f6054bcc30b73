"""Throughput with 1 and with 4 replicas, when a tool serves one call at a time in each (100 ms).

    python -m benchmarks.replicas [--replicas 4] [--seconds 15]

Also gives the processor time that a turn costs each kind of process, which is what limits growth.
"""

import argparse
import asyncio
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from callboard import Agent, Context, Runtime, Team
from callboard.testing import Call, Emulator, Request, call

_CALLERS_PER_REPLICA = 20


async def scan(ctx: Context) -> str:
    async with ctx.resources["scanner"]["lock"]:
        await asyncio.sleep(0.1)
    return "scanned"


def play(request: Request) -> str | Call:
    return "Done." if request.results else call("scan")


async def processor_seconds(runtime: Runtime) -> Counter[str]:
    spent: Counter[str] = Counter()
    for actor in (await runtime.status()).actors:
        spent[actor.role] += sum(psutil.Process(actor.pid).cpu_times()[:2])
    return spent


async def measure(runtime: Runtime, replicas: int, seconds: float) -> float:
    await runtime.scale("clerk", replicas)
    turns, stopping = 0, False

    async def talk() -> None:
        nonlocal turns
        while not stopping:
            await runtime.conversation().send("Scan this")
            turns += 1

    async with asyncio.TaskGroup() as callers:
        for _ in range(_CALLERS_PER_REPLICA * replicas):
            callers.create_task(talk())
        while turns < _CALLERS_PER_REPLICA * replicas:  # Until every replica is warm and has a queue.
            await asyncio.sleep(0.1)
        before, first, began = await processor_seconds(runtime), turns, time.perf_counter()
        await asyncio.sleep(seconds)
        done, elapsed = turns - first, time.perf_counter() - began
        spent = await processor_seconds(runtime) - before
        stopping = True
    costs = ", ".join(f"{role} {1_000 * spent[role] / done:.1f} ms" for role in ("agent", "supervisor"))
    print(f"{replicas} replica(s): {done / elapsed:5.1f} turns/s   processor time per turn: {costs}")
    return done / elapsed


async def run(folder: Path, replicas: int, seconds: float) -> None:
    clerk = Agent("clerk", tools=[scan], resources={"scanner": lambda: {"lock": asyncio.Lock()}})
    with Emulator(play) as emulator:
        async with Runtime(Team(clerk, model=emulator.model()), store=folder / "store.db") as runtime:
            one = await measure(runtime, 1, seconds)
            many = await measure(runtime, replicas, seconds)
    print(f"{replicas} replicas give {many / one:.2f} times the throughput of 1.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--replicas", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=15)
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(run(Path(folder), **vars(parser.parse_args())))


if __name__ == "__main__":
    main()
