"""How much longer a live turn takes beside a flood or a large read than in calm."""

import argparse
import asyncio
import statistics
import tempfile
import time
from collections.abc import Awaitable

import uvloop

from benchmarks.overhead import desk
from callboard import Context, Runtime

_ROWS = 1_500_000


def look(ctx: Context) -> object:
    return ctx.resources["rows"] if ctx.conversation_id == "large" else "It is on its way."


def rows() -> list[dict[str, object]]:
    return [{"id": number, "state": "sent"} for number in range(_ROWS)]


async def timers_fire(runtime: Runtime, count: int, due: float) -> None:
    await asyncio.sleep(due + 1 - time.monotonic())
    calls = 0
    while calls < 2 * count:
        await asyncio.sleep(1)
        calls = sum(one.usage.model_calls for one in await runtime.usage(by=["owner"]) if one.owner == "many")


async def batch(runtime: Runtime, count: int) -> None:
    async for outcome in runtime.map((f"Row {number}" for number in range(count)), name="rows"):
        assert outcome.reply and outcome.reply.text == "Done."


async def main(url: str, address: str | None, timers: int, turns: int) -> None:
    team = desk.team(url, look)
    team.agents["clerk"].resources = {"rows": rows}
    with tempfile.TemporaryDirectory() as folder:
        store = f"{folder}/bench.db"
        async with Runtime(desk.team(url), address="inline", store=store) as runtime:
            await desk.at_once(turns, 1, lambda _: runtime.conversation("long").send("Where is it?"))
            history = [{"role": "user", "content": "Remind me"}]
            await desk.at_once(
                timers, 200, lambda n: runtime.conversation(f"t{n}", owner="many").load(history)
            )
            due = time.monotonic() + 20 + timers / 700
            await desk.at_once(
                timers,
                200,
                lambda n: runtime.conversation(f"t{n}").note("Now.", delay=due - time.monotonic()),
            )
        async with Runtime(team, address=address, store=store) as runtime:
            await desk.turns_beside(runtime, asyncio.sleep(due - 8 - time.monotonic()))
            calm = statistics.median(await desk.turns_beside(runtime, asyncio.sleep(4)))
            print(
                f"A turn in calm takes {calm:.0f} ms. How much longer it takes, in the median and at worst:"
            )

            async def report(what: str, work: Awaitable[object]) -> None:
                began, times = time.monotonic(), await desk.turns_beside(runtime, work)
                median, worst = statistics.median(times) - calm, max(times) - calm
                print(
                    f"| {what} | {median:.0f} ms | {worst:.0f} ms | ({time.monotonic() - began:.1f} s)",
                    flush=True,
                )

            long = runtime.conversation("long")
            await report(f"{timers:,} timers that fall due together", timers_fire(runtime, timers, due))
            await report(f"A batch of {timers // 4:,} rows", batch(runtime, timers // 4))
            await report(
                f"A tool that returns {_ROWS:,} rows", runtime.conversation("large").send("All of it")
            )
            await report(f"`model_calls()` of {turns:,} turns", long.model_calls())
            await report("`export()` of the same", long.export())
            await report("A list of all conversations", runtime.conversations(limit=None))
            await report("The first search", runtime.conversations(search="done"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--address")
    parser.add_argument("--timers", type=int, default=10_000)
    parser.add_argument("--turns", type=int, default=1_000)
    uvloop.run(main(**vars(parser.parse_args())))
