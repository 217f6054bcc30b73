"""A real primary dies, and a streaming replica that lacks its newest commits is promoted."""

import asyncio
from collections import Counter
from contextlib import closing
from itertools import count
from pathlib import Path

import psycopg
import pytest
from helpers import collect, slow, until
from journal_rows import marks, row
from postgres_server import Postgres

from callboard import Agent, Attachment, NotFound, StoreError, tool
from callboard.journal.base import Claimant, Fenced, LostCommits
from callboard.journal.formats import FORMAT
from callboard.journal.store import Store
from callboard.messages import blobs
from callboard.supervisor.storage import cache
from callboard.testing import assign, call

pytestmark = pytest.mark.slow


@pytest.fixture
def primary():
    with Postgres() as server:
        yield server


@pytest.fixture
def replica(primary):
    with Postgres(primary) as server:
        yield server


@pytest.fixture
def store(primary, replica):
    """The replica comes first, so a connection has to look for the server that takes writes."""
    return f"{replica.url()},{primary.folder}"


def repeat(request):
    return f"re {request.last.text}"


async def said(chat):
    return [entry.text for entry in await chat.transcript()]


async def restart_supervisor(runtime, meanwhile):
    (shard,) = runtime._open.manager.shards
    await shard.handle.call("stop", 0)
    await asyncio.to_thread(meanwhile)
    shard.handle.restart()


@pytest.mark.parametrize("first", ["read", "write", "confirm"])
def test_every_call_tells_of_the_loss_until_the_shard_resumes(replica, claim, first):
    journal = claim()
    journal.write([row("a", 0, "kept")])
    replica.fall_behind()
    journal.write([row("a", 1, "lost")])
    replica.take_over()
    calls = {
        "read": lambda: journal.read("a"),
        "write": lambda: journal.write([row("a", 2, "beyond the gap")]),
        "confirm": journal.confirm,
    }
    for name in (first, *calls):
        with pytest.raises(LostCommits):
            calls[name]()
    journal.resume()
    journal.write([row("a", 1, "next")])
    assert marks(journal, "a") == ["kept", "next"]


@pytest.mark.parametrize("kept", ["nothing", "format 1", "format 2", "another run", "an earlier life"])
def test_lost_claim_and_lost_migration_are_made_again(primary, replica, claim, kept):
    if sample := {"format 1": "format_1.pg.sql", "format 2": "format_2_shop.pg.sql"}.get(kept):
        with psycopg.connect(primary.url(), autocommit=True) as db:
            db.execute(Path(__file__).with_name(sample).read_text())
    elif kept != "nothing":
        claim("earlier" if kept == "another run" else "run")
    schema = primary.execute("SELECT max(nspname::text) FROM pg_namespace WHERE nspname ^@ 'callboard_'")
    replica.fall_behind()
    journal = claim(attempt=1, team=(schema or "callboard_desk").removeprefix("callboard_"))
    journal.write([row("new", 0, "lost")])
    replica.take_over()
    with pytest.raises(LostCommits):
        journal.running()
    journal.resume()
    journal.write([row("new", 0, "next")])
    assert (marks(journal, "new"), journal._stored_format()) == (["next"], FORMAT)


def test_lost_claim_is_not_taken_back_from_a_later_run(replica, store):
    def claimed(run, began, **terms):
        journal = Store.locate(store, "desk").open()
        journal.claim(Claimant(shard=0, run=run, began=began, attempt=terms.pop("attempt", 0)), **terms)
        return closing(journal)

    with claimed("first", 1, take_over=True):
        replica.fall_behind()
    with claimed("second", 2, take_over=True) as second:
        replica.take_over()
        with claimed("second", 2, attempt=1, take_over=False) as restarted:
            restarted.write([row("a", 0)])
        with claimed("third", 3, take_over=True) as third:
            with pytest.raises(Fenced, match="Another runtime"):
                second.write([row("b", 0)])
            third.write([row("b", 0)])


async def test_conversation_goes_on_from_what_the_store_has(start, replica, monkeypatch):
    """Its warm session, its snapshot, its blobs and the agent's setup are all ahead of the replica."""
    monkeypatch.setattr(cache, "SNAPSHOT_ROWS", 1)
    picture = Attachment(kind="image", url="data:image/png;base64," + "A" * blobs.LARGE_URL)
    long = "long " * 2_000
    await (await start(Agent("clerk"), play=repeat)).conversation("case").send("one")
    replica.fall_behind()
    agent = Agent("clerk", instructions="New words.")
    runtime = await start(agent)
    chat = runtime.conversation("case")
    await chat.send(long, attachments=[picture])
    cursor = (await collect(runtime.events(follow=False)))[-1].cursor
    replica.take_over()

    assert await said(chat) == ["one", "re one"]
    await chat.send(long, attachments=[picture])
    (event,) = await collect(runtime.events(after=cursor, follow=False))
    assert event.reply.text == f"re {long}"
    chat = (await start(agent)).conversation("case")
    assert await said(chat) == ["one", "re one", long, f"re {long}"]
    assert (await chat.transcript())[2].attachments[0].url == picture.url
    assert "New words." in (await chat.model_calls())[-1].instructions


async def test_message_that_is_sent_again_is_stored_again(start, replica):
    chat = (await start(Agent("clerk"), play=repeat)).conversation("case")
    replica.fall_behind()
    await chat.send("one", id="first")
    replica.take_over()
    await chat.send("one", id="first")
    assert await said((await start(Agent("clerk"))).conversation("case")) == ["one", "re one"]


class Gates:
    """A tool that waits until its gate is opened."""

    def __init__(self):
        self.runs, self.open = Counter(), set()

        @tool
        async def work(gate: str) -> str:
            self.runs[gate] += 1
            await until(lambda: gate in self.open)
            return f"{gate} done"

        self.tool = work


@pytest.mark.parametrize("supervisor_too", [False, True])
async def test_callers_hear_of_a_lost_turn_and_a_kept_one_ends(start, replica, supervisor_too):
    gates = Gates()

    def play(request):
        if request.last.text == "lost":
            return call("work", gate="never")
        made = sum(seen.kind == "call" for seen in request.seen)
        return "Done." if made == 2 else call("work", gate="ab"[made])

    runtime = await start(Agent("clerk", tools=[gates.tool]), play=play)
    kept, lost = runtime.conversation("kept"), runtime.conversation("lost")
    sending = asyncio.create_task(kept.send("kept"))
    await until(lambda: gates.runs["a"])
    replica.fall_behind()
    following = asyncio.create_task(collect(kept.events(follow=True)))
    doomed = asyncio.create_task(lost.send("lost"))
    gates.open.add("a")
    await until(lambda: gates.runs["b"] and gates.runs["never"])
    await (
        restart_supervisor(runtime, replica.take_over)
        if supervisor_too
        else asyncio.to_thread(replica.take_over)
    )

    for task in (doomed, following):
        with pytest.raises(StoreError, match="lost its newest commits"):
            await task
    with pytest.raises(NotFound):
        await lost.summary()
    await until(lambda: gates.runs["b"] == 2)
    gates.open.add("b")
    assert (await sending).text == "Done."
    results = [event.outcome for event in await collect(kept.events()) if event.type == "tool_result"]
    assert (results[0], len(results), gates.runs["a"]) == ("unknown", 2, 1)


async def test_failover_that_loses_nothing_disturbs_nothing(start, replica):
    gates = Gates()
    agent = Agent("clerk", tools=[gates.tool])
    runtime = await start(agent, play=lambda r: r.last.text if r.results else call("work", gate="a"))
    sending = asyncio.create_task(runtime.conversation().send("Go"))
    await until(lambda: gates.runs["a"])
    replica.fall_behind()
    await asyncio.to_thread(replica.take_over)
    await runtime.conversations()
    gates.open.add("a")
    assert ((await sending).text, gates.runs["a"]) == ("a done", 1)


@pytest.mark.parametrize("address", ["inline", *slow(None)])
async def test_replica_is_promoted_under_load(start, replica, address):
    def play(request):
        if request.agent == "worker":
            return "Checked."
        asked = [seen.text for seen in request.seen if seen.text.startswith("message")][-1]
        return f"re {asked}" if request.last in request.results else assign("worker", "Check")

    agents = Agent("lead", workers=["worker"]), Agent("worker")
    runtime = await start(*agents, play=play, address=address, runtime={"shards": 2})
    phase, answered = "replicated", {id: [] for id in map("case-{}".format, range(12))}

    async def talk(id):
        for number in count():
            if phase == "over":
                return
            began, text = phase, f"message {number}"
            try:
                assert (await runtime.conversation(id).send(text)).text == f"re {text}"
                answered[id].append((text, began, phase))
            except StoreError as error:
                assert "lost its newest commits" in str(error)

    async def two_turns_each():
        def is_done():
            for task in talking:
                assert not task.done(), task.result()
            return all(sum(began == phase for _, began, _ in turns) >= 2 for turns in answered.values())

        await until(is_done, seconds=120)

    talking = [asyncio.create_task(talk(id)) for id in answered]
    await two_turns_each()
    phase = "changing"
    await asyncio.to_thread(replica.fall_behind)
    phase = "lagging"
    await two_turns_each()
    phase = "changing"
    await asyncio.to_thread(replica.take_over)
    phase = "promoted"
    await two_turns_each()
    phase = "over"
    await asyncio.gather(*talking)
    assert not any(actor.restarts for actor in (await runtime.status()).actors)

    runtime = await start(*agents)
    for id, turns in answered.items():
        chat = runtime.conversation(id)
        texts = [entry.text for entry in await chat.transcript() if entry.text != "Checked."]
        stored = texts[::2]
        assert texts[1::2] == [f"re {text}" for text in stored] and len(set(stored)) == len(stored)
        for text, began, ended in turns:
            if ended in ("replicated", "promoted", "over") and began != "changing":
                assert text in stored
            elif began == ended == "lagging":
                assert text not in stored
        assert (await chat.summary()).status == "idle"
