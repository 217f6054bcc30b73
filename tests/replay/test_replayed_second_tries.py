"""What was cut off is cut off again, and takes nothing that was recorded for a later try."""

import asyncio
from dataclasses import replace

import pytest
from dialogue_kit import Held, message
from helpers import until
from later_kit import at_rest
from test_replayed_dialogues import Parrot, act, gate, talking  # noqa: F401
from test_replayed_parallel_waits import cancel, done

from callboard import Agent, Worker, tool, workflow
from callboard.testing import assign, call

# ruff: noqa: F811

pytestmark = pytest.mark.slow


def stuck_at_first(**terms):
    """A tool whose first call never ends, and the list of its calls."""
    calls = []

    async def build() -> str:
        calls.append(True)
        if len(calls) == 1:
            await asyncio.Future()
        return "built"

    return calls, tool(build, **terms)


@pytest.mark.parametrize(
    "second", [assign("coder", "again"), message("coder-1", "again")], ids=["new", "same"]
)
@pytest.mark.parametrize(
    "how", ["cancel", "timeout", "cancel in the background", "timeout in the background", "cancel the turn"]
)
async def test_the_same_call_succeeds_in_a_later_turn(talking, how, second):
    (calls, build), parrot = (
        stuck_at_first(),
        Parrot(lead=[assign("coder", "fix")], coder=[call("build")] * 2),
    )
    timeout = 1 if "timeout" in how else None
    chat, again = await talking(parrot, tools=[build], background="background" in how, timeout=timeout)
    await chat.post("go")
    await until(lambda: calls)
    if not timeout:
        await (chat.cancel() if "turn" in how else cancel(chat, 0))
    await at_rest(chat)
    parrot.crew.add("lead", second)
    await chat.send("once more")
    await at_rest(chat)
    again()


async def test_the_same_call_succeeds_in_a_worker_beside_it(talking):
    (calls, build), later = stuck_at_first(), Held(call("build"))
    parrot = Parrot(
        lead=[[assign("coder", "a"), assign("tester", "b")]], coder=[call("build")], tester=[later]
    )
    lead = Agent("lead", workers=["coder", "tester"])
    chat, again = await talking(parrot, lead, Agent("tester", tools=[build]), tools=[build])
    await chat.post("go")
    await until(lambda: calls)
    later.release()
    await done(chat, 1)
    await cancel(chat, 0)
    await at_rest(chat)
    again()


@pytest.mark.parametrize("on_crash", ["report", "retry"])
@pytest.mark.parametrize("worker", ["coder", "clerk"])
async def test_a_call_that_a_timeout_cut_off_before_a_retry(talking, worker, on_crash):
    _, build = stuck_at_first(on_crash=on_crash)

    @workflow(name="clerk", tools=[build])
    async def clerk(ctx, task: str) -> str:
        return await ctx.call(build)

    parrot = Parrot(lead=[assign(worker, "fix")], coder=[call("build")] * 2)
    lead = Agent("lead", workers=[Worker(name, timeout=1, retries=1) for name in ("coder", "clerk")])
    chat, again = await talking(parrot, lead, clerk, tools=[build])
    await chat.send("go")
    again()


async def test_a_background_call_that_was_cancelled_before_its_approval(talking):
    build = replace(gate()[1], approval=True, background=True)
    parrot = Parrot(lead=[call("build"), "started"])
    chat, again = await talking(parrot, Agent("lead", tools=[build], workers=["coder"]))
    await chat.send("go")
    await cancel(chat, 0)
    await at_rest(chat)
    again()


@pytest.mark.parametrize("worker", ["coder", "clerk"])
async def test_a_worker_that_was_cancelled_in_the_queue_does_no_work(talking, worker):
    @workflow(name="clerk", workers=["coder"])
    async def clerk(ctx, task: str) -> str:
        return await ctx.assign("coder", task)

    @workflow(name="lead", workers=["clerk", "coder"])
    async def lead(ctx, text: str) -> str:
        tasks = (ctx.assign(worker, task, session="one") for task in "ab")
        return str([type(one).__name__ for one in await asyncio.gather(*tasks, return_exceptions=True)])

    first = Held(act("a"))
    chat, again = await talking(Parrot(coder=[first]), lead, clerk)
    await chat.post("go")
    await first.asked()
    await cancel(chat, 1)
    first.release()
    await at_rest(chat)
    again()
