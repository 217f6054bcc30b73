"""A workflow that is ended from outside runs its `finally` blocks: once, in order, and for a bounded time."""

import asyncio
from contextlib import suppress

import pytest
from helpers import until
from later_kit import events_of
from workflow_kit import effect, reach

from callboard import Agent, Conflict, LimitReached, Limits, TurnFailed, Worker, WorkerFailed, tool, workflow
from callboard.messages import bounds


@pytest.fixture
def runs():
    return []


@pytest.fixture
def tools(runs):
    return [effect(runs), effect(runs, "gated", approval=True)]


async def book(ctx, seat):
    await ctx.call("act", what=f"hold {seat}")
    try:
        return await ctx.call("gated", what=f"charge {seat}")
    finally:
        await ctx.call("act", what=f"release {seat}")


@pytest.mark.parametrize("ending", ["cancel", "close", "delete"])
async def test_each_way_to_end_a_turn_runs_it(start, tools, runs, ending):
    await (await start(workflow(book, tools=tools))).conversation("c").send("1")
    chat = (await start(workflow(book, tools=tools))).conversation("c")
    await getattr(chat, ending)()
    assert runs == ["hold 1", "release 1"]


async def test_it_runs_once_and_before_the_next_turn_and_not_in_a_fork(start, tools, runs):
    chat = (await start(workflow(book, tools=tools))).conversation()
    first = await chat.send("1")
    await chat.send("2", when_busy="interrupt")
    fork = await chat.fork(after=first.id)
    await fork.send("3")
    assert runs == ["hold 1", "release 1", "hold 2", "hold 3"]
    assert await chat.assignments() == () and (await chat.summary()).background == 0


async def test_every_branch_cleans_up_and_a_workers_comes_before_its_assigners(start, tools, runs):
    @workflow(workers=["book"], tools=tools)
    async def trip(ctx, message):
        asyncio.create_task(book(ctx, "detached"))  # noqa: RUF006
        try:
            await asyncio.gather(book(ctx, "a"), book(ctx, "b"), ctx.assign("book", "inner"))
        except WorkerFailed:
            await ctx.call("act", what="never")

    chat = (await start(trip, workflow(book, tools=tools))).conversation()
    await chat.send("Go")
    await chat.cancel()
    await until(lambda: len(runs) == 8)
    assert runs[4] == "release inner" and sorted(runs[5:]) == ["release a", "release b", "release detached"]


async def test_tasks_that_outlast_the_function_clean_up_before_it_answers(start, tools, runs):
    @workflow(tools=tools)
    async def race(ctx, message):
        await asyncio.wait([asyncio.create_task(book(ctx, "slow"))], timeout=0.3)
        return "Gave up."

    assert (await (await start(race)).conversation().send("Go")).text == "Gave up."
    assert runs == ["hold slow", "release slow"]


async def test_a_cancelled_worker_cleans_up_before_its_next_task_and_cannot_then_be_resumed(
    start, tools, runs
):
    @workflow(workers=["book"])
    async def trip(ctx, message):
        try:
            await ctx.assign("book", "1")
        except WorkerFailed:
            if message == "again":
                return await ctx.assign("book", "1")
            raise

    runtime = await start(trip, workflow(book, tools=tools))
    for message in ("again", "fail"):
        chat = runtime.conversation()
        await chat.send(message)
        await chat.cancel(assignment=(await chat.assignments())[0].id)
        if message == "again":
            assert (await chat.wait()).status == "waiting" and runs == ["hold 1", "release 1", "hold 1"]
    with pytest.raises(TurnFailed):
        await chat.wait()
    with pytest.raises(TurnFailed, match="has run its clean-up"):
        await chat.retry()
    assert runs[3:] == ["hold 1", "release 1"]


@pytest.mark.parametrize("then", ["retry", "send"])
async def test_after_a_limit_it_waits_until_no_retry_can_go_on(start, workers, tools, runs, then):
    @workflow(workers=["w"], tools=tools)
    async def flow(ctx, message):
        try:
            return [await ctx.assign("w", task) for task in message][-1]
        finally:
            await ctx.call("act", what=f"after {message}")

    chat = (await start(flow, Agent("w"), limits=Limits(model_calls=1))).conversation()
    with pytest.raises(LimitReached):
        await chat.send("ab")
    if then == "retry":
        assert runs == [] and (await chat.retry()).text == "did b"
    await chat.send("c")
    assert runs == ["after ab", "after c"]


async def test_a_background_workflow_cleans_up_with_a_worker_of_its_own(start, planner):
    @workflow(workers=["w"])
    async def errand(ctx, message):
        try:
            await ctx.assign("w", "?never")
        finally:
            await ctx.assign("w", "undo")

    @workflow(workers=[Worker("errand", background=True)])
    async def desk(ctx, message):
        return await ctx.assign("errand", "Go")

    chat = (await start(desk, errand, Agent("w"))).conversation()
    work = (await chat.send("Go")).text
    await planner.asked("?never")
    await chat.cancel(work)
    await reach(chat, done=1, cancelled=2)
    assert planner.tasks == ["?never", "undo"]


@pytest.mark.parametrize("stall", ["sleep", "approval", "tool"])
async def test_a_clean_up_that_takes_too_long_is_ended_and_told_of(start, tools, monkeypatch, stall):
    monkeypatch.setattr(bounds, "COMPENSATION_SECONDS", 0.5)

    async def hang():
        await asyncio.Future()

    @workflow(tools=[*tools, hang])
    async def flow(ctx, message):
        try:
            return message == "next" or await ctx.call("gated", what="x")
        except asyncio.CancelledError:
            if stall == "sleep":
                await ctx.sleep(600)
            await (ctx.call("gated", what="y") if stall == "approval" else ctx.call(hang))

    runtime = await start(flow)
    chat = runtime.conversation()
    await chat.send("first")
    reply = await chat.send("second", when_busy="interrupt")
    (warning,) = await events_of(chat, "warning")
    assert warning.outcome == "compensation" and "only 0.5 seconds" in warning.text
    assert [one.id for one in await runtime.approvals()] == [reply.approvals[0].id]
    with pytest.raises(Conflict):
        await chat.retry()


@pytest.mark.parametrize("address", ["inline", pytest.param(None, marks=pytest.mark.slow)])
async def test_a_decision_within_it_returns_once_it_waits_again_or_has_ended(start, address, tmp_path):
    async def release():
        await asyncio.sleep(0.1)
        (tmp_path / "released").touch()

    @workflow(tools=[effect([], approval=True), tool(release, approval=True)])
    async def flow(ctx, message):
        try:
            await ctx.call("act", what="charge")
        finally:
            await ctx.call("act", what="tell")
            await ctx.call("release")

    await (chat := (await start(flow, address=address)).conversation()).send("go")
    await chat.cancel()
    (first,) = (await chat.summary()).approvals
    (second,) = (await chat.decide(first.id, approve=True)).approvals
    for _ in range(2):
        reply = await chat.decide(second.id, approve=True)
        assert (reply.status, reply.approvals) == ("cancelled", ()) and (tmp_path / "released").exists()


async def test_a_result_from_outside_ends_it(start, tools, runs):
    @workflow(tools=[*tools, effect(runs, "order", deferred=True)])
    async def flow(ctx, message):
        try:
            await ctx.call("gated", what="charge")
        finally:
            await ctx.call("act", what=await ctx.call("order", what="return"))

    await (chat := (await start(flow)).conversation()).send("go")
    await chat.cancel()
    (pending,) = (await chat.summary()).pending
    assert (await chat.resolve(pending.id, "is back")).status == "cancelled" and runs == ["return", "is back"]


async def test_a_decision_within_a_workers_gives_the_reply_of_the_turn(start, tools, runs):
    @workflow(tools=tools)
    async def slow(ctx, task):
        try:
            await ctx.sleep(100)
        finally:
            await ctx.call("gated", what="release")

    @workflow(workers=[Worker("slow")])
    async def lead(ctx, message):
        with suppress(TimeoutError):
            await asyncio.wait_for(ctx.assign("slow", "book"), 0.2)
        return "Too slow."

    turn = await (chat := (await start(lead, slow)).conversation()).send("go")
    (approval,) = await until(lambda: open_approvals(chat))
    reply = await chat.decide(approval.id, approve=True)
    assert (reply.id, reply.text, reply.approvals, runs) == (turn.id, "Too slow.", (), ["release"])


async def open_approvals(chat):
    return (await chat.summary()).approvals


async def test_no_retry_follows_it_even_if_the_message_that_began_it_is_withdrawn(start, tools):
    @workflow(tools=tools)
    async def flow(ctx, message):
        try:
            await asyncio.Event().wait()
        finally:
            await ctx.call("gated", what="release")

    chat = (await start(flow, limits=Limits(seconds=0.2))).conversation()
    with pytest.raises(TurnFailed):
        await chat.send("go")
    await chat.cancel(await chat.post("again"))
    with pytest.raises(Conflict, match="nothing to retry"):
        await chat.retry()
