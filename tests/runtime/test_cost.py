import asyncio

import genai_prices
import pytest
from helpers import until

from callboard import (
    Agent,
    InvalidInput,
    LimitReached,
    Limits,
    Model,
    Price,
    Retries,
    Team,
    TeamError,
    TurnFailed,
    Usage,
    Worker,
)
from callboard.team.prices import Reported, listing_of, priced
from callboard.testing import Answer, assign, call, faults

MILLION = {"input_tokens": 1_000_000, "output_tokens": 0}


def dollar(reply):
    return Answer(reply, usage=MILLION) if isinstance(reply, str) else Answer(calls=[reply], usage=MILLION)


async def test_a_known_model_is_priced_from_the_table_in_every_api(start, emulator, mode):
    used = {"input_tokens": 9_000, "cached_tokens": 4_000, "output_tokens": 700}
    model = emulator.model("gpt-5.4-mini", **mode)
    runtime = await start(Agent("clerk"), play=lambda _: Answer("Hi.", usage=used), model=model)
    counts = genai_prices.Usage(input_tokens=9_000, cache_read_tokens=4_000, output_tokens=700)
    expected = float(genai_prices.calc_price(counts, "gpt-5.4-mini").total_price)
    assert (await runtime.conversation().send("Hi")).usage.cost == expected > 0


def test_the_table_is_asked_about_the_server_that_charges(monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)

    def provider(name, **options):
        return (listing := listing_of(Model(name, **options))) and listing[0].id

    assert provider("gpt-5.4-mini") == "openai"
    assert provider("openai/gpt-oss-120b", base_url="https://api.groq.com/openai/v1") == "groq"
    assert provider("gpt-4o", base_url="https://gateway.example/v1", vendor="azure") == "azure"
    assert provider("gpt-4o", vendor="ollama") is provider("our-own") is None


def test_cache_writes_and_the_service_tier_change_the_price():
    used, claude = Usage(input_tokens=10_000), Model("claude-sonnet-4-5", api="messages")
    written = Reported({"input_tokens": 0, "cache_creation_input_tokens": 10_000, "output_tokens": 0})
    assert priced(claude, used, written).cost == pytest.approx(1.25 * priced(claude, used).cost)
    flex = Model("gpt-5.4-mini", settings={"service_tier": "flex"})
    assert priced(flex, used).cost < priced(Model("gpt-5.4-mini"), used).cost


async def test_each_attempt_is_priced_by_the_model_that_took_it(start, emulator):
    def play(request):
        if request.model == "spare":
            return Answer(
                "Done.", usage={"input_tokens": 3_000_000, "cached_tokens": 1_000_000, "output_tokens": 1}
            )
        return Answer(usage=MILLION) if len(emulator.requests) == 1 else faults.server_error(503)

    spare = emulator.model("spare", price=Price(1, 1_000_000, cached=0.5))
    main = emulator.model(
        "main", price=Price(10, 0), fallback=spare, retries=Retries(attempts=2, first_wait=0)
    )
    runtime = await start(Agent("clerk"), play=play, model=main)
    assert (await runtime.conversation().send("Hi")).usage.cost == 13.5
    rows = await runtime.usage(by=["model"])
    assert [(row.model, row.usage.model_calls, row.usage.cost) for row in rows] == [
        ("main", 0, 10),
        ("spare", 1, 3.5),
    ]


async def test_summaries_and_failed_turns_count(start, emulator):
    model = emulator.model(price=Price(1, 0), context_window=1_000)
    runtime = await start(Agent("clerk"), play=lambda _: dollar("Fine."), model=model)
    chat = runtime.conversation()
    await chat.send("word " * 200)
    assert (await chat.send("word " * 200)).usage.cost == len(emulator.requests) - 1 > 1
    emulator.play = lambda _: Answer(refusal="No.", usage=MILLION)
    with pytest.raises(TurnFailed) as failed:
        await runtime.conversation().send("Hi")
    assert failed.value.usage.cost == 1
    assert (await runtime.usage(by=()))[0].usage.cost == len(emulator.requests)


async def test_an_unknown_price_makes_the_sum_unknown_and_totals_keep_the_rest(start, emulator):
    def play(request):
        return dollar(assign("local", "Go") if request.tools and not request.results else "Done.")

    lead = Agent("lead", workers=["local"], model=emulator.model("big", price=Price(1, 0)))
    runtime = await start(lead, Agent("local"), play=play)
    reply = await runtime.conversation().send("Go")
    assert (reply.usage.cost, {a: u.cost for a, u in reply.usage_by_agent.items()}) == (
        None,
        {"lead": 2, "local": None},
    )
    (total,) = await runtime.usage(by=())
    assert (total.usage.cost, total.known_cost, total.unpriced_calls) == (None, 2, 1)


@pytest.mark.parametrize("address", ["inline", None])
async def test_a_cost_limit_holds_over_the_tree_of_assignments(start, emulator, address):
    def play(request):
        return dollar(
            assign("middle", "Go")
            if request.agent == "lead"
            else call("nothing")
            if request.agent == "leaf"
            else assign("leaf", "Go")
        )

    agents = Agent("lead", workers=["middle"]), Agent("middle", workers=["leaf"]), Agent("leaf")
    model = emulator.model(price=Price(1, 0))
    chat = (
        await start(*agents, play=play, model=model, limits=Limits(cost=4.5), address=address)
    ).conversation()
    with pytest.raises(LimitReached, match=r"cost=4\.5") as reached:
        await chat.send("Go")
    assert reached.value.usage.cost == len(emulator.requests) == 5
    assert [one.usage.cost for one in await chat.assignments()] == [4, 3]


async def test_a_workers_cost_limit_fails_only_its_assignment(start, emulator):
    def play(request):
        if request.agent == "worker":
            return dollar(call("nothing"))
        return request.last.text if request.results else assign("worker", "Go")

    lead = Agent("lead", workers=[Worker("worker", limits=Limits(cost=2))])
    runtime = await start(lead, Agent("worker", model=emulator.model(price=Price(1, 0))), play=play)
    assert "limit of cost=2" in (await runtime.conversation().send("Go")).text


def test_a_cost_limit_needs_every_price_below_it():
    known = Model("ours", price=Price(1, 2))
    with pytest.raises(TeamError, match="price of model 'spare' is unknown"):
        Team(Agent("a"), model=Model("gpt-5.4-mini", fallback=Model("spare")), limits=Limits(cost=1))
    lead = Agent("lead", workers=[Worker("a", limits=Limits(cost=1))])
    with pytest.raises(TeamError, match=r"worker 'a'.*'deep'"):
        Team(lead, Agent("a", workers=["b"]), Agent("b", model="deep"), model=known)
    for wrong in (lambda: Limits(cost=0), lambda: Price(-1, 1), lambda: Model("m", price=(1, 2))):
        with pytest.raises(TeamError):
            wrong()


def test_a_team_with_a_cost_limit_can_be_rehearsed(rehearse):
    team = Team(Agent("clerk"), model="gpt-5.4-mini", limits=Limits(cost=1))
    assert rehearse(team, clerk=["Hello."]).send("Hi").usage.cost == 0


async def test_a_cancelled_call_counts_and_leaves_the_cost_known(start, emulator):
    runtime = await start(
        Agent("clerk"), play=lambda _: faults.hang(), model=emulator.model(price=Price(1, 0))
    )
    chat = runtime.conversation()
    turn = asyncio.create_task(chat.send("Hi"))
    await until(lambda: emulator.requests)
    await chat.cancel()
    assert (await turn).usage == Usage(model_calls=1, input_tokens=1, estimated_calls=1, cost=1e-6)
    assert [(row.model, row.usage.model_calls) for row in await runtime.usage()] == [("emulated", 1)]


async def test_a_wrong_question_about_usage_is_named(start):
    runtime = await start(Agent("clerk"))
    for wrong in ({"by": ["cost; --"]}, {"since": "yesterday"}, {"until": 7}):
        with pytest.raises(InvalidInput):
            await runtime.usage(**wrong)
