"""Many tenants on one agent, on real Ray: their cost, their isolation, a quota, and a flood of schedules.

    python -m benchmarks.tenants [cost] [flood] [throttled] [quota] [schedules]

Processor time and memory are those of the actors. The model is the emulator, in this process.
"""

import asyncio
import logging
import os
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import psutil

from benchmarks.timers import for_each
from callboard import Agent, Context, LimitReached, Model, Price, Quota, Retries, Runtime, Team
from callboard.testing import Answer, Emulator, Request, faults

_TENANTS = 1_000
_SLOT_SECONDS = 0.2
_SCHEDULES = 10_000


def play(request: Request) -> Any:
    if request.headers["authorization"].endswith("throttled"):
        return faults.rate_limit(retry_after=5)
    return Answer("Noted.", delay=_SLOT_SECONDS if request.last.text == "slow" else 0)


@asynccontextmanager
async def running(
    *, shared_key: bool = False, shards: int = 1, **options: Any
) -> AsyncIterator[tuple[Runtime, Emulator]]:
    with Emulator(play) as emulator, tempfile.TemporaryDirectory() as folder:
        url = emulator.base_url

        async def model_for(ctx: Context) -> Model:
            key = "shared" if shared_key else f"key-{ctx.tenant}"
            return Model("emulated", base_url=url, api_key=key, price=Price(0, 1_000), **options)

        team = Team(Agent("desk"), model=model_for)
        async with Runtime(team, store=Path(folder, "store.db"), shards=shards) as runtime:
            await runtime.conversation(tenant="first").send("Hello.")
            yield runtime, emulator


async def latency(runtime: Runtime, text: str = "Hello.", turns: int = 30) -> list[float]:
    seconds = []
    for _ in range(turns):
        began = time.monotonic()
        await runtime.conversation(tenant="calm").send(text)
        seconds.append(time.monotonic() - began)
        await asyncio.sleep(0.037)
    return seconds


async def cost() -> None:
    async def measure(tenants: int) -> tuple[float, float]:
        async with running() as (runtime, _):
            actors = [psutil.Process(one.pid) for one in (await runtime.status()).actors]
            before, room = sum(sum(one.cpu_times()[:2]) for one in actors), asyncio.Semaphore(50)

            async def turn(number: int) -> None:
                async with room:
                    await runtime.conversation(tenant=f"t{number % tenants}").send("Hello.")

            await asyncio.gather(*map(turn, range(3 * _TENANTS)))
            seconds = sum(sum(one.cpu_times()[:2]) for one in actors) - before
            return seconds / 3 / _TENANTS * 1_000, sum(one.memory_full_info().pss for one in actors) / 1e6

    rounds = [(await measure(1), await measure(_TENANTS)) for _ in range(2)]
    for name, part in (("ms of processor time a turn", 0), ("MB", 1)):
        one, many = (statistics.mean(pair[side][part] for pair in rounds) for side in (0, 1))
        print(
            f"{_TENANTS:,} tenants against one: {many:.2f} against {one:.2f} {name}, {many / one:.2f} times"
        )


async def flood() -> None:
    async with running(shared_key=True, max_concurrent=1) as (runtime, _):
        calm = statistics.median(await latency(runtime, "slow", 5))
        await for_each(1_000, lambda _: runtime.conversation(tenant="flood").post("slow"))
        waits = [(one - calm) / _SLOT_SECONDS for one in await latency(runtime, "slow", 15)]
        print(
            f"Beside a flood of 1,000 on one key: a wait of {statistics.median(waits):.2f} slots, "
            f"{max(waits[1:]):.2f} at worst, and {waits[0]:.2f} while the flood is still being taken in"
        )


async def throttled() -> None:
    async with running(retries=Retries(attempts=100)) as (runtime, _):
        calm = statistics.median(await latency(runtime))
        await for_each(100, lambda _: runtime.conversation(tenant="throttled").post("Hello."))
        await asyncio.sleep(2)
        print(f"Beside another's 429s: {statistics.median(await latency(runtime)) / calm:.2f} times as long")


async def quota() -> None:
    async with running(shards=2) as (runtime, _):
        each = (await runtime.conversation(tenant="calm").send("slow")).usage.cost or 0
        await runtime.set_quota("acme", Quota(cost=20 * each))
        sends = (runtime.conversation(tenant="acme").send("slow") for _ in range(200))
        refused = sum(
            isinstance(one, LimitReached) for one in await asyncio.gather(*sends, return_exceptions=True)
        )
        (use,) = await runtime.quotas()
        print(f"200 messages against a quota of 20 calls: {use.spent / each:.0f} made, {refused} refused")


async def schedules() -> None:
    async with running(shards=2) as (runtime, emulator):
        chats = [runtime.conversation(tenant=f"t{number % 100}") for number in range(_SCHEDULES)]
        began = time.monotonic()
        await for_each(_SCHEDULES, lambda number: chats[number].set_data({"number": number}))
        due = time.time() + 3 * (time.monotonic() - began) + 10
        await for_each(
            _SCHEDULES, lambda number: chats[number].note("Report.", at=due, every=86_400, tz="Europe/Berlin")
        )
        await asyncio.sleep(due - 5 - time.time())
        calm = statistics.median(await latency(runtime))
        emulator.requests.clear()
        await asyncio.sleep(due - time.time())
        beside = await latency(runtime, turns=60)
        fired = len(emulator.requests) - len(beside)
        print(
            f"A live turn beside {_SCHEDULES:,} schedules ({fired:,} fired meanwhile): "
            f"{calm * 1_000:.0f} ms in calm, "
            f"{statistics.median(beside) * 1_000:.0f} in the median, {max(beside) * 1_000:.0f} at worst"
        )
        for actor in (await runtime.status()).actors:
            assert actor.pid
            os.kill(actor.pid, signal.SIGKILL)
            await asyncio.sleep(3)
        ended: Counter[str | None] = Counter()
        async for event in runtime.events():
            ended[event.conversation] += bool(event.reply and event.reply.started_by == "note")
            if event.error or ended.total() == _SCHEDULES:
                break
        took = time.time() - due
        await asyncio.sleep(5)
        turns = Counter(one.turns for one in await runtime.conversations(limit=None) if one.timers)
        print(
            f"Through a kill of each actor, after {took:.0f} s: "
            f"{turns[1]:,} fired once, {turns.total() - turns[1]} otherwise"
        )


def main() -> None:
    parts = {part.__name__: part for part in (cost, flood, throttled, quota, schedules)}
    if not set(sys.argv[1:]) <= parts.keys():
        sys.exit(__doc__)
    logging.getLogger("callboard").setLevel(logging.ERROR)
    for name in sys.argv[1:] or parts:
        asyncio.run(parts[name]())


if __name__ == "__main__":
    main()
