"""The last release of format 2 wrote these samples, in both databases. They are never regenerated."""

from contextlib import closing, suppress
from datetime import UTC, datetime
from decimal import Decimal
from itertools import count

import pytest
from helpers import everything
from sample_stores import load_sample
from shop_team import ran, team

from callboard import Item, Runtime
from callboard.journal.base import Claimant
from callboard.journal.store import Store
from callboard.messages.requests import Browse, GetSpending
from callboard.supervisor.storage import snapshots


@pytest.fixture(autouse=True)
def sample(store):
    load_sample(store, "format_2_shop")


@pytest.fixture
async def runtime(store, emulator):
    emulator.play = lambda request: request.last.text
    async with Runtime(team(emulator.model()), address="inline", store=store) as opened:
        for id in ("note", None):  # Both timers are overdue, and would mix in their requests.
            await opened.conversation("timer").wait(id)
        await opened.conversation("timer").send("Thanks")
        ran.clear()
        yield opened


def test_a_reader_sees_it_all_and_does_not_migrate_it(store):
    for _ in range(2):
        with closing(Store.locate(store, "shop").open(read_only=True)) as journal:
            assert journal.format == 2
            listed = journal.browse(Browse())
            assert len(listed) == 8
            for summary in listed:
                assert snapshots.load(journal, summary.id).state.status == summary.status
            (total,) = journal.spending(GetSpending(by=()))
            assert (total.usage.model_calls, total.usage.cost) == (18, 0.003305)


async def test_a_finished_conversation_has_its_owner_words_data_and_cost(runtime, emulator):
    (found,) = await runtime.conversations(search="kettle", owner="ada")
    chat = runtime.conversation(found.id, owner="ada")
    assert [(entry.author, entry.text) for entry in await chat.transcript()] == [
        ("user", "My kettle leaks"),
        ("shop", "Hello!"),
        ("user", "Card 4242424242424242"),
        ("billing", "Billing here."),
    ]
    assert await chat.data() == {"tier": "gold", "limits": {"eur": 2.5}}
    spent = {row.owner: row.usage.cost for row in await runtime.usage(by=["owner"])}
    assert (spent["ada"], spent["bob"]) == (0.000838, 0.001047)
    await chat.send("More")
    assert "Card [redacted]" in everything(emulator.requests[-1])


async def test_an_open_approval_and_the_message_behind_it_go_on(runtime):
    chat = runtime.conversation("approval", owner="ada")
    (approval,) = (await chat.summary()).approvals
    assert (await chat.decide(approval.id, approve=True)).text == "refunded 19.90 to ada for ['6', '7']"
    assert ran == [("refund", Decimal("19.90"), "goodwill")]
    assert (await chat.wait("queued")).text == "Are you there?"


async def test_timers_fire(runtime):
    chat = runtime.conversation("timer")
    said = " ".join(entry.text for entry in await chat.transcript())
    assert said.count("Ask about order 7.") == said.count("A day later.") == 1
    assert await chat.data() == {"orders": ["7"]}


async def test_background_work_goes_on(runtime):
    chat = runtime.conversation("background", owner="bob")
    approvals = {one.tool: one.id for one in (await chat.summary()).approvals}
    assert "reshipped 7" in (await chat.decide(approvals["reship"], approve=True)).text
    assert "unlocked march" in (await chat.decide(approvals["unlock"], approve=True)).text
    assert ran == [("reship", "7"), ("unlock", "march")]


async def test_a_parked_workflow_replays_its_typed_calls_and_runs_only_the_approved_one(runtime, emulator):
    chat, asked = runtime.conversation("workflow"), len(emulator.requests)
    (approval,) = (await chat.summary()).approvals
    reply = await chat.decide(approval.id, approve=True)
    assert reply.text == "2.469135780246913578 2027-03-08T12:00:00+02:00 20.00 0.10 [1, 2.5, None] 12.50"
    ((name, change, at),) = ran
    assert (name, change.amount, change.urgent) == ("book", Decimal("2.469135780246913578"), True)
    assert at == datetime(2027, 3, 25, 8, tzinfo=UTC)
    assert len(emulator.requests) == asked


async def test_a_finished_batch_costs_nothing_and_an_open_one_takes_its_deferred_result(runtime, emulator):
    asked, items = len(emulator.requests), ["One row", Item("Two rows", key="two")]
    assert [outcome.reply.text async for outcome in runtime.map(items, name="march")] == ["Hello!"] * 2
    assert len(emulator.requests) == asked
    await runtime.resolve("RMA-7", {"damaged": True, "value": "12.50"})
    (outcome,) = [one async for one in runtime.map([Item("Inspect it", key="open")], name="april")]
    assert "12.50" in outcome.reply.text and ran == []


async def test_a_purge_by_age_removes_a_name_that_the_release_left_behind(runtime):
    assert "eve" in {row.owner for row in await runtime.usage(by=["owner"])}
    (total,) = await runtime.usage(by=[])
    assert await runtime.purge(older_than=1e12) == 0
    assert {row.owner for row in await runtime.usage(by=["owner"])} == {"", "ada", "bob"}
    assert await runtime.usage(by=[]) == [total]


def test_a_migration_that_fails_after_any_statement_leaves_format_2(store):
    for statements in count():
        with closing(Store.locate(store, "shop").open()) as journal:
            assert (journal.format, journal.unindexed()) == (2, [])
            assert [one.id for one in journal.browse(Browse(search="kettle"))] == ["finished"]
            journal._query = failing_after(statements, journal._query)
            with suppress(ZeroDivisionError):
                journal.claim(Claimant(shard=0, run="next", attempt=0), take_over=True)
                del journal._query  # Closing makes a query too.
                break
    with closing(Store.locate(store, "shop").open(read_only=True)) as journal:
        assert (journal.format, len(journal.unindexed())) == (3, 8) and statements > 8


def failing_after(statements, query):
    left = iter(range(statements))

    def failing(*arguments):
        rows = query(*arguments)
        if next(left, None) is None:
            raise ZeroDivisionError
        return rows

    return failing
