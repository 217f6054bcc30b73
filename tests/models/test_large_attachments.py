"""A large attachment goes into a request in slices."""

import asyncio
import hashlib
import json
import tracemalloc

import pytest
from aiohttp import web
from model_kit import every_api, sse, user

from callboard.messages.transcript import Attachment
from callboard.models.transport.encoding import JsonBody, by_reference
from callboard.models.view import ModelError


@every_api
async def test_it_arrives_whole_with_its_length_declared(emulate, talk, api):
    server = emulate()
    attachments = (
        Attachment(kind="image", url="data:image/png;base64," + "ABCD" * 50_001),
        Attachment(kind="file", url="data:application/pdf;base64," + "EFGH" * 70_000),
    )
    await talk(server, api=api).step(user("See these.", attachments=attachments))
    (request,) = server.requests
    assert request.last.attachments == tuple(one.url for one in attachments)
    assert (
        int(request.headers["Content-Length"]) == request.size and "Transfer-Encoding" not in request.headers
    )


async def test_any_text_survives_being_sliced():
    text = 'é"\\\n😀' * 30_001
    body = JsonBody.of({"first": by_reference(text), "between": "é", "second": [by_reference(text, 3)]})
    whole = b"".join([chunk async for chunk in body.chunks()])
    assert json.loads(whole) == {"first": text, "between": "é", "second": [text[3:]]}
    assert await body.length() == len(whole)


@every_api
@pytest.mark.slow
async def test_ten_requests_together_never_hold_one_copy(talk, serve, api):
    received = []

    async def sink(request):
        digest = hashlib.sha256()
        async for chunk in request.content.iter_any():
            digest.update(chunk)
        received.append((request.content_length, digest.digest()))
        return web.Response(body=sse({"error": {"code": "invalid"}}), content_type="text/event-stream")

    url, image = await serve(sink), Attachment(kind="image", url="data:image/png;base64," + "A" * 20_000_000)

    def send(*attachments):
        return talk(url, api=api).step(user("Look.", attachments=attachments))

    await asyncio.gather(send(), return_exceptions=True)  # Imports the SDK.
    tracemalloc.start()
    try:
        outcomes = await asyncio.gather(*(send(image) for _ in range(10)), return_exceptions=True)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert all(isinstance(outcome, ModelError) for outcome in outcomes)
    assert len(received) == 11 and len(set(received[1:])) == 1 and received[1][0] > len(image.url)
    assert peak < len(image.url)
