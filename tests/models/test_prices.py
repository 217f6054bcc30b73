"""The cost of one call, by what its server reports."""

import pytest
from aiohttp import web
from model_kit import Session, every_api, in_order, sse

from callboard import Model, Price, Usage
from callboard.team.prices import Reported, listing_of, priced
from callboard.testing import Answer, faults

WRITTEN = {"input_tokens": 100_000, "cache_write_tokens": 100_000, "output_tokens": 0}
HOUR = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}


@pytest.mark.parametrize(
    ("name", "options", "cost"),
    [
        ("gpt-6-sol", {"api": "chat", "settings": {"reasoning_effort": "none"}}, 0.25),
        ("gpt-6-sol", {"api": "responses"}, 0.25),
        ("claude-sonnet-5-5", {"api": "messages"}, 0.25),
        ("claude-sonnet-5-5", {"api": "messages", "settings": HOUR}, 0.40),
        ("claude-opus-5-5", {"api": "messages", "settings": {"speed": "fast"}}, 1.00),
        ("own", {"api": "chat", "price": Price(2, 0)}, 0.25),
        ("own", {"api": "messages", "price": Price(2, 0), "settings": HOUR}, 0.40),
        ("own", {"price": Price(2, 0, cache_write=3)}, 0.30),
    ],
)
async def test_cache_writes_have_their_own_rate(emulate, talk, name, options, cost):
    completion = await talk(emulate(lambda _: Answer("Hi.", usage=WRITTEN)), name, **options).say()
    assert (completion.usage.cost, completion.cache_writes) == (pytest.approx(cost), 100_000)


@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize(
    ("asked", "served", "cost"), [(None, "priority", 0.15), ("priority", "default", 0.075)]
)
async def test_the_tier_that_served_the_request_counts(serve, talk, api, asked, served, cost):
    message = {"type": "message", "content": [{"type": "output_text", "text": "Hi."}]}
    response = {"output": [message], "usage": {"input_tokens": 100_000, "output_tokens": 0}}
    chunk = {"choices": [{"delta": {"content": "Hi."}, "finish_reason": "stop"}], "service_tier": served}
    events = {
        "chat": [chunk, {"choices": [], "usage": {"prompt_tokens": 100_000, "completion_tokens": 0}}],
        "responses": [{"type": "response.completed", "response": {**response, "service_tier": served}}],
    }

    async def answer(_):
        return web.Response(body=sse(*events[api]) + b"data: [DONE]\n\n", content_type="text/event-stream")

    settings = {"service_tier": asked} if asked else {}
    session = talk(await serve(answer), "gpt-5.4-mini", api=api, settings=settings)
    assert (await session.say()).usage.cost == pytest.approx(cost)


async def test_each_request_of_a_paused_response_is_priced_alone(emulate, talk):
    used = {"input_tokens": 60_000, "cached_tokens": 0, "output_tokens": 0}
    paused = Answer(hosted=["web_search_call"], paused=True, usage=used)
    server = emulate(in_order(paused, faults.server_error(), paused, Answer("Found.", usage=used)))
    completion = await talk(server, "claude-haiku-5-5", api="messages").say()
    assert (completion.usage.input_tokens, completion.usage.cost) == (180_000, pytest.approx(0.018))
    assert (completion.usage.model_calls, completion.size, completion.counted) == (1, 60_000, 60_000)


@every_api
async def test_a_retried_attempt_does_not_add_to_the_size_of_the_view(emulate, talk, api):
    used = {"input_tokens": 500, "output_tokens": 7}
    completion = await talk(emulate(in_order(Answer(usage=used), Answer("Hi.", usage=used))), api=api).say()
    assert (completion.usage.total_tokens, completion.size) == (1_014, 507)


async def test_searches_have_their_fee(emulate, talk):
    used = {"input_tokens": 1_000, "output_tokens": 0}
    server = emulate(lambda _: Answer("Found.", hosted=["web_search_call"] * 2, usage=used))
    assert (await talk(server, "gpt-5.4-mini").say()).usage.cost == pytest.approx(0.02075)
    counts = Reported({**used, "server_tool_use": {"web_search_requests": 2}})
    claude = Model("claude-sonnet-5-5", api="messages")
    assert priced(claude, Usage(input_tokens=1_000), counts).cost == pytest.approx(0.022)


def test_details_that_contradict_the_totals_are_left_out():
    counts = {"input_tokens": 1, "output_tokens": 0, "input_tokens_details": {"cache_write_tokens": 10**9}}
    assert priced(Model("gpt-6-sol"), Usage(input_tokens=100_000), Reported(counts)).cost == pytest.approx(
        0.2
    )


@pytest.mark.parametrize(
    ("name", "url", "provider"),
    [
        ("models/gemini-2.5-pro", "https://generativelanguage.googleapis.com/v1beta/openai", "google"),
        ("openai/gpt-4o:nitro", "https://openrouter.ai/api/v1", "openrouter"),
        ("openai/gpt-5.4-mini", "https://gateway.example/v1", "openai"),
        ("anthropic/claude-sonnet-5-5", "http://localhost:4000/v1", "anthropic"),
        ("deepseek-r1:8b", "http://localhost:8080/v1", None),
        ("deepseek-r1", "http://localhost:11434/v1", None),
    ],
)
def test_a_name_is_found_as_its_server_spells_it(name, url, provider):
    listing = listing_of(Model(name, base_url=url))
    assert (listing and listing[0].id) == provider


@pytest.mark.parametrize("total", [{}, {"total_tokens": 7}])
async def test_an_output_that_the_server_does_not_count_is_estimated(client, serve, total):
    async def answer(request):
        choice = {"delta": {"content": "word " * 80}, "finish_reason": "stop"}
        events = sse({"choices": [choice], "usage": {"prompt_tokens": 7, **total}})
        return web.Response(body=events, content_type="text/event-stream")

    model = Model("any", api="chat", base_url=await serve(answer), price=Price(0, 1_000_000))
    usage = (await Session(client, model).step()).usage
    assert (usage.input_tokens, usage.output_tokens, usage.estimated_calls, usage.cost) == (7, 100, 1, 100)
