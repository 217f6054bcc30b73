"""Attachments, results and nested histories are stored once, and come back whole."""

import asyncio
import base64
import json
import random
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from helpers import asked, collect, until

from callboard import Agent, Attachment, Context, Handoff, Limits, StoreError, Worker, filters, tool
from callboard.messages import blobs
from callboard.messages.requests import Place, PutBlob
from callboard.server import bookmarks
from callboard.supervisor.storage import eraser
from callboard.supervisor.storage.blob_store import BlobStore
from callboard.testing import assign, call, script, transfer

only_sqlite = pytest.mark.parametrize("store", ["sqlite"], indirect=True)


def picture(size=1_200_000, seed=0):
    data = base64.b64encode(random.Random(seed).randbytes(size * 3 // 4)).decode()
    return Attachment(kind="image", url=f"data:image/png;base64,{data}")


def stored(store):
    with closing(sqlite3.connect(store)) as db:
        tables = ("records", "blobs", "snapshots")
        return b"".join(data for table in tables for (data,) in db.execute(f"SELECT data FROM {table}"))


def shown(request):
    return [url for seen in request.seen for url in seen.attachments]


def nesting_pair():
    return [Agent(one, handoffs=[Handoff(other, filter=filters.nest())]) for one, other in ("ab", "ba")]


def pass_each_turn(request):
    turn = int(next(text for text in reversed(request.texts("user")) if text.startswith("turn")).split()[1])
    wanted = "ba"[turn % 2]
    return f"answer {turn:03} " * 10 if request.agent == wanted else transfer(wanted)


async def test_an_attachment_comes_back_whole_wherever_it_is_read(start, emulator):
    file = picture()
    agents = Agent("a", handoffs=[Handoff("b", filter=filters.last(1))]), Agent("b")
    play = script(a=[transfer("b")], b=["Seen.", "Again.", "Forked."])
    chat = (await start(*agents, play=play)).conversation("case")
    events = await collect(chat.stream("Look", attachments=[file]))
    assert events[0].entry.attachments == (file,)

    chat = (await start(*agents)).conversation("case")
    await chat.send("Again")
    handoff = next(event for event in events if event.type == "handoff")
    assert (await chat.delivery(handoff.envelope)).entries[0].attachments == (file,)
    assert (await collect(chat.events()))[0].entry.attachments == (file,)
    export = await chat.export()
    assert export["transcript"][0]["attachments"] == export["events"][0]["entry"]["attachments"]
    fork = await chat.fork("fork")
    await chat.delete()

    fork = (await start(*agents)).conversation("fork")
    await fork.send("More")
    assert (await fork.transcript())[0].attachments == (file,)
    assert all(shown(request) == [file.url] for request in emulator.requests)


@only_sqlite
@pytest.mark.slow
async def test_the_command_line_exports_it_too(start, store):
    chat = (await start(Agent("a"), play=lambda _: "Seen.")).conversation("case")
    await chat.send("Look", attachments=[picture()])
    command = [sys.executable, "-m", "callboard", "show", "--store", store, "-c", "case", "--json"]
    assert json.loads(subprocess.check_output(command)) == await chat.export()


@only_sqlite
async def test_nesting_and_sending_again_copy_no_attachment(start, store, emulator):
    file = picture(500_000)
    chat = (await start(*nesting_pair(), play=pass_each_turn)).conversation()
    for turn in range(10):
        await chat.send(f"turn {turn}", attachments=[file] * (turn in (0, 5)))
    assert shown(emulator.requests[-1]) == [file.url] * 2
    assert len(stored(store)) < 600_000


@only_sqlite
@pytest.mark.slow
async def test_nesting_grows_the_journal_in_step_with_the_conversation(start, store, emulator):
    chat, sizes = (await start(*nesting_pair(), play=pass_each_turn)).conversation("case"), []
    for turn in range(60):
        await chat.send(f"turn {turn:03}")
        sizes.append(len(stored(store)))
    assert sizes[59] - sizes[49] <= 1.05 * (sizes[19] - sizes[9])
    warm = emulator.requests[-1].texts("user")[0]
    assert all(warm.count(f"user: turn {turn:03}") == 1 for turn in range(59))

    for turn in (60, 61):  # From the records, and then from a snapshot.
        await (await start(*nesting_pair())).conversation("case").send(f"turn {turn:03}")
        assert emulator.requests[-1].texts("user")[0].startswith(warm)


@only_sqlite
@pytest.mark.parametrize("size", [300, 50_000])
async def test_a_tools_result_is_stored_once_however_it_is_shared(start, store, emulator, size):
    def first():
        return "first!".ljust(size, ".")

    def second():
        return "second!".ljust(size, ".")

    agents = (
        Agent("a", tools=[tool(first, share=True), second], workers=[Worker("w", share=["second"])]),
        Agent("w"),
    )
    play = script(
        a=[[call("first"), call("second")], assign("w", "Check"), "Done.", "Again."], w=["Checked."]
    )
    await (await start(*agents, play=play)).conversation("case").send("Go")
    chat = (await start(*agents)).conversation("case")
    await chat.send("Again")

    assert (stored(store).count(b"first!"), stored(store).count(b"second!")) == (1, 1)
    results = [first(), second()]
    assert emulator.requests[-1].texts("result")[:2] == results
    assert sorted(e.text for e in await collect(chat.events()) if e.type == "tool_result") == results
    told = "\n".join(asked(emulator, "w")[0].texts("user"))
    assert all(f"returned: {result}" in told for result in results)


async def test_workers_of_one_replica_share_one_copy(start):
    copies, together = [], asyncio.Barrier(10)

    async def look(ctx: Context):
        copies.append(ctx.transcript[0].attachments[0].url)
        await together.wait()

    def play(request):
        if request.results:
            return "Done."
        return call("look") if request.agent == "w" else [assign("w", str(n)) for n in range(10)]

    runtime = await start(
        Agent("a", workers=["w"]), Agent("w", tools=[look]), play=play, limits=Limits(fan_out=10)
    )
    await runtime.conversation().send("Look", attachments=[picture(100_000)])
    assert len(copies) == 10 and all(copy is copies[0] for copy in copies)


async def test_a_filter_may_make_a_large_attachment(start, emulator):
    blurred = picture(seed=1)

    def blur(entries):
        return [entry.model_copy(update={"attachments": (blurred,)}) for entry in entries[:1]]

    agents = Agent("a", handoffs=[Handoff("b", filter=blur)]), Agent("b")
    await (
        (await start(*agents, play=script(a=[transfer("b")], b=["Seen.", "Still."])))
        .conversation("case")
        .send("Look", attachments=[picture()])
    )
    await (await start(*agents)).conversation("case").send("Again")
    assert [shown(request) for request in asked(emulator, "b")] == [[blurred.url]] * 2


async def test_a_url_that_looks_like_a_reference_reaches_no_blob(start):
    runtime = await start(Agent("a"), play=lambda _: "Seen.")
    file = picture()
    made_up = Attachment(kind="image", url=blobs.Digest(blobs.parts_of(file.url)).reference)
    await runtime.conversation().send("Mine", attachments=[file])
    chat = runtime.conversation()
    await chat.post("Yours", attachments=[made_up])
    assert (await chat.transcript())[0].attachments == (made_up,)


async def test_a_delete_during_an_upload_leaves_no_message_without_its_attachment(start, emulator):
    runtime = await start(Agent("a"), play=lambda _: "Seen.")
    chat, client, file = runtime.conversation("case"), runtime._open.caller._blobs, picture()
    ask = client._ask

    async def delete_once(conversation, request):
        response = await ask(conversation, request)
        client._ask = ask
        await chat.delete()
        return response

    client._ask = delete_once
    await chat.send("Look", attachments=[file])
    assert (await (await start(Agent("a"))).conversation("case").transcript())[0].attachments == (file,)


@only_sqlite
async def test_closing_the_runtime_ends_a_download(start, monkeypatch):
    asked_for = asyncio.Event()

    async def never(*_):
        asked_for.set()
        await asyncio.Future()

    await (
        (await start(Agent("a"), play=lambda _: "Seen."))
        .conversation("c")
        .send("Look", attachments=[picture()])
    )
    monkeypatch.setattr(BlobStore, "get", never)
    await (await start(Agent("a"))).conversation("c").post("Again")
    await asked_for.wait()
    downloads = [task for task in asyncio.all_tasks() if task.get_coro().__name__ == "_download"]
    monkeypatch.undo()
    await start(Agent("a"))
    assert [task.done() for task in downloads] == [True]


@only_sqlite
async def test_an_upload_that_no_message_followed_goes_at_the_next_start(start, store):
    runtime = await start(Agent("a"), play=lambda _: "Seen.")
    await runtime.conversation("kept").send("Look", attachments=[picture(100_000)])
    await runtime._open.caller.ask("never", PutBlob(reference="any:2", part=0, text="private"))
    assert b"private" in stored(store)
    assert await (await start(Agent("a"))).conversation("kept").transcript()
    assert b"private" not in stored(store)


@only_sqlite
async def test_an_altered_attachment_is_noticed(start, store):
    await (
        (await start(Agent("a"), play=lambda _: "Seen."))
        .conversation("case")
        .send("Look", attachments=[picture()])
    )
    chat = (await start(Agent("a"))).conversation("case")
    with closing(sqlite3.connect(store, isolation_level=None)) as db:
        db.execute("UPDATE blobs SET data = X'41' WHERE part = 1")
    for attempt in (chat.transcript, lambda: chat.send("Again"), lambda: chat.send("And again")):
        with pytest.raises(StoreError, match="altered"):
            await attempt()


@only_sqlite
async def test_a_delete_that_waits_for_a_reader_holds_up_no_other_conversation(start, store, monkeypatch):
    runtime = await start(Agent("a"), play=lambda _: "Hello.")
    await runtime.conversation("doomed").send("secret")
    with closing(sqlite3.connect(store, isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM records").fetchone()
        deleting = asyncio.create_task(runtime.conversation("doomed").delete())

        async def is_gone():
            return not await runtime.conversations()

        await until(is_gone)
        assert (await runtime.conversation("other").send("Hi")).text == "Hello."
        assert not deleting.done()
        monkeypatch.setattr(eraser, "_SCRUB_TRIES", 1)
        with pytest.raises(StoreError, match="Close the reader"):
            await runtime.conversation("other").delete()
    await deleting
    assert b"secret" not in b"".join(file.read_bytes() for file in Path(store).parent.glob("store.db*"))


async def test_a_bookmark_that_comes_after_a_delete_is_not_kept(start):
    runtime = await start(Agent("a"), play=lambda _: "Hello.")
    for id in ("kept", "gone"):
        await runtime.conversation(id).send("Hi")
    await runtime.conversation("gone").delete()
    for id in ("kept", "gone"):
        await bookmarks.mark(runtime, id, Place(id, "turn"))
    assert [await bookmarks.find(runtime, id) for id in ("kept", "gone")] == [Place("kept", "turn"), None]
