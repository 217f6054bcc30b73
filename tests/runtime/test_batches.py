import asyncio
import sqlite3
from contextlib import aclosing
from itertools import count

import pytest
from helpers import collect, until
from later_kit import at_rest
from pydantic import BaseModel

from callboard import (
    Agent,
    Blocked,
    BlockingRuntime,
    Conflict,
    Context,
    InvalidInput,
    Item,
    LimitReached,
    Price,
    Team,
    TeamError,
    TurnFailed,
    Worker,
    WorkerFailed,
    tool,
    workflow,
)
from callboard.messages import bounds
from callboard.supervisor import ledger
from callboard.supervisor.scheduler import Scheduler
from callboard.testing import Answer, assign, call, faults

DOLLAR = {"input_tokens": 1_000_000, "output_tokens": 0}


def shout(request):
    return request.last.text.upper()


def texts(outcomes):
    return [one.reply and one.reply.text for one in sorted(outcomes, key=lambda one: one.index)]


async def test_outcomes_come_as_they_end_and_the_input_is_read_lazily(start):
    read, release = [], asyncio.Event()

    async def play(request):
        if request.last.text == "row 0":
            await release.wait()
        return shout(request)

    def endless():
        for number in count():
            read.append(number)
            yield f"row {number}"

    runtime = await start(Agent("clerk"), play=play)
    async with aclosing(runtime.map(endless(), name="n", concurrency=2)) as outcomes:
        first = [await anext(outcomes) for _ in range(3)]
    assert [(one.index, one.reply.text) for one in first] == [(1, "ROW 1"), (2, "ROW 2"), (3, "ROW 3")]
    assert len(read) <= 5


async def test_an_input_that_waits_holds_back_no_outcome(start):
    answered = asyncio.Event()

    async def feed():
        yield "one"
        await answered.wait()
        yield "two"

    runtime, seen = await start(Agent("clerk"), play=shout), []
    async for outcome in runtime.map(feed(), name="n"):
        seen.append(outcome)
        answered.set()
    assert texts(seen) == ["ONE", "TWO"]


async def test_a_second_run_costs_only_what_is_new_and_a_new_name_everything(start, emulator):
    runtime = await start(Agent("clerk"), play=shout)
    first = await collect(runtime.map(["a", "b", "a"], name="n"))
    assert len({one.conversation for one in first}) == len(emulator.requests) == 3

    runtime = await start(Agent("clerk"))
    second = await collect(runtime.map(["new", "a", "b", "a", "a"], name="n"))
    assert texts(second) == ["NEW", "A", "B", "A", "A"] and len(emulator.requests) == 5
    assert {one.usage.model_calls for one in second} == {1}
    await collect(runtime.map(["a"], name="other"))
    assert len(emulator.requests) == 6


async def test_an_item_brings_its_data_and_attachments_and_gets_a_typed_answer(start, emulator, tmp_path):
    class Label(BaseModel):
        text: str

    (picture := tmp_path / "receipt.png").write_bytes(b"\x89PNG" * 30_000)
    agent = Agent("clerk", instructions=lambda ctx: ctx.data["shop"], output=Label)
    runtime = await start(agent, play=lambda request: Label(text=request.instructions))
    items = [Item("Read it", data={"shop": shop}, attachments=[picture]) for shop in ("north", "south")]
    for _ in range(2):
        outcomes = await collect(runtime.map(items, name="n"))
        assert {one.index: one.reply.output.text for one in outcomes} == {0: "north", 1: "south"}
    assert [len(request.last.attachments) for request in emulator.requests] == [1, 1]


async def test_a_failed_item_stops_no_other_and_goes_on_without_repeating_its_tool(start, emulator):
    paid, is_down = [], True

    def pay(who: str):
        paid.append(who)

    def play(request):
        who = request.texts("user")[0]
        if not request.results:
            return call("pay", who=who)
        return faults.HttpError(400, "No.", param="seed") if is_down and who == "b" else "Paid."

    runtime = await start(Agent("clerk", tools=[pay]), play=play)
    outcomes = await collect(runtime.map(["a", "b", "c"], name="n"))
    assert texts(outcomes) == ["Paid.", None, "Paid."]
    assert [one.error.code for one in outcomes if one.error] == ["rejected"]

    is_down = False
    for _ in range(2):
        outcomes = await collect(runtime.map(["a", "b", "c"], name="n"))
        assert texts(outcomes) == ["Paid."] * 3 and sorted(paid) == ["a", "b", "c"]
        assert sum(one.usage.model_calls for one in outcomes) == len(emulator.requests) == 7


async def test_a_bad_item_is_an_outcome_and_a_key_names_one_content(start, emulator):
    runtime = await start(Agent("clerk"), play=shout)
    items = [
        Item("a", key=7),
        Item("b", key="7"),
        "",
        None,
        Item("c", key=1.5),
        Item("d", attachments=["no"]),
    ]
    outcomes = await collect(runtime.map(items, name="n"))
    assert texts(outcomes) == ["A", *[None] * 5]
    assert {type(one.error) for one in outcomes if not one.reply} == {InvalidInput}
    (changed,) = await collect(runtime.map([Item("edited", key=7)], name="n"))
    assert isinstance(changed.error, Conflict) and changed.key == 7 and len(emulator.requests) == 1


async def test_an_item_that_waits_for_approval_is_given_as_it_stands(start):
    @tool(approval=True)
    def pay():
        return "paid"

    runtime = await start(Agent("clerk", tools=[pay]), play=lambda r: "Done." if r.results else call("pay"))
    (waiting,) = await collect(runtime.map(["Pay"], name="n"))
    chat = runtime.conversation(waiting.conversation)
    await chat.decide(waiting.reply.approvals[0].id, approve=True)
    await chat.send("Something else")
    (done,) = await collect(runtime.map(["Pay"], name="n"))
    assert (done.reply.id, done.reply.text) == (waiting.reply.id, "Done.")


@pytest.mark.parametrize(
    ("fault", "code"), [(faults.quota(), "quota"), (faults.HttpError(401, "Incorrect API key."), "auth")]
)
@pytest.mark.slow
async def test_what_would_fail_every_item_stops_the_batch(start, emulator, fault, code):
    runtime = await start(Agent("clerk"), play=lambda r: shout(r) if len(emulator.requests) < 4 else fault)
    items, seen = [f"row {n}" for n in range(30)], []
    with pytest.raises(TurnFailed) as stopped:
        async for outcome in runtime.map(items, name="n", concurrency=2):
            seen.append(outcome)
    assert stopped.value.code == code and len(emulator.requests) <= 5 and all(texts(seen))
    emulator.play = shout
    assert texts(await collect(runtime.map(items, name="n"))) == [item.upper() for item in items]


@pytest.mark.parametrize("address", ["inline", None])
async def test_max_cost_holds_over_all_items_and_all_runs(start, emulator, address):
    model = emulator.model(price=Price(1, 1))
    runtime = await start(
        Agent("clerk"), play=lambda _: Answer("Done.", usage=DOLLAR), model=model, address=address
    )
    items = [f"row {n}" for n in range(20)]
    for max_cost in (7, 7, 12):
        with pytest.raises(LimitReached, match=f"max_cost={max_cost}"):
            await collect(runtime.map(items, name="n", max_cost=max_cost))
        assert len(emulator.requests) == max_cost
    for _ in range(2):
        assert len(await collect(runtime.map(items, name="n", max_cost=20))) == len(emulator.requests) == 20
    assert [row.usage.cost for row in await runtime.usage(by=(), batch="n")] == [20]


async def test_max_cost_stops_a_running_item_between_its_calls(start, emulator):
    ran = []

    def work():
        ran.append(1)

    def play(request):
        return Answer(calls=[call("work")], usage=DOLLAR) if len(ran) < 5 else "Done."

    runtime = await start(Agent("clerk", tools=[work]), play=play, model=emulator.model(price=Price(1, 1)))
    with pytest.raises(LimitReached, match="max_cost=3"):
        await collect(runtime.map(["Go"], name="n", max_cost=3))
    assert len(ran) == len(emulator.requests) == 3
    assert texts(await collect(runtime.map(["Go"], name="n", max_cost=9))) == ["Done."] and len(ran) == 5


async def test_a_full_shard_delays_items_and_fails_none(start, monkeypatch):
    monkeypatch.setattr(bounds, "RUNNING_TURNS", 2)
    runtime = await start(Agent("clerk"), play=shout)
    assert texts(await collect(runtime.map(["a", "b", "c"], name="n"))) == ["A", "B", "C"]


async def test_an_item_that_was_left_running_is_found_again(start, emulator):
    runtime = await start(Agent("clerk"), play=lambda _: faults.hang())
    running = asyncio.create_task(collect(runtime.map(["a"], name="n")))
    await until(lambda: emulator.requests)
    running.cancel()
    runtime = await start(Agent("clerk"), play=shout)
    assert texts(await collect(runtime.map(["a"], name="n"))) == ["A"]
    assert [summary.turns for summary in await runtime.conversations()] == [1]


@pytest.mark.parametrize(
    ("items", "options", "error", "words"),
    [
        ("one message", {}, InvalidInput, "not a str"),
        ([], {"name": ""}, InvalidInput, "batch id"),
        ([], {"concurrency": 0}, InvalidInput, "at least 1"),
        ([], {"concurrency": 10**6}, InvalidInput, "at most 5,000"),
        ([], {"max_cost": -1}, InvalidInput, "dollars above 0"),
        ([], {"max_cost": 1}, TeamError, "price of model 'emulated'"),
    ],
)
async def test_wrong_arguments_are_named(start, items, options, error, words):
    runtime = await start(Agent("clerk"))
    with pytest.raises(error, match=words):
        await collect(runtime.map(items, **{"name": "n", **options}))


def test_the_blocking_runtime_reads_items_on_the_callers_thread(emulator, store):
    emulator.play = shout
    db = sqlite3.connect(":memory:")  # It refuses any other thread.
    rows = (text for (text,) in db.execute("VALUES ('a'), ('b'), ('c'), ('d'), ('e')"))
    with BlockingRuntime(
        Team(Agent("clerk"), model=emulator.model()), address="inline", store=store
    ) as runtime:
        assert texts(runtime.map(rows, name="n", concurrency=2)) == list("ABCDE")
        abandoned = runtime.map(["a", "b"], name="n")
        next(abandoned)
    abandoned.close()
    db.close()


async def test_a_workflows_worker_stops_the_batch_too_and_finished_assignments_stand(start, emulator):
    @workflow(workers=["worker"])
    async def flow(ctx, text):
        return await ctx.assign("worker", "second " + await ctx.assign("worker", text))

    def play(request):
        return faults.quota() if "second" in request.last.text else "Done."

    runtime = await start(flow, Agent("worker"), play=play)
    with pytest.raises(TurnFailed, match="quota"):
        await collect(runtime.map(["a", "b"], name="n", concurrency=1))
    emulator.play = lambda _: "Done."
    assert texts(await collect(runtime.map(["a", "b"], name="n"))) == ["Done."] * 2
    assert len(emulator.requests) == 5


async def test_an_items_background_work_counts_towards_its_batch(start, emulator, planner):
    planner.plans = {"Go": assign("worker", "task")}
    agents = Agent("desk", workers=[Worker("worker", background=True)]), Agent("worker")
    runtime = await start(*agents, model=emulator.model(price=Price(1, 1)))
    (outcome,) = await collect(runtime.map(["Go"], name="n"))
    await at_rest(chat := runtime.conversation(outcome.conversation))
    of_the_item = (await chat.summary()).usage
    await chat.send("A person talks on")
    assert [row.usage for row in await runtime.usage(by=(), batch="n")] == [of_the_item]
    assert of_the_item.model_calls == 4


async def test_an_old_failure_that_cannot_be_retried_stops_no_later_run(start, emulator):
    runtime = await start(Agent("clerk"), play=lambda _: faults.quota())
    with pytest.raises(TurnFailed, match="quota"):
        await collect(runtime.map(["a", "b"], name="n", concurrency=1))
    emulator.play = shout
    (failed,) = await runtime.conversations()
    await runtime.conversation(failed.id).send("A person talks on")
    first, second = await collect(runtime.map(["a", "b"], name="n", concurrency=1))
    assert "cannot be retried" in str(first.error) and "out of quota" in str(first.error)
    assert second.reply.text == "B"


@pytest.mark.parametrize("quota_is_back", [False, True])
async def test_a_failed_item_goes_on_after_its_background_work_has_come_back(start, emulator, quota_is_back):
    has_quota, released = False, False

    async def play(request):
        if request.agent == "worker":
            await until(lambda: released)
            return "Found."
        if len(request.seen) == 1:
            return assign("worker", "task")
        return "Done." if has_quota else faults.quota()

    agents = Agent("desk", workers=[Worker("worker", background=True)]), Agent("worker")
    runtime = await start(*agents, play=play)
    stopping = asyncio.create_task(collect(runtime.map(["Go"], name="n")))
    await until(lambda: runtime.conversations(failed=True))
    assert not stopping.done()
    has_quota, released = quota_is_back, True
    with pytest.raises(TurnFailed, match="quota"):
        await stopping
    has_quota = True
    for _ in range(2):
        (outcome,) = await collect(runtime.map(["Go"], name="n"))
        assert outcome.reply.text == "Done."
        assert outcome.usage.model_calls == len(emulator.requests) == (4 if quota_is_back else 5)


async def test_a_blocked_or_refused_item_keeps_its_cause_in_later_runs(start):
    def polite(ctx, text):
        if text == "rude":
            raise Blocked("Too rude.")

    runtime = await start(Agent("clerk", input_guardrails=[polite]), play=lambda _: faults.content_filter())
    for _ in range(3):
        blocked, refused = await collect(runtime.map(["rude", "odd"], name="n", concurrency=1))
        assert "Too rude." in str(blocked.error) and "management policy" in str(refused.error)


async def test_a_workers_exhausted_quota_stops_the_batch_and_no_item_is_done_without_it(start, emulator):
    has_quota = False

    def play(request):
        if request.agent == "worker":
            return "Found." if has_quota else faults.quota()
        if request.results and "quota" in request.last.text:
            return "Sorry."
        return "Done." if "Found." in request.last.text else assign("worker", "task")

    runtime = await start(Agent("lead", workers=["worker"]), Agent("worker"), play=play)
    with pytest.raises(TurnFailed, match="quota"):
        await collect(runtime.map(["a", "b"], name="n", concurrency=1))
    assert (await runtime.conversation().send("A live turn")).text == "Sorry."
    has_quota = True
    assert texts(await collect(runtime.map(["a", "b"], name="n"))) == ["Done."] * 2


async def test_a_workflow_may_still_do_without_a_worker_that_has_no_quota(start):
    @workflow(workers=["worker"])
    async def flow(ctx, text):
        try:
            return await ctx.assign("worker", text)
        except WorkerFailed as failure:
            return failure.code

    runtime = await start(flow, Agent("worker"), play=lambda _: faults.quota())
    assert texts(await collect(runtime.map(["a"], name="n"))) == ["quota"]


@pytest.mark.slow
async def test_an_items_timer_calls_no_model_once_the_budget_is_spent(start, emulator):
    def remind(ctx: Context):
        ctx.schedule("Look again.", delay=3)

    def play(request):
        if request.last.text == "a":
            return Answer(calls=[call("remind")], usage=DOLLAR)
        return Answer("Done.", usage=DOLLAR)

    runtime = await start(Agent("clerk", tools=[remind]), play=play, model=emulator.model(price=Price(1, 1)))
    first, _ = await collect(runtime.map(["a", "b"], name="n", max_cost=3))
    await at_rest(chat := runtime.conversation(first.conversation))
    assert len(emulator.requests) == 3
    with pytest.raises(LimitReached, match="max_cost=3"):
        await chat.wait()


async def test_an_item_that_waited_its_turn_does_not_start_once_its_batch_is_left(start, monkeypatch):
    queues, gate, run_forever = [], asyncio.Event(), Scheduler.run_forever

    async def run_later(scheduler):
        queues.append(scheduler.queue)
        await gate.wait()
        await run_forever(scheduler)

    monkeypatch.setattr(Scheduler, "run_forever", run_later)
    runtime = await start(Agent("a"), play=lambda _: "Noted.")
    left = asyncio.create_task(collect(runtime.map(["Left"], name="left")))
    await until(lambda: queues and queues[0].count("batch"))
    left.cancel()
    await asyncio.wait([left])
    assert await runtime.purge(older_than=0) == 0
    gate.set()
    await collect(runtime.map(["Kept"], name="kept"))
    assert [one.title for one in await runtime.conversations()] == ["Kept"]


@pytest.mark.slow
async def test_a_shard_forgets_the_totals_of_old_batches(start, emulator, monkeypatch):
    ledgers, refresh = set(), ledger.Ledger.refresh

    async def noting(self, running):
        await refresh(self, running)
        ledgers.add(self)

    monkeypatch.setattr(ledger.Ledger, "refresh", noting)
    monkeypatch.setattr(ledger, "IDLE_BATCHES", 2)
    model = emulator.model(price=Price(1, 1))
    runtime = await start(Agent("clerk"), play=lambda _: Answer("Done.", usage=DOLLAR), model=model)
    for name in "abcd":
        await collect(runtime.map(["x"], name=name, max_cost=3))
    await until(lambda: [list(one._batches.values()) for one in ledgers] == [[1, 1]])
