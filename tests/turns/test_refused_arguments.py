"""Arguments that the Python API refuses before anything is stored."""

import pytest

from callboard import Agent, InvalidInput


async def test_an_id_that_listings_would_leave_out_is_refused(start):
    runtime = await start(Agent("solo"), play=lambda _: "ok")
    with pytest.raises(InvalidInput, match="'callboard:' are reserved"):
        runtime.conversation("callboard:ticket")
    chat = runtime.conversation("callboard")
    await chat.send("hi")
    with pytest.raises(InvalidInput, match="'callboard:' are reserved"):
        await chat.fork("callboard:copy")
    await chat.fork("my callboard:copy")
    assert {one.id for one in await runtime.conversations()} == {"callboard", "my callboard:copy"}
