"""What an item has begun stays its batch's, whoever goes on with it, and is never passed off as done."""

import pytest
from helpers import collect
from later_kit import at_rest
from workflow_kit import effect

from callboard import Agent, Handoff, LimitReached, Price, TurnFailed, Worker
from callboard.testing import Answer, assign, call, faults, script, transfer

DOLLAR = {"input_tokens": 1_000_000, "output_tokens": 0}


@pytest.fixture
def priced(emulator):
    return emulator.model(price=Price(1, 1))


async def spent(runtime):
    return {one.batch: one.known_cost for one in await runtime.usage(by=["batch"]) if one.known_cost}


async def test_a_retry_counts_for_the_batch_and_stops_at_its_max_cost(start, emulator, priced):
    runtime = await start(Agent("a"), model=priced, play=lambda request: faults.HttpError(400, "outage"))
    outcomes = await collect(runtime.map(["a", "b", "c"], name="march", max_cost=2))
    emulator.play = lambda request: Answer("Done.", usage=DOLLAR)
    assert ["Run the batch again" in one.refusal for one in await runtime.retry_failed()] == [True] * 3
    *paid, last = (runtime.conversation(one.conversation) for one in outcomes)
    for chat in paid:
        await chat.retry()
    with pytest.raises(LimitReached, match="max_cost=2"):
        await last.retry()
    assert await spent(runtime) == {"march": 2}


async def test_without_a_max_cost_all_can_be_retried_at_once(start, emulator, priced):
    runtime = await start(Agent("a"), model=priced, play=lambda request: faults.HttpError(400, "outage"))
    await collect(runtime.map(["a", "b"], name="march"))
    emulator.play = lambda request: Answer("Done.", usage=DOLLAR)
    for one in await runtime.retry_failed():
        await runtime.conversation(one.conversation.id).wait(one.turn)
    assert await spent(runtime) == {"march": 2}


def auditing(auditor):
    """The lead costs next to nothing."""

    def play(request):
        if request.agent == "auditor":
            return auditor(request)
        return Answer("Noted.", calls=[] if request.texts("call") else [assign("auditor", "go")])

    tools = [effect([]), effect([], "gated", approval=True)]
    members = Agent("lead", workers=[Worker("auditor", background=True)]), Agent("auditor", tools=tools)
    return members, play


def without_end(request):
    return Answer("", calls=[call("act" if request.results else "gated", what="x")], usage=DOLLAR)


@pytest.mark.parametrize("address", ["inline", pytest.param(None, marks=pytest.mark.slow)])
async def test_a_message_in_between_takes_no_background_work_out_of_the_budget(start, priced, address):
    members, play = auditing(without_end)
    runtime = await start(*members, model=priced, play=play, address=address)
    (outcome,) = await collect(runtime.map(["a"], name="march", max_cost=3))
    await (chat := runtime.conversation(outcome.conversation)).send("How is it going?")
    await chat.decide(outcome.reply.approvals[0].id, approve=True, wait=False)
    await at_rest(chat)
    assert await spent(runtime) == pytest.approx({"march": 3, "": 0}, abs=0.01)
    assert (await chat.send("Thank you.")).text == "Noted."


async def test_a_background_worker_with_a_bad_key_stops_the_batch_and_fails_its_item(start, emulator):
    members, play = auditing(lambda request: faults.HttpError(401, "bad key"))
    runtime = await start(*members, play=play)
    with pytest.raises(TurnFailed, match="'auditor' was stopped") as stop:
        await collect(runtime.map(["a", "b"], name="march", concurrency=1))
    emulator.play = auditing(lambda request: "Fine.")[1]
    first, second = await collect(runtime.map(["a", "b"], name="march", concurrency=1))
    assert stop.value.code == "auth" and "new key" in str(first.error) and second.reply.status == "done"


async def test_an_item_whose_background_worker_ran_out_of_budget_is_not_done(start, priced):
    members, play = auditing(lambda request: Answer("", calls=[call("act", what="x")], usage=DOLLAR))
    runtime = await start(*members, model=priced, play=play)
    with pytest.raises(LimitReached):
        await collect(runtime.map(["a"], name="march", max_cost=2))
    (outcome,) = await collect(runtime.map(["a"], name="march", max_cost=9))
    assert "'auditor' was stopped" in str(outcome.error)


@pytest.mark.parametrize("is_closed", [False, True])
async def test_an_item_whose_work_staff_have_ended_is_cancelled(start, is_closed):
    members, play = auditing(without_end)
    runtime = await start(*members, play=play)
    (outcome,) = await collect(runtime.map(["a"], name="march"))
    (work,) = await (chat := runtime.conversation(outcome.conversation)).assignments()
    await (chat.close() if is_closed else chat.cancel(work.id))
    (outcome,) = await collect(runtime.map(["a"], name="march"))
    assert (outcome.reply.status, outcome.reply.approvals) == ("cancelled", ())


async def test_a_sibling_that_succeeds_does_not_make_up_for_a_worker_that_was_stopped(start):
    def play(request):
        if request.agent == "auditor":
            return faults.HttpError(401, "bad key") if "May" in request.last.text else "Fine."
        return "Noted." if request.texts("call") else [assign("auditor", month) for month in ("May", "June")]

    runtime = await start(*auditing(None)[0], play=play)
    with pytest.raises(TurnFailed, match="'auditor' was stopped"):
        await collect(runtime.map(["a"], name="march"))


async def test_an_outcome_that_a_filter_drops_cancels_nothing(start):
    edge = Handoff("b", filter=lambda entries: [one for one in entries if one.role != "note"])
    a = Agent("a", tools=[effect([], background=True)], handoffs=[edge])
    runtime = await start(a, Agent("b"), play=script(a=[call("act", what="x"), transfer("b")], b=["Done."]))
    (outcome,) = await collect(runtime.map(["a"], name="march"))
    assert (outcome.reply.status, outcome.reply.text) == ("done", "Done.")
