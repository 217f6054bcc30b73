"""What one `delete()` costs in a SQLite store of 2,000 conversations and in one of 20,000.

    python -m benchmarks.erasing [--small 2000] [--large 20000]

Each conversation has 200 words. Turns run beside the deletes, against a model that answers at once.
"""

import argparse
import asyncio
import random
import sqlite3
import statistics
import tempfile
import time
from collections.abc import Awaitable

from benchmarks.timers import for_each
from callboard import Agent, Runtime, Team
from callboard.testing import Emulator

_DELETES = 7


async def milliseconds(work: Awaitable[object]) -> float:
    began = time.perf_counter()
    await work
    return 1_000 * (time.perf_counter() - began)


async def measure(runtime: Runtime, count: int) -> list[float]:
    async def add(n: int) -> None:
        words = " ".join(f"w{int(50_000 ** random.random())}" for _ in range(200))
        await runtime.conversation(f"c{n}").load([{"role": "user", "content": words}])

    await for_each(count, add)
    await runtime.conversations(search="w1")
    alone = [await milliseconds(runtime.conversation().send("Hello")) for _ in range(20)]
    deletes, beside = [], []
    for n in random.sample(range(count), _DELETES):
        deleting = asyncio.ensure_future(milliseconds(runtime.conversation(f"c{n}").delete()))
        while not deleting.done():
            beside.append(await milliseconds(runtime.conversation().send("Hello")))
        deletes.append(deleting.result())
    return [statistics.median(times) for times in (deletes, alone, beside)]


async def run(folder: str, emulator: Emulator, small: int, large: int) -> None:
    print(f"Median milliseconds, with SQLite {sqlite3.sqlite_version}")
    print(f"{'conversations':>14}{'a delete':>10}{'a turn':>8}{'a turn beside a delete':>24}")
    for count in (small, large):
        team = Team(Agent("clerk"), model=emulator.model())
        async with Runtime(team, address="inline", store=f"{folder}/{count}.db") as runtime:
            delete, alone, beside = await measure(runtime, count)
        print(f"{count:>14,}{delete:>10.0f}{alone:>8.0f}{beside:>24.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--small", type=int, default=2_000)
    parser.add_argument("--large", type=int, default=20_000)
    with tempfile.TemporaryDirectory() as folder, Emulator(lambda _: "Hello.") as emulator:
        asyncio.run(run(folder, emulator, **vars(parser.parse_args())))


if __name__ == "__main__":
    main()
