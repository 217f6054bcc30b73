"""A limit bounds all that a message causes, and usage that is not known is never free."""

import asyncio

import pytest
from helpers import until
from later_kit import at_rest, events_of

from callboard import Agent, Context, LimitReached, Limits, Price, Retries, Worker
from callboard.testing import Answer, assign, call, faults

DIME = {"input_tokens": 100_000, "output_tokens": 0}
PRICE = Price(input=1, output=1_000)


def read() -> str:
    return "A page."


def lead_of(*, limits=None):
    return Agent("lead", workers=[Worker("reader", background=True, limits=limits)]), Agent(
        "reader", tools=[read]
    )


def six_readers(request):
    if request.agent == "reader":
        return Answer(calls=[call("read")], usage=DIME)
    calls = [assign("reader", str(number)) for number in range(6)] if request.last.text == "Go" else []
    return Answer("Noted.", calls=calls, usage=DIME)


@pytest.mark.parametrize("limits", [Limits(cost=1), Limits(tokens=1_000_000)], ids=["cost", "tokens"])
@pytest.mark.parametrize("own", [None, Limits(model_calls=40)], ids=["plain", "other limits"])
async def test_background_workers_share_the_messages_limit(start, emulator, limits, own):
    model = emulator.model(price=PRICE)
    chat = (await start(*lead_of(limits=own), play=six_readers, model=model, limits=limits)).conversation()
    await chat.post("Go")
    await at_rest(chat)
    assert 1 <= (await chat.summary()).usage.cost <= 1 + 0.1 * 6 + 1e-9  # Each has one call under way.
    assert all("shares with the work" in one.result for one in await chat.assignments())
    assert (await chat.send("Another message")).text == "Noted."


async def test_an_edge_with_its_own_limit_is_bound_by_that_alone(start, emulator):
    members, model = lead_of(limits=Limits(cost=0.5)), emulator.model(price=PRICE)
    chat = (await start(*members, play=six_readers, model=model, limits=Limits(cost=1))).conversation()
    await chat.send("Go")
    await at_rest(chat)
    assert [one.usage.cost for one in await chat.assignments()] == [0.5] * 6
    assert not await events_of(chat, "failed")


async def test_timers_that_renew_themselves_share_it_too(start, emulator):
    def again(ctx: Context) -> str:
        return ctx.schedule("Again")

    def play(request):
        return Answer("Later.", calls=[] if request.results else [call("again")], usage=DIME)

    model = emulator.model(price=PRICE)
    chat = (
        await start(Agent("a", tools=[again]), play=play, model=model, limits=Limits(cost=1))
    ).conversation()
    await chat.send("Go")
    await at_rest(chat)
    summary = await chat.summary()
    assert (summary.usage.cost, summary.error.code) == (1, "limit")


async def test_a_stream_that_runs_on_past_the_limit_is_cut(start, emulator, mode):
    endless = Answer("word " * 20_000, chunk_delay=0.001)
    model = emulator.model(price=PRICE, **mode)
    chat = (
        await start(Agent("a"), play=lambda _: endless, model=model, limits=Limits(cost=1))
    ).conversation()
    with pytest.raises(LimitReached) as failure:
        await chat.send("Go")
    assert 1 <= failure.value.usage.cost < 1.5 and failure.value.usage.estimated_calls == 1


async def test_a_stopped_stream_counts_what_was_reported_and_estimates_the_rest(start, emulator):
    slow = Answer("word " * 5_000, chunk_delay=0.002, usage={"input_tokens": 40_000})
    runtime = await start(Agent("a"), play=lambda _: slow, model=emulator.model(api="messages", price=PRICE))
    chat, heard = runtime.conversation(), ""
    async for event in chat.stream("Go"):
        if len(heard) < 1_000 <= len(heard := heard + (event.delta or "")):
            await chat.cancel()
    usage = event.reply.usage
    assert (usage.input_tokens, usage.estimated_calls) == (40_000, 1) and usage.output_tokens >= 125
    assert [row.usage for row in await runtime.usage()] == [usage]


async def test_an_attempt_that_timed_out_counts_and_one_that_was_turned_away_does_not(start, emulator):
    model = emulator.model(price=PRICE, timeout=0.3, retries=Retries(first_wait=0.01))
    chat = (await start(Agent("a"), model=model)).conversation()
    for first, is_counted in ((faults.rate_limit(), False), (faults.hang(), True)):
        answers = iter([first, Answer("Hi.", usage={"input_tokens": 1_000})])
        emulator.play = lambda request, answers=answers: next(answers)
        usage = (await chat.send("word " * 400)).usage
        assert (usage.input_tokens >= 1_500, usage.estimated_calls) == (is_counted, is_counted)


@pytest.mark.parametrize("count", [0, -1])
async def test_a_call_without_counts_is_estimated(start, emulator, mode, count):
    uncounted = Answer("word " * 80, usage={"input_tokens": count, "output_tokens": count})
    runtime = await start(Agent("a"), play=lambda _: uncounted, model=emulator.model(price=PRICE, **mode))
    usage = (await runtime.conversation().send("word " * 800)).usage
    assert (usage.input_tokens, usage.output_tokens, usage.estimated_calls, usage.cost) == (
        1_000,
        100,
        1,
        0.101,
    )


async def test_a_call_that_a_cancelled_worker_had_under_way_counts_for_its_assignment(start, emulator):
    def play(request):
        return faults.hang() if request.agent == "w" else assign("w", "word " * 800)

    members = Agent("a", workers=["w"]), Agent("w")
    chat = (await start(*members, play=play, model=emulator.model(price=PRICE))).conversation()
    turn = asyncio.create_task(chat.send("Go"))
    await until(lambda: len(emulator.requests) == 2)
    await chat.cancel()
    assert (await turn).usage_by_agent["w"] == (await chat.assignments())[0].usage
    assert (await turn).usage_by_agent["w"].input_tokens > 1_000
