"""What a `Remote` is sent counts against every limit, and is never taken to be free."""

import asyncio

import pytest
from dialogue_kit import Held
from helpers import collect, restart_supervisors, until
from starlette.responses import Response

from callboard import (
    Agent,
    LimitReached,
    Limits,
    Price,
    Quota,
    Remote,
    Team,
    TeamError,
    TurnFailed,
    Worker,
    workflow,
)
from callboard.testing import assign, replay


@workflow(workers=["far"])
async def again_and_again(ctx, text: str) -> str:
    for _ in range(5):
        await ctx.assign("far", text)
    return "done"


async def test_each_message_is_a_call_with_estimated_tokens_and_no_cost_unless_stated(start, peer):
    for cost in (None, 0.25):
        runtime = await start(Remote("far", peer.url, cost_per_message=cost))
        for text in ("12345678", "directly"):
            usage = (await runtime.conversation().send(text)).usage
            assert (usage.model_calls, usage.estimated_calls, usage.input_tokens) == (1, 1, 2)
            assert usage.output_tokens and usage.cost == cost
    (total,) = await runtime.usage(by=["agent", "model"])
    assert (total.agent, total.model, total.unpriced_calls, total.known_cost) == ("far", "a2a", 2, 0.5)


@pytest.mark.parametrize("limits", [Limits(cost=2), Limits(model_calls=2), Limits(tokens=10)])
async def test_a_turns_limits_bound_the_messages(start, peer, limits):
    runtime = await start(again_and_again, Remote("far", peer.url, cost_per_message=1), limits=limits)
    with pytest.raises(LimitReached):
        await runtime.conversation().send("12345678")
    assert len(peer.messages) == 2


async def test_a_limit_on_cost_counts_the_messages_that_are_on_their_way(start, peer):
    @workflow(workers=["far"])
    async def all_at_once(ctx, text: str) -> str:
        return str(len(await asyncio.gather(*(ctx.assign("far", "hi") for _ in range(int(text))))))

    runtime = await start(all_at_once, Remote("far", peer.url, cost_per_message=1), limits=Limits(cost=2))
    assert (await runtime.conversation().send("2")).text == "2"
    with pytest.raises(LimitReached) as refusal:
        await runtime.conversation().send("8")
    assert len(peer.messages) <= 4 and (refusal.value.usage.cost or 0) <= 2


async def test_a_quota_bounds_messages_at_once_and_a_retry_sends_the_one_that_it_refused(start, peer):
    runtime = await start(Remote("far", peer.url, cost_per_message=1))
    await runtime.set_quota("acme", Quota(cost=2))
    chats = [runtime.conversation(tenant="acme") for _ in range(5)]
    ends = await asyncio.gather(*(chat.send(chat.id) for chat in chats), return_exceptions=True)
    refused = [chat for chat, end in zip(chats, ends, strict=True) if isinstance(end, LimitReached)]
    assert (len(peer.messages), len(refused), (await runtime.quotas())[0].spent) == (2, 3, 2)
    await runtime.set_quota("acme", Quota(cost=3))
    assert (await refused[0].retry()).text == f"Did: {refused[0].id}"


@pytest.mark.slow
async def test_a_long_task_holds_no_slot_of_the_quota_after_a_shard_restarts(start, peer):
    runtime = await start(Remote("far", peer.url, cost_per_message=1))
    await runtime.set_quota("acme", Quota(cost=2, concurrent=1))
    await runtime.conversation(tenant="acme").post("slowly")
    await until(lambda: peer.asked("SubscribeToTask"))
    await restart_supervisors(runtime)
    async with asyncio.timeout(30):
        assert (await runtime.conversation(tenant="acme").send("hi")).text == "Did: hi"
    with pytest.raises(LimitReached):
        await runtime.conversation(tenant="acme").send("hi")


async def test_a_batchs_budget_bounds_them(start, peer):
    runtime = await start(Remote("far", peer.url, cost_per_message=1))
    with pytest.raises(LimitReached, match="max_cost"):
        await collect(runtime.map([*"abcde"], name="rows", max_cost=2))
    assert len(peer.messages) == 2


async def test_without_a_cost_nothing_is_sent_under_a_limit_on_cost(start, peer):
    far = Remote("far", peer.url)
    with pytest.raises(TeamError, match="cost_per_message"):
        Team(far, limits=Limits(cost=1))
    lead = Agent("lead", workers=[Worker("again_and_again", limits=Limits(cost=1))])
    with pytest.raises(TeamError, match="cost_per_message"):
        Team(lead, again_and_again, far, model="gpt-5.4-mini")
    runtime = await start(far)
    with pytest.raises(TeamError, match="cost_per_message"):
        await collect(runtime.map(["a"], name="rows", max_cost=2))
    await runtime.set_quota("acme", Quota(cost=2))
    with pytest.raises(TurnFailed, match="cost_per_message"):
        await runtime.conversation(tenant="acme").send("hi")
    assert not peer.messages


async def test_a_message_counts_once_if_it_is_cancelled_and_not_if_it_is_turned_away(start, peer):
    named = Held(None)

    async def late(app, scope, receive, send):
        await named.give()
        await app(scope, receive, send)

    async def turned_away(app, scope, receive, send):
        await Response(status_code=401)(scope, receive, send)

    peer.faults["SendMessage"] = [turned_away, late]
    runtime = await start(Remote("far", peer.url, cost_per_message=1))
    chat = runtime.conversation()
    with pytest.raises(TurnFailed):
        await chat.send("hi")
    assert (await chat.summary()).usage.cost == 0
    turn = await chat.post("slowly")
    await named.asked()
    cancel = asyncio.create_task(chat.cancel())
    assert (await chat.wait(turn)).usage.cost == 1
    named.release()
    await cancel
    await until(lambda: peer.cancelled)
    assert (await runtime.usage(by=[]))[0].known_cost == 1


async def test_a_replay_counts_the_same_and_repeats_a_correction(start, peer, emulator, store):
    members = Agent("lead", workers=["far"]), Remote("far", peer.url, cost_per_message=1)
    play = lambda one: "ok" if one.results else assign("far", "slowly")  # noqa: E731
    chat = (await start(*members, play=play, mode={"price": Price(0, 0)})).conversation()
    await chat.post("go")
    await until(lambda: peer.messages)
    await chat.tell((await chat.assignments())[0].id, "shorter")
    peer.gate.set()
    await chat.wait()
    team = Team(*members, model=emulator.model(price=Price(0, 0)))
    (played,) = (await asyncio.to_thread(replay, team, store=store)).conversations
    assert (played.difference, played.usage_before.cost, played.usage_after.cost) == (None, 2, 2)
