"""Owners, search and purges, on both stores."""

import asyncio
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from helpers import collect, until
from workflow_kit import effect

from callboard import (
    Agent,
    Attachment,
    Context,
    InvalidInput,
    NotFound,
    Runtime,
    StoreError,
    Team,
    tool,
    workflow,
)
from callboard.journal.base import Journal, Unavailable
from callboard.journal.search_terms import terms
from callboard.journal.store import Store
from callboard.messages import blobs
from callboard.messages.requests import Delete, GetRecords, GetSpending, Place
from callboard.server import bookmarks
from callboard.supervisor.storage import cache, eviction, search_updates
from callboard.testing import call, script


def whose(ctx: Context) -> str:
    return str(ctx.owner)


@tool(deferred=True)
def ship(parcel: str) -> str:
    return parcel


AGENT = Agent("a", tools=[whose, ship, effect([], approval=True)])


async def found(runtime, **wanted):
    return [summary.id for summary in await runtime.conversations(**wanted)]


async def test_an_owner_is_stored_once_and_nobody_else_finds_the_conversation(start, planner):
    planner.plans = {"who": call("whose"), "pay": call("act", what="pay")}
    chat = (await start(AGENT)).conversation("case", owner="ann")
    assert (await chat.send("who")).text == "ann"
    runtime = await start(AGENT)
    await runtime.conversation("case").fork("fork")
    await runtime.conversation("nobody's").send("hello")
    (approval,) = (await runtime.conversation("case").send("pay")).approvals
    owners = {summary.id: summary.owner for summary in await runtime.conversations()}
    assert owners == {"case": "ann", "fork": "ann", "nobody's": None}
    assert await found(runtime, owner="ann") == ["case", "fork"]
    before = await runtime.conversation("case").export()
    for id in owners:
        other = runtime.conversation(id, owner="bob")
        for attempt in (
            *(other.send("hi"), other.post("hi"), other.note("hi"), other.wait(), other.retry()),
            *(other.cancel(), other.close(), other.delete(), other.fork(), other.set_data({"a": 1})),
            *(other.summary(), other.transcript(), other.data(), other.export(), other.assignments()),
            *(other.model_calls(), other.delivery("e"), collect(other.events()), collect(other.stream("hi"))),
            *(
                other.decide(approval.id, approve=True),
                other.resolve("p"),
                other.load([{"role": "user", "content": "x"}]),
            ),
        ):
            with pytest.raises(NotFound, match="There is no conversation"):
                await attempt
    assert await runtime.conversation("case").export() == before and await found(runtime, owner="bob") == []


async def test_following_an_id_that_another_then_takes_shows_nothing(start, planner):
    runtime = await start(AGENT)
    spying = asyncio.ensure_future(anext(runtime.conversation("case", owner="bob").events(follow=True)))
    await runtime.conversation("other").send("so that the follower has joined")
    await runtime.conversation("case", owner="ann").send("private")
    with pytest.raises(NotFound):
        await spying


async def test_loaded_history_and_a_workflow_have_the_owner_too(start):
    @workflow
    async def flow(ctx, message):
        return ctx.owner

    runtime = await start(flow)
    await runtime.conversation("case", owner="ann").load([{"role": "user", "content": "old"}])
    assert (await runtime.conversation("case").send("hi")).text == "ann"


@pytest.mark.parametrize("age", [-1, True, "90d", float("nan"), 10**400])
async def test_an_age_that_is_no_number_of_seconds_is_refused(start, age):
    with pytest.raises(InvalidInput, match="older_than must be a number of seconds"):
        await (await start(AGENT)).purge(older_than=age)


@pytest.mark.parametrize("owner", [None, "", " ", 7])
async def test_a_missing_owner_never_means_everyone(start, planner, owner):
    runtime = await start(AGENT)
    await runtime.conversation().send("hello")
    with pytest.raises(InvalidInput, match="owner"):
        runtime.conversation("case", owner=owner)
    for attempt in (
        runtime.conversations(owner=owner),
        runtime.purge(owner=owner, older_than=0),
        runtime.purge(),
    ):
        with pytest.raises(InvalidInput, match="owner"):
            await attempt
    assert len(await runtime.conversations()) == 1


async def test_search_finds_words_and_their_beginnings_in_messages_ids_and_owners(start, planner):
    runtime = await start(AGENT, runtime={"shards": 2})
    said = {"ticket-41": "Wo ist mein Päckchen?", "ticket-42": "REFUND order_7, o'clock", "c": "退款还没有到"}
    for id, text in said.items():
        await runtime.conversation(id, owner=f"{id[0]}@shop.example").send(text)
    await runtime.conversation("ticket-41").send("a refund then")
    for search, ids in {
        "packchen": ["ticket-41"],
        "Refund": ["ticket-41", "ticket-42"],
        "päckchen refund": ["ticket-41"],
        "ticket-42": ["ticket-42"],
        "order 7": ["ticket-42"],
        "退款": ["c"],
        "c@shop.example": ["c"],
        "ref": ["ticket-41", "ticket-42"],
        "päck sho": ["ticket-41"],
        "fund": [],
        "refunds": [],
        "pa": [],
        '" OR * NEAR(a b) \0': [],
        "?!": [],
        "  ": ["ticket-41", "c", "ticket-42"],
    }.items():
        assert await found(runtime, search=search) == ids, search
    await runtime.conversation("ticket-42").close()
    assert await found(runtime, search="refund", status="closed") == ["ticket-42"]
    assert await found(runtime, search="refund", owner="c@shop.example") == []
    (first,) = await runtime.conversations(search="refund", limit=1)
    assert [first.id, *await found(runtime, search="refund", before=first.updated_at)] == [
        "ticket-42",
        "ticket-41",
    ]
    await runtime.conversation("ticket-41").delete()
    assert await found(runtime, search="packchen") == []
    with pytest.raises(InvalidInput, match="the limit is"):
        await runtime.conversations(search="word " * 200)


async def test_search_finds_what_left_memory_and_what_an_earlier_runtime_stored(start, planner, monkeypatch):
    async def is_forgotten():
        return not any(actor.sessions for actor in (await runtime.status()).actors)

    await (await start(AGENT)).conversation("earlier").send("parcel")
    monkeypatch.setattr(eviction, "IDLE_SECONDS", 0)
    runtime = await start(AGENT)
    await runtime.conversation("evicted").send("parcel")
    await until(is_forgotten)
    assert await found(runtime, search="parcel") == ["evicted", "earlier"]


async def test_age_spares_open_work_and_what_is_new(start, planner):
    planner.plans = {"pay": call("act", what="pay"), "ship": call("ship", parcel="P7")}
    runtime = await start(AGENT)
    for id in ("idle", "closed", "pay", "ship", "timer", "touched"):
        await runtime.conversation(id, owner="ann").send(id)
    await runtime.conversation("closed").close()
    await runtime.conversation("timer").note("later", delay=600)
    await asyncio.sleep(1.5)
    await runtime.conversation("touched").set_data({"a": 1})
    assert await runtime.purge(older_than=1.4, owner="bob") == 0
    assert await runtime.purge(older_than=1.4) == 2
    assert sorted(await found(runtime)) == ["pay", "ship", "timer", "touched"]
    assert {one.owner for one in await runtime.usage(by=["owner"])} == {"ann"}


@pytest.mark.parametrize("address", ["inline", None])
@pytest.mark.slow
async def test_a_purge_leaves_nothing_of_an_owner_while_others_go_on(
    start, planner, store, monkeypatch, address
):
    monkeypatch.setattr(cache, "SNAPSHOT_ROWS", 2)
    planner.plans = {"ship zanzibar": call("ship", parcel="zanzibar-parcel")}
    picture = Attachment(kind="image", url="data:image/png;base64," + "zanzibar" * (blobs.LARGE_URL // 4))
    owner, options = "quixote@shop.example", {"address": address, "runtime": {"shards": 2}}
    runtime = await start(AGENT, **options)
    chat = runtime.conversation("xylophone", owner=owner)
    await chat.send("zanzibar " * 1_000, attachments=[picture], data={"home": "zanzibar"})
    await runtime.conversation("kept", owner="bob").send("zebra")
    runtime = await start(AGENT, **options)
    chat = runtime.conversation("xylophone", owner=owner)
    await (await chat.fork()).note("zanzibar", delay=600)
    await chat.send("ship zanzibar")
    await asyncio.gather(*(runtime.conversation(owner=owner).send("zanzibar") for _ in range(110)))
    await bookmarks.mark(runtime, "digest", Place("xylophone", "turn"))
    assert len(await found(runtime, search="zanzibar", limit=None)) == 112
    (total,) = await runtime.usage(by=[])

    count, reply = await asyncio.gather(
        runtime.purge(owner=owner), runtime.conversation("kept").send("still here")
    )
    assert (count, reply.text) == (112, "re still here")
    assert await found(runtime) == await found(runtime, search="zebra") == ["kept"]
    assert await runtime.pending() == [] and await bookmarks.find(runtime, "digest") is None
    calls = {one.owner: one.usage.model_calls for one in await runtime.usage(by=["owner"])}
    assert calls == {"": total.usage.model_calls - 1, "bob": 2}
    # The index shares a term's start with its neighbour's, so only its end is looked for.
    term, kept_term = (terms([word], owner=None, status=None)[0][4:] for word in ("zanzibar", "zebra"))
    assert left_in(store, "zanzibar", "quixote", "xylophone", term, "zebra", kept_term) == [
        "zebra",
        kept_term,
    ]


def left_in(store, *words):
    """Those of the words that a row still has or, for a file, that are anywhere in its bytes."""
    if "://" in store:
        import psycopg

        with psycopg.connect(store) as db:
            tables = db.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'callboard_a'").fetchall()
            rows = [db.execute(f"SELECT * FROM callboard_a.{name}").fetchall() for (name,) in tables]
        stored = repr(rows).encode()
    else:
        stored = b"".join(file.read_bytes() for file in Path(store).parent.glob("store.db*"))
    return [word for word in words if word.encode() in stored]


@pytest.mark.parametrize("how", ["delete", "purge by age", "purge offline"])
async def test_the_last_conversation_takes_its_words_and_its_owners_name_along(emulator, planner, store, how):
    hashes = [term[4:] for term in terms(["zanzibar quixote"], owner="quixote@shop.example", status=None)]
    async with Runtime(
        Team(AGENT, model=emulator.model()), address="inline", store=store, shards=2
    ) as runtime:
        chats = [runtime.conversation(f"case-{n}", owner="quixote@shop.example") for n in range(6)]
        for chat in chats:
            await chat.send("zanzibar")
        await runtime.conversation("kept", owner="bob").send("zebra")
        await runtime.conversation("kept").note("later", delay=600)
        assert len(await found(runtime, search="zanzibar")) == 6
        await chats[0].delete()
        assert [one.owner for one in await runtime.usage(by=["owner"])] == ["bob", "quixote@shop.example"]
        if how == "delete":
            await asyncio.gather(*(chat.delete() for chat in chats[1:]))
        elif how == "purge by age":
            assert await runtime.purge(older_than=0) == 5
    if how == "purge offline":
        async with Runtime.open_store(runtime.team, store, take_over=True) as stored:
            assert await stored.purge(older_than=0) == 5
    assert left_in(store, "zanzibar", "quixote", *hashes, "zebra") == ["zebra"]
    with closing(Store.locate(store, "a").open(read_only=True)) as journal:
        spent = journal.spending(GetSpending(by=("owner",)))
    assert {one.owner: one.usage.model_calls for one in spent} == {"": 6, "bob": 1}


async def test_search_finds_every_word_of_a_long_message(start):
    runtime = await start(AGENT, play=lambda _: "Noted.")
    await runtime.conversation("log").send(" ".join(f"w{n}" for n in range(110_000)))
    await runtime.conversation("log").send("Signed, Okonkwo")
    assert await found(runtime, search="w0 w109999 okonkwo") == ["log"]


async def test_search_finds_file_names_emoji_and_words_with_invisible_breaks(start):
    runtime = await start(AGENT, play=lambda _: "Noted.")
    bill = Attachment(kind="file", url="data:application/pdf;base64,AAAA", filename="invoice-77.pdf")
    await runtime.conversation("case").send(
        "R\u00fcck\u00aderstattung\U0001f621 ខ្ញុំចង់បានប្រាក់", attachments=[bill]
    )
    for search in ("invoice-77.pdf", "ruckerstattung", "\U0001f621", "ប្រាក់"):
        assert await found(runtime, search=search) == ["case"], search


async def test_search_finds_what_was_said_since_the_last_search_in_a_turn_that_still_runs(start):
    gates = {"first": asyncio.Event(), "second": asyncio.Event()}
    reached = []

    async def wait(gate: str):
        reached.append(gate)
        await gates[gate].wait()

    play = script(a=[call("wait", gate="first"), ["Zanzibar it is.", call("wait", gate="second")], "Done."])
    runtime = await start(Agent("a", tools=[wait]), play=play)
    await runtime.conversation("case").post("Go")
    await until(lambda: reached)
    assert await found(runtime, search="zanzibar") == []
    gates["first"].set()
    await until(lambda: len(reached) == 2)
    assert await found(runtime, search="zanzibar") == ["case"]
    gates["second"].set()


@contextmanager
def pausing(monkeypatch, owner, name):
    """The next call, on one of the store's threads, waits until the block ends. Gives a list that tells."""
    original, reached, gate = getattr(owner, name), [], threading.Event()

    def paused(*args):
        if not reached:
            reached.append(True)
            gate.wait()
        return original(*args)

    monkeypatch.setattr(owner, name, paused)
    try:
        yield reached
    finally:
        gate.set()


async def test_search_finds_a_conversation_that_changes_while_it_is_indexed(start, monkeypatch):
    runtime = await start(AGENT, play=lambda _: "Noted.")
    await runtime.conversation("case").send("Zanzibar")
    with pausing(monkeypatch, search_updates, "_index") as reached:
        searching = asyncio.create_task(found(runtime, search="zanzibar"))
        await until(lambda: reached)
        await runtime.conversation("case").send("And another thing")
    assert await searching == ["case"]


async def test_a_conversation_that_is_being_deleted_is_not_open_to_others(start, monkeypatch):
    runtime = await start(AGENT, play=lambda _: "Noted.")
    await runtime.conversation("case", owner="ann").send("Zanzibar")
    with pausing(monkeypatch, Journal, "write") as reached:
        ahead = asyncio.create_task(runtime.conversation("other").send("Hello"))
        await until(lambda: reached)
        deleting = asyncio.create_task(runtime.conversation("case").delete())
        prying = asyncio.create_task(runtime.conversation("case", owner="bob").ask(GetRecords()))
        await asyncio.sleep(0)
        await runtime.conversations()  # It is read after the other.
    await asyncio.gather(ahead, deleting)
    assert await prying == []


async def test_a_delete_in_the_middle_of_a_read_is_not_taken_for_damage(start, monkeypatch):
    runtime = await start(AGENT, play=lambda _: "Noted.")
    chat = runtime.conversation("case")
    await chat.send("Zanzibar " * 1_000)
    with pausing(monkeypatch, Journal, "blob") as reached:
        forking = asyncio.create_task(chat.fork())
        await until(lambda: reached)
        await chat.delete()
    with pytest.raises(NotFound):
        await forking


async def test_a_purge_erases_nothing_unseen_because_the_store_was_out_of_reach(start, monkeypatch):
    def out_of_reach(*_):
        raise Unavailable("The store cannot be reached.")

    await (await start(AGENT, play=lambda _: "Noted.")).conversation("case").send("Hello")
    runtime = await start(AGENT)
    with monkeypatch.context() as patch, pytest.raises(StoreError, match="cannot be reached"):
        patch.setattr(Journal, "fetch", out_of_reach)
        await runtime.conversation("case").ask(Delete(in_purge=True, idle_before=1))
    assert await found(runtime) == ["case"]
