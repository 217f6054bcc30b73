"""What pending timers cost an idle team on real Ray, and how late timers fire.

    python -m benchmarks.timers [--timers 100000] [--conversations 10000] [--seconds 20]

The timers are set a day ahead. The team is then started anew on that store, and on one with the same
conversations and no timer, twice each. Processor time and memory are those of all its processes.
"""

import argparse
import asyncio
import random
import shutil
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import psutil

from callboard import Runtime, Team, WorkflowContext, workflow

_DAY = 86_400
_SETTLE_SECONDS = 10
_PROBES = 200
_LEAD_SECONDS = 45


@workflow
async def desk(ctx: WorkflowContext, message: str) -> str:
    return "Noted."


async def for_each(count: int, work: Callable[[int], Awaitable[object]]) -> None:
    for start in range(0, count, 500):
        await asyncio.gather(*map(work, range(start, min(start + 500, count))))


def use() -> tuple[float, float]:
    """Processor seconds so far, and megabytes (PSS) now."""
    seconds = memory = 0.0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.Error):
            seconds += sum(process.cpu_times()[:2])
            memory += process.memory_full_info().pss / 1e6
    return seconds, memory


async def idle(store: Path, seconds: float) -> tuple[float, float]:
    async with Runtime(Team(desk), store=store) as runtime:
        await runtime.ready()
        await asyncio.sleep(_SETTLE_SECONDS)
        before, _ = use()
        await asyncio.sleep(seconds)
        after, memory = use()
    return (after - before) / seconds, memory


async def lateness(store: Path, conversations: int) -> list[float]:
    """The timers are set by one runtime and fire in the next, so no conversation is in memory."""
    ids = [str(n) for n in random.sample(range(conversations), min(_PROBES, conversations))]
    async with Runtime(Team(desk), address="inline", store=store) as runtime:
        first = time.monotonic() + _LEAD_SECONDS
        delays = {id: _LEAD_SECONDS + random.uniform(0, 10) for id in ids}
        notes = {id: await runtime.conversation(id).note("Now.", delay=delays[id]) for id in ids}
    async with Runtime(Team(desk), store=store) as runtime:
        await runtime.ready()
        if time.monotonic() > first:
            raise SystemExit("The team started after the first timer was due. The machine is too busy.")
        await asyncio.sleep(first + 25 - time.monotonic())
        late = []
        for id, note in notes.items():
            events = {e.type: e async for e in runtime.conversation(id).events() if e.turn == note}
            late.append((events["note"].at or 0) - (events["scheduled"].due_at or 0))
    return late


async def run(folder: Path, timers: int, conversations: int, seconds: float) -> None:
    none, many = folder / "none.db", folder / "many.db"
    async with Runtime(Team(desk), address="inline", store=none) as runtime:
        await for_each(conversations, lambda n: runtime.conversation(str(n)).send("Hello."))
    shutil.copy(none, many)
    async with Runtime(Team(desk), address="inline", store=many) as runtime:
        each = timers // conversations
        await for_each(timers, lambda n: runtime.conversation(str(n // each)).note("Later.", delay=_DAY))
    rounds = [(await idle(none, seconds), await idle(many, seconds)) for _ in range(2)]
    for name, part, unit in (("processor", 0, "cores"), ("memory", 1, "MB")):
        without, among = (statistics.mean(one[side][part] for one in rounds) for side in (0, 1))
        print(f"idle {name}: {among:.3f} against {without:.3f} {unit} without, {among / without:.2f} times")
    late = await lateness(many, conversations)
    print(f"lateness of {len(late)} timers: median {statistics.median(late):.3f} s, worst {max(late):.3f} s")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name, default in (("timers", 100_000), ("conversations", 10_000), ("seconds", 20)):
        parser.add_argument(f"--{name}", type=int, default=default)
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(run(Path(folder), **vars(parser.parse_args())))


if __name__ == "__main__":
    main()
