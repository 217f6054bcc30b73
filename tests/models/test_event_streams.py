"""A stream gives the same events however it is cut, laid out or compressed."""

import gzip
import random
from itertools import pairwise

import pytest
from aiohttp import web
from model_kit import sse

from callboard.models.transport.encoding import EventSplitter
from callboard.team.model import Retries

STREAM = (
    "data: first\n\n"
    ": a comment\n\n\n"
    "event: named\nid: 7\ndata:no space, and é\n\n"
    "data: {\n: between\nretry: 1\ndata:   1}\n\n"
    "event: no data: here\n\n"
    "data:\n\n"
    "data: last"
)
EVENTS = ["first", "no space, and é", "{\n1}", "", "last"]


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_events_do_not_depend_on_where_the_chunks_end(ending):
    stream, dice = STREAM.replace("\n", ending).encode(), random.Random(0)
    places = range(1, len(stream))
    for cuts in [(), places, *(sorted(dice.sample(places, 6)) for _ in range(200))]:
        splitter = EventSplitter()
        chunks = [stream[start:end] for start, end in pairwise([0, *cuts, len(stream)])]
        events = [event for chunk in chunks for event in splitter.feed(chunk)] + splitter.finish()
        assert [event.replace("\r", "") for event in events] == EVENTS


@pytest.mark.parametrize("is_compressed", [False, True])
async def test_a_stream_that_outruns_its_reader_arrives_whole(serve, talk, is_compressed):
    """aiohttp stops reading when its buffer is full, and has to be told to go on."""
    word = "word " * 200
    body = sse(
        *[{"choices": [{"delta": {"content": word}}]}] * 3_000,
        {"choices": [{"delta": {}, "finish_reason": "stop"}]},
    )

    async def server(request):
        response = web.StreamResponse(headers={"Content-Encoding": "gzip"} if is_compressed else {})
        response.content_type = "text/event-stream"
        await response.prepare(request)
        await response.write(gzip.compress(body) if is_compressed else body)
        return response

    session = talk(await serve(server), api="chat", timeout=5, retries=Retries(attempts=1))
    assert (await session.say("Go")).output.text == word * 3_000
    assert "".join(session.screen.deltas) == word * 3_000
