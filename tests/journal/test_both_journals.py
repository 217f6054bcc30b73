"""What the supervisor relies on, in SQLite and in PostgreSQL alike."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from threading import Event

import pytest
from helpers import collect
from journal_rows import marks, row

from callboard import Agent, NotFound, StoreError, tool
from callboard.journal.base import Fenced, HeldBy
from callboard.journal.store import Store
from callboard.journal.writes import Erasure
from callboard.messages.requests import Browse, ListWaiting
from callboard.testing import assign, call, faults, script, transfer


def test_rows_come_back_in_order_to_a_reader(claim, store):
    journal = claim()
    journal.write([row("a", 0, "first"), row("50% 'b'? 話", 0, "other")])
    for number in range(1, 12):
        journal.write([row("a", number, str(number))])

    with closing(Store.locate(store, "desk").open(read_only=True)) as reader:
        assert marks(reader, "a") == ["first", *map(str, range(1, 12))]
        assert marks(reader, "50% 'b'? 話") == ["other"]
        assert reader.read("unknown") == []


def test_commit_is_all_or_nothing(claim):
    journal = claim()
    journal.write([row("a", 0, "kept")])
    with pytest.raises(StoreError):
        journal.write([row("b", 0), Erasure("c"), row("a", 0, "clash")])

    assert (marks(journal, "a"), marks(journal, "b")) == (["kept"], [])
    assert [summary.id for summary in journal.browse(Browse())] == ["a"]
    journal.write([row("b", 0, "later")])
    assert marks(journal, "b") == ["later"]


def test_gap_in_a_conversation_is_reported(claim):
    journal = claim()
    journal.write([row("a", 0), row("a", 2)])
    with pytest.raises(StoreError, match="corrupt in conversation 'a'"):
        journal.read("a")


def test_listing(claim):
    journal = claim()
    journal.write([row("old", 0, status="running"), row("busy", 0, status="running", updated=2)])
    journal.write(
        [row("held", 0, status="waiting", updated=3, waits=True, due=50), row("old", 1, updated=1.5)]
    )

    def listed(**wanted):
        return [summary.id for summary in journal.browse(Browse(**wanted))]

    assert listed() == ["held", "busy", "old"]
    assert listed(limit=1, before=3) == listed(status="running") == journal.running() == ["busy"]
    assert [one.id for one in journal.list_waiting(ListWaiting(waits_for="approval"))] == ["held"]
    assert journal.due(50, 0, 9) == [("held", None)]
    assert journal.due(49.9, 0, 9) == journal.due(50, 1, 9) == []


def test_what_is_due_comes_in_pages_that_lose_none_of_the_same_moment(claim):
    journal = claim()
    due = [(10, "z"), (20, "a"), (20, "b"), (20, "c"), (30, "a2")]
    journal.write([row(id, 0, due=at) for at, id in [(31, "later"), (None, "never"), *reversed(due)]])
    pages = [[id for id, _ in journal.due(30, skip, 2)] for skip in (0, 2, 4, 6)]
    assert pages == [["z", "a"], ["b", "c"], ["a2"], []]


def test_erasing_removes_one_conversation_and_frees_its_id(claim):
    journal = claim()
    journal.write([row("a", 0), row("a", 1), row("b", 0)])
    journal.write([Erasure("a")])
    journal.scrub()

    assert (journal.read("a"), [summary.id for summary in journal.browse(Browse())]) == ([], ["b"])
    journal.write([row("a", 0, "anew")])
    assert marks(journal, "a") == ["anew"]


def test_new_life_fences_the_old_and_leaves_other_shards(claim):
    old, neighbour = claim(attempt=1), claim(shard=1, attempt=2)
    new = claim(attempt=3, take_over=False)
    with pytest.raises(Fenced):
        old.write([row("a", 0, "stale")])
    with pytest.raises(Fenced):
        claim(attempt=2, take_over=False)  # A life whose claim was held up.

    new.write([row("a", 0, "fresh")])
    neighbour.write([row("b", 0)])
    assert marks(new, "a") == ["fresh"]


def test_a_claim_takes_the_store_only_from_the_run_that_it_names(claim):
    claim("first", only_from="")
    second = claim("second", only_from="first")
    claim("second", shard=1, only_from="")
    with pytest.raises(HeldBy) as refusal:
        claim("held up", only_from="first")

    assert refusal.value.run == "second"
    second.write([row("a", 0)])


def test_new_run_fences_every_shard_of_the_old_for_good(claim):
    shards = [claim("old", shard) for shard in range(3)]
    new = claim("new")
    for shard in shards:
        with pytest.raises(Fenced, match="Another runtime has taken over"):
            shard.write([row("a", 0)])
    with pytest.raises(Fenced):
        claim("old", 2, attempt=9, take_over=False)
    new.write([row("a", 0)])


def test_nothing_of_the_old_owner_lands_after_a_claim(claim):
    def write_until_fenced(journal, conversation, started):
        with suppress(Fenced):
            for number in range(10_000):
                journal.write([row(conversation, number)])
                started.set()
                Event().wait(0.001)  # SQLite's lock is not fair.
        return number

    journal = claim()
    with ThreadPoolExecutor(1) as thread:
        for attempt in range(1, 9):
            conversation, started = f"race-{attempt}", Event()
            written = thread.submit(write_until_fenced, journal, conversation, started)
            assert started.wait(60)
            journal = claim(attempt=attempt, take_over=False)
            seen = len(journal.read(conversation))
            assert written.result() == seen == len(journal.read(conversation))


@tool(approval=True)
def refund(cents: int) -> str:
    return f"refunded {cents}"


def desk():
    billing = Agent("billing", tools=[refund], workers=["auditor"])
    return Agent("triage", handoffs=["billing"]), billing, Agent("auditor")


async def test_whole_conversation_over_two_runs(start):
    play = script(
        triage=[transfer("billing")],
        billing=[assign("auditor", "Check"), call("refund", cents=5), lambda request: request.last.text],
        auditor=["It was charged twice."],
    )
    runtime = await start(*desk(), play=play)
    assert (await runtime.conversation("case").send("Refund me")).status == "waiting"

    runtime = await start(*desk())
    chat, (approval,) = runtime.conversation("case"), await runtime.approvals()
    assert (await chat.decide(approval.id, approve=True)).text == "refunded 5"
    kinds = {event.type for event in await collect(chat.events())}
    assert kinds >= {"handoff", "assignment", "return", "approval", "tool_result", "done"}

    fork = await chat.fork("copy")
    await chat.delete()
    with pytest.raises(NotFound):
        await chat.summary()
    assert [summary.id for summary in await runtime.conversations()] == ["copy"]
    assert [entry.text for entry in await fork.transcript()] == ["Refund me", "refunded 5"]


@pytest.mark.slow
async def test_number_of_shards_changes_between_runs(start):
    ids = [f"case-{number}" for number in range(9)]

    for turn, shards in enumerate((3, 2, 4), 1):
        runtime = await start(Agent("clerk"), play=lambda _: faults.hang("never"), runtime={"shards": shards})
        for id in ids:
            await runtime.conversation(id).post(f"message {turn}")
        holding = [actor.sessions for actor in (await runtime.status()).actors if actor.role == "supervisor"]
        assert (len(holding), sum(holding)) == (shards, len(ids)) and max(holding) < len(ids)

    runtime = await start(Agent("clerk"), play=lambda request: request.last.text.upper())
    for id in ids:
        await runtime.conversation(id).wait()
        texts = [entry.text for entry in await runtime.conversation(id).transcript()]
        assert texts == [text for turn in (1, 2, 3) for text in (f"message {turn}", f"MESSAGE {turn}")]
