"""The part of the chaos run in which a schedule fires again and again, and each firing adds to a file."""

import asyncio
from contextlib import aclosing, suppress

from callboard import Agent, CallboardError, Context, NotFound, Runtime, Workspace, tool
from callboard.testing import Answer, Request, call

_FIRINGS = 4
_LOST_AFTER_SECONDS = 120


@tool(on_crash="retry")
async def tally(ctx: Context) -> str:
    before = b""
    with suppress(NotFound):
        before = await ctx.files.get("turns.txt")
    await ctx.files.put("turns.txt", before + f"{ctx.turn}\n".encode())
    return "Counted."


def agent() -> Agent:
    return Agent("counter", tools=[Workspace(), tally])


def play(request: Request) -> Answer:
    is_due = not request.results and "Count." in request.last.text
    return Answer(calls=[call("tally")], delay=0.02) if is_due else Answer("Done.", delay=0.02)


async def firings_lost_or_repeated(runtime: Runtime, id: str) -> int:
    """Under a quota, so that each model call also passes the shard that counts it."""
    chat, fired = runtime.conversation(id, tenant="counted"), 0
    try:
        async with asyncio.timeout(_LOST_AFTER_SECONDS):
            await chat.send("counter please")
            schedule = await chat.note("Count.", every=0.3)
            async with aclosing(chat.events(follow=True)) as events:
                async for event in events:
                    if (fired := fired + (event.type == "note")) == _FIRINGS:
                        break
            await chat.cancel(schedule)
            turns = [event.turn async for event in chat.events() if event.type == "note"]
            counted = (await chat.files.get("turns.txt")).decode().split()
    except (CallboardError, TimeoutError):
        return _FIRINGS
    return sum(counted.count(turn) != 1 for turn in {*turns, *counted}) + len(turns) - len(set(turns))
