"""What becomes of the branch that an edit leaves."""

import pytest
from helpers import until
from server_kit import CLIENT, events_in, with_tokens
from test_agui import THREAD, by_hand
from workflow_kit import effect

from callboard import Agent, Context
from callboard.messages.errors import StoreError
from callboard.runtime.conversation import Conversation
from callboard.testing import call


@pytest.fixture
async def served(serve):
    return await serve(access=with_tokens())


async def say(served, *texts):
    """Gives the conversation in which the run took place."""
    response = await by_hand(served, *texts, token=CLIENT)
    assert events_in(response)[-1]["type"] == "RUN_FINISHED"
    return served.runtime.conversation(response.headers["x-callboard-conversation"])


async def inbox(served):
    return [one.conversation for one in await served.runtime.approvals()]


async def test_an_edit_cancels_the_waiting_turn_and_those_behind_it(served, desk):
    for texts in (["hi"], ["hi", "refund"], ["hi", "refund", "dawdle"]):
        old = await say(served, *texts)
    for _ in range(2):
        assert (await say(served, "hi", "audit refund")).id == (await inbox(served))[0] != old.id
    assert (len(await inbox(served)), (await old.summary()).status, desk.ran) == (1, "idle", [])


async def test_a_message_that_is_sent_again_without_the_one_before_it_waits_only_once(served):
    for texts in (["hi"], ["hi", "dropped"], ["hi", "dropped", "refund"]):
        await say(served, *texts)
    messages = [{"id": id, "role": "user", "content": text} for id, text in (("m0", "hi"), ("m2", "refund"))]
    moved = await served.post("/ag-ui", CLIENT, threadId=THREAD, runId="r", messages=messages)
    assert await inbox(served) == [moved.headers["x-callboard-conversation"]]


async def test_a_refused_edit_leaves_the_thread_and_its_approval(served):
    await say(served, "hi")
    old = await say(served, "hi", "refund")
    refused = await by_hand(served, "hi", "x" * 1_000_001, token=CLIENT)
    assert events_in(refused)[-1]["type"] == "RUN_ERROR"
    assert (await say(served, "hi", "refund")).id == old.id
    assert await inbox(served) == [old.id]


@pytest.mark.parametrize("then", [["edited"], ["edited", "more"], ["edited again"]])
async def test_the_next_run_makes_up_for_a_cancel_that_a_fault_prevented(served, monkeypatch, then):
    async def broken(*_, **__):
        raise StoreError("The disk is full.")

    await say(served, "hi")
    await say(served, "hi", "refund")
    with monkeypatch.context() as patch:
        patch.setattr(Conversation, "cancel", broken)
        assert events_in(await by_hand(served, "hi", "edited", token=CLIENT))[-1]["type"] == "RUN_ERROR"
    await say(served, "hi", *then)
    assert await inbox(served) == []


async def test_an_edit_just_after_loaded_history_moves_the_thread_once(served):
    async def run(text):
        said = [("user", "hi"), ("assistant", "hello"), ("user", text)]
        messages = [{"id": f"m{n}", "role": role, "content": one} for n, (role, one) in enumerate(said)]
        response = await served.post("/ag-ui", CLIENT, threadId=THREAD, runId="r", messages=messages)
        return response.headers["x-callboard-conversation"]

    old, new, repeated = [await run(text) for text in ("refund", "audit refund", "audit refund")]
    assert old != new == repeated and await inbox(served) == [new]


async def test_only_the_dropped_messages_background_work_and_timers_end(serve, planner):
    def remind(ctx: Context, text: str):
        ctx.schedule(text, delay=600)

    for what in ("kept", "dropped"):
        planner.plans[what] = [call("act", what=what), call("remind", text=what)]
    tools = [remind, effect([], background=True, approval=True)]
    served = await serve(Agent("bot", tools=tools), access=with_tokens(), play=planner)
    await say(served, "kept")
    old = await say(served, "kept", "dropped")
    await old.note("the application's", delay=900)
    await until(lambda: _has_approvals(old, 2))
    await say(served, "kept", "edited")
    assert [one.arguments for one in await served.runtime.approvals()] == [{"what": "kept"}]
    assert [one.text for one in await old.timers()] == ["kept", "the application's"]


async def test_an_edit_reaches_work_in_a_branch_that_an_earlier_edit_left(serve, planner):
    planner.plans["refund"] = [call("act", what="refund")]
    bot = Agent("bot", tools=[effect([], background=True, approval=True)])
    served = await serve(bot, access=with_tokens(), play=planner)
    for texts in (["hi"], ["hi", "refund"], ["hi", "refund", "thanks"]):
        first = await say(served, *texts)
    await say(served, "hi", "refund", "thank you")
    assert await inbox(served) == [first.id]
    await say(served, "hi", "never mind")
    assert await inbox(served) == []


async def _has_approvals(chat, count):
    return len((await chat.summary()).approvals) == count
