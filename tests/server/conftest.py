from contextlib import AsyncExitStack

import pytest
from console_kit import open_page
from server_kit import STAFF, Desk, bearer, serving


@pytest.fixture
def desk():
    return Desk()


@pytest.fixture
async def stranger():
    """A page that has not signed in."""
    async with open_page() as opened:
        yield opened


@pytest.fixture
async def page(stranger):
    await stranger.context.set_extra_http_headers(bearer(STAFF))
    return stranger


@pytest.fixture
async def serve(start, desk):
    """Serves the desk, or the given agents, on loopback."""

    async def open_server(*agents, access=None, play=None, **team):
        runtime = await start(*(agents or desk.agents), play=play or desk.play, name="desk", **team)
        return await exits.enter_async_context(serving(runtime, access))

    async with AsyncExitStack() as exits:
        yield open_server
