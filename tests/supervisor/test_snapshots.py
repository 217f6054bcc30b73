"""A conversation loads from its newest snapshot and the records after it, and is the same for it."""

import sqlite3
import zlib
from contextlib import closing, suppress
from dataclasses import fields

import pytest
from helpers import until

from callboard import Agent, StoreError, tool
from callboard.journal.base import Journal
from callboard.messages.entry_store import EntryStore
from callboard.supervisor.routing.job_tree import JobState, JobTree
from callboard.supervisor.routing.state import SessionState, State
from callboard.supervisor.storage import cache, eviction, snapshots
from callboard.testing import call

LONG = "A long answer. " * 400


@tool(approval=True)
def refund():
    return "refunded"


def play(request):
    return call("refund") if request.last.text == "Refund" else LONG


def execute(store, statement):
    with closing(sqlite3.connect(store, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


@pytest.fixture
def rows_read(monkeypatch):
    counts, read = [], Journal.checked

    def counting(*arguments):
        counts.append(len(rows := read(*arguments)))
        return rows

    monkeypatch.setattr(Journal, "checked", counting)
    return counts


@pytest.fixture
async def export(start, store, monkeypatch):
    """Of a long conversation that waits, and has left memory."""
    with monkeypatch.context() as patch:
        patch.setattr(eviction, "WAITING_SECONDS", 0)
        chat = (await start(Agent("a", tools=[refund]), play=play)).conversation("long")
        for _ in range(cache.SNAPSHOT_ROWS // 2):
            await chat.send("Go on")
        await chat.send("Refund")
        export = await chat.export()
        await until(lambda: execute(store, "SELECT 1 FROM snapshots"))
    await start(Agent("a"))  # Closes that runtime.
    return export


async def test_a_waiting_conversation_is_not_replayed_for_each_request(export, start, store, rows_read):
    chat = (await start(Agent("a", tools=[refund]))).conversation("long")
    for _ in range(3):
        assert await chat.export() == export
    assert rows_read == [0]
    assert (await chat.decide(export["approvals"][0]["id"], approve=True)).text == LONG
    assert execute(store, "SELECT count(*) FROM blobs") == [(1,)]
    assert LONG.encode() not in b"".join(data for (data,) in execute(store, "SELECT data FROM snapshots"))


@pytest.mark.parametrize("damage", ["checksum = 0", "version = 0", "data = X'01', checksum = 2768625435"])
@pytest.mark.slow
async def test_a_snapshot_that_cannot_be_used_is_passed_over_and_replaced(
    export, start, store, rows_read, damage
):
    execute(store, f"UPDATE snapshots SET {damage}")
    for _ in range(2):
        assert await (await start(Agent("a", tools=[refund]))).conversation("long").export() == export
    assert rows_read == [execute(store, "SELECT count(*) FROM records")[0][0], 0]


async def test_a_snapshot_that_names_a_lost_blob_is_passed_over(export, start, store):
    ((data,),) = execute(store, "SELECT data FROM snapshots")
    data = data.replace(b"callboard-blob:", b"callboard-lost:")
    execute(store, f"UPDATE snapshots SET data = X'{data.hex()}', checksum = {zlib.crc32(data)}")
    assert await (await start(Agent("a", tools=[refund]))).conversation("long").export() == export


async def test_deleting_takes_the_snapshot_and_the_blobs_along(export, start, store):
    chat = (await start(Agent("a", tools=[refund]))).conversation("long")
    await chat.delete()
    assert b"A long answer" not in b"".join(file.read_bytes() for file in store.parent.glob("store.db*"))
    assert execute(store, "SELECT * FROM snapshots") == []
    await chat.send("Anew")
    assert len(await chat.transcript()) == 2


def test_a_change_to_the_state_comes_with_a_new_version():
    """An old snapshot would load without a new field, and be wrong. Raise VERSION, then update this."""
    counts = [len(fields(kind)) for kind in (State, SessionState, JobTree, JobState, EntryStore)]
    assert (snapshots.VERSION, counts) == (19, [53, 16, 29, 31, 3])


async def test_no_snapshot_is_tried_while_the_store_takes_no_writes(start, monkeypatch):
    def refuse(*_):
        raise StoreError("The disk is full.")

    async def reply():
        with suppress(StoreError):  # It may share a commit with the probe for room.
            return await runtime.conversation("case").wait()

    await (await start(Agent("a"), play=lambda _: "Noted.")).conversation("case").send("Hello")
    monkeypatch.setattr(cache, "SNAPSHOT_ROWS", 1)
    runtime = await start(Agent("a"))
    monkeypatch.setattr(Journal, "write", refuse)
    with pytest.raises(StoreError, match="full"):
        await runtime.conversation().send("Hello")
    assert (await until(reply, 20)).text == "Noted."
