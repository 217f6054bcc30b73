"""A store of format 2 opens whole, and what was under way in it goes on. The sample is never regenerated."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from format_2_team import team
from helpers import collect

from callboard import Runtime
from callboard.testing import replay


@pytest.fixture
def store(tmp_path):
    with closing(sqlite3.connect(tmp_path / "store.db")) as db:
        db.executescript((Path(__file__).parent / "format_2.sql").read_text())
    return tmp_path / "store.db"


@pytest.fixture
async def runtime(store, emulator):
    emulator.play = lambda request: request.last.text
    async with Runtime(team(emulator.model()), address="inline", store=store) as opened:
        yield opened


async def test_a_finished_conversation_has_its_owner_words_decisions_calls_and_cost(runtime):
    (found,) = await runtime.conversations(search="kettle", owner="ada", status="idle")
    assert (found.id, found.usage.model_calls, found.usage.cost) == ("finished", 10, 0.002508)
    chat = runtime.conversation("finished", owner="ada")
    transcript = await chat.transcript()
    assert [(entry.author, entry.text) for entry in transcript if entry.author != "desk"] == [
        ("user", "My kettle leaks"),
        ("user", "Refund"),
        ("user", "A person"),
        ("user", "Anyone?"),
        ("staff", "Ann here."),
        ("user", "Outage"),
        ("user", "Hang"),
    ]
    assert transcript[0].attachments[0].url == "data:image/png;base64," + "A" * 300
    assert await chat.data() == {"tier": "gold"}
    events = await collect(chat.events())
    assert [event.by for event in events if event.type in ("decision", "resolution")] == ["ann", "ann"]
    first, *_ = await chat.model_calls()
    assert (first.not_recorded, first.response.text, first.tools[0].name) == ((), "Hello!", "refund")
    assert (await runtime.conversation("fork").summary()).status == "closed"
    spent = {row.owner: row.usage.cost for row in await runtime.usage(by=["owner"])}
    assert spent == {"": 0.000312, "ada": 0.002508, "bob": 0.000723}


async def test_a_deferred_call_a_timer_and_background_work_go_on(runtime):
    chat = runtime.conversation("later")
    assert "undamaged" in (await runtime.resolve("RMA-7", "undamaged")).text
    assert "A day later." in (await chat.wait("timer")).text
    (approval,) = (await chat.summary()).approvals
    assert "refunded 500 to bob" in (await chat.decide(approval.id, approve=True)).text
    fed = [event.conversation async for event in runtime.events(follow=False)]
    assert {"finished", "later", "workflow"} <= set(fed)


async def test_a_workflow_and_a_batch_go_on_without_a_model_call(runtime, emulator):
    chat = runtime.conversation("workflow")
    (approval,) = (await chat.summary()).approvals
    assert (await chat.decide(approval.id, approve=True)).text == "published checked and checked"
    assert [outcome.reply.text async for outcome in runtime.map(["One row"], name="march")] == ["Hello!"]
    assert emulator.requests == []


def test_its_conversations_can_be_replayed(store, emulator):
    emulator.play = lambda _: "Hello!"
    (played,) = replay(team(emulator.model()), store=store, conversations=["later"]).changed
    assert played.difference.before.startswith("desk calls refund")
