"""What the first release stored in PostgreSQL opens whole. The sample is never regenerated."""

import pytest
from sample_stores import load_sample
from test_stored_formats import AGENTS

from callboard import ConversationClosed


@pytest.fixture
def store(postgres):
    load_sample(url := postgres.new_database(), "format_1")
    return url


@pytest.fixture
async def runtime(start):
    return await start(*AGENTS, play=lambda request: request.last.text)


async def test_every_conversation_is_listed_and_can_be_read(runtime):
    assert {one.id for one in await runtime.conversations()} == {"finished", "fork", "waiting", "running"}
    chat = runtime.conversation("finished")
    assert [(entry.author, entry.text) for entry in await chat.transcript()] == [
        ("user", "Hello"),
        ("triage", "Hello!"),
        ("user", "Card 4242424242424242 👍"),
        ("billing", "It was paid."),
    ]
    assert await chat.data() == {"customer": "Ada", "order": "7"}
    with pytest.raises(ConversationClosed):
        await runtime.conversation("fork").send("more")


async def test_open_turns_go_on(runtime):
    assert "unknown" in (await runtime.conversation("running").wait()).text
    (approval,) = await runtime.approvals()
    chat = runtime.conversation("waiting")
    assert (await chat.decide(approval.id, approve=True)).text == "refunded 500 to Ada"
    assert (await chat.wait("queued")).text == "Are you there?"
