"""Arguments that the Python API refuses before anything is stored."""

from datetime import datetime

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


@pytest.mark.parametrize("before", ["x", datetime(2026, 1, 1), 10**400], ids=["text", "datetime", "huge"])
async def test_a_page_of_a_listing_starts_at_a_number(start, before):
    runtime = await start(Agent("solo"))
    with pytest.raises(InvalidInput, match=r"before is .*updated_at"):
        await runtime.conversations(before=before)


@pytest.mark.parametrize("attachments", [5, b"a file's content"], ids=["int", "bytes"])
async def test_attachments_that_are_no_list_of_files_are_refused(start, attachments):
    runtime = await start(Agent("solo"))
    with pytest.raises(InvalidInput, match=f"attachments must be .*, not {type(attachments).__name__}"):
        await runtime.conversation().send("hi", attachments=attachments)
    assert await runtime.conversations() == []
