"""Notes at a time, and notes that repeat."""

import asyncio
import time
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from dialogue_kit import Crew, Held
from helpers import echo, until
from later_kit import events_of

from callboard import (
    Agent,
    Conflict,
    Context,
    InvalidInput,
    LimitReached,
    Limits,
    Schedules,
    TurnFailed,
    tool,
)
from callboard.cluster.lifecycle.processes import SupervisorProcess
from callboard.messages.schedules import checked_schedule
from callboard.testing import call, faults

BERLIN = ZoneInfo("Europe/Berlin")
DAY = 86_400


@pytest.fixture
def clock(monkeypatch):
    """The supervisor's, which the test turns. It catches up whenever a conversation is asked about."""
    now = [datetime(2030, 1, 1, tzinfo=UTC).timestamp()]
    monkeypatch.setattr(SupervisorProcess, "clock", lambda _: now[0])
    return now


async def begun(start, *agents, play=lambda _: "ok", **options):
    chat = (await start(*(agents or [Agent("desk")]), play=play, **options)).conversation("c")
    await chat.send("hi")
    return chat


async def notes(chat):
    return [event.text for event in await events_of(chat, "note")]


def firings(start, count, **when):
    now = start.timestamp()
    schedule = checked_schedule(0, **when).anchored(now, 0)
    times = [schedule.first(now)]
    while len(times) < count:
        times.append(schedule.next(times[-1]))
    return [f"{datetime.fromtimestamp(one, BERLIN):%d %H:%M %z}" for one in times]


@pytest.mark.parametrize(
    "when", [{"cron": "0 9 * * *"}, {"every": timedelta(days=1), "at": datetime(2030, 1, 1, 9)}]
)
def test_a_daily_schedule_keeps_its_time_of_day_when_the_clocks_change(when):
    spring, autumn = datetime(2030, 3, 30, tzinfo=BERLIN), datetime(2030, 10, 26, tzinfo=BERLIN)
    assert firings(spring, 2, tz="Europe/Berlin", **when) == ["30 09:00 +0100", "31 09:00 +0200"]
    assert firings(autumn, 2, tz="Europe/Berlin", **when) == ["26 09:00 +0200", "27 09:00 +0100"]


@pytest.mark.parametrize(
    ("weekdays", "days"),
    [("SAT-SUN", [5, 6, 12]), ("wed,6-0", [2, 5, 6]), ("MON-SUN/3", [3, 6, 7]), ("SUN-SUN", [6, 13, 20])],
)
def test_a_range_of_weekdays_may_end_on_sunday(weekdays, days):
    found = firings(
        datetime(2030, 1, 1, 12, tzinfo=BERLIN), 3, cron=f"0 9 * * {weekdays}", tz="Europe/Berlin"
    )
    assert [int(one[:2]) for one in found] == days


def test_a_time_that_the_clocks_skip_or_repeat_comes_once():
    when = {"cron": "30 2 * * *", "tz": "Europe/Berlin"}
    assert firings(datetime(2030, 3, 31, tzinfo=BERLIN), 2, **when) == ["31 03:00 +0200", "01 02:30 +0200"]
    assert firings(datetime(2030, 10, 27, tzinfo=BERLIN), 2, **when) == ["27 02:30 +0200", "28 02:30 +0100"]
    assert firings(datetime(2030, 10, 27, 2, 10, fold=1, tzinfo=BERLIN), 1, **when) == ["28 02:30 +0100"]


@pytest.mark.parametrize(
    ("when", "problem"),
    [
        ({"cron": "9 o'clock"}, "no schedule"),
        ({"cron": "0 0 30 2 *"}, "no schedule"),
        ({"cron": ""}, "no schedule"),
        ({"cron": "0 9 * * *", "tz": "Berlin"}, "no time zone"),
        ({"cron": "0 9 * * *", "tz": "../etc"}, "no time zone"),
        ({"cron": "0 9 * * *", "every": 5}, "only one"),
        ({"at": datetime(2030, 1, 1)}, "has no time zone"),
        ({"at": "tomorrow"}, "must be a datetime"),
        ({"every": 0}, "every must be"),
        ({"tz": "UTC"}, "tz goes with"),
    ],
)
def test_a_wrong_time_is_refused(when, problem):
    with pytest.raises(InvalidInput, match=problem):
        checked_schedule(0, **when)


@pytest.mark.slow
async def test_a_schedule_outlasts_failures_restarts_and_the_bound_on_unprompted_turns(
    start, clock, emulator
):
    @tool
    def daily(ctx: Context) -> str:
        return ctx.schedule("Report.", cron="0 9 * * *")

    agent = Agent("desk", tools=[daily])
    chat = await begun(start, agent, play=lambda one: call("daily") if one.last.text == "hi" else "ok")
    for day in range(60):
        if day == 30:
            chat = (await start(agent)).conversation("c")
        emulator.play = lambda _, fails=day == 3: faults.quota() if fails else "ok"
        clock[0] += DAY
        if day == 3:
            with pytest.raises(TurnFailed):
                await chat.wait()
        else:
            assert (await chat.wait()).started_by == "note"
    assert await notes(chat) == ["Report."] * 60
    (timer,) = await chat.timers()
    assert (timer.due_at, timer.cron, timer.author) == (clock[0] + 9 * 3_600, "0 9 * * *", "desk")
    emulator.play = lambda one: echo(one) or call("daily")
    clock[0] += DAY
    assert (await chat.wait()).text.startswith("note_")


async def test_missed_firings_become_one_also_behind_a_turn_that_waits(start, clock, emulator):
    chat = await begun(start, Agent("desk", tools=[tool(lambda: "paid", name="pay", approval=True)]))
    await chat.note("Report.", every=60, id="report")
    clock[0] += 6_030
    await chat.wait()
    assert await notes(chat) == ["Report."]
    assert (await chat.timers())[0].due_at == clock[0] + 30

    emulator.play = lambda one: call("pay") if one.last.text == "pay" else "ok"
    (approval,) = (await chat.send("pay")).approvals
    for _ in range(5):
        clock[0] += 60
        await chat.summary()
    await chat.decide(approval.id, approve=True)
    await chat.wait()
    assert await notes(chat) == ["Report."] * 2

    (approval,) = (await chat.send("pay")).approvals
    clock[0] += 60
    await chat.cancel("report")  # With the firing that waits.
    await chat.decide(approval.id, approve=True)
    assert (await notes(chat), await chat.timers()) == (["Report."] * 2, ())


async def test_an_id_sets_its_schedule_once_and_is_free_after_a_cancel(start, clock):
    chat = await begun(start)
    nine = datetime(2030, 1, 1, 9, tzinfo=UTC)
    await chat.note("Report.", every=DAY, at=nine, id="report")
    clock[0] += DAY
    await chat.wait()
    await chat.note("Report.", every=DAY, at=nine + timedelta(days=5), id="report")
    for other in ({"every": DAY, "at": nine + timedelta(hours=1)}, {"every": 60}, {"delay": 5}):
        with pytest.raises(Conflict, match="another time"):
            await chat.note("Report.", id="report", **other)
    await chat.cancel("report")
    await chat.note("Other.", every=60, id="report")
    await chat.note("Once.", at=clock[0] + 30, id="once")
    assert [(one.id, one.text) for one in await chat.timers()] == [("once", "Once."), ("report", "Other.")]
    clock[0] += 60
    await chat.wait()
    assert await notes(chat) == ["Report.", "Once.", "Other."]
    assert await (await chat.fork()).timers() == ()
    await chat.close()
    assert await chat.timers() == ()


@pytest.mark.parametrize("address", ["inline", None])
async def test_waiting_for_a_schedule_gives_its_next_firing(start, address):
    chat = await begun(start, address=address)
    id = await chat.note("Report.", every=0.2)
    first, second = await chat.wait(id), await chat.wait(id)
    assert first.id != second.id
    assert (await chat.wait(first.id), second.text) == (first, "ok")
    waiting = asyncio.create_task(chat.wait(later := await chat.note("Later.", every=DAY)))
    await chat.cancel(later)
    assert (await waiting).status == "cancelled"


async def test_a_limit_bounds_a_tools_schedule_and_not_the_applications(start, clock):
    @tool
    def again(ctx: Context) -> str:
        return ctx.schedule("Again.", every=60)

    play = lambda one: call("again") if one.last.text == "hi" else "ok"  # noqa: E731
    chat = await begun(start, Agent("desk", tools=[again]), play=play, limits=Limits(tokens=2_000))

    async def rounds():
        for _ in range(30):
            clock[0] += 60
            await chat.wait()

    with pytest.raises(LimitReached):
        await rounds()
    await chat.cancel((await chat.timers())[0].id)
    await chat.note("Report.", every=60)
    await rounds()


async def test_a_model_sets_lists_and_cancels_a_schedule(start, emulator):
    async def does(name, **arguments):
        emulator.play = lambda one: echo(one) or call(name, **arguments)
        return (await chat.send("go")).text

    chat = await begun(start, Agent("desk", tools=[Schedules(tz="Europe/Berlin")]))
    assert f"{datetime.now(BERLIN):%Y}" in await does("current_time")
    assert "09:00:00 (Europe/Berlin)" in await does("set_schedule", text="Report.", cron="0 9 * * MON")
    assert "2040-07-01 08:00:00 (Asia/Tokyo)" in await does(
        "set_schedule", text="Go.", at="2040-07-01T08:00", tz="Asia/Tokyo"
    )
    for wrong in (
        {},
        {"cron": "* * * * * *"},
        {"at": "2020-01-01"},
        {"at": "soon"},
        {"in_seconds": 5, "tz": "Mars"},
    ):
        assert (await does("set_schedule", text="No.", **wrong)).startswith("Error: nothing was set.")
    weekly, once = await chat.timers()
    assert (weekly.tz, once.due_at) == ("Europe/Berlin", datetime(2040, 6, 30, 23, tzinfo=UTC).timestamp())
    assert f"{weekly.id}: a note that repeats (cron 0 9 * * MON" in await does("list_background_work")
    await does("cancel_background_work", id=weekly.id)
    assert await chat.timers() == (once,)


async def test_a_conversation_that_left_memory_is_woken_for_each_firing(start, emulator):
    chat = await begun(start)
    await chat.note("Report.", every=1, at=time.time() + 1)
    await start(Agent("desk"))
    await until(lambda: len(emulator.requests) >= 3)


async def test_a_firing_can_be_cancelled_or_retried_and_its_schedule_goes_on(start, clock):
    stuck = Held("never")
    chat = await begun(start, play=Crew(desk=["hi", stuck, faults.quota(), "retried", "third"]))
    await chat.note("Report.", every=60)
    clock[0] += 60
    await chat.summary()
    await stuck.asked()
    await chat.cancel()
    clock[0] += 60
    with pytest.raises(TurnFailed):
        await chat.wait()
    assert (await chat.retry()).text == "retried"
    clock[0] += 60
    assert ((await chat.wait()).text, await notes(chat)) == ("third", ["Report."] * 3)
