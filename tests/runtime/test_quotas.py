"""A tenant's quota holds over all its work, on every shard."""

import asyncio
import os
import signal
import time
from datetime import UTC, date, datetime
from types import SimpleNamespace

import pytest
from dialogue_kit import Held
from helpers import collect, restart_supervisors, until

from callboard import (
    Agent,
    InvalidInput,
    LimitReached,
    Price,
    Quota,
    Reply,
    Runtime,
    Supervision,
    TurnFailed,
    Worker,
    workflow,
)
from callboard.actors.drivers import rate_limit_client
from callboard.cluster.lifecycle.processes import SupervisorProcess
from callboard.cluster.links.server import LinkServer
from callboard.journal.base import Journal, Unavailable
from callboard.messages.peers import shard_of
from callboard.messages.quotas import quota_endpoint
from callboard.requests import SetQuota
from callboard.supervisor import quotas
from callboard.supervisor.rate_limiter import RateLimiter
from callboard.testing import Answer, assign, faults, transfer

PRICED = {"price": Price(0, 1_000_000)}
"""A dollar for each token that the model writes."""


async def outcomes(runtime, count, tenant="acme"):
    sends = (runtime.conversation(tenant=tenant).send("hi") for _ in range(count))
    return await asyncio.gather(*sends, return_exceptions=True)


@pytest.fixture
def cut_off(monkeypatch):
    """The replicas that can make no new link."""

    def connect(server, id, *args, connect=LinkServer.connect):
        return None if id in ids else connect(server, id, *args)

    ids = set()
    monkeypatch.setattr(LinkServer, "connect", connect)
    return ids


def dispatcher_of(runtime):
    return runtime._open.manager.shards[0].handle._actor._supervisor.dispatcher


async def cost_of_a_call(runtime):
    return (await runtime.conversation().send("hi")).usage.cost


@pytest.mark.parametrize("address", ["inline", None])
@pytest.mark.slow
async def test_many_messages_at_once_pass_a_quota_by_one_call_at_most(start, each_store, address):
    options = {"store": each_store, "shards": 2}
    runtime = await start(Agent("desk"), play=lambda _: "hi", mode=PRICED, runtime=options, address=address)
    each = await cost_of_a_call(runtime)
    await runtime.set_quota("acme", quota := Quota(cost=10.5 * each))
    ended = await outcomes(runtime, 200)
    assert sum(isinstance(one, LimitReached) for one in ended) == 189
    assert [(one.tenant, one.quota, one.spent) for one in await runtime.quotas()] == [
        ("acme", quota, 11 * each)
    ]
    assert (await runtime.conversation(tenant="bolt").send("hi")).text == "hi"

    await runtime.set_quota("acme", None)
    assert len(await runtime.retry_failed(tenant="acme", error="tenant_quota")) == 189

    async def all_answered():
        return (await runtime.usage(by=[], tenant="acme"))[0].usage.model_calls == 200

    await until(all_answered)
    assert await runtime.quotas() == []


async def test_a_quota_and_its_spending_outlast_a_restart_and_a_purge(start, store):
    runtime = await start(Agent("desk"), play=lambda _: "hi", mode=PRICED)
    each = (await runtime.conversation(owner="ann", tenant="acme").send("hi")).usage.cost
    await runtime.set_quota("acme", Quota(cost=each))
    await runtime.purge(owner="ann")
    runtime = await start(Agent("desk"), mode=PRICED)
    chat = runtime.conversation(tenant="acme")
    with pytest.raises(LimitReached, match="'acme' has used up its quota") as refusal:
        await chat.send("hi")
    assert refusal.value.usage.model_calls == 0
    await runtime.set_quota("acme", Quota(cost=2 * each))
    assert (await chat.retry()).text == "hi"


async def test_a_quota_is_set_in_a_store_that_no_team_runs_on(start, store):
    async with Runtime.open_store(
        (await start(Agent("desk"), runtime={"store": f"{store}2"})).team, store, write=True
    ) as stored:
        await stored.set_quota("acme", Quota(cost=0))
    runtime = await start(Agent("desk"), mode=PRICED)
    with pytest.raises(LimitReached):
        await runtime.conversation(tenant="acme").send("hi")


async def test_a_new_period_begins_with_nothing_spent(start, monkeypatch):
    now = [datetime(2030, 1, 31, 23, 59, tzinfo=UTC).timestamp()]
    monkeypatch.setattr(SupervisorProcess, "clock", lambda _: now[0])
    runtime = await start(Agent("desk"), play=lambda _: "hi", mode=PRICED)
    await runtime.set_quota("acme", Quota(cost=0.5))
    assert [type(one).__name__ for one in await outcomes(runtime, 2)].count("LimitReached") == 1
    now[0] += 61
    assert [type(one).__name__ for one in await outcomes(runtime, 2)].count("LimitReached") == 1


async def test_a_late_reading_of_the_old_period_adds_nothing_to_the_new_one():
    async def read(_, at, tenants, is_quick):
        readings.append(answer := asyncio.Future())
        return [SimpleNamespace(tenant="acme", quota=Quota(cost=10), spent=await answer)]

    now, readings, tasks = [datetime(2030, 1, 31, 23, 59, 59, tzinfo=UTC).timestamp()], [], []
    cache = SimpleNamespace(read=read, spawn=lambda work: tasks.append(asyncio.create_task(work)))
    shard = quotas.Quotas(cache, lambda: now[0])
    shard._tenants = {"acme"}
    account = shard.open("acme", lambda: None)
    await until(lambda: readings)
    now[0] += 1
    cache.spawn(shard.refresh(is_shared=False))
    await until(lambda: len(readings) == 2)
    for answer, spent in zip(readings, (10, 0), strict=True):
        answer.set_result(spent)
    await asyncio.gather(*tasks)
    assert (account.since, account.spent, account.has_room) == (date(2030, 2, 1), 0, True)


@pytest.mark.parametrize(("per", "first"), [("day", 16), ("week", 14), ("month", 1)])
def test_periods_follow_the_calendar(per, first):
    assert Quota(per=per).first_day(datetime(2030, 1, 16, 23, tzinfo=UTC).timestamp()) == date(2030, 1, first)


async def test_it_covers_workers_background_work_timers_and_batches(start, emulator):
    def play(request):
        return assign("clerk", "go") if request.last.text == "hi" else "done"

    team = Agent("desk", workers=[Worker("clerk", background=True)]), Agent("clerk")
    runtime = await start(*team, play=play, mode=PRICED)
    await runtime.set_quota("acme", Quota(cost=0.5))
    chat = runtime.conversation(tenant="acme")
    with pytest.raises(LimitReached):
        await chat.send("hi")
    (work,) = await chat.assignments()
    with pytest.raises(LimitReached):
        await chat.wait(work.id)
    assert "quota" in (await chat.assignments())[0].result
    with pytest.raises(LimitReached):
        await chat.wait(await chat.note("Now.", delay=0.01))
    with pytest.raises(LimitReached):
        await collect(runtime.map(map(str, range(1_000)), name="all", concurrency=2, tenant="acme"))
    assert len(emulator.requests) == 1
    assert len(await runtime.conversations()) <= 3


async def test_it_holds_at_once_for_calls_that_already_wait_at_a_model(start, emulator):
    is_open = []

    async def play(_):
        return await until(lambda: is_open and "hi")

    async def all_wait():
        return (await runtime.status()).queued == 9

    runtime = await start(
        Agent("desk"), play=play, mode={**PRICED, "max_concurrent": 1}, runtime={"shards": 2}
    )
    flood = asyncio.create_task(outcomes(runtime, 10))
    await until(all_wait)
    await runtime.set_quota("acme", Quota(cost=0))
    is_open.append(True)
    assert sum(isinstance(one, LimitReached) for one in await flood) == 9
    assert len(emulator.requests) == 1


@pytest.mark.slow
@pytest.mark.parametrize("tenant", ["acme", "bolt"])  # Each has another shard.
async def test_a_lowered_quota_holds_for_calls_that_wait_at_a_model_on_a_quicker_shard(
    start, emulator, monkeypatch, tenant
):
    def apart(endpoint, shards):
        counting = shard_of(quota_endpoint(tenant), shards)
        return counting if tenant in endpoint else 1 - counting

    def slowly(journal, *args, read=Journal.quota_uses):
        found = read(journal, *args)
        time.sleep(0.2)
        return found

    async def play(_):
        return await until(lambda: is_open and "hi")

    async def all_wait():
        return sum(one.count for one in await runtime.queues() if one.waits_for == "limit") == 4

    is_open = []
    monkeypatch.setattr(rate_limit_client, "shard_of", apart)
    mode = {**PRICED, "max_concurrent": 1}
    runtime = await start(Agent("desk"), play=play, mode=mode, runtime={"shards": 2})
    await runtime.set_quota(tenant, Quota(cost=1e9))
    flood = asyncio.create_task(outcomes(runtime, 5, tenant))
    await until(all_wait)
    monkeypatch.setattr(Journal, "quota_uses", slowly)
    await runtime.set_quota(tenant, Quota(cost=0))
    is_open.append(True)
    assert sum(isinstance(one, LimitReached) for one in await flood) == 4
    assert len(emulator.requests) == 1


@pytest.mark.slow
@pytest.mark.parametrize("before", [None, Quota(cost=1e9)])
@pytest.mark.parametrize("has_crashed", [False, True])
async def test_it_holds_for_waiting_calls_whose_replica_had_no_link(
    start, emulator, cut_off, has_crashed, before
):
    is_open = []

    async def play(_):
        return await until(lambda: is_open and "hi")

    async def all_wait():
        return (await runtime.status()).queued == 4

    runtime = await start(Agent("desk"), play=play, mode={**PRICED, "max_concurrent": 1})
    await runtime.set_quota("acme", before)
    flood = asyncio.create_task(outcomes(runtime, 5))
    await until(all_wait)
    (link,) = dispatcher_of(runtime).peers.values()
    cut_off.add(link.id)
    link.drop()
    if has_crashed:
        await restart_supervisors(runtime)
    await runtime.set_quota("acme", Quota(cost=0))
    cut_off.clear()
    await until(lambda: dispatcher_of(runtime).peers)
    is_open.append(True)
    assert sum(isinstance(one, LimitReached) for one in await flood) == 4
    assert len(emulator.requests) == 1


async def test_it_holds_for_a_job_that_began_before_it_and_has_made_no_call_yet(start, emulator):
    judged = Held(None)

    async def judge(ctx, text):
        await judged.give()

    runtime = await start(Agent("desk", input_guardrails=[judge]), play=lambda _: "hi", mode=PRICED)
    call = asyncio.create_task(outcomes(runtime, 1))
    await judged.asked()
    await runtime.set_quota("acme", Quota(cost=0))
    judged.release()
    assert isinstance((await call)[0], LimitReached)
    assert not emulator.requests


async def test_it_holds_for_the_next_try_of_a_call_that_began_before_it(start, emulator):
    is_set = []

    async def play(_):
        return await until(lambda: is_set and (faults.rate_limit() if len(emulator.requests) == 1 else "hi"))

    runtime = await start(Agent("desk"), play=play, mode=PRICED)
    call = asyncio.create_task(outcomes(runtime, 1))
    await until(lambda: emulator.requests)
    await runtime.set_quota("acme", Quota(cost=0))
    is_set.append(True)
    assert isinstance((await call)[0], LimitReached)
    assert len(emulator.requests) == 1


@pytest.mark.parametrize("fault", [faults.drop("Lost", keep=True), faults.failed("Lost")])
async def test_a_call_that_is_sent_back_does_not_go_on_in_a_doubtful_conversation(start, emulator, fault):
    is_set = []

    async def play(_):
        return await until(lambda: is_set and fault) if len(emulator.requests) == 2 else "ok"

    mode = {**PRICED, "state": "conversation", "max_concurrent": 1}
    runtime = await start(Agent("desk"), play=play, mode=mode)
    chat = runtime.conversation(tenant="acme")
    await chat.send("One")
    sending = asyncio.create_task(chat.send("Two"))
    await until(lambda: len(emulator.requests) == 2)
    await runtime.set_quota("acme", Quota(cost=1e9))
    is_set.append(True)
    await sending
    _, failed, again = emulator.requests
    assert again.texts() == ["One", "ok", "Two"]
    assert again.body["conversation"] != failed.body["conversation"]


@pytest.mark.parametrize(("quota", "most"), [(Quota(concurrent=3), 3), (Quota(cost=100), 12)])
async def test_calls_run_at_once_up_to_concurrent_and_freely_far_from_the_limit(start, quota, most):
    counts = {"now": 0, "most": 0}

    async def play(_):
        counts["now"] += 1
        counts["most"] = max(counts.values())
        await until(lambda: counts["most"] >= most)
        await asyncio.sleep(0.05)
        counts["now"] -= 1
        return "hi"

    runtime = await start(Agent("desk"), play=play, mode={"price": Price(1, 5)}, runtime={"shards": 2})
    await runtime.set_quota("acme", quota)
    assert {one.text for one in await outcomes(runtime, 12)} == {"hi"}
    assert counts["most"] == most


async def test_a_model_without_a_price_is_not_free(start, emulator):
    runtime = await start(Agent("desk"))
    await runtime.set_quota("acme", Quota(cost=5))
    with pytest.raises(TurnFailed, match="price of the model or its fallback is unknown"):
        await runtime.conversation(tenant="acme").send("hi")
    assert not emulator.requests


@pytest.mark.parametrize(
    "terms", [{"cost": -1}, {"cost": "5"}, {"cost": float("nan")}, {"per": "year"}, {"concurrent": 0}]
)
def test_a_wrong_quota_is_refused(terms):
    with pytest.raises(InvalidInput, match="quota"):
        Quota(**terms)


async def test_a_quota_holds_if_its_caller_has_died_right_after_storing_it(start):
    runtime = await start(Agent("desk"), mode=PRICED)
    await runtime.ask(SetQuota(tenant="acme", quota=Quota(cost=0)))
    with pytest.raises(LimitReached):
        await runtime.conversation(tenant="acme").send("hi")


async def test_cancelled_calls_use_a_quota_up_and_give_their_slots_back(start, emulator):
    runtime = await start(
        Agent("desk"), play=lambda _: faults.hang("Some words.", after=2), mode={"price": Price(1e6, 0)}
    )
    await runtime.set_quota("acme", Quota(cost=0.5, concurrent=1))
    chat = runtime.conversation(tenant="acme")
    async for event in chat.stream("hi"):
        if event.type == "text":
            await chat.cancel()
    with pytest.raises(LimitReached):
        await chat.send("again")
    await runtime.set_quota("acme", Quota(cost=1e6, concurrent=1))
    emulator.play = lambda _: "hi"
    assert (await chat.retry()).text == "hi"


@pytest.mark.slow
async def test_no_call_passes_while_the_store_cannot_say_what_was_spent(start, emulator, monkeypatch):
    def fail_at_first(journal, *args, read=Journal.quota_uses):
        if len(failures) < 3:
            failures.append(len(emulator.requests))
            raise Unavailable("The store is away.")
        return read(journal, *args)

    failures = []
    runtime = await start(Agent("desk"), play=lambda _: "hi", mode=PRICED)
    await runtime.set_quota("acme", Quota(cost=0.5))
    monkeypatch.setattr(Journal, "quota_uses", fail_at_first)
    assert [type(one).__name__ for one in await outcomes(runtime, 3)].count("LimitReached") == 2
    assert failures == [0, 0, 0]


@pytest.mark.slow
async def test_a_call_that_was_not_saved_yet_still_counts_after_its_shard_has_crashed(start):
    judged = Held(None)

    async def judge(ctx, text):
        if ctx.conversation_id == "first":
            await judged.give()

    async def has_come_to_the_quota():
        return second.done() or any(
            one.waits_for == "quota" and one.seconds > 0.5 for one in await runtime.queues()
        )

    runtime = await start(Agent("desk", output_guardrails=[judge]), play=lambda _: "hi", mode=PRICED)
    await runtime.set_quota("acme", Quota(cost=1))
    await (first := runtime.conversation("first", tenant="acme")).post("hi")
    await judged.asked()
    await restart_supervisors(runtime)
    second = asyncio.create_task(runtime.conversation(tenant="acme").send("hi"))
    await until(has_come_to_the_quota)
    judged.release()
    with pytest.raises(LimitReached):
        await second
    assert ((await first.wait()).text, (await runtime.quotas())[0].spent) == ("hi", 1)


@pytest.mark.slow
async def test_a_guardrail_that_asks_the_team_is_refused_if_its_own_call_spent_the_quota(start, monkeypatch):
    async def judge(ctx, text):
        if ctx.conversation_id == "first":
            await restart_supervisors(runtime)  # The new shard cannot tell whether the store has the cost.
            nested.extend(await outcomes(runtime, 1))

    nested = []
    monkeypatch.setattr(quotas, "_READINGS_IN_DOUBT", 2)
    runtime = await start(Agent("desk", output_guardrails=[judge]), play=lambda _: "hi", mode=PRICED)
    await runtime.set_quota("acme", Quota(cost=1))
    assert (await asyncio.wait_for(runtime.conversation("first", tenant="acme").send("hi"), 15)).text == "hi"
    assert {type(one) for one in nested} == {LimitReached}


@pytest.mark.slow
@pytest.mark.parametrize("has_crashed", [False, True])
async def test_a_call_that_has_ended_takes_no_slot_on_a_new_link(start, has_crashed):
    judged = Held(None)

    async def judge(ctx, text):
        if ctx.conversation_id == "first":
            await judged.give()

    runtime = await start(Agent("desk", output_guardrails=[judge]), play=lambda _: "hi", mode=PRICED)
    await runtime.set_quota("acme", Quota(cost=100, concurrent=1))
    await (first := runtime.conversation("first", tenant="acme")).post("hi")
    await judged.asked()
    if has_crashed:
        await restart_supervisors(runtime)
    else:
        next(iter(dispatcher_of(runtime).peers.values())).drop()
    try:
        assert (await asyncio.wait_for(runtime.conversation(tenant="acme").send("hi"), 10)).text == "hi"
    finally:
        judged.release()
    assert ((await first.wait()).text, (await runtime.quotas())[0].spent) == ("hi", 2)


@pytest.mark.slow
@pytest.mark.parametrize("quota", [Quota(cost=1), Quota(concurrent=1)])
async def test_a_call_still_counts_while_its_replica_has_no_link(start, emulator, cut_off, quota):
    runtime = await start(Agent("desk", replicas=2), play=lambda _: Answer("hi", delay=1), mode=PRICED)
    await runtime.ready()
    await runtime.set_quota("acme", quota)
    await (first := runtime.conversation(tenant="acme")).post("hi")
    await until(lambda: emulator.requests)
    dispatcher = dispatcher_of(runtime)
    cut_off.update(+dispatcher.held)
    dispatcher.peers[next(iter(cut_off))].drop()
    second = asyncio.create_task(outcomes(runtime, 1))
    await asyncio.sleep(0.6)
    assert len(emulator.requests) == 1

    await asyncio.sleep(0.6)  # The call ends, and what its replica says of that is lost.
    cut_off.clear()
    assert (await first.wait()).text == "hi"
    assert isinstance((await second)[0], LimitReached if quota.cost else Reply)


@pytest.mark.slow
async def test_a_call_counts_that_was_saved_while_a_restarted_shard_waited(
    start, emulator, cut_off, monkeypatch
):
    def receive(limiter, peer, frame, receive=RateLimiter.receive):
        if peer.id not in unheard:
            receive(limiter, peer, frame)

    async def play(_):
        return await until(lambda: may_answer and "hi")

    async def has_come_to_the_quota():
        return any(one.waits_for == "quota" and one.seconds > 0.3 for one in await runtime.queues())

    unheard, may_answer = set(), []
    monkeypatch.setattr(RateLimiter, "receive", receive)
    monkeypatch.setattr(quotas, "_IN_USE_SECONDS", 0.1)
    runtime = await start(Agent("desk", replicas=2), play=play, mode=PRICED)
    await runtime.ready()
    await runtime.set_quota("acme", Quota(cost=1))
    await (first := runtime.conversation(tenant="acme")).post("hi")
    await until(lambda: emulator.requests)
    cut_off.add(replica := next(iter(+dispatcher_of(runtime).held)))
    await restart_supervisors(runtime)
    second = asyncio.create_task(outcomes(runtime, 1))
    await until(has_come_to_the_quota)

    may_answer.append(True)
    unheard.add(replica)  # Its next link brings the step, and breaks before the slots.
    cut_off.clear()
    assert (await first.wait()).text == "hi"
    actors = [one.handle._actor._actor for one in runtime._open.manager.pool.replicas]
    await until(lambda: not any(one._rate_limits._unsaved for one in actors))
    unheard.clear()
    dispatcher_of(runtime).peers[replica].drop()
    assert isinstance((await second)[0], LimitReached)


@pytest.mark.slow
async def test_a_frozen_replicas_call_still_counts_after_its_shard_was_killed(start, emulator):
    async def has_come_to_the_quota():
        assert len(emulator.requests) == 2
        return any(one.waits_for == "quota" and one.seconds > 1.5 for one in await runtime.queues())

    def play(request):
        return transfer("billing") if len(emulator.requests) == 1 else Answer("hi", delay=1)

    patient = {"supervision": Supervision(frozen_after=120)}
    agents = Agent("desk", handoffs=["billing"]), Agent("billing")
    runtime = await start(*agents, play=play, mode=PRICED, address=None, runtime=patient)
    await runtime.ready()
    await runtime.set_quota("acme", Quota(concurrent=1))
    pids = {one.name if one.role == "agent" else one.role: one.pid for one in (await runtime.status()).actors}
    await (first := runtime.conversation(tenant="acme")).post("billing")
    await until(lambda: len(emulator.requests) == 2)
    os.kill(pids["billing"], signal.SIGSTOP)
    try:
        os.kill(pids["supervisor"], signal.SIGKILL)
        second = asyncio.create_task(runtime.conversation(tenant="acme").send("hi"))
        await until(has_come_to_the_quota)
    finally:
        os.kill(pids["billing"], signal.SIGCONT)
    assert ((await first.wait()).text, (await second).text, len(emulator.requests)) == ("hi", "hi", 3)


async def test_an_end_user_is_told_neither_the_account_nor_its_sum(start):
    runtime = await start(Agent("desk"), play=lambda _: "hi", mode=PRICED)
    await runtime.set_quota("acme", Quota(cost=0))
    with pytest.raises(LimitReached, match=r"\$0"):
        await (chat := runtime.conversation(tenant="acme")).send("hi")
    *_, failed = await collect(chat.events(view="user"))
    assert failed.error.code == "tenant_quota" and not any(word in repr(failed) for word in ("$", "acme"))


async def test_a_spent_quota_is_known_through_a_workflow_and_its_worker_is_not_retried(start):
    async def lead(ctx, message):
        return await ctx.assign("desk", message)

    runtime = await start(workflow(lead, workers=[Worker("desk", retries=2)]), Agent("desk"), mode=PRICED)
    await runtime.set_quota("acme", Quota(cost=0))
    with pytest.raises(TurnFailed, match=r"\$0") as failure:
        await (chat := runtime.conversation(tenant="acme")).send("hi")
    assert failure.value.code == "tenant_quota"
    assert [one.attempts for one in await chat.assignments()] == [1]
    assert "account has reached its limit" in (await collect(chat.events(view="user")))[-1].error.message


async def test_another_limit_is_not_taken_for_a_spent_quota_by_its_words(start):
    async def order(ctx, message):
        if message == "first":
            raise LimitReached("The supplier has used up its quota.")
        return "ordered"

    first, second = await collect(
        (await start(workflow(order))).map(["first", "second"], name="n", concurrency=1)
    )
    assert (first.error.code, second.reply.text) == ("limit", "ordered")
