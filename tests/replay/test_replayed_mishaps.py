"""What befell a conversation from outside, and its timers, are no change of an unchanged team."""

import asyncio
import re

import pytest
from a2a_kit import running_peer
from helpers import collect, echo, until
from later_kit import at_rest
from replay_kit import PRICED

from callboard import Agent, LimitReached, Quota, Remote, Retries, Schedules, Worker, workflow
from callboard.testing import assign, call, faults


async def test_a_turn_that_a_quota_or_a_batchs_budget_stopped(start, replayed):
    desk = Agent("desk", tools=[Schedules()])
    runtime = await start(desk, play=lambda one: "ok" if one.results else call("current_time"), mode=PRICED)
    await runtime.set_quota("acme", Quota(cost=0))
    with pytest.raises(LimitReached):
        await runtime.conversation(tenant="acme").send("hi")
    with pytest.raises(LimitReached):
        await collect(runtime.map(["hi"], name="rows", max_cost=0.5))
    assert len(await replayed(desk)) == 2


async def test_a_model_finds_and_cancels_the_timers_that_have_not_fallen_due(start, replayed):
    def play(request):
        if request.last.text == "hi":
            return [
                call("set_schedule", text="Soon.", in_seconds=0.01),
                call("set_schedule", text="Daily.", cron="0 9 * * *"),
            ]
        if request.last.text.endswith("Soon."):
            return call("list_background_work")
        if request.last.name == "list_background_work":
            return [call("cancel_background_work", id=id) for id in re.findall(r"note_\w+", echo(request))]
        return "Set." if request.last.name == "set_schedule" else echo(request)

    async def has_no_timers():
        return not await chat.timers()

    desk = Agent("desk", tools=[Schedules()])
    chat = (await start(desk, play=play)).conversation()
    await chat.send("hi")
    await until(has_no_timers)
    await chat.wait()
    (played,) = await replayed(desk)
    assert [turn.after for turn in played.turns] == ["Set.", "The note was cancelled."]


@pytest.mark.parametrize("where", ["model", "tool"])
@pytest.mark.parametrize("how", ["timeout", "timeout and retry", "timeout in the background", "cancel"])
async def test_a_worker_that_was_cut_off(start, replayed, where, how):
    is_stuck, is_replay = [], []

    async def stall(place):
        if where == place and not (is_stuck or is_replay):
            is_stuck.append(True)
            await until(lambda: is_replay)

    async def dig() -> str:
        await stall("tool")
        return "dug"

    async def play(request):
        if request.agent == "lead":
            return assign("clerk", "dig") if request.last.text == "go" else request.last.text[-60:]
        if not request.results:
            return call("dig")
        await stall("model")
        return "done"

    async def has_reported():
        return len(await chat.transcript()) == 2 + edge.background

    timeout = None if how == "cancel" else 1
    edge = Worker("clerk", timeout=timeout, retries=int("retry" in how), background="background" in how)
    members = Agent("lead", workers=[edge]), Agent("clerk", tools=[dig])
    chat = (await start(*members, play=play)).conversation()
    await chat.post("go")
    await until(lambda: is_stuck)
    if how == "cancel":
        await chat.cancel(assignment=(await chat.assignments())[0].id)
    await until(has_reported)
    await chat.wait()
    is_replay.append(True)
    (played,) = await replayed(*members)
    assert played.turns[-1].after == played.turns[-1].before


async def test_a_worker_whose_model_had_an_outage(start, emulator, replayed):
    @workflow(workers=["clerk"])
    async def flow(ctx, text: str) -> str:
        answers = await asyncio.gather(*(ctx.assign("clerk", one) for one in "ab"), return_exceptions=True)
        return " ".join(type(one).__name__ for one in answers)

    play = lambda one: faults.HttpError(503, "Down.") if one.last.text.endswith("a") else "ok"  # noqa: E731
    runtime = await start(
        flow, Agent("clerk"), play=play, model=emulator.model(retries=Retries(first_wait=0.001))
    )
    await runtime.conversation().send("go")
    emulator.play = lambda _: "ok"
    (played,) = await replayed(flow, Agent("clerk"))
    assert played.turns[0].after == "WorkerFailed str"


@pytest.mark.slow
async def test_background_work_that_a_quota_stopped(start, replayed):
    async def use_it_up():
        await until(lambda: is_spent)

    def play(request):
        if request.agent == "clerk":
            return "done" if request.results else call("use_it_up")
        return assign("clerk", "work") if request.last.text == "go" else "noted"

    is_spent = False
    members = Agent("lead", workers=[Worker("clerk", background=True)]), Agent("clerk", tools=[use_it_up])
    runtime = await start(*members, play=play, mode=PRICED)
    await runtime.set_quota("acme", Quota(cost=1e9))
    await (chat := runtime.conversation(tenant="acme")).send("go")

    async def has_called():
        return (await chat.assignments())[0].usage.model_calls

    await until(has_called)
    await runtime.set_quota("acme", Quota(cost=0))
    is_spent = True
    await at_rest(chat)
    await runtime.set_quota("acme", None)
    await chat.retry()
    assert len(await replayed(*members)) == 1


@pytest.mark.slow
async def test_a_turn_that_was_cancelled_while_a_remote_member_worked(start, replayed):
    async with running_peer() as peer:
        chat = (await start(far := Remote("far", peer.url))).conversation()
        await chat.post("slowly")
        await until(lambda: peer.asked("SubscribeToTask"))
        await chat.cancel()
        await chat.send("hi")
    assert len(await replayed(far)) == 1
