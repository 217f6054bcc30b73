import asyncio

import pytest
from helpers import collect, until

from callboard import Agent, Conflict, InvalidInput, Limits, NotFound, tool
from callboard.testing import assign, call, script

REFUND = call("refund", cents=500)


@pytest.fixture
def paid():
    return []


@pytest.fixture
def desk(start, paid):
    def refund(cents: int):
        paid.append(cents)
        return f"refunded {cents}"

    async def open_desk(first=REFUND, limits=None, **terms):
        def play(request):
            if request.last.text == "thanks":
                return " | ".join(request.texts("result"))
            return " | ".join(result.text for result in request.results) or first

        return await start(
            Agent("a", tools=[tool(refund, **{"approval": True, **terms})]), play=play, limits=limits
        )

    return open_desk


async def test_an_approval_counts_once_however_often_it_is_given(desk, paid):
    chat = (await desk()).conversation("c")
    waiting = await chat.send("go")
    (approval,) = waiting.approvals
    assert (waiting.status, approval.tool, approval.arguments, paid) == (
        "waiting",
        "refund",
        {"cents": 500},
        [],
    )
    replies = await asyncio.gather(*(chat.decide(approval.id, approve=True) for _ in range(3)))
    chat = (await desk()).conversation("c")
    replies.append(await chat.decide(approval.id, approve=True))
    assert {(reply.id, reply.text) for reply in replies} == {(waiting.id, "refunded 500")}
    assert paid == [500]
    with pytest.raises(Conflict, match="already approved"):
        await chat.decide(approval.id, approve=False)
    with pytest.raises(Conflict, match="other arguments"):
        await chat.decide(approval.id, approve=True, arguments={"cents": 1})
    with pytest.raises(NotFound, match="no approval 'nope'"):
        await chat.decide("nope", approve=True)
    with pytest.raises(InvalidInput, match="True or False"):
        await chat.decide(approval.id, approve="no")


async def test_a_denial_gives_the_model_the_reason(desk, paid):
    chat = (await desk()).conversation()
    reply = await chat.decide((await chat.send("go")).approvals[0].id, approve=False, reason="Too old")
    assert (reply.text, paid) == ("Not run: a person denied the call. Their reason: Too old", [])


async def test_edited_arguments_run_and_the_model_is_told_while_invalid_ones_ask_again(desk, paid):
    chat = (await desk()).conversation()
    reply = await chat.decide(
        (await chat.send("go")).approvals[0].id, approve=True, arguments={"cents": "lots"}
    )
    (again,) = reply.approvals
    assert (again.arguments, paid) == ({"cents": 500}, [])
    assert "valid integer" in again.reason
    reply = await chat.decide(again.id, approve=True, arguments={"cents": 200})
    assert paid == [200]
    assert reply.text == 'The arguments were changed to {"cents": 200} before the call ran. refunded 200'


async def test_a_predicate_decides_and_several_approvals_wait_at_once(desk, paid):
    calls = [call("refund", cents=cents) for cents in (900, 5, 700)]
    chat = (await desk(calls, approval=lambda cents: cents > 100)).conversation()
    first, second = (await chat.send("go")).approvals
    assert paid == [5]
    assert (await chat.decide(second.id, approve=True)).approvals == (first,)
    assert paid == [5, 700]
    assert (await chat.decide(first.id, approve=True)).text == "refunded 900 | refunded 5 | refunded 700"


async def test_a_predicate_that_raises_asks_a_person(desk):
    assert (await (await desk(approval=lambda cents: 1 / 0)).conversation().send("go")).status == "waiting"


async def test_an_approval_expires_with_nobody_looking(desk, paid, emulator):
    chat = (await desk(expires=0.1)).conversation()
    (approval,) = (await chat.send("go")).approvals
    await until(lambda: len(emulator.requests) == 2)
    assert ((await chat.wait()).text, paid) == ("Not run: nobody approved the call in time.", [])
    with pytest.raises(Conflict, match="has expired"):
        await chat.decide(approval.id, approve=True)


@pytest.mark.slow
async def test_a_waiting_conversation_is_listed_and_holds_no_memory_in_any_actor(desk):
    runtime = await desk()
    replies = [await runtime.conversation(id).send("go") for id in "xy"]
    assert await runtime.approvals() == [reply.approvals[0] for reply in replies]

    async def sessions():
        return [actor.sessions for actor in (await runtime.status()).actors] == [0, 0]

    await until(sessions)
    await runtime.conversation("x").decide(replies[0].approvals[0].id, approve=True)
    assert [approval.conversation for approval in await runtime.approvals()] == ["y"]


async def test_a_message_behind_an_approval_is_stored_told_to_wait_and_taken_in_turn(desk):
    chat = (await desk()).conversation()
    first, second = await chat.send("go"), await chat.send("thanks", id="second")
    assert (second.id, second.status, second.approvals) == ("second", "waiting", first.approvals)
    assert (await chat.decide(first.approvals[0].id, approve=True)).id == first.id
    assert (await chat.wait("second")).text == "refunded 500"


async def test_cancelling_lapses_an_approval_and_answers_its_call(desk, paid):
    chat = (await desk()).conversation()
    (approval,) = (await chat.send("go")).approvals
    await chat.cancel()
    with pytest.raises(Conflict, match="lapsed"):
        await chat.decide(approval.id, approve=True)
    assert ((await chat.send("thanks")).text[:7], paid) == ("Not run", [])
    assert [e.outcome for e in await collect(chat.events()) if e.outcome] == ["lapsed", "not_run"]


async def test_time_spent_waiting_for_a_person_is_not_counted(desk):
    chat = (await desk(limits=Limits(seconds=2))).conversation()
    waiting = await chat.send("go")
    await asyncio.sleep(2.1)
    assert (await chat.decide(waiting.approvals[0].id, approve=True)).status == "done"


async def test_a_turn_waits_only_once_its_other_workers_have_finished(start):
    gated = tool(lambda: "ran", name="gated", approval=True)

    async def slow(request):
        await asyncio.sleep(0.2)
        return "slow"

    play = script(a=[[assign("b", "t"), assign("c", "t")]], b=[call("gated")], c=[slow])
    runtime = await start(Agent("a", workers=["b", "c"]), Agent("b", tools=[gated]), Agent("c"), play=play)
    events = await collect(runtime.conversation().stream("go"))
    assert (events[-2].type, events[-1].reply.status) == ("return", "waiting")


async def test_a_pending_call_to_a_tool_that_is_gone_is_answered_with_an_error(desk, start):
    (approval,) = (await (await desk()).conversation("c").send("go")).approvals
    reply = await (await start(Agent("a"))).conversation("c").decide(approval.id, approve=True)
    assert "no tool named 'refund'" in reply.text


@pytest.mark.parametrize("link", ["whole", "broken"])
async def test_an_approved_call_runs_while_its_sibling_still_does(start, link):
    refunded = asyncio.Event()

    @tool(approval=True)
    async def refund():
        refunded.set()
        return "refunded"

    async def slow():
        await refunded.wait()
        return "slow"

    def play(request):
        if request.agent == "w":
            return "worked"
        calls = [call("slow"), assign("w", "Work"), call("refund")]
        return " | ".join(result.text for result in request.results) or calls

    runtime = await start(Agent("a", tools=[refund, slow], workers=["w"]), Agent("w"), play=play)
    chat = runtime.conversation()
    await chat.post("go")
    (approval,) = await until(runtime.approvals)
    if link == "broken":
        supervisor = runtime._open.manager.shards[0].handle._actor._supervisor
        for peer in supervisor.dispatcher.peers.values():
            peer.send = lambda frame, urgent, peer=peer: peer.drop()
    assert (await chat.decide(approval.id, approve=True)).text == "slow | worked | refunded"
    assert [event.type for event in await collect(chat.events())].count("tool_result") == 2
