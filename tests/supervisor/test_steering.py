import asyncio

import pytest
from helpers import asked, collect, everything, outline, until
from later_kit import at_rest, events_of
from workflow_kit import effect

from callboard import Agent, Attachment, Blocked, LimitReached, Limits, workflow
from callboard.messages import blobs
from callboard.testing import Answer, assign, call, transfer


@pytest.fixture
def slow(planner):
    """A tool that runs until it is let go."""

    async def work():
        work.began.set()
        await work.let_go.wait()
        return "worked"

    work.began, work.let_go = asyncio.Event(), asyncio.Event()
    planner.plans["go"] = call("work")
    return work


async def steer(chat, slow, text="shorter", **options):
    first = await chat.post("go")
    await slow.began.wait()
    second = await chat.post(text, when_busy="steer", **options)
    slow.let_go.set()
    return first, second


async def test_the_model_sees_it_after_its_results_and_both_get_one_reply(start, slow, emulator, mode):
    chat = (await start(Agent("a", tools=[slow]), mode=mode)).conversation()
    first, second = await steer(chat, slow, data={"tone": "brief"})
    reply = await chat.wait(second)
    assert reply == await chat.wait(first) == await chat.send("shorter", id=second)
    assert (reply.id, reply.text, await chat.data()) == (first, "re shorter", {"tone": "brief"})
    await chat.send("thanks")
    assert outline(emulator.requests[-1]) == [
        ("user", "go"),
        ("call", "work"),
        ("result", "worked"),
        ("user", "shorter"),
        ("assistant", "re shorter"),
        ("user", "thanks"),
    ]
    assert (await chat.summary()).turns == 2
    assert len(await (await chat.fork(after=second)).transcript()) == 3


async def test_its_stream_goes_on_as_that_of_the_turn(start, slow):
    chat = (await start(Agent("a", tools=[slow]))).conversation()
    await chat.post("go")
    await slow.began.wait()
    events = chat.stream("shorter", when_busy="steer")
    assert (await anext(events)).type == "queued"
    slow.let_go.set()
    rest = await collect(events)
    assert "".join(event.delta or "" for event in rest) == rest[-1].reply.text == "re shorter"
    assert [event.text for event in rest if event.type == "input"] == ["shorter"]


async def test_it_goes_ahead_of_a_message_that_only_queues(start, slow):
    chat = (await start(Agent("a", tools=[slow]))).conversation()
    await chat.post("go")
    await chat.post("later")
    await slow.began.wait()
    await chat.post("now", when_busy="steer")
    slow.let_go.set()
    assert await at_rest(chat) == ["re now", "re later"]


async def test_if_the_turn_ends_first_it_starts_the_next(start, planner, emulator):
    planner.plans["go"] = Answer("done", delay=0.5)
    chat = (await start(Agent("a"))).conversation()
    await chat.post("go")
    await until(lambda: emulator.requests)
    assert (await chat.send("more", when_busy="steer")).text == "re more"
    assert await at_rest(chat) == ["done", "re more"] and (await chat.summary()).turns == 2


async def test_beside_an_open_approval_it_waits_for_the_result(start, planner, emulator, mode):
    planner.plans["go"] = call("act", what="pay")
    agent = Agent("a", tools=[effect([], approval=True)])
    chat = (await start(agent, mode=mode)).conversation("case")
    (approval,) = (await chat.send("go")).approvals
    waiting = await chat.send("hurry", when_busy="steer")
    assert waiting.approvals == (approval,)
    chat = (await start(agent, mode=mode)).conversation("case")
    assert await chat.decide(approval.id, approve=True) == await chat.wait(waiting.id)
    assert outline(emulator.requests[-1])[2:] == [("result", "acted pay"), ("user", "hurry")]


async def test_after_a_handoff_the_receiver_sees_it_before_its_first_step(
    start, slow, planner, emulator, mode
):
    planner.plans["a", "go"] = [call("work"), transfer("b")]
    chat = (await start(Agent("a", tools=[slow], handoffs=["b"]), Agent("b"), mode=mode)).conversation()
    await steer(chat, slow)
    assert await at_rest(chat) == ["re shorter"]
    (request,) = asked(emulator, "b")
    assert outline(request) == [("user", "go"), ("user", "shorter")]


async def test_a_worker_does_not_see_it_and_its_assigner_does(start, planner, emulator):
    planner.plans["go"], planner.replies["?task"] = assign("w", "?task"), [call("act", what="step")]
    chat = (await start(Agent("a", workers=["w"]), Agent("w", tools=[effect([])]))).conversation()
    await chat.post("go")
    await planner.asked("?task")
    await chat.post("shorter", when_busy="steer")
    planner.release("?task")
    assert await at_rest(chat) == ["re shorter"]
    assert "shorter" not in everything(asked(emulator, "w")[-1])


async def test_it_passes_the_guardrails(start, slow, emulator):
    agent = Agent("a", tools=[slow], input_guardrails=[lambda ctx, text: "evil" not in text])
    chat = (await start(agent)).conversation()
    for turn in await steer(chat, slow, "evil"):
        with pytest.raises(Blocked):
            await chat.wait(turn)
    await chat.send("hello")
    assert "evil" not in everything(emulator.requests[-1])


async def test_it_brings_a_large_attachment(start, slow, emulator):
    picture = Attachment(kind="image", url="data:image/png;base64," + "A" * blobs.LARGE_URL)
    chat = (await start(Agent("a", tools=[slow]))).conversation()
    await steer(chat, slow, attachments=[picture])
    await at_rest(chat)
    assert emulator.requests[-1].last.attachments == (picture.url,)


async def test_it_does_not_join_a_turn_whose_budget_is_spent(start, slow):
    chat = (await start(Agent("a", tools=[slow]), limits=Limits(model_calls=1))).conversation()
    first, second = await steer(chat, slow)
    with pytest.raises(LimitReached):
        await chat.wait(first)
    assert (await chat.wait(second)).text == "re shorter"


async def test_a_runtime_that_stops_just_after_it_joined_loses_and_doubles_nothing(
    start, slow, planner, emulator
):
    planner.plans["shorter"] = Answer("never", delay=60)
    agent = Agent("a", tools=[slow])
    await steer((await start(agent)).conversation("case"), slow)
    await until(lambda: len(emulator.requests) == 2)
    del planner.plans["shorter"]
    assert await at_rest((await start(agent)).conversation("case")) == ["re shorter"]
    assert emulator.requests[-1].texts("user") == ["go", "shorter"]


async def test_a_workflow_takes_it_as_its_next_turn(start, slow):
    @workflow(tools=[slow])
    async def flow(ctx, message):
        return f"{await ctx.call(slow)} on {message}"

    chat = (await start(flow)).conversation()
    await steer(chat, slow)
    assert await at_rest(chat) == ["worked on go", "worked on shorter"]
    assert [event.text for event in await events_of(chat, "queued")] == ["shorter"]
