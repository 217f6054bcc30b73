"""Timers and batches give way to a live turn, and still finish."""

import asyncio
import time

import pytest
from helpers import collect, until

from callboard import Agent, Runtime, Team
from callboard.cluster.lifecycle.processes import SupervisorProcess
from callboard.supervisor import alarms
from callboard.supervisor.fair_queue import FairQueue

FLOOD = 400


def filled(**ranks):
    queue = FairQueue()
    for rank, items in ranks.items():
        for item in items:
            queue.put(rank, item, item)
    return queue


def drained(queue):
    return "".join(queue.take() for _ in range(len(queue)))


def test_live_work_goes_first_and_the_other_ranks_take_turns():
    queue = filled(timer="abcd", batch="xy", upkeep="u", live="12")
    assert (len(queue), queue.count("timer"), queue.first()) == (9, 4, "1")
    assert drained(queue) == "12axubycd"


def test_live_work_that_comes_late_passes_all_that_waits():
    queue = filled(timer="ab", batch="xy")
    assert queue.take() == "a"
    queue.put("live", "1", "1")
    assert drained(queue) == "1xby"


def test_a_key_that_waits_keeps_its_place_and_one_that_is_removed_loses_it():
    queue = filled(timer="abc", live="1")
    queue.put("timer", "a", "A")
    for key in ("b", "1", "unknown"):
        queue.remove(key)
    assert drained(queue) == "Ac"


@pytest.fixture
def overdue(emulator, store, monkeypatch):
    """Leaves timers in the store that all fell due while no team ran."""

    async def set_timers(count, prefix="t", **whose):
        with monkeypatch.context() as patch:
            patch.setattr(SupervisorProcess, "clock", lambda _: time.time() - 7_200)
            async with Runtime(
                Team(Agent("a"), model=emulator.model()), address="inline", store=store
            ) as runtime:
                chats = [runtime.conversation(f"{prefix}{n}", **whose) for n in range(count)]
                await asyncio.gather(
                    *(chat.load([{"role": "user", "content": "Remind me"}]) for chat in chats)
                )
                await asyncio.gather(*(chat.note("Now.", delay=3_600) for chat in chats))

    emulator.play = lambda request: "Done."
    return set_timers


async def ended(runtime, count):
    """The conversations, in the order in which their turns ended."""
    order = []
    async for event in runtime.events():
        assert event.reply.text == "Done."
        order.append(event.conversation)
        if len(order) == count:
            break
    return order


async def check_that_a_live_turn_passes(runtime, emulator):
    await until(lambda: emulator.requests)
    await runtime.conversation("live").send("Hello")
    order = await ended(runtime, FLOOD + 1)
    assert len(set(order)) == len(emulator.requests) == FLOOD + 1
    assert order.index("live") < FLOOD / 2


@pytest.mark.slow
async def test_a_live_turn_passes_a_flood_of_timers(start, emulator, overdue):
    await overdue(FLOOD)
    await check_that_a_live_turn_passes(await start(Agent("a")), emulator)


@pytest.mark.slow
async def test_a_live_turn_passes_a_flood_of_timers_on_ray(start, emulator, overdue):
    await overdue(FLOOD)
    await check_that_a_live_turn_passes(await start(Agent("a"), address=None), emulator)


@pytest.mark.parametrize("address", ["inline", None], ids=["inline", "on Ray"])
@pytest.mark.slow
async def test_a_live_turn_passes_a_flood_of_batch_items(start, emulator, address):
    runtime = await start(Agent("a"), play=lambda request: "Done.", address=address)
    await runtime.ready()
    outcomes = runtime.map([f"Row {n}" for n in range(FLOOD)], name="rows", concurrency=FLOOD)
    batch = asyncio.create_task(collect(outcomes))
    await check_that_a_live_turn_passes(runtime, emulator)
    assert len(await batch) == FLOOD


async def test_more_timers_than_a_page_holds_all_fire_once_on_every_shard(
    start, emulator, overdue, monkeypatch
):
    await overdue(12)
    monkeypatch.setattr(alarms, "_DUE_AT_ONCE", 3)
    runtime = await start(Agent("a"), runtime={"shards": 2})
    assert sorted(await ended(runtime, 12)) == sorted(f"t{n}" for n in range(12))
    assert len(emulator.requests) == 12


async def test_a_tenants_timer_passes_anothers_that_are_yet_to_be_loaded(start, overdue, monkeypatch):
    await overdue(40, tenant="large")
    await overdue(1, "small", tenant="small")
    monkeypatch.setattr(alarms, "_DUE_AT_ONCE", 10)
    assert "small0" in await ended(await start(Agent("a")), 10)
