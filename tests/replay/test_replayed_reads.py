"""Code that reads `ctx.files` outside a tool finds in a replay what it found then."""

import asyncio

import pytest
from files_kit import results, write

from callboard import Agent, Blocked, Team, Worker, Workspace, tool
from callboard.actors.files import kept_reads
from callboard.testing import assign, call, replay

pytestmark = pytest.mark.slow


async def with_plan(ctx):
    return f"{await ctx.files.list()} {await ctx.files.get('plan')!r}"


def instructions(emulator):
    found = [(one.agent, one.instructions, sorted(one.tools)) for one in emulator.requests]
    emulator.requests.clear()
    return found


@tool(when=lambda ctx: ctx.files.info("go") is not None)
def ship() -> str:
    return "shipped"


async def test_instructions_and_conditions_see_each_file_as_it_was(start, emulator, replayed, store):
    def play(request):
        if request.agent == "clerk":
            return "read"
        steps = [write("plan", "second"), write("go", ""), call("ship"), assign("clerk", "look")]
        return steps[len(results(request))] if len(results(request)) < len(steps) else "done"

    files = Workspace()
    members = (
        Agent("lead", instructions=with_plan, tools=[files, ship], workers=[Worker("clerk")]),
        Agent("clerk", instructions=with_plan, tools=[files]),
    )
    chat = (await start(*members, play=play)).conversation()
    await chat.files.put("plan", b"first \xff")
    await chat.send("one")
    await chat.send("two")
    await chat.files.put("plan", "third")
    await chat.files.delete("go")
    await chat.send("three")
    await chat.files.delete("plan")
    before = instructions(emulator)
    assert len({text for _, text, _ in before}) >= 4
    await replayed(*members)
    assert instructions(emulator) == before
    report = await asyncio.to_thread(replay, Team(*members, model=emulator.model()), store=store)
    assert not report.changed and instructions(emulator) == before


async def test_a_guardrail_sees_the_owners_memory_as_it_was(start, replayed):
    def not_banned(ctx, text):
        if text.encode() in ctx.workspace("memory").get("banned"):
            raise Blocked("Not that.")

    desk = Agent("desk", tools=[Workspace("memory", scope="owner")], input_guardrails=[not_banned])
    chat = (await start(desk, play=lambda _: "ok")).conversation(owner="ann")
    await chat.workspace("memory").put("banned", "tea")
    await chat.send("coffee")
    await chat.workspace("memory").put("banned", "coffee")
    with pytest.raises(Blocked):
        await chat.send("coffee")
    await chat.send("tea")
    (played,) = await replayed(desk)
    assert [turn.after == "ok" for turn in played.turns] == [True, False, True]


async def test_a_content_that_was_too_large_to_keep_is_named(start, emulator, store, monkeypatch):
    monkeypatch.setattr(kept_reads, "STEP_BYTES", 3)
    desk = Agent("desk", instructions=with_plan, tools=[Workspace()])
    chat = (await start(desk, play=lambda _: "ok")).conversation()
    await chat.files.put("plan", "long")
    await chat.send("hi")
    report = await asyncio.to_thread(replay, Team(desk, model=emulator.model()), store=store)
    assert report.changed[0].unrecorded == ("desk reads the content of 'plan'",)


async def test_a_session_keeps_only_so_much_of_a_file_that_keeps_changing(
    start, emulator, store, monkeypatch
):
    monkeypatch.setattr(kept_reads, "SESSION_BYTES", 10)
    desk = Agent("desk", instructions=with_plan, tools=[Workspace()])
    for plan in ("1111", "2222", "3333"):  # Each time, the session is loaded from its log.
        chat = (await start(desk, play=lambda _: "ok")).conversation("c")
        await chat.files.put("plan", plan)
        await chat.send("hi")
    report = await asyncio.to_thread(replay, Team(desk, model=emulator.model()), store=store)
    assert [turn.unrecorded for turn in report.changed] == [("desk reads the content of 'plan'",)]
