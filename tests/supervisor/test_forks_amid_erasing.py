"""A purge that has returned leaves no fork that was under way, whichever shard was making it."""

import asyncio
import sqlite3
from contextlib import closing, suppress

import pytest
from helpers import restart_supervisors, until

from callboard import Agent, Attachment, Busy, Conflict, Entry, NotFound, StoreError, Workspace
from callboard import requests as q
from callboard.journal.base import Journal, Unavailable
from callboard.journal.writes import RecordsRow
from callboard.messages import bounds
from callboard.messages.blobs import Digest
from callboard.messages.peers import shard_of
from callboard.runtime.reading import listing
from callboard.supervisor.storage import forks, strays
from callboard.supervisor.storage.blob_store import BlobStore
from callboard.supervisor.storage.cache import ConversationCache

LARGE = Attachment(kind="image", url="data:image/png;base64," + "A" * 1_000_000)
OTHER = Attachment(kind="image", url="data:image/png;base64," + "B" * 1_000_000)
SHARDS = 2
NEAR, FAR = (
    next(id for id in "abcdefgh" if (shard_of(id, SHARDS) == shard_of("source", SHARDS)) is same)
    for same in (True, False)
)


class Pause:
    """Holds the first fork after it has read its source's records, or after its last read of all."""

    def __init__(self, monkeypatch, after):
        self.is_reached, self.over = False, asyncio.Event()
        owner, name = (ConversationCache, "read") if after == "records" else (BlobStore, "copy_contents")
        original = getattr(owner, name)

        async def paused(this, first, *args, **options):
            result = await original(this, first, *args, **options)
            if not self.is_reached and (after != "records" or first is forks.make_copy):
                self.is_reached = True
                await self.over.wait()
            return result

        monkeypatch.setattr(owner, name, paused)


@pytest.fixture
async def runtime(start):
    return await start(Agent("a", tools=[Workspace("repo")]), play=lambda _: "ok", runtime={"shards": SHARDS})


@pytest.fixture
async def source(runtime):
    chat = runtime.conversation("source", owner="kim", tenant="shop")
    await chat.files.put("notes", "Kim's secret")
    await chat.send("Kim's words")
    return chat


def stored(store):
    with closing(sqlite3.connect(store)) as db:
        return {
            id
            for (id,) in db.execute("SELECT conversation FROM records UNION SELECT conversation FROM blobs")
        }


def blobs_in(store):
    with closing(sqlite3.connect(store)) as db:
        return b"".join(data for (data,) in db.execute("SELECT data FROM blobs"))


async def begin_fork(source, id, pause):
    pause.forking = asyncio.create_task(source.fork(id))
    await until(lambda: pause.is_reached)
    return pause.forking


async def purge_amid(runtime, store, pause, **whom):
    """Lets the fork go on once the purge has had time to end. Gives what was stored then, or later."""

    async def purge():
        await runtime.purge(**whom)
        return stored(store)

    purging = asyncio.create_task(purge())
    await until(lambda: "source" not in stored(store))
    await asyncio.wait([purging], timeout=0.3)
    pause.over.set()
    left = await purging
    with suppress(NotFound):
        await pause.forking
    return left | stored(store)


@pytest.mark.parametrize("id", [NEAR, FAR])
@pytest.mark.parametrize("after", ["records", "files"])
@pytest.mark.parametrize("whom", [{"owner": "kim"}, {"tenant": "shop"}])
async def test_a_purge_leaves_no_fork_that_was_under_way(
    runtime, source, store, monkeypatch, whom, after, id
):
    await begin_fork(source, id, pause := Pause(monkeypatch, after))
    assert not await purge_amid(runtime, store, pause, **whom)
    assert not await runtime.conversations()


async def test_a_purge_finds_the_fork_of_a_source_that_is_already_deleted(
    runtime, source, store, monkeypatch
):
    await begin_fork(source, FAR, pause := Pause(monkeypatch, "files"))
    await source.delete()
    assert not await purge_amid(runtime, store, pause, owner="kim")


async def test_a_purge_leaves_no_fork_that_began_after_its_listing(runtime, source, store, monkeypatch):
    async def ask(conversation, request, **options):
        if conversation == "source" and not pause.is_reached:
            await begin_fork(source, FAR, pause)
        return await original(conversation, request, **options)

    pause, original = Pause(monkeypatch, "files"), runtime._caller.ask
    monkeypatch.setattr(runtime._caller, "ask", ask)
    assert not await purge_amid(runtime, store, pause, owner="kim")


async def test_a_purge_ends_though_new_conversations_keep_coming(runtime, source, store, monkeypatch):
    async def ask(conversation, request, **options):
        if isinstance(request, q.Delete):
            await runtime.conversation(owner="kim").send("One more")
        return await original(conversation, request, **options)

    original = runtime._caller.ask
    monkeypatch.setattr(listing, "_SHORT_LISTS", 3)
    monkeypatch.setattr(runtime._caller, "ask", ask)
    with pytest.raises(Busy, match="deleted 3 conversations, but new ones keep coming"):
        await runtime.purge(owner="kim")
    monkeypatch.setattr(runtime._caller, "ask", original)
    assert await runtime.purge(owner="kim") == 1 and not stored(store)


async def test_a_purge_spares_the_fork_of_another_owner(runtime, source, store, monkeypatch):
    other = runtime.conversation("other", owner="bob", tenant="shop")
    await other.send("Bob's words")
    forking = await begin_fork(other, FAR, pause := Pause(monkeypatch, "files"))
    assert await purge_amid(runtime, store, pause, owner="kim") == {"other", FAR}
    assert await (await forking).transcript() == await other.transcript()


async def test_a_fork_is_whole_if_a_delete_follows_its_last_read(source, monkeypatch):
    forking = await begin_fork(source, FAR, pause := Pause(monkeypatch, "files"))
    await source.delete()
    pause.over.set()
    assert await (await forking).files.get("notes") == b"Kim's secret"


async def test_a_fork_does_not_appear_without_its_files_on_an_id_that_was_freed_meanwhile(
    runtime, source, store, monkeypatch
):
    await runtime.conversation(FAR, owner="kim", tenant="shop").send("In the way")
    forking = await begin_fork(source, FAR, pause := Pause(monkeypatch, "records"))
    await runtime.conversation(FAR).delete()
    pause.over.set()
    with pytest.raises(Conflict, match="deleted meanwhile"):
        await forking
    assert stored(store) == {"source"}


async def test_a_purge_leaves_none_of_what_a_broken_off_fork_had_copied(runtime, source, store, monkeypatch):
    async def broken_off(*args):
        await copy_contents(*args)
        raise StoreError("The store is out of reach.")

    copy_contents = BlobStore.copy_contents
    await source.send("Look", attachments=[LARGE])
    await runtime.purge(owner="ann")  # After this, the shards no longer search the store.
    monkeypatch.setattr(BlobStore, "copy_contents", broken_off)
    for id in (NEAR, FAR):
        with pytest.raises(StoreError):
            await source.fork(id)
    assert stored(store) == {"source", NEAR, FAR}
    await runtime.purge(owner="kim")
    assert not stored(store)


async def test_a_purge_spares_the_upload_for_a_first_message(runtime, store):
    await runtime.conversation(FAR).ask(q.PutBlob(reference=Digest(["text"]).reference, part=0, text="text"))
    await runtime.purge(owner="kim")
    assert stored(store) == {FAR}


async def refused_upload(runtime, id, **whose):
    """The conversation is never begun, since its first message is refused after the upload."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Busy):
        patch.setattr(bounds, "RUNNING_TURNS", 0)
        await runtime.conversation(id, **whose).send("Look", attachments=[LARGE])


@pytest.mark.parametrize(
    ("whom", "spared"),
    [
        ({"owner": "kim"}, {"bob's"}),
        ({"tenant": "shop"}, {"elsewhere"}),
        ({"owner": "kim", "tenant": "shop"}, {"bob's", "elsewhere"}),
        ({"owner": "kim", "older_than": 3_600}, {"kim's", "bob's", "elsewhere"}),
    ],
)
async def test_a_purge_erases_what_was_uploaded_for_a_refused_message(runtime, store, whom, spared):
    await refused_upload(runtime, "kim's", owner="kim", tenant="shop")
    await refused_upload(runtime, "bob's", owner="bob", tenant="shop")
    await refused_upload(runtime, "elsewhere", owner="kim", tenant="bank")
    await runtime.purge(**whom)
    assert stored(store) == spared
    chat = runtime.conversation("kim's", owner="kim")
    await chat.send("Look again", attachments=[LARGE])
    assert (await chat.transcript())[0].attachments == (LARGE,)


async def test_a_purge_spares_the_files_and_memory_of_one_who_has_sent_nothing(start, store):
    agent = Agent("a", tools=[Workspace("repo"), Workspace("memory", scope="owner")])
    runtime = await start(agent, runtime={"shards": SHARDS})
    chat = runtime.conversation(owner="bob")
    for name in ("repo", "memory"):
        await chat.workspace(name).put("notes", "Bob's")
    await runtime.purge(owner="kim")
    assert [await chat.workspace(name).get("notes") for name in ("repo", "memory")] == [b"Bob's"] * 2


async def test_a_shard_goes_through_all_blobs_only_for_its_first_purge(runtime, source, monkeypatch):
    def counted(journal):
        searches.append(journal)
        return with_only_blobs(journal)

    searches, with_only_blobs = [], Journal.with_only_blobs
    monkeypatch.setattr(Journal, "with_only_blobs", counted)
    monkeypatch.setattr(strays, "_MOST", 1)
    for owner in ("ann", "bob", "kim"):
        for _ in range(SHARDS + 1):
            await runtime.conversation(owner=owner).send("Look", attachments=[LARGE])
        await runtime.purge(owner=owner)
    assert len(searches) == SHARDS


async def test_a_purge_finds_the_uploads_that_a_shard_has_lost_track_of(runtime, store, monkeypatch):
    await runtime.purge(owner="ann")
    monkeypatch.setattr(strays, "_MOST", 1)
    for number in range(SHARDS + 1):
        await refused_upload(runtime, f"chat-{number}", owner="kim")
    await runtime.purge(owner="kim")
    assert not stored(store)


async def test_a_purge_finds_the_copies_of_a_fork_whose_commit_failed(runtime, source, store, monkeypatch):
    def failing(journal, writes):
        if any(isinstance(one, RecordsRow) and one.conversation == FAR for one in writes):
            raise Unavailable("The store is out of reach.")
        write(journal, writes)

    await runtime.purge(owner="ann")
    write = Journal.write
    monkeypatch.setattr(Journal, "write", failing)
    with pytest.raises(StoreError):
        await source.fork(FAR)
    assert stored(store) == {"source", FAR}
    await runtime.purge(owner="kim")
    assert not stored(store)


@pytest.mark.parametrize("winner", [{"owner": "bob", "tenant": "shop"}, {"owner": "kim", "tenant": "bank"}])
async def test_a_fork_that_loses_its_id_to_another_leaves_nothing_there(
    runtime, source, store, monkeypatch, winner
):
    forking = await begin_fork(source, FAR, pause := Pause(monkeypatch, "files"))
    await runtime.conversation(FAR, **winner).files.put("notes", "The winner's")
    pause.over.set()
    with pytest.raises(NotFound):
        await forking
    await runtime.purge(owner="kim", tenant="shop")
    assert blobs_in(store) == b"The winner's"


@pytest.mark.parametrize("after", ["records", "files"])
async def test_a_fork_that_loses_its_id_and_then_its_store_leaves_nothing_there(
    runtime, source, store, monkeypatch, after
):
    async def broken_off(*args):
        await copy_contents(*args)
        raise StoreError("The store is out of reach.")

    await source.send("Look", attachments=[LARGE])
    pause, copy_contents = Pause(monkeypatch, after), BlobStore.copy_contents
    monkeypatch.setattr(BlobStore, "copy_contents", broken_off)
    forking = await begin_fork(source, FAR, pause)
    await runtime.conversation(FAR, owner="bob").files.put("notes", "Bob's")
    pause.over.set()
    with pytest.raises(StoreError):
        await forking
    await runtime.purge(owner="kim")
    assert blobs_in(store) == b"Bob's"


async def test_a_fork_that_is_asked_for_twice_at_once_is_whole(runtime, source, monkeypatch):
    await source.send("Look", attachments=[LARGE])
    pause, request = Pause(monkeypatch, "files"), q.Fork(id="fork-1", source="source")
    fork = runtime.conversation(FAR, owner="kim", tenant="shop")
    first = asyncio.create_task(fork.ask(request))
    await until(lambda: pause.is_reached)
    await fork.ask(request)
    pause.over.set()
    await first
    assert await fork.transcript() == await source.transcript()
    assert await fork.files.get("notes") == b"Kim's secret"


async def leave_blobs(how, source, runtime, monkeypatch):
    async def broken_off(*args):
        await copy_contents(*args)
        raise StoreError("The store is out of reach.")

    if how == "upload":
        await refused_upload(runtime, FAR, owner="kim", tenant="shop")
        return
    copy_contents = BlobStore.copy_contents
    with monkeypatch.context() as patch, pytest.raises(StoreError):
        patch.setattr(BlobStore, "copy_contents", broken_off)
        await source.fork(FAR)


@pytest.mark.parametrize("how", ["upload", "fork"])
@pytest.mark.parametrize("beginning", ["message", "attachment", "same attachment", "file", "import", "fork"])
async def test_one_who_takes_an_id_does_not_inherit_its_blobs(
    runtime, source, store, monkeypatch, how, beginning
):
    await source.send("Look", attachments=[LARGE])
    await leave_blobs(how, source, runtime, monkeypatch)
    chat, kept = runtime.conversation(FAR, owner="bob"), None
    if beginning == "file":
        await chat.files.put("notes", "Bob's")
    elif beginning == "import":
        await chat.ask(q.Import(entries=(Entry(role="user", text="Look", attachments=(kept := OTHER,)),)))
    elif beginning == "fork":
        await (other := runtime.conversation(owner="bob")).send("Look", attachments=[kept := OTHER])
        await other.fork(FAR)
    else:
        kept = {"attachment": OTHER, "same attachment": LARGE}.get(beginning)
        await chat.send("Look", attachments=[kept] if kept else [])
    await runtime.purge(owner="kim")
    assert b"Kim's secret" not in blobs_in(store)
    assert (b"AAAA" in blobs_in(store)) is (kept is LARGE)
    if kept:
        assert (await chat.transcript())[0].attachments == (kept,)
    if beginning == "file":
        assert await chat.files.get("notes") == b"Bob's"


async def test_of_two_first_messages_that_upload_to_one_id_one_is_taken(runtime, store):
    files = {"kim": LARGE, "bob": OTHER}
    sends = [runtime.conversation(FAR, owner=who).send("Look", attachments=[files[who]]) for who in files]
    ended = dict(zip(files, await asyncio.gather(*sends, return_exceptions=True), strict=True))
    (loser,) = [who for who in files if isinstance(ended[who], NotFound)]
    del files[loser]
    (kept,) = files.values()
    assert (await runtime.conversation(FAR).transcript())[0].attachments == (kept,)
    assert blobs_in(store) == kept.url.encode()


@pytest.mark.parametrize("since", ["nothing", "a restart", "many other uploads"])
async def test_each_store_removes_only_the_blobs_that_another_had_left(start, each_store, monkeypatch, since):
    monkeypatch.setattr(strays, "_MOST", 2)
    runtime = await start(Agent("a"), play=lambda _: "ok", runtime={"store": each_store})
    reference = Digest(["text"]).reference
    for id in ("id", "second", "third") if since == "many other uploads" else ("id",):
        await runtime.conversation(id, owner="kim").ask(q.PutBlob(reference=reference, part=0, text="text"))
    if since == "a restart":
        await restart_supervisors(runtime)
    chat = runtime.conversation("id", owner="bob")
    await chat.send("Look", attachments=[LARGE])
    assert (await chat.transcript())[0].attachments == (LARGE,)
    with pytest.raises(NotFound):
        await chat.ask(q.GetBlob(reference=reference, part=0))
