"""Work that outlives a turn, on real Ray and on both stores, while every process is killed."""

import asyncio
import os
import signal

import pytest
from helpers import until
from later_kit import at_rest, events_of

from callboard import Agent, Context, Person, Runtime, Team, Worker, tool
from callboard.testing import assign, call, transfer


async def kill_all(runtime):
    await runtime.ready()
    for actor in (await runtime.status()).actors:
        os.kill(actor.pid, signal.SIGKILL)


@pytest.mark.timeout(400)
@pytest.mark.slow
async def test_each_outcome_note_and_result_is_taken_once(planner, emulator, store, tmp_path):
    ledger = tmp_path / "ledger"

    @tool(approval=True, deferred=True, background=True)
    def refund():
        with ledger.open("a") as file:
            file.write("paid\n")
        return "R-1"

    def remind(ctx: Context):
        ctx.schedule("a week has passed", delay=1)

    async def holds_nothing():
        return not any(actor.sessions for actor in (await runtime.status()).actors)

    planner.plans = {
        "go": [assign("bot", "?books"), call("refund"), call("remind")],
        "human": transfer("staff"),
    }
    bot = Agent("bot", tools=[refund, remind], workers=[Worker("bot", background=True)], handoffs=["staff"])
    team = Team(bot, Person("staff", handoffs=["bot"]), model=emulator.model())
    async with Runtime(team, store=store) as runtime:
        chat = runtime.conversation("case")
        (approval,) = (await chat.send("go")).approvals
        await planner.asked("?books")
        await kill_all(runtime)
        await chat.decide(approval.id, approve=True)
        await chat.wait((await events_of(chat, "scheduled"))[0].turn)
        planner.release("?books")
        await chat.wait((await chat.assignments())[0].id)
        (person,) = (await chat.send("human")).pending
        await until(holds_nothing)
        await runtime.resolve("R-1", "booked", wait=False)
        await chat.resolve(person.id, "Ann here.", handoff="bot", wait=False)
        await chat.post("hurry", when_busy="steer")
        await kill_all(runtime)
        await at_rest(chat)
        await chat.note("due while down", delay=3)
    await asyncio.sleep(3)
    async with Runtime(team, store=store) as runtime:
        await until(lambda: "due while down" in emulator.requests[-1].last.text)
        await at_rest(runtime.conversation("case"))
        assert (await runtime.resolve("R-1", "booked")).status == "done"
    seen = "\n".join(emulator.requests[-1].texts("user"))
    notes = ("a week has passed", "did ?books", "booked", "hurry", "due while down")
    assert [seen.count(note) for note in notes] == [1] * 5 and ledger.read_text() == "paid\n"
