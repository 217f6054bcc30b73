"""Puts one system under load, in that system's environment, and prints its figures as a line of JSON."""

import argparse
import asyncio
import importlib
import itertools
import json
import resource
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import psutil
import uvloop

from benchmarks.overhead import workload

Talk = Callable[[str], Awaitable[str]]
"""Takes one streamed turn, and gives the text that was streamed."""


def family() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def cpu_seconds() -> dict[int, float]:
    spent = {}
    for process in family():
        with suppress(psutil.Error):
            spent[process.pid] = sum(process.cpu_times()[:2])
    return spent


def megabytes() -> float:
    """Proportional set size, so that shared pages count once."""
    total = 0
    for process in family():
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 1e6


class Load:
    def __init__(self, begin: Callable[[], Talk], turns: int) -> None:
        self._begin, self._turns, self._numbers = begin, turns, itertools.count()
        self.seconds: list[float] = []

    async def converse(self, turns: int) -> None:
        number, talk = next(self._numbers), self._begin()
        for turn in range(turns):
            began = time.perf_counter()
            workload.check(number, turn, await talk(workload.question(number, turn)))
            self.seconds.append(time.perf_counter() - began)

    async def run(self, concurrency: int, conversations: int) -> dict[str, Any]:
        async def user() -> None:
            while left:
                left.pop()
                await self.converse(self._turns)

        left, self.seconds = list(range(conversations)), []
        before, began = cpu_seconds(), time.perf_counter()
        await asyncio.gather(*(user() for _ in range(concurrency)))
        elapsed, turns = time.perf_counter() - began, len(self.seconds)
        spent = {pid: 1000 * (seconds - before.get(pid, 0)) / turns for pid, seconds in cpu_seconds().items()}
        return {
            "turns_per_second": turns / elapsed,
            "cpu_ms_per_turn": sum(spent.values()),
            "cpu_ms_by_process": sorted((round(ms, 2) for ms in spent.values() if ms >= 0.01), reverse=True),
            "median_turn_ms": 1000 * statistics.median(self.seconds),
            "megabytes": megabytes(),
        }


async def main(options: argparse.Namespace) -> None:
    module, _, variant = options.system.partition(":")
    system = importlib.import_module(f"benchmarks.overhead.systems.{module}")
    with tempfile.TemporaryDirectory() as folder:
        async with system.running(options.url, folder, variant) as begin:
            load = Load(begin, turns=6)
            await load.run(5, 5)  # Warms every agent up.
            await asyncio.sleep(getattr(system, "SETTLE_SECONDS", 0))
            for shape in options.shapes:
                concurrency, conversations = map(int, shape.split("x"))
                print(
                    json.dumps({"concurrency": concurrency, **await load.run(concurrency, conversations)}),
                    flush=True,
                )


def allow_many_sockets() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65_536), hard))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("system")
    parser.add_argument("url")
    parser.add_argument("shapes", nargs="+", help="200x600 is 600 conversations, 200 at a time")
    allow_many_sockets()
    uvloop.run(main(parser.parse_args()))
