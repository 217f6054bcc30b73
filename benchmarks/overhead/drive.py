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
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any

import psutil
import uvloop

from benchmarks.overhead import workload

Talk = Callable[[str], AsyncIterator[str]]
"""Takes one streamed turn, and gives its text as it comes."""

_TIMED_TURNS = 500
"""So many turns of a run have their tokens timed."""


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


async def whole(text: AsyncIterator[str]) -> str:
    return "".join([delta async for delta in text])


def _percentile(values: list[float], percent: int) -> float:
    return statistics.quantiles(values, n=100)[percent - 1]


class Load:
    def __init__(self, begin: Callable[[], Talk], arrival_seconds: float = 0) -> None:
        self._begin, self._arrival_seconds, self._numbers = begin, arrival_seconds, itertools.count()
        self._seconds: list[float] = []
        self._timed: list[list[tuple[float, str]]] = []

    async def _converse(self, turns: int) -> None:
        number, talk = next(self._numbers), self._begin()
        for turn in range(turns):
            began = time.monotonic()
            deltas = [(time.monotonic(), delta) async for delta in talk(workload.question(number, turn))]
            self._seconds.append(time.monotonic() - began)
            workload.check(number, turn, "".join([delta for _, delta in deltas]))
            if len(self._timed) < _TIMED_TURNS:
                self._timed.append(deltas)

    async def warm_up(self, seconds: float) -> None:
        """Every agent takes turns, for at least so long."""
        until = time.monotonic() + seconds
        await self._converse(2)
        while time.monotonic() < until:
            await self._converse(2)
            await asyncio.sleep(0.2)

    async def run(self, concurrency: int, conversations: int, turns: int = 6) -> dict[str, Any]:
        async def user(number: int) -> None:
            await asyncio.sleep(self._arrival_seconds * number / concurrency)
            for _ in range(number, conversations, concurrency):
                await self._converse(turns)

        self._seconds, self._timed = [], []
        before, began = cpu_seconds(), time.monotonic()
        await asyncio.gather(*map(user, range(concurrency)))
        elapsed, taken = time.monotonic() - began, len(self._seconds)
        spent = {pid: 1000 * (seconds - before.get(pid, 0)) / taken for pid, seconds in cpu_seconds().items()}
        delays = [
            [1000 * (at - sent) for at, delta in deltas for sent in workload.sent_at(delta)]
            for deltas in self._timed
        ]
        return {
            "turns_per_second": taken / elapsed,
            "cpu_ms_per_turn": sum(spent.values()),
            "cpu_ms_by_process": sorted((round(ms, 2) for ms in spent.values() if ms >= 0.01), reverse=True),
            "median_turn_ms": 1000 * statistics.median(self._seconds),
            "token_delay_ms": _percentile([delay for turn in delays for delay in turn], 95),
            "first_token_delay_ms": _percentile([turn[0] for turn in delays], 95),
            "megabytes": megabytes(),
        }


async def _peak_megabytes(run: asyncio.Task[Any]) -> float:
    peak = 0.0
    while not (await asyncio.wait([run], timeout=2))[0]:
        peak = max(peak, await asyncio.to_thread(megabytes))
    return peak


async def main(options: argparse.Namespace) -> None:
    module, _, variant = options.system.partition(":")
    system = importlib.import_module(f"benchmarks.overhead.systems.{module}")
    with tempfile.TemporaryDirectory() as folder:
        async with system.running(options.url, folder, variant) as begin:
            load = Load(begin, options.arrival)
            await load.warm_up(getattr(system, "SETTLE_SECONDS", 0))
            for shape in options.shapes:
                run = asyncio.create_task(load.run(*map(int, shape.split("x"))))
                peak = {"peak_megabytes": await _peak_megabytes(run)} if options.peak else {}
                print(json.dumps(await run | peak), flush=True)


def allow_many_sockets() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65_536), hard))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("system")
    parser.add_argument("url")
    parser.add_argument(
        "shapes", nargs="+", help="200x600 is 600 conversations, 200 at a time; 200x600x2 gives each 2 turns"
    )
    parser.add_argument("--arrival", type=float, default=0, help="the seconds over which users begin")
    parser.add_argument("--peak", action="store_true", help="sample memory all along, which costs time")
    allow_many_sockets()
    uvloop.run(main(parser.parse_args()))
