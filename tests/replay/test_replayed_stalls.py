"""A worker is cut off only when all else in it has come as far as it did, however slowly that goes."""

import asyncio
from dataclasses import replace

import pytest
from dialogue_kit import Crew
from helpers import until
from later_kit import at_rest
from test_replayed_cut_offs import order, pay
from test_replayed_dialogues import Parrot, act, gate, talking  # noqa: F401
from test_replayed_parallel_waits import approvals, cancel, done
from workflow_kit import effect

from callboard import Agent, Team, Worker, workflow
from callboard import requests as q
from callboard.replay.replayer import Replayers
from callboard.replay.stalls import Stalls
from callboard.testing import assign, call, replay

# ruff: noqa: F811

pytestmark = pytest.mark.slow

LAG = 0.1


@workflow(name="clerk", tools=[pay, order], workers=["coder"])
async def branching(ctx, between: str) -> str:
    async def steps():
        await ctx.assign("coder", "first")
        if between.endswith("a webhook"):
            await ctx.call(order)
        elif between.endswith("a sleep"):
            await ctx.sleep(1)
        await ctx.assign("coder", "second")

    return str(await asyncio.gather(ctx.call(pay), steps()))


@pytest.mark.parametrize("background", [False, True])
async def test_a_dispatch_that_is_slow_to_arrive_is_no_stall(talking, monkeypatch, background):
    async def late(replayers, job):
        await asyncio.sleep(LAG)
        await before_job(replayers, job)

    before_job = Replayers.before_job
    parrot = Parrot(lead=[assign("clerk", "nothing")])
    chat, again = await talking(
        parrot, Agent("lead", workers=[Worker("clerk", background=background)]), branching
    )
    await chat.send("go")
    await done(chat, 2)
    await cancel(chat, 0)
    await at_rest(chat)
    monkeypatch.setattr(Replayers, "before_job", late)
    again()


async def test_a_wait_that_has_only_just_opened_gets_its_answer(talking, monkeypatch):
    async def late_look(stalls, unanswered):
        if unanswered and not looks:
            looks.append(True)
            await asyncio.sleep(3 * LAG)
        return await cut_off_one(stalls, unanswered)

    async def coder_waits_for_look(replayers, job):
        await until(lambda: looks or job.agent.name != "coder")
        await before_model_call(replayers, job)

    looks, cut_off_one, before_model_call = [], Stalls.cut_off_one, Replayers.before_model_call
    parrot = Parrot(lead=[assign("clerk", "a webhook")])
    chat, again = await talking(parrot, Agent("lead", workers=["clerk"]), branching)
    await chat.resolve((await chat.send("go")).pending[0].id, "ok")
    await done(chat, 2)
    await cancel(chat, 0)
    await at_rest(chat)
    monkeypatch.setattr(Stalls, "cut_off_one", late_look)
    monkeypatch.setattr(Replayers, "before_model_call", coder_waits_for_look)
    again()


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("worker", ["clerk", "senior"])
async def test_a_sleep_beside_an_open_approval_ends_as_it_did(talking, worker, background):
    parrot = Parrot(lead=[assign(worker, "a sleep")], senior=[assign("clerk", "a sleep")])
    lead = Agent("lead", workers=[Worker(worker, background=background)])
    seniors = [Agent("senior", workers=["clerk"])] * (worker == "senior")
    chat, again = await talking(parrot, lead, *seniors, branching)
    await chat.post("go")
    await done(chat, 2)
    await cancel(chat, 0)
    await at_rest(chat)
    again()


@pytest.mark.parametrize("background", [False, True])
async def test_a_long_sleep_beside_a_tool_that_was_cut_off_is_skipped(talking, background):
    @workflow(name="clerk", workers=["coder"])
    async def clerk(ctx, task: str) -> str:
        await ctx.sleep(1_000)
        return await ctx.assign("coder", task)

    async def has_been_woken():
        await chat.ask(q.Skip(turn=turn, unanswered=(approval.id,)), wait=False)
        return len(await chat.assignments()) == 3

    building, build = gate()
    parrot = Parrot(lead=[assign("senior", "ship")], senior=[[call("build"), assign("clerk", "fix")]])
    lead = Agent("lead", workers=[Worker("senior", background=background)])
    senior = Agent("senior", tools=[replace(build, approval=True)], workers=["clerk"])
    chat, again = await talking(parrot, lead, senior, clerk)
    await chat.post("go")
    (approval,) = await approvals(chat, 1)
    turn = (await chat.assignments())[0].id if background else (await chat.assignments())[0].turn
    await until(has_been_woken)
    await done(chat, 2)
    await chat.decide(approval.id, approve=True, wait=False)
    await building.asked()
    await cancel(chat, 0)
    await at_rest(chat)
    again()


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("beside", ["a tool", "an approved tool", "a worker"])
async def test_what_ended_beside_a_tool_that_was_cut_off_ends_again(talking, beside, background):
    (building, build), acts = gate(), []
    other = {"a tool": act("a"), "an approved tool": call("pay"), "a worker": assign("coder", "fix")}[beside]
    parrot = Parrot(lead=[assign("senior", "ship")], senior=[[call("build"), other]], coder=[act("a")])
    lead = Agent("lead", workers=[Worker("senior", background=background)])
    senior = Agent("senior", tools=[build, pay, effect(acts)], workers=["coder"])
    chat, again = await talking(parrot, lead, senior)
    await chat.post("go")
    await building.asked()
    if beside == "an approved tool":
        await chat.decide((await approvals(chat, 1))[0].id, approve=True, wait=False)
    await (done(chat, 1) if beside == "a worker" else until(lambda: has_result(chat)))
    await cancel(chat, 0)
    await at_rest(chat)
    again()


async def has_result(chat):
    return any(event.type == "tool_result" for event in await chat.ask(q.ListEvents()) if event.assignment)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("calls", [1, 2])
@pytest.mark.parametrize("messages", [0, 2])
async def test_a_worker_that_was_cut_off_in_its_tools(talking, messages, calls, background):
    building, build = gate()
    parrot = Parrot(lead=[assign("coder", "fix")], coder=[[call("build")] * calls])
    chat, again = await talking(parrot, tools=[build], background=background)
    await chat.post("go")
    await building.asked()
    for number in range(messages):
        await chat.tell("coder-1", f"mind {number}")
        await asyncio.sleep(LAG)
    await cancel(chat, 0)
    await at_rest(chat)
    again()


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("instead", [[call("build"), act("b")], "done"], ids=["other arguments", "an answer"])
async def test_a_change_in_the_calls_that_were_cut_off_is_reported(
    start, emulator, store, instead, background
):
    (building, build), crew = gate(), Crew(lead=[assign("coder", "fix")], coder=[[call("build"), act("a")]])
    lead = Agent("lead", workers=[Worker("coder", background=background)])
    members = lead, Agent("coder", tools=[build, pay, effect([])])
    chat = (await start(*members, play=crew)).conversation()
    await chat.post("go")
    await building.asked()
    await until(lambda: has_result(chat))
    await cancel(chat, 0)
    await at_rest(chat)
    crew.replies = {"lead": [assign("coder", "fix")], "coder": [instead]}
    assert replay(Team(*members, model=emulator.model()), store=store).changed
