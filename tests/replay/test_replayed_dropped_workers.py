"""A worker that a workflow gave up on is given up on again, though it would now answer in time."""

import asyncio
from contextlib import suppress

import pytest
from dialogue_kit import Crew, Held
from later_kit import at_rest
from test_replayed_cut_offs import pay
from test_replayed_dialogues import Parrot, act, gate, talking  # noqa: F401
from test_replayed_parallel_waits import approvals, cancel
from workflow_kit import effect

from callboard import Agent, Team, Worker, workflow
from callboard.testing import assign, call, replay

# ruff: noqa: F811

pytestmark = pytest.mark.slow


@workflow(name="clerk", workers=["coder"])
async def impatient(ctx, task: str) -> str:
    with suppress(TimeoutError):
        return await asyncio.wait_for(ctx.assign("coder", task), 1)
    return await ctx.assign("coder", "just say so")


@pytest.mark.parametrize("stops_in", ["a model call", "a tool", "an approval"])
@pytest.mark.parametrize("clerk", ["in control", "in the background", "below a cancelled worker"])
async def test_a_worker_that_a_workflow_stopped_waiting_for(talking, clerk, stops_in):
    last = {"a model call": Held("never"), "a tool": call("build"), "an approval": call("pay")}[stops_in]
    stuck, first = Held("never"), "senior" if "below" in clerk else "clerk"
    parrot = Parrot(lead=[assign(first, "fix")], senior=[assign("clerk", "fix"), stuck], coder=[last, "no"])
    above = {
        "in control": [],
        "in the background": [Agent("lead", workers=[Worker("clerk", background=True)])],
        "below a cancelled worker": [Agent("lead", workers=["senior"]), Agent("senior", workers=["clerk"])],
    }[clerk]
    chat, again = await talking(parrot, *above, impatient, tools=[gate()[1], pay])
    await chat.post("go")
    if first == "senior":
        await stuck.asked()
        await cancel(chat, 0)
    await at_rest(chat)
    again()


@pytest.mark.parametrize("is_worker", [False, True])
async def test_a_worker_that_lost_a_race_at_the_end_of_its_workflow(talking, is_worker):
    @workflow(name="clerk", workers=["coder", "rival"])
    async def clerk(ctx, task: str) -> str:
        tasks = [asyncio.ensure_future(ctx.assign(worker, task)) for worker in ("coder", "rival")]
        return await next(asyncio.as_completed(tasks))

    stuck, winner = Held("never"), Held("won")
    parrot = Parrot(lead=[assign("clerk", "fix")], coder=[stuck], rival=[winner])
    leads = [Agent("lead", workers=["clerk"])] * is_worker
    chat, again = await talking(parrot, *leads, clerk, Agent("rival"))
    await chat.post("go")
    await stuck.asked()
    winner.release()
    await at_rest(chat)
    again()


async def test_a_worker_that_ended_with_its_task_group_after_staff_cancelled_another(talking):
    @workflow(name="clerk", workers=["coder", "payer"])
    async def clerk(ctx, task: str) -> str:
        try:
            async with asyncio.TaskGroup() as group:
                for worker in ("payer", "coder"):
                    group.create_task(ctx.assign(worker, task))
        except ExceptionGroup as errors:
            return str(errors.exceptions)
        return "done"

    stuck = Held("never")
    parrot = Parrot(coder=[act("a"), stuck], payer=[call("pay")])
    chat, again = await talking(parrot, clerk, Agent("payer", tools=[pay]))
    await chat.post("go")
    await stuck.asked()
    await approvals(chat, 1)
    await cancel(chat, 0)
    await at_rest(chat)
    again()


@pytest.mark.timeout(30)
async def test_a_workflow_that_no_longer_gives_up_is_reported_at_once(start, emulator, store):
    @workflow(name="clerk", workers=["coder"])
    async def patient(ctx, task: str) -> str:
        return await ctx.assign("coder", task)

    coder = Agent("coder", tools=[effect([])])
    await (await start(impatient, coder, play=Crew(coder=[Held("never")]))).conversation().send("go")
    assert replay(Team(patient, coder, model=emulator.model()), store=store).changed
