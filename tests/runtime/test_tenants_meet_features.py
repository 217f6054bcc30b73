"""Quotas, chosen models and schedules, set against the features that were there before them."""

import asyncio
from datetime import UTC, datetime

import pytest
from dialogue_kit import Crew
from helpers import collect, echo, everything, until

from callboard import (
    Agent,
    Blocked,
    Context,
    Handoff,
    LimitReached,
    Model,
    NotFound,
    Person,
    Price,
    Quota,
    Schedules,
    Team,
    TurnFailed,
    Worker,
    tool,
    workflow,
)
from callboard.cluster.lifecycle.processes import SupervisorProcess
from callboard.testing import assign, call, faults, replay, transfer

PRICED = {"price": Price(0, 1_000_000)}


@pytest.fixture
def clock(monkeypatch):
    now = [datetime(2030, 1, 1, tzinfo=UTC).timestamp()]
    monkeypatch.setattr(SupervisorProcess, "clock", lambda _: now[0])
    return now


@tool
def again(ctx: Context) -> str:
    return ctx.schedule("Chase 4111.", every=60)


async def notes(chat):
    return [event for event in await collect(chat.events()) if event.type == "note"]


async def test_a_spent_quota_stops_a_batch_of_workflows(start):
    @workflow(workers=["clerk"])
    async def flow(ctx, text: str) -> str:
        return await ctx.assign("clerk", text)

    runtime = await start(flow, Agent("clerk"), mode=PRICED)
    await runtime.set_quota("acme", Quota(cost=0))
    with pytest.raises(TurnFailed, match="used up its quota"):
        await collect(runtime.map(map(str, range(20)), name="all", concurrency=2, tenant="acme"))


async def test_an_attempt_that_failed_is_paid_for_when_a_quota_sends_its_call_back(start, emulator):
    is_behind, is_open = [], []

    async def play(request):
        if request.last.text == "first":
            await until(lambda: is_behind)
            return faults.drop("Some words that were never finished.", after=3)
        return await until(lambda: is_open and "hi")

    async def queues():
        return {one.whom for one in await runtime.queues() if one.waits_for == "limit"}

    async def waits_again():
        return await queues() == {"tenant acme"}

    runtime = await start(Agent("desk"), play=play, mode={**PRICED, "max_concurrent": 1})
    first = asyncio.create_task(runtime.conversation(tenant="acme").send("first"))
    await until(lambda: emulator.requests)
    await runtime.conversation().post("second")
    is_behind.append(await until(queues))
    await until(waits_again)
    await runtime.set_quota("acme", Quota(cost=0))
    with pytest.raises(LimitReached) as refusal:
        await first
    is_open.append(True)
    assert (await runtime.quotas())[0].spent == refusal.value.usage.cost > 0


async def test_a_chosen_model_serves_background_calls_and_large_returns_under_a_quota(start, emulator):
    def play(request):
        if request.agent == "clerk":
            return "x" * 150_000
        if request.last.text == "go":
            return [assign("clerk", "write"), call("slow")]
        return "ok"

    slow = tool(lambda: "y" * 150_000, name="slow", background=True)
    team = Agent("desk", tools=[slow], workers=[Worker("clerk")]), Agent("clerk")
    runtime = await start(*team, play=play, model=lambda _: emulator.model(**PRICED))
    await runtime.set_quota("acme", Quota(cost=1e9, concurrent=1))
    chat = runtime.conversation(tenant="acme")
    await chat.send("go")
    for work in await chat.assignments():
        if work.background:
            assert (await chat.wait(work.id)).text == "ok"
    assert [one.status for one in await chat.assignments()] == ["done"] * 2


async def test_firings_do_not_pile_up_before_a_person_and_shut_the_user_out(start, clock):
    chat = (await start(Person("staff"))).conversation()
    await chat.send("hi")
    await chat.note("Chase.", every=60)
    for _ in range(120):
        clock[0] += 60
        await chat.summary()
    await chat.send("Hello?")
    taken = [event.text for event in await collect(chat.events()) if event.type in ("note", "input")]
    assert taken == ["hi", "Chase.", "Hello?"]
    await chat.resolve((await chat.summary()).pending[0].id, "Here.")
    clock[0] += 60
    await chat.wait()
    assert len(await notes(chat)) == 2


@pytest.mark.parametrize("passes", [True, False])
@pytest.mark.slow
async def test_each_firing_passes_the_filter_and_those_held_back_become_one(start, clock, emulator, passes):
    def screen(entries):
        kept = [one for one in entries if passes or one.role != "note"]
        return [one.model_copy(update={"text": one.text.replace("4111", "****")}) for one in kept]

    def play(request):
        if request.agent == "desk" and request.last.text == "hi":
            return [call("again"), transfer("billing")]
        return transfer("desk") if request.last.text == "back" and request.agent == "billing" else "ok"

    async def is_idle():
        return (await chat.summary()).status == "idle"

    desk = Agent("desk", tools=[again], handoffs=[Handoff("billing", filter=screen)])
    chat = (await start(desk, Agent("billing", handoffs=["desk"]), play=play)).conversation()
    await chat.send("hi")
    for _ in range(4):
        clock[0] += 60
        await until(is_idle)
    assert [one.text for one in await notes(chat)] == ["Chase ****."] * 4 * passes
    assert not any("4111" in everything(one) for one in emulator.requests if one.agent == "billing")
    if not passes:
        await chat.send("back")
        assert everything(emulator.requests[-1]).count("Chase 4111.") == 1


async def test_a_firing_is_read_after_the_id_of_another_note_was_used_again(start, clock, emulator):
    pay = tool(lambda: "paid", name="pay", approval=True)
    play = lambda one: call("pay") if one.last.text == "pay" else "ok"  # noqa: E731
    chat = (await start(Agent("desk", tools=[pay]), play=play)).conversation()
    (approval,) = (await chat.send("pay")).approvals
    await chat.cancel(await chat.note("Never.", id="other"))
    await chat.decide(approval.id, approve=True)
    await chat.note("Report.", every=60)
    for _ in range(2):
        clock[0] += 60
        await chat.wait()
        await chat.note("Much later.", id="other", delay=86_400)
    assert len({one.entry.id for one in await notes(chat)}) == 2
    assert everything(emulator.requests[-1]).count("Report.") == 2


async def test_firings_are_exported_forked_and_replayed(start, clock, emulator, store):
    def play(request):
        return call("again") if request.last.text == "hi" else "ok"

    runtime = await start(agent := Agent("desk", tools=[again, Schedules()]), play=play)
    chat = runtime.conversation("c", tenant="acme")
    await chat.send("hi")
    turns = []
    for _ in range(2):
        clock[0] += 60
        turns.append((await chat.wait()).id)
    assert "Chase" in str(await chat.export())
    fork = await chat.fork(after=turns[0])
    assert ((await fork.send("more")).text, await fork.timers()) == ("ok", ())
    await fork.delete()
    report = await asyncio.to_thread(replay, Team(agent, model=emulator.model()), store=store)
    assert (len(report.conversations[0].turns), len(report.changed)) == (3, 0)


async def test_a_batch_ends_though_its_item_has_set_a_schedule(start):
    runtime = await start(Agent("desk", tools=[again]), play=lambda one: echo(one) or call("again"))
    for _ in range(2):
        (outcome,) = await collect(runtime.map(["hi"], name="rows"))
        assert outcome.reply.text.startswith("note_")


@pytest.mark.parametrize("name", ["a\0b", "\ud800", "é" * 251], ids=len)
async def test_a_model_whose_spending_could_not_be_stored_is_refused(start, emulator, name):
    def model_for(ctx):
        return Model(name if ctx.tenant == "odd" else "emulated", base_url=emulator.base_url)

    runtime = await start(Agent("desk"), play=lambda _: "hi", model=model_for)
    with pytest.raises(TurnFailed, match="name is printable"):
        await runtime.conversation(tenant="odd").send("hi")
    assert (await runtime.conversation(tenant="acme").send("hi")).text == "hi"


@pytest.mark.parametrize("how", ["api_key", "token_provider", "headers"])
async def test_a_key_that_the_server_quotes_is_in_no_error_log_or_export(start, emulator, caplog, how):
    key = "tenants-own-0123456789"
    given = {"api_key": key, "token_provider": lambda: key, "headers": {"Authorization": f"Bearer {key}"}}
    model = lambda _: Model("emulated", base_url=emulator.base_url, **{how: given[how]})  # noqa: E731
    caplog.set_level("DEBUG", "callboard")
    runtime = await start(Agent("desk"), play=lambda _: faults.HttpError(401, f"Wrong: {key}"), model=model)
    chat = runtime.conversation(tenant="acme")
    with pytest.raises(TurnFailed, match="401") as failure:
        await chat.send("hi")
    shown = (
        failure.value,
        caplog.text,
        await chat.export(),
        await chat.model_calls(),
        await runtime.timings(),
    )
    assert key not in repr(shown)


async def test_a_batchs_budget_stops_the_schedule_that_an_item_has_set(start, clock):
    play = lambda one: call("again") if one.last.text == "hi" else "ok"  # noqa: E731
    runtime = await start(Agent("desk", tools=[again]), play=play, mode=PRICED)
    (outcome,) = await collect(runtime.map(["hi"], name="rows", max_cost=6))
    chat = runtime.conversation(outcome.conversation)
    with pytest.raises(LimitReached, match="max_cost"):
        for _ in range(10):
            clock[0] += 60
            await chat.wait()
    assert (await runtime.usage(by=[]))[0].known_cost == 6


async def test_user_code_and_forks_keep_the_tenant_and_no_other_can_cancel_fork_or_export(
    start, emulator, store
):
    seen = []
    desk = Agent("desk", tools=[again], input_guardrails=[lambda ctx, text: seen.append(ctx.tenant)])
    runtime = await start(desk, play=lambda one: echo(one) or call("again"))
    await runtime.conversation("c", tenant="acme").send("hi")
    foreign = runtime.conversation("c", tenant="bolt")
    for act in (foreign.cancel, foreign.fork, foreign.export, foreign.retry, foreign.timers):
        with pytest.raises(NotFound):
            await act()
    await asyncio.to_thread(replay, Team(desk, model=emulator.model()), store=store)
    await (await runtime.conversation("c").fork()).send("hi")
    assert seen == ["acme"] * 4  # The fork is also told of the timer that stays behind.


async def test_an_approved_refund_runs_once_under_a_spent_quota_which_also_binds_a_fork(start):
    ran = []
    pay = tool(lambda: ran.append(1) or "paid", name="pay", approval=True)
    runtime = await start(Agent("desk", tools=[pay]), play=lambda one: echo(one) or call("pay"), mode=PRICED)
    chat = runtime.conversation(tenant="acme")
    (approval,) = (await chat.send("hi")).approvals
    await runtime.set_quota("acme", Quota(cost=1))
    with pytest.raises(LimitReached):
        await chat.decide(approval.id, approve=True)
    with pytest.raises(LimitReached):
        await (await chat.fork()).send("hi")
    await runtime.set_quota("acme", None)
    assert ((await chat.retry()).text, ran) == ("paid", [1])


async def test_an_answer_that_a_guardrail_blocks_uses_the_quota_up(start):
    def refuse(ctx, text):
        raise Blocked("No.")

    runtime = await start(Agent("desk", output_guardrails=[refuse]), play=lambda _: "hi", mode=PRICED)
    await runtime.set_quota("acme", Quota(cost=1))
    for failure in (Blocked, LimitReached):
        with pytest.raises(failure):
            await runtime.conversation(tenant="acme").send("hi")


async def test_a_firing_that_a_guardrail_blocks_stays_unseen_and_the_next_comes(start, clock, emulator):
    verdicts = [True, False, True]

    def screen(ctx, text):
        if not verdicts.pop(0):
            raise Blocked("No.")

    chat = (await start(Agent("desk", input_guardrails=[screen]), play=lambda _: "ok")).conversation()
    await chat.send("hi")
    await chat.note("Report.", every=60)
    clock[0] += 60
    with pytest.raises(Blocked):
        await chat.wait()
    clock[0] += 60
    assert (await chat.wait()).text == "ok"
    assert everything(emulator.requests[-1]).count("Report.") == 1


async def test_a_retry_sets_no_schedule_again_and_only_a_purge_of_the_owner_ends_it(start, clock, emulator):
    @workflow(tools=[again], workers=["clerk"])
    async def flow(ctx, text: str) -> str:
        await ctx.call(again)
        return await ctx.assign("clerk", text)

    runtime = await start(flow, Agent("clerk"), play=Crew(clerk=[faults.quota()]))
    with pytest.raises(TurnFailed):
        await (chat := runtime.conversation(owner="ann")).send("hi")
    await chat.retry()
    assert len(await chat.timers()) == 1
    assert (await runtime.purge(older_than=0), await runtime.purge(owner="ann")) == (0, 1)
    clock[0] += 60
    assert (await chat.timers(), await runtime.conversations(), len(emulator.requests)) == ((), [], 2)
