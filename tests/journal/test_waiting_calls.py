"""The counts of waiting calls, the inbox's pages and the feed's table, in both databases."""

import asyncio
import sqlite3
from contextlib import closing

import psycopg
import pytest
from helpers import collect
from journal_rows import row
from sample_stores import load_sample

from callboard import Agent, InvalidInput, Runtime, Team, tool
from callboard.journal.store import schema_of
from callboard.requests import ListWaiting, WaitForFeed
from callboard.testing import call


@tool(approval=True)
def pay():
    return "paid"


@tool(deferred=True)
def ship():
    return None


AGENT = Agent("a", tools=[pay, ship], client_tools=True)
LOCATE = {"name": "locate", "description": "Where the user is.", "parameters": {"type": "object"}}


def play(request):
    """Calls each tool that the message names."""
    if request.results or request.last.text == "hello":
        return "Done."
    return [call(name) for name in request.last.text.split()]


def select(store, query):
    is_file = "://" not in store
    with closing(sqlite3.connect(store) if is_file else psycopg.connect(store)) as db:
        return db.execute(query.replace("@", "" if is_file else f"{schema_of('a')}.")).fetchall()


async def counted(runtime):
    """The counts, once they are seen to agree with every list."""
    summaries = await runtime.conversations(limit=None)
    approvals = [one for summary in summaries for one in summary.approvals]
    pending = [one for summary in summaries for one in summary.pending]
    for_clients = [one for one in pending if one.resolver == "client"]
    assert {one.id for one in await runtime.approvals()} == {one.id for one in approvals}
    assert {one.id for one in await runtime.pending()} == {one.id for one in pending}
    for_staff = {one.conversation for one in approvals + pending if one not in for_clients}
    assert sorted(one.id for one in await runtime.inbox()) == sorted(for_staff)
    counts = await runtime.waiting()
    assert counts == (len(approvals), len(pending), len(for_clients))
    return counts


async def test_the_counts_follow_answers_cancels_forks_deletes_and_restarts(start):
    runtime = await start(AGENT, play=play, runtime={"shards": 3})
    assert await counted(runtime) == (0, 0, 0)
    said = {
        "both": "pay pay ship",
        "cancelled": "pay",
        "closed": "ship",
        "deleted": "pay ship",
        "own": "locate",
    }
    for id, text in said.items():
        await runtime.conversation(id).send(text, client_tools=[LOCATE])
    await runtime.conversation("purged", owner="ada").send("pay locate", client_tools=[LOCATE])
    assert await counted(runtime) == (5, 5, 2)

    chat = runtime.conversation("both")
    await chat.decide((await chat.summary()).approvals[0].id, approve=True)
    assert await counted(runtime) == (4, 5, 2)
    await runtime.conversation("cancelled").cancel()
    await runtime.conversation("closed").close()
    await runtime.conversation("cancelled").fork()
    assert await counted(runtime) == (3, 4, 2)

    # Other shards now take out what the first ones counted.
    runtime = await start(AGENT, runtime={"shards": 2})
    chat = runtime.conversation("both")
    await chat.resolve((await chat.summary()).pending[0].id, "sent")
    assert await counted(runtime) == (3, 3, 2)
    await runtime.conversation("deleted").delete()
    assert await counted(runtime) == (2, 2, 2)
    await runtime.conversation("deleted").send("pay")
    await runtime.purge(owner="ada")
    assert await counted(runtime) == (2, 1, 1)


@pytest.mark.parametrize(
    ("sample", "name", "expected"), [("format_1", "triage", (1, 0, 0)), ("format_2_shop", "shop", (4, 1, 0))]
)
async def test_an_older_store_has_the_same_counts_before_and_after_its_migration(
    store, sample, name, expected
):
    load_sample(store, sample)
    team = Team(Agent("a"), name=name, model="unused")
    async with Runtime.open_store(team, store) as runtime:
        assert await counted(runtime) == expected
    async with Runtime.open_store(team, store, take_over=True) as runtime:
        assert await counted(runtime) == expected
        for summary in await runtime.inbox():
            await runtime.conversation(summary.id).delete()
        assert await counted(runtime) == (0, 0, 0)


async def test_the_inbox_comes_in_pages_and_an_answer_in_between_skips_nobody(start):
    runtime = await start(AGENT, play=play)
    for id, text in zip(
        "gfxedycba", ["pay", "ship", "hello", "pay", "pay", "locate", "ship", "pay", "pay"], strict=True
    ):
        await runtime.conversation(id).send(text, client_tools=[LOCATE])
    first = await runtime.inbox(limit=3)
    await runtime.conversation("g").decide(first[0].approvals[0].id, approve=True)
    second = await runtime.inbox(after=first[-1], limit=3)
    third = await runtime.inbox(after=second[-1], limit=3)
    assert ["".join(one.id for one in page) for page in (first, second, third)] == ["gfe", "dcb", "a"]
    assert await runtime.inbox(after=third[-1]) == []
    for wrong in ({"limit": 0}, {"limit": None}, {"limit": 2**31}, {"after": "a"}):
        with pytest.raises(InvalidInput, match=next(iter(wrong))):
            await runtime.inbox(**wrong)


def test_a_page_may_end_among_conversations_of_the_same_moment(claim):
    journal = claim()
    journal.write([row(id, 0, status="waiting", updated=5, waits=True) for id in "cab"])
    pages = [journal.list_waiting(ListWaiting(waits_for="staff", after=(5, id), limit=2)) for id in ("", "b")]
    assert [[one.id for one in page] for page in pages] == [["a", "b"], ["c"]]


async def test_deleted_conversations_leave_one_row_of_the_feed_and_an_old_cursor_goes_on(start, store):
    runtime = await start(AGENT, play=play)
    for id in ("kept", *"abcde"):
        await runtime.conversation(id).send("hello")
    *_, newest = await collect(runtime.events(follow=False))
    for id in "ebdac":
        await runtime.conversation(id).delete()
    assert select(store, "SELECT conversation FROM @feed ORDER BY number") == [("kept",), ("",)]
    runtime = await start(AGENT)
    await runtime.conversation("next").send("hello")
    assert [one.conversation for one in await collect(runtime.events(newest.cursor, follow=False))] == [
        "next"
    ]


async def test_a_wait_for_the_feed_is_answered_by_the_next_item_and_not_before(start, monkeypatch):
    monkeypatch.setattr("callboard.supervisor.requests.reads._FEED_SECONDS", 3_600)
    runtime = await start(AGENT, play=play)
    seen = await runtime.ask(WaitForFeed())
    waiting = asyncio.create_task(runtime.ask(WaitForFeed(seen=(seen,))))
    for number in range(5):  # Commits that add nothing to the feed.
        await runtime.conversation("c").set_data({"n": number})
    assert not waiting.done()
    await runtime.conversation("c").send("hello")
    assert (mark := await waiting) > seen
    assert await runtime.ask(WaitForFeed(seen=(seen,))) == mark


async def test_a_follower_hears_from_every_shard_also_through_the_store(start, store, monkeypatch):
    monkeypatch.setattr("callboard.supervisor.requests.reads._FEED_SECONDS", 3_600)
    runtime = await start(AGENT, play=play, runtime={"shards": 3})
    async with Runtime.open_store(runtime.team, store) as stored:
        followers = [runtime.events(), stored.events()]
        for id in "abcdef":
            heard = asyncio.gather(*map(anext, followers))
            await runtime.conversation(id).send("hello")
            assert [event.conversation for event in await heard] == [id, id]
        for follower in followers:
            await follower.aclose()
