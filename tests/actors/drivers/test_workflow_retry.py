"""What `chat.retry()` does again in a workflow, and what it must leave alone."""

import asyncio

import pytest
from helpers import everything
from pydantic import BaseModel
from workflow_kit import effect

from callboard import (
    Agent,
    Context,
    Diverged,
    Handoff,
    OutcomeUnknown,
    Retries,
    ToolFailed,
    TurnFailed,
    Worker,
    tool,
    workflow,
)
from callboard.testing import faults


@pytest.fixture
def restart(start, workers, emulator):
    async def reopen(*members, mode=None):
        model = emulator.model(retries=Retries(attempts=1), **(mode or {}))
        return (await start(*members, Agent("w"), model=model)).conversation("case")

    return reopen


async def test_a_failed_tool_stands_once_its_handler_has_acted(restart, workers):
    runs = []

    def charge():
        runs.append("charge")
        raise OSError("declined")

    @workflow(workers=["w"], tools=[charge, effect(runs)])
    async def flow(ctx, message):
        try:
            await ctx.call(charge)
        except ToolFailed:
            await ctx.call("act", what="invoice")
            return await ctx.assign("w", "tell")

    workers.replies["tell"] = [faults.server_error(503)]
    chat = await restart(flow)
    with pytest.raises(TurnFailed):
        await chat.send("Go")
    assert ((await chat.retry()).text, runs) == ("did tell", ["charge", "invoice"])


async def test_a_failed_tool_runs_again_if_its_handler_only_raised(restart):
    errors = [OSError("no route")]

    def charge() -> str:
        if errors:
            raise errors.pop()
        return "charged"

    @workflow(tools=[charge])
    async def flow(ctx, message):
        try:
            return await ctx.call(charge)
        except ToolFailed:
            raise ValueError("No charge.") from None

    chat = await restart(flow)
    with pytest.raises(TurnFailed):
        await chat.send("Go")
    assert (await chat.retry()).text == "charged"


@pytest.mark.parametrize("style", ["wait_for", "as_completed", "finally"])
async def test_a_timeout_that_ended_the_function_begins_again(restart, workers, style):
    runs = []

    @workflow(workers=["w"], tools=[effect(runs)])
    async def flow(ctx, message):
        await ctx.sleep(0.01)
        await ctx.call("act", what="first")
        if style == "as_completed":
            return await next(iter(asyncio.as_completed([ctx.assign("w", "?slow")], timeout=1)))
        try:
            return await asyncio.wait_for(ctx.assign("w", "?slow"), 1)
        finally:
            if style == "finally":
                await ctx.call("act", what="cleanup")

    with pytest.raises(TurnFailed, match="TimeoutError"):
        await (await restart(flow)).send("Go")
    workers.release("?slow")
    assert (await (await restart(flow)).retry()).text == "did ?slow"
    assert runs == ["first", *["cleanup"] * (style == "finally")]


@pytest.mark.parametrize("own_sleep", [True, False])
async def test_a_deadline_on_the_loops_clock_is_reached(restart, own_sleep):
    @workflow
    async def flow(ctx, message):
        clock, rounds = asyncio.get_running_loop().time, 0
        deadline = clock() + 0.025
        while clock() < deadline and rounds < 10:
            await (ctx.sleep if own_sleep else asyncio.sleep)(0.01)
            rounds += 1
        return str(rounds)

    assert (await (await restart(flow)).send("Go")).text == "3"


async def test_a_workflow_goes_on_after_its_session_has_taken_another_task(restart, workers):
    runs = []

    @workflow(workers=["w"], tools=[effect(runs)])
    async def inner(ctx, task):
        await ctx.call("act", what=f"{task} after {len(ctx.transcript)}")
        return await ctx.assign("w", task)

    @workflow(workers=["inner"])
    async def flow(ctx, message):
        calls = (ctx.assign(inner, task, session="one") for task in "ab")
        return " ".join(await asyncio.gather(*calls, return_exceptions=True))

    workers.replies["a"] = [faults.server_error(503)]
    with pytest.raises(TurnFailed):
        await (await restart(flow, inner)).send("Go")
    assert (await (await restart(flow, inner)).retry()).text == "did a did b"
    assert runs == ["a after 1", "b after 1"]


async def test_a_retry_after_a_failed_handoff_reads_the_transcript_without_the_answer(restart):
    errors = [OSError("down")]

    def flaky(entries):
        if errors:
            raise errors.pop()
        return entries

    @workflow(workers=["w"], handoffs=[Handoff("last", filter=flaky)])
    async def flow(ctx, message):
        ctx.handoff("last")
        return await ctx.assign("w", ctx.transcript[-1].text)

    @workflow
    async def last(ctx, message):
        return " | ".join(entry.text for entry in ctx.transcript)

    chat = await restart(flow, last)
    with pytest.raises(TurnFailed):
        await chat.send("Go")
    assert (await chat.retry()).text == "Go | did Go"


async def test_a_named_session_is_not_shown_its_own_shared_answers(restart, workers, emulator, mode):
    @workflow(workers=[Worker("w", share_result=True)])
    async def flow(ctx, message):
        await ctx.assign("w", "draft", session="text")
        await ctx.assign("w", "review")
        await ctx.assign("w", "revise", session="text")

    workers.replies["draft"] = [faults.server_error(503)]
    chat = await restart(flow, mode=mode)
    with pytest.raises(TurnFailed):
        await chat.send("Go")
    await chat.retry()
    review, revise = map(everything, emulator.requests[-2:])
    assert (review.count("did draft"), revise.count("did draft"), revise.count("did review")) == (1, 1, 1)


async def test_a_tool_hands_off_over_an_edge_with_an_input_as_it_does_for_a_model(restart):
    class Reason(BaseModel):
        why: str

    def escalate(ctx: Context):
        ctx.handoff("last")

    @workflow(tools=[escalate], handoffs=[Handoff("last", input=Reason)])
    async def flow(ctx, message):
        await ctx.call(escalate)

    @workflow
    async def last(ctx, message):
        return message

    reply = await (await restart(flow, last)).send("Go")
    assert (reply.agent, reply.text) == ("last", "Go")


async def test_a_renamed_workflow_does_not_start_an_open_turn_again(restart):
    runs = []

    def named(name):
        async def flow(ctx, message):
            await ctx.call("act", what=f"charge {message}")
            return await ctx.call("gated", what="ship") if message == "first" else name

        return workflow(flow, name=name, tools=[effect(runs), effect(runs, "gated", approval=True)])

    (approval,) = (await (await restart(named("old"))).send("first")).approvals
    with pytest.raises(Diverged, match="'old' was working on this turn"):
        await (await restart(named("new"))).decide(approval.id, approve=True)
    assert (await (await restart(named("old"))).retry()).text == "acted ship"
    assert (await (await restart(named("new"))).send("second")).text == "new"
    assert runs == ["charge first", "ship", "charge second"]


async def test_a_queued_message_is_taken_after_a_renamed_workflows_turn_has_failed(restart):
    async def flow(ctx, message):
        return await ctx.call("gated", what="ship") if message == "first" else message

    tools = [effect([], "gated", approval=True)]
    chat = await restart(workflow(flow, name="old", tools=tools))
    (approval,) = (await chat.send("first")).approvals
    queued = await chat.post("second")
    chat = await restart(workflow(flow, name="new", tools=tools))
    with pytest.raises(Diverged):
        await chat.decide(approval.id, approve=True)
    assert (await chat.wait(queued)).text == "second"


def refunding(runs, error, **terms):
    def refund(ctx: Context, cents: int) -> str:
        runs.append((cents, ctx.key))
        if len(runs) == 1:
            raise error
        return "Refunded."

    @workflow(tools=[tool(refund, **terms)])
    async def flow(ctx, message):
        return await ctx.call("refund", cents=5000)

    return flow


async def test_a_retry_keeps_the_edit_that_its_key_was_used_for(restart):
    chat = await restart(flow := refunding(runs := [], OSError("down"), approval=True))
    (first,) = (await chat.send("go")).approvals
    with pytest.raises(TurnFailed):
        await chat.decide(first.id, approve=True, arguments={"cents": 50})
    (second,) = (await chat.retry()).approvals
    assert second.arguments == {"cents": 50}
    await (await restart(flow)).decide(second.id, approve=True)
    assert runs == [(50, runs[0][1])] * 2


async def test_a_call_that_may_have_taken_effect_cannot_be_edited(restart):
    chat = await restart(refunding(runs := [], OutcomeUnknown("no answer"), on_crash="ask"))
    with pytest.raises(TurnFailed):
        await chat.send("go")
    (first,) = (await chat.retry()).approvals
    (second,) = (await chat.decide(first.id, approve=True, arguments={"cents": 7})).approvals
    assert second.arguments == {"cents": 5000} and "keeps its arguments" in second.reason
    await chat.decide(second.id, approve=True, arguments={"cents": 5000})
    assert runs == [(5000, runs[0][1])] * 2


async def test_an_edit_after_a_known_failure_has_its_own_key(restart):
    chat = await restart(refunding(runs := [], ValueError("too much"), approval=True))
    (first,) = (await chat.send("go")).approvals
    with pytest.raises(TurnFailed):
        await chat.decide(first.id, approve=True)
    await chat.decide((await chat.retry()).approvals[0].id, approve=True, arguments={"cents": 70})
    assert [cents for cents, _ in runs] == [5000, 70] and runs[0][1] != runs[1][1]
