"""Staff take control, write more than once and hand back, without waiting for the user."""

import asyncio
from contextlib import aclosing

import pytest
from helpers import outline
from later_kit import events_of

from callboard import (
    Agent,
    Conflict,
    ConversationClosed,
    Handoff,
    InvalidInput,
    NotFound,
    Person,
    Team,
    TurnFailed,
    filters,
    tool,
    workflow,
)
from callboard.testing import call, faults, replay, save_conversations

STAFF = Person("staff", handoffs=["bot"])


async def said(chat):
    return [(entry.author, entry.text) for entry in await chat.transcript()]


async def test_staff_write_twice_and_hand_back_and_the_agent_sees_it_all(start, planner, emulator):
    runtime = await start(Agent("bot"), STAFF, play=planner)
    chat = runtime.conversation()
    await chat.send("hello")
    first = await chat.take_over("Ann here.", by="ann", id="one")
    assert (first.status, first.agent, first.text, first.usage.model_calls) == (
        "done",
        "staff",
        "Ann here.",
        0,
    )
    assert await chat.take_over("Ann here.", by="ann", id="one") == first
    with pytest.raises(Conflict, match="Choose another id"):
        await chat.take_over("Other words.", id="one")
    await chat.take_over("It is refunded.")
    assert not await events_of(chat, "pending")

    assert (await chat.take_over(handoff="bot")).agent == "bot"
    shown = " ".join(emulator.requests[-1].texts("assistant") + emulator.requests[-1].texts("user"))
    assert shown.count("Ann here.") == shown.count("It is refunded.") == 1
    assert (await said(chat))[2:4] == [("staff", "Ann here."), ("staff", "It is refunded.")]
    assert [one.by for one in await events_of(chat, "takeover")] == ["ann", None, None]
    assert "takeover" not in [event.type async for event in chat.events(view="user")]
    assert (await chat.send("thanks")).text == "re thanks"


async def test_it_cancels_the_open_turn_passes_the_filter_and_gets_the_queue(start, planner):
    ran = []
    refund = tool(lambda: ran.append("refund"), name="refund", approval=True)
    planner.plans["card 4111"] = call("refund")
    bot = Agent("bot", tools=[refund], handoffs=[Handoff("staff", filter=filters.redact("4111"))])
    chat = (await start(bot, STAFF, play=planner)).conversation()
    waiting = await chat.send("card 4111")
    await chat.post("anyone?")
    (pending,) = (await chat.take_over(by="ann")).pending
    assert (await chat.wait(waiting.id)).status == "cancelled" and not ran
    assert [one.text for one in await chat.transcript(pending=pending.id)] == ["card [redacted]", "anyone?"]
    with pytest.raises(Conflict, match="is to answer a message already"):
        await chat.take_over("Unread, that message would count as answered.")
    assert (await chat.resolve(pending.id, "Here.", handoff="bot")).agent == "bot"


async def test_it_needs_no_model_after_a_failure_and_outlives_a_restart(start, planner, emulator):
    planner.plans["hello"] = faults.quota()
    runtime = await start(Agent("bot"), STAFF, play=planner)
    chat = runtime.conversation("c")
    with pytest.raises(TurnFailed, match="quota"):
        await chat.send("hello")
    calls = len(emulator.requests)
    (pending,) = (await chat.take_over()).pending
    chat = (await start(Agent("bot"), STAFF, play=planner)).conversation("c")
    assert (await chat.resolve(pending.id, "Ann here.")).text == "Ann here."
    assert (await chat.summary()).error is None and len(emulator.requests) == calls


async def test_a_workflow_cleans_up_and_is_not_run_again(start):
    steps = []

    @workflow(
        tools=[tool(lambda: "ok", name="pay", approval=True), tool(lambda: steps.append("undo"), name="undo")]
    )
    async def bot(ctx, message):
        if message != "pay":
            return "back"
        try:
            await ctx.call("pay")
        finally:
            await ctx.call("undo")

    chat = (await start(bot, STAFF)).conversation()
    await chat.send("pay")
    assert (await chat.take_over("Ann here.")).text == "Ann here."
    assert steps == ["undo"]
    assert (await chat.send("hi")).pending


async def test_what_cannot_be_taken_over_is_refused(start, planner):
    runtime = await start(Agent("bot"), STAFF, play=planner)
    chat = runtime.conversation()
    with pytest.raises(NotFound):
        await chat.take_over()
    await chat.send("hello")
    for wrong, reason in (
        ({"person": "bot"}, "no Person 'bot'"),
        ({"handoff": "nobody"}, "cannot hand off"),
        ({"text": " "}, "not empty"),
    ):
        with pytest.raises(InvalidInput, match=reason):
            await chat.take_over(**wrong)
    await chat.close()
    with pytest.raises(ConversationClosed):
        await chat.take_over()


async def test_a_replay_takes_over_where_staff_did(start, planner, emulator, store, tmp_path):
    chat = (await start(Agent("bot"), STAFF, play=planner)).conversation()
    await chat.send("hello")
    await chat.take_over("Ann here.")
    (pending,) = (await chat.take_over()).pending
    await chat.resolve(pending.id, "Over to you.", handoff="bot")
    team, calls = Team(Agent("bot"), STAFF, model=emulator.model()), len(emulator.requests)
    saved = await asyncio.to_thread(save_conversations, team, tmp_path / "saved", store=store)
    await asyncio.to_thread(replay, team, *saved)
    before, after = emulator.requests[calls - 1], emulator.requests[-1]
    assert len(emulator.requests) == 2 * calls and outline(after) == outline(before)


async def test_the_inbox_is_watched_on_every_shard(start, planner):
    runtime = await start(Agent("bot"), STAFF, play=planner, runtime={"shards": 2})
    async with aclosing(runtime.watch_inbox()) as changes:
        assert (await anext(changes)).pending == 0
        for count in range(1, 7):
            await runtime.conversation(f"c{count}").send("hello")
            await runtime.conversation(f"c{count}").take_over()
            async with asyncio.timeout(10):  # Sooner than a shard answers by itself.
                while (await anext(changes)).pending != count:
                    pass
