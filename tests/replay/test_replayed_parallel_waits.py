"""Where one part of the work waits while another goes on, a replay shows each model the same again."""

import asyncio
from dataclasses import replace

import pytest
from dialogue_kit import Held, ask, message
from helpers import until
from later_kit import at_rest
from test_replayed_cut_offs import order, pay
from test_replayed_dialogues import Parrot, act, gate, talking  # noqa: F401
from workflow_kit import effect

from callboard import Agent, Worker, workflow
from callboard.testing import assign, call

# ruff: noqa: F811

pytestmark = pytest.mark.slow

STEPS = 6


async def approvals(chat, count):
    async def found():
        return len(waiting := (await chat.summary()).approvals) == count and waiting

    return await until(found)


async def done(chat, count):
    async def have_ended():
        return sum(one.status == "done" for one in await chat.assignments()) == count

    await until(have_ended)


async def cancel(chat, nth):
    await chat.cancel(assignment=(await chat.assignments())[nth].id)


@workflow(name="clerk", tools=[pay, order], workers=["coder"])
async def branching(ctx, first: str) -> str:
    async def steps():
        if first == "a webhook":
            await ctx.call(order)
        for number in range(STEPS):
            await ctx.assign("coder", f"step {number}")

    return str(await asyncio.gather(ctx.call(pay), steps()))


@pytest.mark.parametrize("first", ["nothing", "a webhook"])
async def test_a_workflow_is_not_cut_off_between_two_steps_of_its_other_branch(talking, first):
    parrot = Parrot(lead=[assign("clerk", first)])
    chat, again = await talking(parrot, Agent("lead", workers=["clerk"]), branching)
    for pending in (await chat.send("go")).pending:
        await chat.resolve(pending.id, "ok")
    await done(chat, STEPS)
    await cancel(chat, 0)
    await at_rest(chat)
    again()


class SlowerAtFirst(Parrot):
    """In the replay, the worker with task a is the slower one."""

    async def __call__(self, request):
        if self.is_replaying and request.last.text.endswith("task: a"):
            await asyncio.sleep(0.3)
        return await super().__call__(request)


@pytest.mark.parametrize("cancelled", [0, 1])
async def test_of_two_workers_with_the_same_call_the_same_one_is_approved(talking, cancelled):
    second = Held(call("pay"))
    parrot = SlowerAtFirst(lead=[[assign("coder", "a"), assign("coder", "b")]])
    crew = parrot.crew

    async def play(request):
        if request.agent == "lead" or request.results:
            return await crew(request)
        return call("pay") if request.last.text.endswith("task: a") else await second.give()

    parrot.crew = play
    chat, again = await talking(parrot, Agent("lead", workers=["coder"]), tools=[pay])
    await chat.post("go")
    await approvals(chat, 1)
    second.release()
    await approvals(chat, 2)
    await cancel(chat, cancelled)
    await chat.decide((await approvals(chat, 1))[0].id, approve=True)
    again()


@pytest.mark.parametrize("beside", ["nothing", "an approval"])
@pytest.mark.parametrize("coder", ["has ended", "is in a model call"])
async def test_a_supervised_background_worker_that_was_cancelled_above_its_own(talking, coder, beside):
    stuck = Held("never")
    parrot = Parrot(
        lead=[assign("senior", "ship"), "started"],
        senior=[[assign("coder", "fix"), *[call("pay")] * (beside == "an approval")], Held("never")],
        coder=[act("a"), act("b"), act("c"), "fixed" if coder == "has ended" else stuck],
    )
    lead = Agent("lead", workers=[Worker("senior", supervise=True, background=True)])
    chat, again = await talking(parrot, lead, Agent("senior", tools=[pay], workers=["coder"]))
    await chat.send("go")
    await (done(chat, 1) if coder == "has ended" else stuck.asked())
    await cancel(chat, 0)
    await at_rest(chat)
    again()


@pytest.mark.parametrize("stops_in", ["a model call", "a tool", "an approval"])
async def test_the_assigner_of_cancelled_background_work_hears_what_it_had_done(talking, stops_in):
    stuck, (building, build) = Held("never"), gate()
    last = {"a model call": stuck, "a tool": call("build"), "an approval": call("pay")}[stops_in]
    parrot = Parrot(lead=[assign("coder", "fix"), "started", "heard"], coder=[act("a"), last])
    chat, again = await talking(
        parrot, Agent("lead", workers=[Worker("coder", background=True)]), tools=[effect([]), pay, build]
    )
    await chat.send("go")
    if stops_in == "an approval":
        await approvals(chat, 1)
    else:
        await (stuck.asked() if last is stuck else building.asked())
    await cancel(chat, 0)
    await at_rest(chat)
    assert any("had already run: act (ok)" in request for request in parrot.answers)
    again()


@pytest.mark.parametrize("stops_in", ["a background tool", "a tool", "an approval", "a sleep"])
async def test_the_assigner_of_a_cancelled_workflow_or_tool_hears_what_it_had_done(talking, stops_in):
    (building, build), note = gate(), effect(done_before := [])

    @workflow(name="clerk", tools=[note, build, pay])
    async def clerk(ctx, task: str) -> str:
        await ctx.sleep(0.01)
        await ctx.call(note, what="a")
        await (ctx.sleep(1_000) if task == "a sleep" else ctx.call(build if task == "a tool" else pay))
        return "done"

    first = call("build") if stops_in == "a background tool" else assign("clerk", stops_in)
    parrot = Parrot(lead=[first, "started", "heard"])
    lead = Agent(
        "lead", tools=[replace(build, background=True)], workers=[Worker("clerk", background=True), "coder"]
    )
    chat, again = await talking(parrot, lead, clerk)
    await chat.send("go")
    if stops_in == "a sleep":
        await until(lambda: done_before)
        await asyncio.sleep(0.3)
    else:
        await (approvals(chat, 1) if stops_in == "an approval" else building.asked())
    await cancel(chat, 0)
    await at_rest(chat)
    assert any("had already run" in one or "is unknown" in one for one in parrot.answers)
    again()


async def test_a_follow_up_after_a_question_and_a_cancelled_wait(talking):
    parrot = Parrot(
        lead=[assign("coder", "fix"), message("coder-1", "so"), message("coder-1", "once more")],
        coder=[ask("how?"), call("pay"), call("pay")],
    )
    chat, again = await talking(parrot, tools=[pay])
    await chat.send("go")
    await cancel(chat, 1)
    await chat.decide((await approvals(chat, 1))[0].id, approve=True)
    again()


@pytest.mark.parametrize("background", [False, True])
async def test_a_waiting_worker_leaves_the_same_messages_unread(talking, background):
    parrot = Parrot(lead=[assign("coder", "fix")], coder=[call("pay")])
    chat, again = await talking(parrot, tools=[pay], background=background)
    await chat.send("go")
    await approvals(chat, 1)
    await chat.tell("coder-1", "use tabs")
    await cancel(chat, 0)
    assert "yet to read" in (await at_rest(chat))[-1]
    again()


async def test_a_worker_that_timed_out_beside_an_open_approval_is_told_the_same_on_its_retry(talking):
    parrot = Parrot(
        lead=[assign("clerk", "work")], clerk=[[assign("coder", "fix"), call("pay")]], coder=[Held("never")]
    )
    lead = Agent("lead", workers=[Worker("clerk", timeout=1, retries=1)])
    chat, again = await talking(parrot, lead, Agent("clerk", tools=[pay], workers=["coder"]))
    await chat.post("go")
    await at_rest(chat)
    again()
