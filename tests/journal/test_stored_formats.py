"""What a released version stored opens whole. The sample journals are never regenerated."""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import get_args

import msgpack
import pytest
from helpers import asked, collect, everything, outline

from callboard import Agent, Context, ConversationClosed, Handoff, Team, Worker, filters, tool
from callboard.actors.session.changes import Change
from callboard.journal.records import Record
from callboard.testing import replay


def lookup(ctx: Context, order: str):
    ctx.data["order"] = order
    return f"{order} was paid"


@tool(approval=True)
def refund(ctx: Context, cents: int):
    return f"refunded {cents} to {ctx.data['customer']}"


def charge():
    raise AssertionError("It had started, so it must not run again.")


AGENTS = (
    Agent("triage", handoffs=[Handoff("billing", filter=filters.redact(r"\d{16}"))]),
    Agent(
        "billing",
        tools=[tool(lookup, share=True), charge],
        handoffs=["triage"],
        workers=[Worker("auditor", timeout=500)],
    ),
    Agent("auditor", tools=[refund]),
)


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store.db"


@pytest.fixture
def sample(store):
    with closing(sqlite3.connect(store)) as db:
        for name in ("format_1.sql", "format_1_refused.sql"):
            db.executescript((Path(__file__).parent / name).read_text())


@pytest.fixture
async def runtime(start, sample):
    opened = await start(*AGENTS, play=lambda request: request.last.text)
    await opened.conversation("running").wait()  # It goes on by itself, and would mix in its request.
    return opened


async def test_every_conversation_is_listed_and_can_be_read(runtime):
    listed = {one.id: one.status for one in await runtime.conversations()}
    assert listed == {
        "finished": "idle",
        "fork": "closed",
        "waiting": "waiting",
        "running": "idle",
        "long": "idle",
        "refused": "idle",
    }
    chat = runtime.conversation("finished")
    assert [(entry.author, entry.text) for entry in await chat.transcript()] == [
        ("user", "Hello"),
        ("triage", "Hello!"),
        ("user", "Card 4242424242424242 👍"),
        ("triage", "Passing you on."),
        ("billing", "It was paid."),
    ]
    assert " ".join(event.type for event in await collect(chat.events())) == (
        "input message handoff tool_call tool_result assignment tool_call approval done "
        "decision tool_result message return message done"
    )
    assert await chat.data() == {"customer": "Ada", "order": "7"}
    with pytest.raises(ConversationClosed):
        await runtime.conversation("fork").send("more")


async def test_an_agents_session_is_whole(runtime, emulator):
    await runtime.conversation("finished").send("More")
    assert outline(emulator.requests[-1]) == [
        ("user", "Hello"),
        ("assistant", "Hello!"),
        ("user", "Card [redacted] 👍"),
        ("assistant", "Passing you on."),
        ("user", "You are billing. Continue helping the user."),
        ("call", "lookup"),
        ("result", "7 was paid"),
        ("call", "assign_to_auditor"),
        ("result", "Not refunded."),
        ("assistant", "It was paid."),
        ("user", "More"),
    ]
    assert emulator.requests[-1].seen[2].attachments == ("https://example.com/receipt.png",)
    await runtime.conversation("long").send("More")
    assert "The summary." in asked(emulator, "triage")[-1].seen[0].text
    await runtime.conversation("refused").send("More")
    assert "cannot be shown" in everything(emulator.requests[-1])
    assert "forbidden" not in everything(emulator.requests[-1])


async def test_open_turns_go_on(runtime):
    assert "unknown" in (await runtime.conversation("running").wait()).text
    (approval,) = await runtime.approvals()
    chat = runtime.conversation("waiting")
    assert (await chat.decide(approval.id, approve=True)).text == "refunded 500 to Ada"
    assert (await chat.wait("queued")).text == "Are you there?"


def test_its_conversations_can_be_replayed_without_a_migration(sample, store, emulator):
    before, emulator.play = store.read_bytes(), lambda _: "Hello!"
    report = replay(Team(*AGENTS, model=emulator.model()), store=store)
    (finished,) = (one for one in report.changed if one.conversation == "finished")
    assert (finished.difference.before, finished.turns[0].after) == ("triage hands off to billing", "Hello!")
    assert store.read_bytes() == before


def test_the_sample_has_every_kind_of_record_and_change(sample, store):
    with closing(sqlite3.connect(store)) as db:
        records = [
            record for (data,) in db.execute("SELECT data FROM records") for record in msgpack.unpackb(data)
        ]
    changes = [
        change
        for one in records
        if one["kind"] == "saved"
        for change in msgpack.unpackb(one["progress"]["log"])
    ]
    for found, kinds, count in ((records, Record, 18), (changes, Change, 11)):  # Format 1 had so many.
        stored = {one["kind"] for one in found}
        assert len(stored) == count
        assert stored <= {kind.model_fields["kind"].default for kind in get_args(kinds)}
