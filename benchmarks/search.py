"""How listings and searches answer in a store of 10,000 conversations and in one of 100,000.

    python -m benchmarks.search [--small 10000] [--large 100000] [--store postgresql://...]

Each conversation has an owner and one loaded exchange. An owner has five, however many there are. The two
stores are open together and asked in turn, so that both meet the same machine.
"""

import argparse
import asyncio
import random
import statistics
import tempfile
import time
from contextlib import AsyncExitStack
from typing import Any

from benchmarks.timers import for_each
from callboard import Person, Runtime, Team

_ROUNDS = 40
QUESTIONS: dict[str, dict[str, Any]] = {
    "the newest": {},
    "by a rare status": {"status": "closed"},
    "by owner": {"owner": "owner-77"},
    "a word in all": {"search": "order"},
    "a word in one of 100": {"search": "topic7"},
    "a word in one": {"search": "number777"},
    "a word in none": {"search": "zeppelin"},
    "a common and a rare word": {"search": "order number777"},
    "a common word by owner": {"search": "order", "owner": "owner-77"},
}


async def fill(runtime: Runtime, count: int) -> None:
    async def add(n: int) -> None:
        words = " ".join(f"w{int(random.paretovariate(0.5)) % 20_000}" for _ in range(30))
        said = f"My order number{n} is about topic{n % 100}. {words}"
        chat = runtime.conversation(f"c{n}", owner=f"owner-{n // 5}")
        await chat.load([{"role": "user", "content": said}, {"role": "assistant", "content": "I will look."}])
        if n < 20:
            await chat.close()

    await for_each(count, add)
    await runtime.conversations(search="order")


async def run(folder: str, small: int, large: int, store: str | None) -> None:
    async with AsyncExitStack() as exits:
        runtimes = []
        for count in (small, large):
            team = Team(Person("staff"), name=f"search{count}")
            runtime = Runtime(team, address="inline", store=store or f"{folder}/{count}.db")
            runtimes.append(await exits.enter_async_context(runtime))
            await fill(runtime, count)
        print(f"{'median milliseconds for a page of 50':<38}{small:>9,}{large:>9,}   ratio")
        for name, wanted in QUESTIONS.items():
            times: list[list[float]] = [[], []]
            for side in (0, 1) * _ROUNDS:
                began = time.perf_counter()
                await runtimes[side].conversations(limit=50, **wanted)
                times[side].append(1_000 * (time.perf_counter() - began))
            few, many = map(statistics.median, times)
            print(f"{name:<38}{few:>9.1f}{many:>9.1f}{many / few:>8.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--small", type=int, default=10_000)
    parser.add_argument("--large", type=int, default=100_000)
    parser.add_argument("--store", help="An empty PostgreSQL database. By default, SQLite.")
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(run(folder, **vars(parser.parse_args())))


if __name__ == "__main__":
    main()
