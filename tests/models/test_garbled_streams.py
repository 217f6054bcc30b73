"""A stream may hold anything anywhere. The call succeeds or fails cleanly, and the next one works."""

import json
import random
from contextlib import suppress

import aiohttp
import pytest
from aiohttp import web
from helpers import slow
from model_kit import every_api, sse, user

from callboard.actors.session.changes import CHANGES, Responded
from callboard.models.view import ModelError
from callboard.team.model import Retries
from callboard.testing import Answer, call

ODD = [None, True, -1, 1.5, 10**30, "", "x", "\ud83d", [], [None], [[]], {}, {"type": None}, {"type": "text"}]
PAGE = {"type": "url_citation", "url": "https://example.com", "title": "A", "start_index": 0, "end_index": 1}
ANSWER = Answer("So.", calls=[call("lookup")], reasoning="Hm", hosted=["web_search_call"], citations=[PAGE])


def places(value):
    for key in range(len(value)) if isinstance(value, list) else value:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def garbled(events, dice):
    for _ in range(dice.randint(1, 3)):
        holder, key = dice.choice(list(places(events)))
        if dice.random() < 0.3:
            del holder[key]
        else:
            holder[key] = json.loads(json.dumps(dice.choice(ODD)))
    return events


@every_api
@pytest.mark.parametrize("seed", [2, *slow(0, 1, 3)])
@pytest.mark.slow
async def test_a_garbled_stream_leaves_a_view_that_can_be_stored_and_sent(emulate, talk, serve, api, seed):
    upstream = emulate(lambda request: ANSWER, vendor="openrouter" if api == "chat" else "openai")
    dice, recorded = random.Random(seed), []

    async def server(request):
        if not recorded:
            url, headers = upstream.base_url + request.path.removeprefix("/v1"), {"anthropic-version": "1"}
            async with aiohttp.request("POST", url, data=await request.read(), headers=headers) as response:
                recorded.extend(
                    line[6:] for line in (await response.text()).split("\n") if line[:7] == "data: {"
                )
        events = [json.loads(line) for line in recorded]
        is_follow_up = b"Again" in await request.read()
        return web.Response(
            body=sse(*(events if is_follow_up else garbled(events, dice))), content_type="text/event-stream"
        )

    url, answered = await serve(server), 0
    for _ in range(300):
        session = talk(url, api=api, retries=Retries(attempts=1))
        with suppress(ModelError):
            output = (await session.step(user("Go"))).output
            CHANGES.pack([Responded(position=1, output=output, conversation="c")])
            answered += 1
        assert (await session.step(user("Again"))).output.text == "So."
    assert 0 < answered < 300


async def test_arguments_that_come_as_an_object_keep_their_digits(serve, talk):
    arguments = '{"order": 12345678901234567.89}'
    piece = f'{{"index": 0, "id": "call_1", "function": {{"name": "lookup", "arguments": {arguments}}}}}'
    chunk = f'{{"choices": [{{"delta": {{"tool_calls": [{piece}]}}, "finish_reason": "tool_calls"}}]}}'

    async def answer(_):
        return web.Response(text=f"data: {chunk}\n\ndata: [DONE]\n\n", content_type="text/event-stream")

    completion = await talk(await serve(answer), api="chat").step(user("Pay"))
    assert completion.output.calls[0].arguments == arguments
