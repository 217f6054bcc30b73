import asyncio
from datetime import timedelta

import pytest
from helpers import collect, everything, outline, until
from later_kit import at_rest, events_of
from workflow_kit import effect

from callboard import (
    Agent,
    Blocked,
    Busy,
    Conflict,
    Context,
    ConversationClosed,
    InvalidInput,
    NotFound,
    TurnFailed,
    workflow,
)
from callboard.messages import bounds
from callboard.supervisor.storage import eviction
from callboard.testing import call


def remind(ctx: Context, text: str, delay: float = 0, fail: bool = False) -> str:
    id = ctx.schedule(text, delay=delay)
    if fail:
        raise ValueError("no")
    return id


@pytest.fixture
async def chat(start, planner):
    chat = (await start(Agent("a", tools=[remind, effect([], approval=True)]))).conversation("case")
    await chat.send("hello")
    return chat


async def test_a_note_starts_one_turn_and_is_never_the_users_words(start, planner, emulator, mode):
    chat = (await start(Agent("a"), mode=mode)).conversation()
    await chat.send("hello")
    assert [await chat.note("Parcel 7 arrived.", id="hook-1") for _ in range(2)] == ["hook-1"] * 2
    assert (await chat.wait("hook-1")).text == "heard Parcel 7 arrived."
    assert outline(emulator.requests[-1])[-1] == ("user", "[Note from application]\nParcel 7 arrived.")
    assert [entry.role for entry in await chat.transcript()] == ["user", "assistant", "assistant"]
    assert [event.text for event in await events_of(chat, "input")] == ["hello"]


@pytest.mark.parametrize("delay", [0, 60])
async def test_a_message_with_a_notes_id_is_refused_and_not_taken_for_a_repeat(chat, delay):
    await chat.note("Parcel 7 arrived.", id="event-2", delay=delay)
    with pytest.raises(Conflict, match="'event-2' is the id of a note"):
        await chat.post("Where is it?", id="event-2")


async def test_timers_fire_in_the_order_of_their_times_and_not_before(chat):
    late, early = await chat.note("late", delay=0.6), await chat.note("early", delay=timedelta(seconds=0.3))
    assert (await chat.summary()).timers == 2
    assert await at_rest(chat) == ["re hello", "heard early", "heard late"]
    due = {event.turn: event.due_at for event in await events_of(chat, "scheduled")}
    assert [(e.turn, e.at >= due[e.turn]) for e in await events_of(chat, "note")] == [
        (early, True),
        (late, True),
    ]


@pytest.mark.slow
async def test_a_timer_is_in_no_memory_until_its_time(start, planner, emulator, monkeypatch):
    async def is_forgotten():
        return not any(actor.sessions for actor in (await runtime.status()).actors)

    monkeypatch.setattr(eviction, "IDLE_SECONDS", 0)
    monkeypatch.setattr(eviction, "WAITING_SECONDS", 0)
    runtime = await start(Agent("a"))
    await runtime.conversation("case").send("hello")
    await runtime.conversation("case").note("wake", delay=5)
    await until(is_forgotten)
    assert len(emulator.requests) == 1
    await until(lambda: len(emulator.requests) == 2)


async def test_a_note_waits_behind_an_open_approval(chat, planner):
    planner.plans["pay"] = call("act", what="pay")
    (approval,) = (await chat.send("pay")).approvals
    note = await chat.note("meanwhile", delay=0.05)
    assert (await chat.wait(note)).status == "waiting"
    assert [(event.turn, event.entry.role) for event in await events_of(chat, "queued")] == [(note, "note")]
    await chat.decide(approval.id, approve=True)
    assert (await at_rest(chat))[1:] == ["acted pay", "heard meanwhile"]


async def test_a_cancelled_timer_never_fires_and_closing_ends_the_rest(chat):
    first, second = [await chat.note(text, delay=600) for text in "ab"]
    waiting = asyncio.create_task(chat.wait(first))
    await chat.cancel(first)
    assert (await waiting).status == "cancelled"
    assert await chat.note("a", id=first, delay=600) == first and (await chat.summary()).timers == 2
    await chat.close()
    assert (await chat.wait(second)).status == "cancelled"
    summary = await chat.summary()
    assert (summary.timers, summary.turns, summary.error) == (0, 1, None)
    with pytest.raises(ConversationClosed):
        await chat.note("more")


async def test_a_tool_schedules_only_if_it_succeeds(chat, planner):
    planner.plans = {"ok": call("remind", text="ping", delay=0.2), "bad": call("remind", text="x", fail=True)}
    await chat.send("bad")
    id = (await chat.send("ok")).text
    assert (await chat.wait(id)).text == "heard ping"
    assert [(event.entry.author, event.text) for event in await events_of(chat, "note")] == [("a", "ping")]


async def test_only_a_tool_may_schedule(start, planner):
    chat = (await start(Agent("a", instructions=lambda ctx: ctx.schedule("again")))).conversation()
    with pytest.raises(TurnFailed, match="works only in a tool"):
        await chat.send("hello")


async def test_the_model_lists_and_cancels_its_notes_and_not_the_applications(start, planner):
    planner.plans = {"set": call("remind", text="ping", delay=600), "list": call("list_background_work")}
    chat = (await start(Agent("a", tools=[remind, effect([], background=True)]))).conversation()
    id = (await chat.send("set")).text
    await chat.note("private", delay=600)
    listed = (await chat.send("list")).text
    assert listed.startswith(f"{id}: a note, due in") and "private" not in listed
    planner.plans["stop"] = call("cancel_background_work", id=id)
    await chat.send("stop")
    assert (await chat.wait(id)).status == "cancelled" and (await chat.summary()).timers == 1


async def test_past_the_bound_a_note_is_refused_and_the_user_is_not(chat, planner, monkeypatch):
    monkeypatch.setattr(bounds, "TIMERS", 3)
    planner.plans["two"] = [call("remind", text=text, delay=600) for text in "ab"]
    for text in "ab":
        await chat.note(text, delay=600)
    _, refused = (await chat.send("two")).text.split(" | ")  # Neither call knew of the other.
    with pytest.raises(Busy, match="only 3 notes"):
        await chat.wait(refused)
    with pytest.raises(Busy, match="only 3 notes"):
        await chat.note("c")
    assert (await chat.send("two")).text.count("only 3 notes") == 2
    assert (await chat.summary()).timers == 3


async def test_a_tool_that_keeps_scheduling_is_stopped(start, monkeypatch):
    def play(request):
        return request.results[0].text if request.results else call("remind", text="again")

    monkeypatch.setattr(bounds, "UNPROMPTED_TURNS", 4)
    chat = (await start(Agent("a", tools=[remind]), play=play)).conversation()
    await chat.send("go")
    said = await at_rest(chat)
    assert len(said) == 5 and "4 turns have started one another with no user" in said[-1]
    await chat.note("from outside")
    assert len(await at_rest(chat)) == 10


async def test_a_note_goes_through_the_input_guardrails(start, planner, emulator):
    def guard(ctx, text):
        return False if "evil" in text else text.replace("4111", "####")

    chat = (await start(Agent("a", input_guardrails=[guard]))).conversation()
    await chat.send("hello")
    with pytest.raises(Blocked):
        await chat.wait(await chat.note("evil"))
    assert (await chat.wait(await chat.note("card 4111"))).text == "heard card ####"
    assert "evil" not in everything(emulator.requests[-1])


async def test_a_workflow_takes_a_note_as_its_message(start):
    @workflow(tools=[remind])
    async def flow(ctx, message):
        if ctx.transcript[-1].role == "user":
            await ctx.call(remind, text="follow up", delay=0.1)
        return f"{ctx.transcript[-1].role}: {message}"

    chat = (await start(flow)).conversation()
    await chat.send("hello")
    assert await at_rest(chat) == ["user: hello", "note: follow up"]


async def test_a_turn_that_nobody_asked_for_reaches_a_follower(chat):
    await chat.note("ping", delay=0.2)
    async for event in chat.events(len(await collect(chat.events())), follow=True):
        if event.type == "done":
            assert (event.reply.text, event.reply.started_by) == ("heard ping", "note")
            break


@pytest.mark.parametrize(
    "bad",
    [
        {"text": " "},
        {"text": 5},
        {"delay": -1},
        {"delay": float("nan")},
        {"delay": 1e12},
        {"delay": "2d"},
        {"id": ""},
    ],
)
async def test_a_malformed_note_is_refused(chat, bad):
    with pytest.raises(InvalidInput):
        await chat.note(**{"text": "ping", **bad})


async def test_a_note_begins_no_conversation(start):
    runtime = await start(Agent("a"))
    with pytest.raises(NotFound, match="no conversation 'nobody'"):
        await runtime.conversation("nobody").note("ping")
    assert await runtime.conversations() == []
