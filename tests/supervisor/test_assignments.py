import asyncio

import pytest
from helpers import asked, collect, echo, outline, until

from callboard import Agent, LimitReached, Limits, Worker, tool
from callboard.testing import Answer, assign, call, faults, script, transfer


async def test_workers_run_at_the_same_time_and_their_talk_stays_out_of_the_transcript(start, mode):
    together = asyncio.Barrier(2)

    async def work(request):
        await together.wait()
        return f"did {request.last.text[-1]}"

    play = script(lead=[[assign("w", "1"), assign("w", "2")], echo], w=[work, work])
    chat = (await start(Agent("lead", workers=["w"]), Agent("w"), play=play, mode=mode)).conversation()
    events = await collect(chat.stream("go"))
    assert [entry.text for entry in await chat.transcript()] == ["go", "did 1 | did 2"]
    assigned = {event.envelope for event in events if event.type == "assignment"}
    assert {event.assignment for event in events if event.type == "text"} == {*assigned, None}
    assert sorted(event.assignment for event in events if event.type == "return") == sorted(assigned)
    assert {agent: usage.model_calls for agent, usage in events[-1].reply.usage_by_agent.items()} == {
        "lead": 2,
        "w": 2,
    }


async def test_a_nested_worker_sees_the_conversation(start, emulator):
    play = script(a=[assign("b", "outer"), echo], b=[assign("c", "inner"), echo], c=["deep"])
    runtime = await start(Agent("a", workers=["b"]), Agent("b", workers=["c"]), Agent("c"), play=play)
    assert (await runtime.conversation().send("question")).text == "deep"
    assert outline(asked(emulator, "c")[0]) == [
        ("user", "question"),
        ("user", "[Note from b]\nYour task: inner"),
    ]


async def test_a_workers_failure_comes_back_as_a_return(start):
    play = script(a=[assign("w", "t"), echo], w=[faults.quota()])
    events = await collect(
        (await start(Agent("a", workers=["w"]), Agent("w"), play=play)).conversation().stream("go")
    )
    assert [event.outcome for event in events if event.type == "return"] == ["failed"]
    assert "quota" in events[-1].reply.text


async def test_a_worker_that_times_out_is_stopped_with_its_own_workers_and_its_open_calls_are_owned_up_to(
    start,
):
    stopped = asyncio.Event()

    async def charge():
        try:
            await asyncio.Future()
        finally:
            stopped.set()

    play = script(a=[assign("b", "t"), echo], b=[assign("c", "t")], c=[call("charge")])
    agents = (
        Agent("a", workers=[Worker("b", timeout=2)]),
        Agent("b", workers=["c"]),
        Agent("c", tools=[charge]),
    )
    events = await collect((await start(*agents, play=play)).conversation().stream("go"))
    assert [(e.agent, e.outcome) for e in events if e.type == "return"] == [
        ("c", "cancelled"),
        ("b", "failed"),
    ]
    assert "b timed out after 2 seconds" in events[-1].reply.text
    assert "may have taken effect: charge" in events[-1].reply.text
    await until(stopped.is_set)


async def test_assignments_past_depth_or_fan_out_go_back_to_the_model(start):
    def play(request):
        return echo(request) or ([assign("w", "t")] * 3 if request.agent == "a" else assign("w", "t"))

    runtime = await start(
        Agent("a", workers=["w"]), Agent("w", workers=["w"]), play=play, limits=Limits(depth=1, fan_out=2)
    )
    first, second, third = (await runtime.conversation().send("go")).text.split(" | ")
    assert first == second
    assert "nest only 1 deep" in first
    assert "only 2 assignments" in third


async def test_workers_spend_the_turns_one_budget_and_the_next_turn_has_a_new_one(start, emulator):
    def play(request):
        return [assign("w", "t")] * 3 if request.agent == "a" else call("nothing")

    chat = (
        await start(Agent("a", workers=["w"]), Agent("w"), play=play, limits=Limits(model_calls=9))
    ).conversation()
    with pytest.raises(LimitReached, match="model_calls=9"):
        await chat.send("go")
    emulator.play = lambda request: str(len(request.texts("result")))
    assert (await chat.send("and now?")).text == "3"
    assert len(emulator.requests) <= 9 + 1
    assert emulator.refusals == []


async def test_a_handoff_loop_ends_at_the_limit_and_control_stays(start, mode, emulator):
    agents = Agent("a", handoffs=["b"]), Agent("b", handoffs=["a"])
    runtime = await start(
        *agents, play=lambda r: transfer("b" if r.agent == "a" else "a"), mode=mode, limits=Limits(handoffs=3)
    )
    chat, events = runtime.conversation(), []
    with pytest.raises(LimitReached, match="handoffs=3 when 'b' handed off to 'a'"):
        async for event in chat.stream("go"):
            events.append(event.type)
    assert events == ["input", "handoff", "handoff", "handoff", "failed"]
    emulator.play = lambda request: request.texts("result")[-1]
    reply = await chat.send("hello?")
    assert (reply.agent, reply.text[:7]) == ("b", "Not run")


async def test_the_token_limit_ends_a_turn(start, emulator):
    answer = Answer(calls=[call("nothing")], usage={"input_tokens": 400, "output_tokens": 200})
    runtime = await start(Agent("a"), play=lambda request: answer, limits=Limits(tokens=1000))
    with pytest.raises(LimitReached, match="tokens=1000"):
        await runtime.conversation().send("go")
    assert len(emulator.requests) == 2


async def test_the_time_limit_ends_a_turn_and_closes_the_models_stream(start, emulator):
    runtime = await start(Agent("a"), play=lambda request: faults.hang(), limits=Limits(seconds=2))
    with pytest.raises(LimitReached, match="seconds=2"):
        await runtime.conversation().send("go")
    await until(lambda: emulator.requests[0].aborted)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("seconds", "told"), [(0, "had already run: refund (ok)."), (60, "may have taken effect: refund.")]
)
async def test_a_failed_return_names_the_tools_that_ran(start, nested, seconds, told):
    @tool(timeout=0.05 if seconds else 60)
    async def refund():
        await asyncio.sleep(seconds)

    agents = Agent("a", workers=["b"]), Agent("b", tools=[refund], workers=["c"]), Agent("c", tools=[refund])
    play = script(
        a=[assign("b", "t"), echo],
        b=[assign("c", "t") if nested else [call("refund"), call("nothing")], faults.quota()],
        c=[call("refund"), "done"],
    )
    assert (await (await start(*agents, play=play)).conversation().send("go")).text.endswith(told)


async def test_model_calls_that_are_cut_short_count_in_the_usage(start, emulator):
    play = script(
        lead=[[assign("w", "1"), assign("slow", "2")], faults.hang(after=1)],
        w=["done"],
        slow=[faults.hang()],
    )
    lead = Agent("lead", workers=["w", Worker("slow", timeout=1)])
    chat = (await start(lead, Agent("w"), Agent("slow"), play=play)).conversation()
    await chat.post("go")
    async for event in chat.events():
        if event.type == "text" and event.agent == "lead":
            await chat.cancel()
    reply = await chat.wait()
    calls = {agent: usage.model_calls for agent, usage in reply.usage_by_agent.items()}
    assert (reply.status, calls) == ("cancelled", {"lead": 2, "w": 1, "slow": 1})
    assert (await chat.summary()).usage.model_calls == len(emulator.requests) == 4


async def test_a_turn_that_is_cancelled_before_its_model_call_costs_nothing(start):
    reached = asyncio.Event()

    async def never(ctx, text):
        reached.set()
        await asyncio.Future()

    chat = (await start(Agent("a", input_guardrails=[never]))).conversation()
    await chat.post("go")
    await reached.wait()
    await chat.cancel()
    assert (await chat.wait()).usage.model_calls == 0
