"""Ways in which handoffs break in other frameworks, each in every API and state mode.

The emulator's own tests show that it refuses, or exposes, the faulty request of each.
"""

import asyncio

import pytest
from helpers import asked, collect, everything, outline, until

from callboard import (
    Agent,
    Attachment,
    Handoff,
    LimitReached,
    Limits,
    ToolCall,
    TurnFailed,
    Worker,
    filters,
    tool,
)
from callboard.testing import Answer, Emulator, assign, call, faults, script, transfer

BACK = ("user", "You are a. Continue helping the user.")


@pytest.fixture
def emulator():
    with Emulator(reasoning=True) as reasoner:
        yield reasoner
    assert reasoner.refusals == []


def search(query: str):
    return f"found {query}"


def reasonings(request):
    return sum(seen.kind == "reasoning" for seen in request.seen)


async def test_a_filter_holds_when_the_server_keeps_history(start, mode, emulator):
    play = script(a=["old answer", transfer("b")], b=["done"])
    runtime = await start(
        Agent("a", handoffs=[Handoff("b", filter=filters.last(1))]), Agent("b"), play=play, mode=mode
    )
    chat = runtime.conversation()
    await chat.send("old secret")
    await chat.send("new question")
    assert outline(emulator.requests[-1]) == [("user", "new question")]


async def test_nested_history_is_not_switched_off_when_the_server_keeps_history(start, mode, emulator):
    play = script(a=["old answer", transfer("b")], b=["done"])
    runtime = await start(
        Agent("a", handoffs=[Handoff("b", filter=filters.nest())]), Agent("b"), play=play, mode=mode
    )
    chat = runtime.conversation()
    await chat.send("old question")
    await chat.send("new question")
    nested, newest = emulator.requests[-1].seen
    assert "user: old question\na: old answer" in nested.text
    assert (nested.kind, newest.text) == ("user", "new question")


async def test_control_returns_to_the_orchestrator_with_one_stream_and_one_budget(start, mode):
    play = script(a=[assign("b", "first"), assign("c", "second"), "both done"], b=["from b"], c=["from c"])
    runtime = await start(Agent("a", workers=["b", "c"]), Agent("b"), Agent("c"), play=play, mode=mode)
    events = await collect(runtime.conversation().stream("ask both"))
    assert "".join(event.delta for event in events if event.type == "text") == "from bfrom cboth done"
    assert (events[-1].reply.agent, events[-1].reply.usage.model_calls) == ("a", 5)


async def test_a_delegate_gets_the_history_a_tool_result_and_a_way_back(start, mode, emulator):
    play = script(
        a=[call("search", query="x"), assign("b", "judge it"), lambda r: r.last.text], b=["verdict"]
    )
    runtime = await start(
        Agent("a", tools=[search], workers=[Worker("b", share=["search"])]), Agent("b"), play=play, mode=mode
    )
    assert (await runtime.conversation().send("question")).text == "verdict"
    question, shared, task = asked(emulator, "b")[0].seen
    assert (question.text, shared.kind) == ("question", "user")
    assert "found x" in shared.text
    assert "judge it" in task.text


async def test_an_agent_that_is_handed_back_gets_its_owed_output_and_what_it_missed(start, mode, emulator):
    play = script(a=[transfer("b"), "a again"], b=["b answers", transfer("a")])
    runtime = await start(Agent("a", handoffs=["b"]), Agent("b", handoffs=["a"]), play=play, mode=mode)
    chat = runtime.conversation()
    await chat.send("one")
    await chat.send("two")
    assert outline(emulator.requests[-1]) == [
        ("user", "one"),
        ("call", "transfer_to_b"),
        ("result", "Transferred to b."),
        ("assistant", "b answers"),
        ("user", "two"),
    ]
    if "state" in mode:
        assert len(emulator.requests[-1].body["input"]) == 3


async def test_no_reasoning_or_provider_id_crosses_a_transfer(start, mode, emulator):
    play = script(a=[call("search", query="x"), ["Passing you on.", transfer("b")]], b=["done"])
    runtime = await start(Agent("a", tools=[search], handoffs=["b"]), Agent("b"), play=play, mode=mode)
    await runtime.conversation().send("hello")
    received = emulator.requests[-1]
    assert [seen.kind for seen in received.seen] == ["user", "assistant", "user"]
    assert not any("id" in item for item in received.body.get("input") or received.body["messages"])
    assert "previous_response_id" not in received.body


async def test_an_agents_own_reasoning_is_replayed_in_its_tool_loop(start, mode, emulator):
    runtime = await start(
        Agent("a", tools=[search]), play=script(a=[call("search", query="x"), "done"]), mode=mode
    )
    await runtime.conversation().send("hello")
    assert reasonings(emulator.requests[-1]) == (0 if mode.get("api") == "chat" else 1)


async def test_each_message_is_sent_once(start, mode, emulator):
    play = script(a=[transfer("b")], b=["r1", call("search", query="x"), "r2", "r3"])
    runtime = await start(Agent("a", handoffs=["b"]), Agent("b", tools=[search]), play=play, mode=mode)
    chat = runtime.conversation()
    for text in ("u1", "u2", "u3"):
        await chat.send(text)
    assert [text for _, text in outline(emulator.requests[-1])] == [
        "u1",
        "r1",
        "u2",
        "search",
        "found x",
        "r2",
        "u3",
    ]


async def test_an_approved_call_gets_its_real_result(start, mode, emulator):
    play = script(a=[transfer("b")], b=[call("search", query="x"), "done"])
    runtime = await start(
        Agent("a", handoffs=["b"]), Agent("b", tools=[tool(search, approval=True)]), play=play, mode=mode
    )
    chat = runtime.conversation()
    await chat.decide((await chat.send("hello")).approvals[0].id, approve=True)
    assert emulator.requests[-1].last.text == "found x"


@pytest.mark.parametrize("approve", [True, False])
async def test_a_call_that_waited_for_approval_stands_once_and_is_answered_once(
    start, mode, emulator, approve
):
    runtime = await start(
        Agent("a", tools=[tool(search, approval=True)]),
        play=script(a=[call("search", query="x"), "done"]),
        mode=mode,
    )
    chat = runtime.conversation()
    await chat.decide((await chat.send("hello")).approvals[0].id, approve=approve)
    assert [kind for kind, _ in outline(emulator.requests[-1])] == ["user", "call", "result"]


async def test_a_filter_leaves_no_lone_reasoning_item(start, mode, emulator):
    play = script(a=["plain", ["Passing you on.", transfer("b")], "done"], b=[transfer("a")])
    agents = Agent("a", handoffs=["b"]), Agent("b", handoffs=[Handoff("a", filter=filters.nothing())])
    chat = (await start(*agents, play=play, mode=mode)).conversation()
    await chat.send("one")
    await chat.send("two")
    assert outline(emulator.requests[-1]) == [
        ("call", "transfer_to_b"),
        ("result", "Transferred to b."),
        BACK,
    ]
    assert reasonings(emulator.requests[-1]) == 0


async def test_a_transfer_between_model_families_works_both_ways(start, mode, emulator):
    with Emulator(script(b=[call("search", query="y"), transfer("a")]), reasoning=False) as plain:
        play = script(a=[call("search", query="x"), transfer("b"), "done"])
        agents = (
            Agent("a", tools=[search], handoffs=["b"]),
            Agent("b", tools=[search], handoffs=["a"], model=plain.model(**mode)),
        )
        assert (
            await (await start(*agents, play=play, mode=mode)).conversation().send("hello")
        ).text == "done"
    assert plain.refusals == []
    assert "found x" not in everything(plain.requests[-1])
    assert "found y" not in everything(emulator.requests[-1])


async def test_a_call_that_the_server_holds_is_not_sent_again(start, mode, emulator):
    runtime = await start(
        Agent("a", tools=[search]), play=script(a=[call("search", query="x"), "done"]), mode=mode
    )
    await runtime.conversation().send("hello")
    assert outline(emulator.requests[-1]) == [("user", "hello"), ("call", "search"), ("result", "found x")]
    if "state" in mode:
        assert [item["type"] for item in emulator.requests[-1].body["input"]] == ["function_call_output"]


@pytest.mark.parametrize("keep", [True, False])
async def test_cancelling_after_a_streamed_call_leaves_the_conversation_usable(start, mode, emulator, keep):
    play = script(a=["first", faults.hang(call("search", query="x"), after=None, keep=keep), "third"])
    chat = (await start(Agent("a", tools=[search]), play=play, mode=mode)).conversation()
    await chat.send("u1")
    await chat.post("u2")
    await until(lambda: len(emulator.requests) == 2)
    await asyncio.sleep(0.05)
    await chat.cancel()
    await until(lambda: emulator.requests[1].aborted)
    await chat.send("u3")
    assert [text for _, text in outline(emulator.requests[-1])] == ["u1", "first", "u2", "u3"]


async def test_a_tool_beside_a_transfer_finishes_first_and_its_result_is_kept(start, mode, emulator):
    play = script(a=[[transfer("b"), call("search", query="x")], "done"], b=[transfer("a")])
    runtime = await start(
        Agent("a", tools=[search], handoffs=["b"]), Agent("b", handoffs=["a"]), play=play, mode=mode
    )
    types = [event.type for event in await collect(runtime.conversation().stream("hello"))]
    assert types.index("tool_result") < types.index("handoff")
    assert emulator.requests[-1].texts("result") == ["Transferred to b.", "found x"]


async def test_the_first_of_two_transfers_wins_and_the_other_is_told(start, mode, emulator):
    play = script(a=[[transfer("b"), transfer("c")], "done"], b=[transfer("a")])
    runtime = await start(
        Agent("a", handoffs=["b", "c"]), Agent("b", handoffs=["a"]), Agent("c"), play=play, mode=mode
    )
    await runtime.conversation().send("hello")
    won, lost = emulator.requests[-1].texts("result")
    assert (won, lost[:13]) == ("Transferred to b.", "Not performed")
    assert not asked(emulator, "c")


@pytest.mark.parametrize(
    "vendor", ["anthropic", "gemini", "deepseek", "mistral", "vllm", "llama.cpp", "ollama"]
)
async def test_the_cue_keeps_to_each_vendors_order_of_roles(start, vendor):
    play = script(
        a=[call("search", query="x"), ["Passing you on.", transfer("b")], "done"],
        b=[["Back.", transfer("a")]],
    )
    with Emulator(play, vendor=vendor) as server:
        agents = Agent("a", tools=[search], handoffs=["b"]), Agent("b", handoffs=["a"])
        runtime = await start(*agents, model=server.model(api="chat", vendor=vendor))
        assert (await runtime.conversation().send("hello")).text == "done"
    # Only some of llama.cpp's templates insist on alternation, so each agent learns it from one refusal.
    assert len(server.refusals) <= (2 if vendor == "llama.cpp" else 0)


async def test_a_delegate_runs_under_its_own_instructions_and_sees_no_open_call(start, mode, emulator):
    play = script(a=[assign("b", "task"), "done"], b=["result"])
    agents = (
        Agent("a", instructions="Be A.", tools=[search], workers=["b"]),
        Agent("b", instructions="Be B.", handoffs=["a"]),
    )
    await (await start(*agents, play=play, mode=mode)).conversation().send("hello")
    (request,) = asked(emulator, "b")
    assert (request.instructions, request.tools) == ("Be B.", ())
    assert [seen.kind for seen in request.seen] == ["user", "user"]


async def test_attachments_survive_a_transfer(start, mode, emulator, tmp_path):
    (tmp_path / "bill.pdf").write_bytes(b"%PDF")
    runtime = await start(
        Agent("a", handoffs=["b"]), Agent("b"), play=script(a=[transfer("b")], b=["seen"]), mode=mode
    )
    image = Attachment(kind="image", url="https://example.com/cat.png")
    await runtime.conversation().send("look", attachments=[image, tmp_path / "bill.pdf"])
    assert emulator.requests[-1].last.attachments == (image.url, "data:application/pdf;base64,JVBERg==")


async def test_the_agent_returned_to_is_cued_and_an_empty_reply_is_no_success(start, mode, emulator):
    play = script(a=[transfer("b"), *[faults.empty()] * 4], b=[transfer("a")])
    runtime = await start(Agent("a", handoffs=["b"]), Agent("b", handoffs=["a"]), play=play, mode=mode)
    with pytest.raises(TurnFailed, match="empty"):
        await runtime.conversation().send("hello")
    assert outline(emulator.requests[2])[-2:] == [("result", "Transferred to b."), BACK]


async def test_the_receivers_request_ends_on_the_users_question(start, mode, emulator):
    runtime = await start(
        Agent("a", handoffs=["b"]), Agent("b"), play=script(a=[transfer("b")], b=["done"]), mode=mode
    )
    await runtime.conversation().send("question")
    assert outline(emulator.requests[-1]) == [("user", "question")]


async def test_an_invented_target_is_answered_with_the_real_ones(start, mode, emulator):
    play = script(a=[call("transfer_to_bob"), transfer("b")], b=["done"])
    runtime = await start(Agent("a", handoffs=["b"]), Agent("b"), play=play, mode=mode)
    assert (await runtime.conversation().send("hello")).agent == "b"
    assert "no tool named 'transfer_to_bob'. Available: transfer_to_b." in emulator.requests[1].last.text


async def test_a_reply_without_calls_ends_the_turn_and_endless_calls_end_at_a_limit(start, mode, emulator):
    runtime = await start(Agent("a"), play=lambda request: "done", mode=mode, limits=Limits(model_calls=3))
    await runtime.conversation().send("hello")
    assert len(emulator.requests) == 1
    emulator.play = lambda request: call("nothing")
    with pytest.raises(LimitReached, match="model_calls=3"):
        await runtime.conversation().send("hello")
    assert len(emulator.requests) == 4


async def test_the_follow_up_goes_to_the_agent_in_control_even_after_a_restart(start, mode):
    agents = Agent("a", handoffs=["b"]), Agent("b")
    await (
        (await start(*agents, play=script(a=[transfer("b")], b=["Where?", "Sunny."]), mode=mode))
        .conversation("c")
        .send("Weather?")
    )
    assert (await (await start(*agents, mode=mode)).conversation("c").send("Oslo")).agent == "b"


async def test_hooks_still_run_for_an_agent_with_handoffs(start, mode):
    seen = []

    async def hook(ctx, action, proceed):
        seen.extend([(ctx.agent, action.tool)] if isinstance(action, ToolCall) else [])
        return await proceed()

    play = script(a=[call("search", query="x"), transfer("b")], b=[call("search", query="y"), "done"])
    agents = (
        Agent("a", tools=[search], handoffs=["b"], hooks=[hook]),
        Agent("b", tools=[search], hooks=[hook]),
    )
    await (await start(*agents, play=play, mode=mode)).conversation().send("hello")
    assert seen == [("a", "search"), ("b", "search")]


async def test_a_nested_approval_survives_a_restart(start, mode):
    def repeat(request):
        return request.last.text

    play = script(
        a=[assign("b", "t"), repeat], b=[assign("c", "t"), repeat], c=[call("search", query="x"), repeat]
    )
    agents = (
        Agent("a", workers=["b"]),
        Agent("b", workers=["c"]),
        Agent("c", tools=[tool(search, approval=True)]),
    )
    (approval,) = (
        await (await start(*agents, play=play, mode=mode)).conversation("c").send("hello")
    ).approvals
    reply = await (await start(*agents, mode=mode)).conversation("c").decide(approval.id, approve=True)
    assert (approval.agent, reply.agent, reply.text) == ("c", "a", "found x")


async def test_a_restored_run_sends_the_same_requests_as_an_uninterrupted_one(start, mode, emulator):
    agents = Agent("a", tools=[search], handoffs=["b"]), Agent("b", handoffs=["a"])
    runs = []
    for id, restarts in (("straight", False), ("restored", True)):
        first = len(emulator.requests)
        play = script(
            a=[call("search", query="x"), transfer("b"), "a1", Answer("a2")], b=["b1", transfer("a")]
        )
        runtime = await start(*agents, play=play, mode=mode)
        for text in ("u1", "u2", "u3"):
            await runtime.conversation(id).send(text)
            runtime = await start(*agents, mode=mode) if restarts else runtime
        runs.append([(r.agent, r.seen, len(r.body.get("input", ()))) for r in emulator.requests[first:]])
    assert runs[0] == runs[1]
