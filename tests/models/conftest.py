import os
from contextlib import AsyncExitStack, ExitStack

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from model_kit import QUICK, Session

from callboard.models.client import ModelClient
from callboard.team.model import Model
from callboard.testing import Emulator


@pytest.fixture(autouse=True)
def no_real_endpoint(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_")) or name.endswith("_API_KEY"):
            monkeypatch.delenv(name)


@pytest.fixture
async def client():
    client = ModelClient()
    yield client
    await client.close()


@pytest.fixture
def emulate():
    with ExitStack() as stack:
        yield lambda play=lambda request: "Fine.", **options: stack.enter_context(Emulator(play, **options))


@pytest.fixture
def talk(client):
    """A session with an emulator, or with any base URL."""

    def start(server, name="emulated", **options):
        options = {"retries": QUICK, **options}
        if isinstance(server, Emulator):
            return Session(client, server.model(name, **options))
        return Session(client, Model(name, base_url=server, **options))

    return start


@pytest.fixture
async def serve():
    """Runs a handler on loopback, for misbehaviour that the emulator does not offer. Gives its base URL."""
    async with AsyncExitStack() as stack:

        async def start(handler, **options):
            app = web.Application()
            app.router.add_route("*", "/{path:.*}", handler)
            server = TestServer(app, host="127.0.0.1")
            await server.start_server(**options)
            stack.push_async_callback(server.close)
            return str(server.make_url("/v1"))

        yield start
