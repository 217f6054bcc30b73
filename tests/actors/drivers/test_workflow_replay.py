"""A workflow runs again from the top after a restart, an edit or a retry, and does nothing twice."""

import asyncio
import gc

import pytest
from helpers import collect, until
from workflow_kit import effect, reach, statuses

from callboard import (
    Agent,
    Context,
    Diverged,
    LimitReached,
    Limits,
    Retries,
    ToolFailed,
    TurnFailed,
    Worker,
    tool,
    workflow,
)
from callboard.testing import call, faults


@pytest.fixture
def runs():
    return []


@pytest.fixture
def restart(start, runs, workers, emulator):
    """Each call is a new runtime on the same store, perhaps with edited code."""

    async def reopen(function, *tools, worker="w", **team):
        offered = [effect(runs), effect(runs, "gated", approval=True), *tools]
        flow = workflow(function, name="flow", workers=[worker], tools=offered)
        model = emulator.model(retries=Retries(attempts=1))
        return (await start(flow, Agent("w", tools=[effect(runs)]), model=model, **team)).conversation("case")

    return reopen


async def approve(chat):
    (approval,) = (await chat.summary()).approvals
    return await chat.decide(approval.id, approve=True)


async def test_branches_with_equal_arguments_that_finish_out_of_order_get_their_own_results(restart, workers):
    async def flow(ctx, message):
        async def branch(name):
            await ctx.assign("w", name)
            return f"{name}: {await ctx.assign('w', 'same')}"

        results = await asyncio.gather(branch("?a"), branch("?b"))
        return await ctx.call("gated", what=" ".join(results))

    workers.replies["same"] = ["first", "second"]
    chat = await restart(flow)
    await chat.post("Go")
    workers.release("?b")
    await reach(chat, done=2)
    chat = await restart(flow)
    workers.release("?a")
    await chat.wait()
    assert (await approve(await restart(flow))).text == "acted ?a: second ?b: first"
    assert workers.tasks.count("same") == 2


@pytest.mark.parametrize("style", ["as_completed", "wait"])
async def test_sets_give_the_same_order_in_every_run(restart, workers, style):
    ballast = []

    async def flow(ctx, message):
        async def branch(name):
            return f"{name}={await ctx.assign('w', 'same')}"

        # The coroutines and tasks get other addresses in each run.
        names = list("abcdefgh")
        made = {name: branch(name) for name in (names if len(ballast) % 2 else reversed(names))}
        ballast.append([branch, [bytearray(200) for _ in range(len(ballast) * 37)]])
        coroutines = [made[name] for name in names]
        if style == "wait":
            results = [
                task.result() for task in (await asyncio.wait(map(asyncio.create_task, coroutines)))[0]
            ]
        else:
            results = [await one for one in asyncio.as_completed(coroutines)]
        for _ in range(3):
            await ctx.call("gated", what=" ".join(results))

    workers.replies["same"] = list("12345678")
    await (await restart(flow)).send("Go")
    assert [(await approve(await restart(flow))).status for _ in range(3)] == ["waiting", "waiting", "done"]
    assert len(ballast) == 4


async def test_a_cancel_that_lands_as_its_call_completes_replays_down_the_same_branch(restart, workers, runs):
    async def flow(ctx, message):
        tasks = [asyncio.create_task(ctx.call("act", what=name)) for name in "ab"]  # Both end in one step.
        done, (loser,) = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        loser.cancel()
        await asyncio.wait([loser])
        return await ctx.call("gated", what=f"{done.pop().result()}, lost: {loser.cancelled()}")

    await (await restart(flow)).send("Go")
    assert (await approve(await restart(flow))).text == "acted acted a, lost: True"
    assert runs[:2] == ["a", "b"] and len(runs) == 3


@pytest.mark.slow
async def test_dropping_a_waiting_workflow_starts_nothing_from_its_finally(restart, runs, caplog):
    unwound = []

    async def flow(ctx, message):
        try:
            return await ctx.call("gated", what="refund")
        finally:
            unwound.append(True)
            await ctx.say("Cleaning up")
            await ctx.call("act", what="cleanup")

    chat = await restart(flow)
    await chat.send("Go")
    await until(lambda: unwound)
    gc.collect()
    assert runs == [] and "message" not in [event.type for event in await collect(chat.events())]
    await approve(chat)
    assert runs == ["refund", "cleanup"] and not caplog.records


async def test_a_replay_reads_the_same_time_data_and_transcript_and_says_nothing_twice(restart):
    seen = []

    def note(ctx: Context) -> None:
        ctx.data["step"] += 1

    async def flow(ctx, message):
        seen.append(reads := [])
        for _ in range(2):
            await ctx.say("Working")
            reads.append((await ctx.now(), ctx.data["step"], len(ctx.transcript)))
            await ctx.call("note")
        await ctx.call("gated", what="x")
        return str(ctx.data["step"])

    chat = await restart(flow, tool(note, share=True))
    await chat.send("Go", data={"step": 0})
    await chat.set_data({"step": 7})
    chat = await restart(flow, tool(note, share=True))
    assert (await approve(chat)).text == "7"
    assert seen[0] == seen[1] and [read[1:] for read in seen[0]] == [(0, 1), (1, 2)]
    assert [event.text for event in await collect(chat.events())].count("Working") == 2


async def original(ctx, message):
    await ctx.call("act", what=await ctx.assign("w", "plan"))
    return await ctx.call("gated", what="refund")


async def with_other_arguments(ctx, message):
    await ctx.call("act", what=await ctx.assign("w", "another plan"))
    return await ctx.call("gated", what="refund")


async def with_a_step_between(ctx, message):
    await ctx.call("act", what=await ctx.assign("w", "plan"))
    await ctx.call("act", what="new")
    return await ctx.call("gated", what="refund")


async def without_the_open_call(ctx, message):
    await ctx.call("act", what=await ctx.assign("w", "plan"))


@pytest.mark.parametrize(
    ("edited", "named"),
    [(with_other_arguments, '"plan"'), (with_a_step_between, "gated"), (without_the_open_call, "gated")],
)
async def test_an_edit_fails_the_turn_before_any_effect_and_the_old_code_goes_on(
    restart, runs, workers, edited, named
):
    await (await restart(original)).send("Go")
    chat = await restart(edited)
    for attempt in (lambda: approve(chat), chat.retry):
        with pytest.raises(Diverged, match=named) as failure:
            await attempt()
    assert (runs, workers.tasks, failure.value.code) == (["did plan"], ["plan"], "diverged")
    assert (await (await restart(original)).retry()).text == "acted refund"
    assert (runs, workers.tasks) == (["did plan", "refund"], ["plan"])


@pytest.mark.parametrize("first", ["agent", "workflow"])
async def test_a_member_that_changes_its_kind_fails_only_the_open_turn(start, runs, first):
    gated = effect(runs, "gated", approval=True)

    async def flow(ctx, message):
        return await ctx.call(gated, what=message) if message == "Refund" else "Hello."

    def play(request):
        return call("gated", what="x") if request.last.text == "Refund" else "Hello."

    members = {"agent": Agent("flow", tools=[gated]), "workflow": workflow(flow, tools=[gated])}
    before = members.pop(first)
    await (await start(before, play=play)).conversation("case").send("Refund")
    chat = (await start(*members.values())).conversation("case")
    for attempt in (lambda: approve(chat), chat.retry):
        with pytest.raises(Diverged, match="when this turn began"):
            await attempt()
    assert (await chat.send("Hi")).text == "Hello."
    assert (await (await start(before)).conversation("case").send("Hi")).text == "Hello."
    assert runs == []


async def test_steps_that_are_added_at_the_end_or_behind_a_patch_go_through(restart, runs):
    async def edited(ctx, message):
        await ctx.call("act", what=await ctx.assign("w", "plan"))
        if ctx.patched("check"):
            await ctx.call("act", what="check")
        await ctx.call("gated", what="refund")
        return await ctx.call("act", what=f"added {ctx.patched('check')}")

    await (await restart(original)).send("Old")
    chat = await restart(edited)
    await approve(chat)
    await chat.send("New")
    await approve(await restart(edited))
    assert runs == ["did plan", "refund", "added False", "did plan", "check", "refund", "added True"]


async def test_a_retry_after_a_limit_keeps_what_had_finished(restart, workers):
    async def flow(ctx, message):
        return " ".join(await asyncio.gather(*(ctx.assign("w", str(n)) for n in range(7))))

    chat = await restart(flow, limits=Limits(model_calls=3, fan_out=1))
    for attempt in (lambda: chat.send("Go"), chat.retry):
        with pytest.raises(LimitReached):
            await attempt()
    assert (await chat.retry()).text == " ".join(f"did {n}" for n in range(7))
    assert workers.tasks == list("0123456")
    assert [entry.role for entry in await chat.transcript()] == ["user", "assistant"]


@pytest.mark.parametrize("style", ["task group", "gather", "finally", "own error"])
async def test_a_retry_has_the_failed_worker_go_on_in_its_session(restart, workers, runs, style):
    async def flow(ctx, message):
        await asyncio.gather(ctx.assign("w", "caught"), return_exceptions=True)
        calls = [ctx.assign("w", task) for task in ("?flaky", "?sibling")]
        if style == "task group":
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(one) for one in calls]
            return " ".join(task.result() for task in tasks)
        if style == "own error":
            workers.release("?sibling")
            return " ".join(await asyncio.gather(*calls, return_exceptions=True))
        try:
            return " ".join(await asyncio.gather(*calls))
        finally:
            if style == "finally":
                await ctx.call("act", what="cleanup")

    workers.replies.update(
        {"caught": [faults.quota()], "?flaky": [call("act", what="refund"), faults.server_error(503)]}
    )
    workers.release("?flaky")
    chat = await restart(flow)
    with pytest.raises(TurnFailed) as failure:
        await chat.send("Go")
    assert failure.value.retryable == (style != "own error")
    workers.release("?sibling")
    assert (await (await restart(flow)).retry()).text == "did ?flaky did ?sibling"
    assert runs == ["refund", *["cleanup"] * (style == "finally")]
    assert workers.tasks.count("caught") == 1
    assert (await statuses(await restart(flow)))["?flaky"] == "done"


async def test_a_retry_repeats_a_tool_that_raised_but_not_one_in_doubt(restart):
    keys = []

    def flaky(ctx: Context):
        keys.append(ctx.key)
        if len(keys) == 1:
            raise OSError("no route")

    @tool(timeout=0.05)
    async def doubtful():
        keys.append("doubtful")
        await asyncio.Future()

    async def flow(ctx, message):
        await ctx.call("flaky")
        await ctx.call("doubtful")

    chat = await restart(flow, flaky, doubtful)
    for attempt, outcome in (
        (lambda: chat.send("Go"), "error"),
        (chat.retry, "unknown"),
        (chat.retry, "unknown"),
    ):
        with pytest.raises(TurnFailed, match=f"{ToolFailed.__name__}.*{outcome}"):
            await attempt()
    assert keys == [keys[0], keys[0], "doubtful"]


async def test_a_fork_of_a_failed_turn_can_be_retried_on_its_own(restart, workers):
    async def flow(ctx, message):
        return await ctx.assign("w", await ctx.assign("w", "plan"), session="draft")

    workers.replies["did plan"] = [faults.server_error()]
    chat = await restart(flow, worker=Worker("w"))
    with pytest.raises(TurnFailed):
        await chat.send("Go")
    assert (await (await chat.fork()).retry()).text == "did did plan"
    assert (await chat.summary()).error and workers.tasks.count("plan") == 1
