"""A stream gives the same events however it is cut, laid out or compressed."""

import asyncio
import gzip
import random
from itertools import pairwise
from unittest.mock import Mock

import pytest
from aiohttp import web
from model_kit import sse

from callboard.models.transport.encoding import EventSplitter
from callboard.models.transport.http import _Protocol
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


async def test_a_stream_goes_on_after_a_read_whose_last_chunk_filled_the_buffer():
    """The parser then takes that pause only in the next read, and does not say so."""
    protocol, chunk = _Protocol(asyncio.get_running_loop()), b"1\r\nx\r\n"
    protocol.connection_made(Mock())
    protocol.set_response_params(read_bufsize=64)  # Five chunks fill it.
    protocol.data_received(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + chunk * 5)
    _, body = await protocol.read()
    assert await body.readany() == b"xxxxx"
    protocol.data_received(chunk * 3 + b"0\r\n\r\n")
    async with asyncio.timeout(1):
        assert await body.readany() + await body.readany() == b"xxx"
    assert body.at_eof()
