"""The team of the benchmarks on floods, reads and PostgreSQL, and the live turns that they time."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from callboard import Agent, Context, Model, Runtime, Team, tool


async def look(ctx: Context) -> str:
    return "It is on its way."


def team(url: str, tool: Any = look) -> Team:
    """Each turn is one tool call and an answer, from a model that takes no time."""
    return Team(Agent("clerk", tools=[tool]), model=Model("fast", base_url=f"{url}/loop/1", api="chat"))


def asking_team(url: str) -> Team:
    return team(url, tool(look, approval=True))


async def seconds(work: Awaitable[object]) -> float:
    began = time.perf_counter()
    await work
    return time.perf_counter() - began


async def at_once(count: int, concurrency: int, work: Callable[[int], Awaitable[object]]) -> None:
    async def some(first: int) -> None:
        for number in range(first, count, concurrency):
            await work(number)

    await asyncio.gather(*map(some, range(concurrency)))


async def turns_beside(runtime: Runtime, work: Awaitable[object]) -> list[float]:
    """The milliseconds of each turn, in new conversations, for as long as the work takes."""
    task, times = asyncio.ensure_future(work), []
    while not task.done():
        times.append(1_000 * await seconds(runtime.conversation().send("Where is it?")))
        await asyncio.wait([task], timeout=0.05)
    task.result()
    return times
