"""Where the time goes, what waits now, and finding and retrying what has failed."""

import asyncio
import time
from datetime import timedelta

import pytest
from helpers import echo, until
from later_kit import events_of

from callboard import Agent, Blocked, InvalidInput, Price, Quota, Runtime, TurnFailed
from callboard.cluster.lifecycle.processes import SupervisorProcess
from callboard.testing import call, faults


@pytest.mark.parametrize("address", ["inline", None])
async def test_waiting_model_and_tool_time_are_recorded_apart(start, emulator, address):
    async def look() -> str:
        await asyncio.sleep(0.2)
        return "found"

    async def play(request):
        if request.last.text == "first":
            await until(lambda: is_open)
            return "done"
        return echo(request) or call("look")

    async def second_waits():
        return [one for one in await runtime.queues() if one.waits_for == "limit" and one.seconds > 1]

    is_open = []
    runtime = await start(Agent("desk", tools=[look]), play=play, mode={"max_concurrent": 1}, address=address)
    await runtime.conversation("first").post("first")
    await until(lambda: emulator.requests)
    chat = runtime.conversation(tenant="acme")
    await chat.post("second")
    (queue,) = await until(second_waits)
    assert (queue.whom, queue.count, queue.what.split()[0]) == ("tenant acme", 1, "emulated")
    assert [(one.what, one.whom) for one in await runtime.queues() if one.waits_for == "model"] == [
        ("desk", "conversation first")
    ]
    is_open.append(True)
    reply = await chat.wait()
    waited, at_once = await chat.model_calls()
    (result,) = await events_of(chat, "tool_result")
    assert waited.waited > 1 and result.seconds >= 0.2
    assert reply.seconds.waiting >= waited.waited + at_once.waited - 0.002
    assert reply.seconds.model == pytest.approx(waited.seconds + at_once.seconds, abs=0.003)
    assert reply.seconds.tools == pytest.approx(result.seconds, abs=0.002)
    timings = {(one.kind, one.name): one for one in await runtime.timings()}
    assert {key: one.count for key, one in timings.items()} == {
        ("turn", ""): 2,
        ("model", "emulated"): 3,
        ("waiting", "emulated"): 3,
        ("first_token", "emulated"): 2,
        ("tool", "look"): 1,
    }
    assert timings["waiting", "emulated"].p95 == pytest.approx(waited.waited, abs=0.002)
    assert await runtime.queues() == []


async def test_the_pause_before_another_try_is_waiting(start, emulator):
    answers = iter([faults.server_error(retry_after=0.3), "hi"])
    chat = (await start(Agent("desk"), play=lambda _: next(answers))).conversation()
    await chat.send("hi")
    assert (await chat.model_calls())[0].waited >= 0.3


async def test_queues_name_a_tool_a_quota_and_an_earlier_turn(start):
    async def hang() -> None:
        await asyncio.Future()

    async def play(request):
        return call("hang") if request.last.text == "tool" else faults.hang()

    async def all_wait():
        return {(one.waits_for, one.what, one.count) for one in await runtime.queues()} == {
            ("tool", "hang", 1),
            ("turn", "desk", 2),
            ("model", "desk", 1),
            ("quota", "the quota of 'acme'", 3),
        }

    runtime = await start(Agent("desk", tools=[hang]), play=play, runtime={"shards": 2})
    await runtime.set_quota("acme", Quota(concurrent=1))
    for _ in range(3):
        await runtime.conversation("busy").post("tool")
    for _ in range(4):
        await runtime.conversation(tenant="acme").post("model")
    await until(all_wait)
    for summary in await runtime.conversations():
        await runtime.conversation(summary.id).close()


async def test_timings_outlast_a_restart_come_in_steps_and_expire_but_for_the_totals(
    start, each_store, monkeypatch
):
    now = [time.time() // 600 * 600]
    monkeypatch.setattr(SupervisorProcess, "clock", lambda _: now[0])
    options = {"runtime": {"store": each_store, "shards": 2}, "mode": {"price": Price(1, 1)}}

    async def turns(**wanted):
        found = await runtime.timings(**wanted)
        return [(one.at and one.at - began, one.count, one.failures) for one in found if one.kind == "turn"]

    began = now[0]
    runtime = await start(
        Agent("desk"), play=lambda one: faults.quota() if one.last.text == "fail" else "hi", **options
    )
    for text in ("hi", "fail", "hi"):
        await asyncio.gather(runtime.conversation("same").send(text), return_exceptions=True)
        now[0] += 200
    runtime = await start(Agent("desk"), **options)
    assert await turns(since=began, minutes=5) == [(0, 2, 1), (300, 1, 0)]
    assert await turns(since=began + 300) == [(None, 1, 0)]
    (calls,) = [one for one in await runtime.timings(since=began, by=[]) if one.kind == "model"]
    assert calls.cost == (await runtime.usage(by=[]))[0].known_cost > 0
    now[0] += 3 * 86_400
    await runtime.conversation("same").send("hi")
    assert (await turns(since=began), await turns(since=None)) == ([(None, 1, 0)], [(None, 4, 1)])
    for wrong in ({"by": ["tenant"]}, {"minutes": 0}, {"since": "today"}):
        with pytest.raises(InvalidInput):
            await runtime.timings(**wrong)


async def test_failed_conversations_are_found_and_retried(start, emulator, each_store):
    def screen(_, text):
        if text == "blocked":
            raise Blocked("No.")

    def play(request):
        return {"quota": faults.quota(), "down": faults.server_error()}.get(request.last.text, "hi")

    async def found(runtime, **wanted):
        return sorted(one.id for one in await runtime.conversations(**wanted))

    runtime = await start(Agent("desk", input_guardrails=[screen]), play=play, runtime={"store": each_store})
    for id, text in {
        "old": "quota",
        "a": "quota",
        "b": "down",
        "closed": "down",
        "mended": "down",
        "c": "blocked",
    }.items():
        with pytest.raises(TurnFailed):
            await runtime.conversation(id).send(text)
    await runtime.conversation("closed").close()
    await runtime.conversation("mended").send("hi")
    since = (await runtime.conversation("a").summary()).created_at
    assert await found(runtime, failed=True) == ["a", "b", "c", "old"]
    assert await found(runtime, error="quota", since=since) == ["a"]
    assert await found(runtime, failed=True, since=timedelta(hours=-1)) == []
    async with Runtime.open_store(runtime.team, each_store) as stored:
        assert await found(stored, error="unavailable") == ["b"]
        assert [one.turn for one in await stored.retry_failed(error="quota", dry_run=True)] == [None, None]

    emulator.play = lambda _: "hi"
    (retried,) = await runtime.retry_failed(error="quota", since=since)
    assert (await runtime.conversation("a").wait(retried.turn)).text == "hi"
    for one in await runtime.retry_failed():
        await asyncio.gather(runtime.conversation(one.conversation.id).wait(), return_exceptions=True)
    assert await found(runtime, failed=True) == ["c"]
    assert not any("blocked" in one.texts() for one in emulator.requests)
    with pytest.raises(InvalidInput, match="error is one of"):
        await runtime.conversations(error="oops")
