"""What is found through the store's indexes: timers, references and the feed."""

import asyncio

import pytest
from helpers import collect, until
from later_kit import at_rest
from pydantic import BaseModel
from workflow_kit import effect

from callboard import Agent, InvalidInput, Runtime, Team, tool
from callboard.testing import call


@tool(deferred=True)
def ship(parcel: str):
    return parcel


AGENT = Agent("a", tools=[ship, effect([], approval=True)])


async def read(runtime, after=None):
    return await collect(runtime.events(after, follow=False))


async def test_what_fell_due_while_nothing_ran_is_taken_once_and_unasked(emulator, planner, store):
    planner.plans["go"] = call("ship", parcel="P\0" + "1" * 5_000)
    team = Team(Agent("a", tools=[tool(ship, background=True, expires=1)]), model=emulator.model())
    async with Runtime(team, address="inline", store=store) as runtime:
        await runtime.conversation("case").send("go")
        await until(runtime.pending)
        await runtime.conversation("case").note("wake", delay=1)
    await asyncio.sleep(1.2)
    for _ in range(2):
        async with Runtime(team, address="inline", store=store) as runtime:
            await until(lambda: len(emulator.requests) == 4)
            said = await at_rest(runtime.conversation("case"))
    assert len(said) == 3 and said[1] == "heard wake" and "no result came in time" in said[2]


@pytest.mark.slow
async def test_a_reader_misses_nothing_over_restarts_deletes_and_other_shards(start, planner):
    planner.plans = {"pay": call("act", what="pay"), "ship": call("ship", parcel="P1"), "fail": ""}
    runtime = await start(AGENT, runtime={"shards": 3})
    await asyncio.gather(*(runtime.conversation(f"c{n}").send("hello") for n in range(110)))
    first = await read(runtime)
    assert sorted(event.conversation for event in first) == sorted(f"c{n}" for n in range(110))
    assert await read(runtime, first[50].cursor) == first[51:]
    await asyncio.gather(*(runtime.conversation(f"c{n}").delete() for n in range(110)))
    assert await read(runtime) == []

    runtime = await start(AGENT, runtime={"shards": 2})
    chat = runtime.conversation("case")
    await chat.decide((await chat.send("pay")).approvals[0].id, approve=True)
    await chat.send("ship")
    await chat.cancel(await chat.note("never", delay=600))
    await runtime.resolve("P1", "delivered")
    later = await read(await start(AGENT), first[-1].cursor)
    assert [event.type for event in later] == ["approval", "done", "pending", "done"]
    assert (later[2].pending.reference, later[3].reply.text) == ("P1", "delivered")


async def test_a_follower_hears_of_turns_to_come_with_their_typed_output(start):
    class Verdict(BaseModel):
        fine: bool

    runtime = await start(Agent("a", output=Verdict), play=lambda request: Verdict(fine=True))
    events = runtime.events()
    waiting = asyncio.ensure_future(anext(events))
    await runtime.conversation("case").send("hello")
    await runtime.conversation("case").note("again", delay=0.2)
    replies = [(await waiting).reply, (await anext(events)).reply]
    assert [(one.started_by, one.output) for one in replies] == [
        (by, Verdict(fine=True)) for by in ("user", "note")
    ]
    await events.aclose()
    for cursor in ("", "abc", 5, "1-" * 2_000 + "1"):
        with pytest.raises(InvalidInput, match="cursor"):
            await read(runtime, cursor)
