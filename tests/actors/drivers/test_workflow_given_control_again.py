"""A workflow that runs again for one message repeats no tool call."""

from contextlib import nullcontext

import pytest
from helpers import until
from later_kit import at_rest
from pydantic import BaseModel
from workflow_kit import effect

from callboard import Agent, Handoff, Person, TurnFailed, Worker, filters, tool, workflow
from callboard.testing import assign, call, script

REPEAT = "has made this call for the same message"


def desk_with(ran, target=None, **terms):
    @workflow(tools=[effect(ran, **terms)], handoffs=[target] if target else [])
    async def desk(ctx, text):
        await ctx.call("act", what="refund")
        if target:
            ctx.handoff(target)
        return "Done."

    return desk


@pytest.mark.parametrize("address", ["inline", pytest.param(None, marks=pytest.mark.slow)])
async def test_a_person_hands_back(start, address, tmp_path):
    def refund():
        with (tmp_path / "refunds").open("a") as file:
            file.write("x")

    @workflow(tools=[refund], handoffs=["staff"])
    async def desk(ctx, text):
        await ctx.call(refund)
        ctx.handoff("staff")

    chat = (await start(desk, Person("staff", handoffs=["desk"]), address=address)).conversation()
    (pending,) = (await chat.send("refund")).pending
    with pytest.raises(TurnFailed, match=REPEAT):
        await chat.resolve(pending.id, "Checked.", handoff="desk")
    with pytest.raises(TurnFailed, match=REPEAT):
        await chat.retry()
    assert (tmp_path / "refunds").read_text() == "x"
    await chat.send("refund")
    assert (tmp_path / "refunds").read_text() == "xx"


async def test_a_person_does_not_answer_in_time(start):
    staff = Person("staff", handoffs=["desk"], expires=0.05)
    chat = (await start(desk_with(ran := [], "staff"), staff)).conversation()
    await chat.send("refund")

    async def failure():
        return (await chat.summary()).error

    assert REPEAT in (await until(failure)).message and len(ran) == 1


async def test_an_agent_hands_back_after_a_restart(start):
    def members():
        return desk_with(ran, "survey"), Agent("survey", handoffs=["desk"], tools=[effect([], approval=True)])

    ran, steps = [], [call("act", what="ask"), call("transfer_to_desk")]
    runtime = await start(*members(), play=script(survey=steps))
    (approval,) = (await runtime.conversation("c").send("refund")).approvals
    chat = (await start(*members(), play=script(survey=steps[1:]))).conversation("c")
    with pytest.raises(TurnFailed, match=REPEAT):
        await chat.decide(approval.id, approve=True)
    assert len(ran) == 1


@pytest.mark.parametrize("filter", [None, filters.nothing(), filters.nest()])
async def test_a_filter_on_the_way_back_hides_no_repeat_and_makes_none_up(start, filter):
    staff = Person("staff", handoffs=[Handoff("desk", filter=filter)])
    chat = (await start(desk_with(ran := [], "staff"), staff)).conversation()
    (pending,) = (await chat.send("refund")).pending
    await chat.resolve(pending.id, "Checked.")
    (pending,) = (await chat.send("refund")).pending
    (pending,) = (await chat.resolve(pending.id, handoff="desk")).pending
    with pytest.raises(TurnFailed, match=REPEAT):
        await chat.resolve(pending.id, handoff="desk")
    assert len(ran) == 2


async def test_a_note_in_between_does_not_make_the_message_new(start):
    @workflow(tools=[effect(ran := [])], handoffs=["staff"])
    async def desk(ctx, text):
        await ctx.call("act", what=text) if text == "refund" else ctx.handoff("staff")

    chat = (await start(desk, Person("staff", handoffs=["desk"]))).conversation()
    await chat.send("refund")
    (pending,) = (await chat.wait(await chat.note("The bank has a query."))).pending
    with pytest.raises(TurnFailed, match=REPEAT):
        await chat.resolve(pending.id, handoff="desk")
    assert ran == ["refund"]


@pytest.mark.parametrize("begun_by", ["input", "note"])
async def test_what_another_run_has_done_since_the_message_counts_too(start, begun_by):
    class Order(BaseModel):
        number: int

    @workflow(tools=[effect(ran := [])], handoffs=["staff"])
    async def desk(ctx, text):
        if ctx.transcript[-1].text != "Wait for the bank":
            await ctx.call("act", what="refund")
            ctx.handoff("staff")

    front = [Agent("front", handoffs=[Handoff("desk", input=Order)])] * (begun_by == "input")
    play = script(front=[call("transfer_to_desk", number=7)])
    chat = (await start(*front, desk, Person("staff", handoffs=["desk"]), play=play)).conversation()
    reply = await chat.send("refund" if front else "Wait for the bank")
    (pending,) = (reply if front else await chat.wait(await chat.note("Go ahead."))).pending
    with pytest.raises(TurnFailed, match=REPEAT):
        await chat.resolve(pending.id, "Checked.", handoff="desk")
    assert ran == ["refund"]


@pytest.mark.parametrize("session", [None, "refunds"])
async def test_a_task_is_given_again_only_to_a_worker_that_remembers_it(start, emulator, session):
    @workflow(workers=["billing"], handoffs=["staff"])
    async def desk(ctx, text):
        await ctx.assign("billing", text, session=session)
        ctx.handoff("staff")

    members = desk, Agent("billing"), Person("staff", handoffs=["desk"])
    chat = (await start(*members, play=lambda request: "Refunded.")).conversation()
    (pending,) = (await chat.send("refund")).pending
    with nullcontext() if session else pytest.raises(TurnFailed, match=REPEAT):
        await chat.resolve(pending.id, handoff="desk")
    assert len(emulator.requests) == (2 if session else 1)


async def test_an_outcome_goes_with_the_run_that_began_its_work(start):
    @workflow(tools=[effect(ran := [], background=True, approval=True)])
    async def desk(ctx, text):
        return "Hello." if text == "hi" else await ctx.call("act", what="refund")

    (approval,) = (await (await start(desk)).conversation("c").send("refund")).approvals
    await (chat := (await start(desk)).conversation("c")).send("hi")
    with pytest.raises(TurnFailed, match=REPEAT):
        await chat.decide(approval.id, approve=True)
    assert ran == ["refund"] and not (await chat.summary()).approvals


async def test_each_outcome_may_lead_to_the_same_call(start):
    @workflow(tools=[effect([], "export", background=True), effect(ran := [])])
    async def desk(ctx, text):
        if ctx.transcript[-1].role == "note":
            await ctx.call("act", what="mail")
        else:
            await ctx.call("export", what="May")
            await ctx.call("export", what="June")

    await (chat := (await start(desk)).conversation()).send("export")
    await at_rest(chat)
    assert ran == ["mail"] * 2


async def test_a_harmless_call_runs_again_and_so_does_any_new_one(start):
    ran, verified = [], []

    @tool(on_crash="retry")
    def is_verified() -> bool:
        return bool(verified)

    @workflow(tools=[is_verified, effect(ran)], handoffs=["staff"])
    async def desk(ctx, text):
        if not await ctx.call(is_verified):
            return ctx.handoff("staff")
        await ctx.call("act", what=text)
        return "Done."

    chat = (await start(desk, Person("staff", handoffs=["desk"]))).conversation()
    (pending,) = (await chat.send("refund")).pending
    verified.append(True)
    assert (await chat.resolve(pending.id, handoff="desk")).text == "Done." and len(ran) == 1


async def test_its_own_background_outcome_starts_no_second_call(start):
    chat = (await start(desk_with(ran := [], background=True))).conversation()
    await chat.send("refund")
    with pytest.raises(TurnFailed, match=REPEAT):
        await chat.wait((await chat.assignments())[0].id)
    assert len(ran) == 1


async def test_each_note_and_each_input_is_a_new_request(start):
    @workflow(tools=[effect(ran := [])], handoffs=["front"])
    async def report(ctx, text):
        await ctx.call("act", what="send")
        ctx.handoff("front")

    class Week(BaseModel):
        number: int

    steps = [*[call("transfer_to_report", number=1)] * 2, "Sent."]
    front = Agent("front", handoffs=[Handoff("report", input=Week)])
    await (await start(front, report, play=script(front=steps))).conversation().send("Report twice")
    assert len(ran) == 2
    chat = (await start(desk_with(ran := []))).conversation()
    await chat.send("refund")
    for _ in range(2):
        await chat.wait(await chat.note("It is Monday."))
    assert len(ran) == 3


async def test_a_successor_is_given_the_note_and_not_the_message_before_it(start):
    @workflow()
    async def desk(ctx, text):
        return f"Got: {text}"

    runtime = await start(Agent("old"), name="t", play=lambda request: "Refunded.")
    await runtime.conversation("c").send("refund")
    chat = (await start(desk, name="t")).conversation("c")
    assert (await chat.wait(await chat.note("Ask for a review."))).text == "Got: Ask for a review."


async def test_a_lead_is_not_told_that_a_failed_workflow_would_go_on(start, emulator):
    @workflow()
    async def settle(ctx, text):
        raise ValueError("no")

    lead = Agent("lead", workers=[Worker("settle", supervise=True)])
    await (
        (await start(lead, settle, play=script(lead=[assign("settle", "7"), "No."]))).conversation().send("7")
    )
    (told,) = emulator.requests[-1].texts("result")
    assert "from the top" in told and "remembers" not in told
