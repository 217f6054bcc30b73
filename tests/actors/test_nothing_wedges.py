"""Odd values from user code, models and servers fail one turn at most, and never a shard."""

import asyncio
import os
import sqlite3
from contextlib import closing

import pytest
from helpers import asked, echo, everything, until
from pydantic import BaseModel, Field, field_validator

from callboard import (
    Agent,
    Attachment,
    Blocked,
    CallboardError,
    Context,
    Entry,
    Handoff,
    InvalidInput,
    LimitReached,
    Limits,
    ToolCall,
    TurnFailed,
    Worker,
    tool,
)
from callboard.supervisor.storage import cache
from callboard.testing import Emulator, assign, call, faults, script, transfer

IMAGE = Attachment(kind="image", url="https://example.com/a.png")


async def test_a_filter_that_forges_an_attachment_fails_by_name(start):
    def forge(entries):
        return [entries[0].model_copy(update={"attachments": (IMAGE.model_copy(update={"kind": "pdf"}),)})]

    runtime = await start(
        Agent("a", handoffs=[Handoff("b", filter=forge)]), Agent("b"), play=lambda r: transfer("b")
    )
    with pytest.raises(TurnFailed, match="The filter forge"):
        await runtime.conversation().send("hi")


@pytest.mark.parametrize("extra", [[], [Entry(role="note", text="NOTE")]], ids=["one each", "not one each"])
async def test_entries_that_a_filter_builds_afresh_all_travel_on(start, emulator, extra):
    def shout(entries):
        return [*extra, *(Entry(role=e.role, author=e.author, text=e.text.upper()) for e in entries)]

    agents = (
        Agent("a", handoffs=[Handoff("b", filter=shout)]),
        Agent("b", handoffs=["c"]),
        Agent("c", handoffs=["a"]),
    )
    chat = (
        await start(
            *agents, play=script(a=["sure?", transfer("b"), "done"], b=[transfer("c")], c=[transfer("a")])
        )
    ).conversation()
    await chat.send("yes")
    await chat.send("yes")
    assert asked(emulator, "c")[0].texts()[-3:] == ["YES", "SURE?", "YES"]
    assert "YES" not in everything(emulator.requests[-1])


async def test_a_reason_with_a_lone_surrogate_reaches_the_model(start):
    def deny(ctx, call):
        raise Blocked(os.fsdecode(b"caf\xe9.txt"))

    runtime = await start(
        Agent("a", tools=[tool(lambda: 1, name="f")], tool_guardrails=[deny]),
        play=script(a=[call("f"), echo]),
    )
    assert (await runtime.conversation().send("hi")).text.endswith("caf\ufffd.txt")


async def test_a_step_that_cannot_be_stored_fails_its_turn_alone(start, emulator):
    class Odd(BaseModel):
        text: str

        @field_validator("text")
        @classmethod
        def spoil(cls, text):
            return "\ud800" if text == "spoil" else text

    agents = Agent("a", handoffs=[Handoff("b", input=Odd)]), Agent("b")
    play = script(a=[["one", transfer("b", text="spoil")], transfer("b", text="fine")], b=["done"])
    chat = (await start(*agents, play=play)).conversation()
    with pytest.raises(TurnFailed, match="cannot be stored"):
        await chat.send("u1")
    assert (await chat.send("u2")).text == "done"
    assert emulator.requests[-1].texts()[:2] == ["u1", "u2"]


@pytest.mark.parametrize("window", [4000, None])
async def test_one_huge_message_does_not_use_up_every_later_turns_budget(start, window):
    with Emulator(lambda request: "ok", context_window=4000) as server:
        chat = (
            await start(Agent("a"), model=server.model(context_window=window), limits=Limits(model_calls=12))
        ).conversation()
        with pytest.raises(TurnFailed):
            await chat.send("x" * 950_000)
        assert (await chat.send("hi")).text == "ok"


async def test_summarising_goes_on_where_the_last_turns_budget_ended(start):
    with Emulator(lambda request: "ok", context_window=1000) as server:
        chat = (
            await start(Agent("a"), model=server.model(context_window=1000), limits=Limits(model_calls=5))
        ).conversation()
        await chat.load([{"role": "user", "content": "x" * 1500}] * 10)
        with pytest.raises(LimitReached):
            await chat.send("one")
        outcomes = [await asyncio.gather(chat.send("again"), return_exceptions=True) for _ in range(3)]
        assert outcomes[-1][0].text == "ok"


async def test_user_code_that_raises_a_base_exception_is_an_error_and_no_hang(start):
    async def cancelled(*_):
        raise asyncio.CancelledError

    async def fails():
        pytest.fail("in a tool")

    with pytest.raises(TurnFailed, match="'cancelled' of agent 'a' raised"):
        await (await start(Agent("a", input_guardrails=[cancelled]))).conversation().send("hi")
    with pytest.raises(TurnFailed, match="CancelledError"):
        await (await start(Agent("a", hooks=[cancelled]))).conversation().send("hi")
    runtime = await start(Agent("a", tools=[fails]), play=script(a=[call("fails"), echo]))
    assert "in a tool" in (await runtime.conversation().send("hi")).text


async def test_an_output_is_validated_once_from_the_models_own_words(start):
    class Price(BaseModel):
        cents: int = Field(default=0, serialization_alias="amountCents")

        @field_validator("cents")
        @classmethod
        def discount(cls, cents):
            return cents - 100

    runtime = await start(Agent("a", output=Price), play=lambda request: {"cents": 1000})
    assert (await runtime.conversation().send("hi")).output.cents == 900


async def test_data_that_parallel_writes_took_past_its_limit_spoils_no_other_tool(start):
    def fill(ctx: Context, key: str):
        ctx.data[key] = "x" * 150_000

    tools = [fill, tool(lambda: {("a", "b"): 1}, name="group")]
    play = script(
        a=[
            [call("fill", key="a"), call("fill", key="b")],
            [call("group"), call("fill", key="c")],
            echo,
            faults.hang(),
        ]
    )
    runtime = await start(Agent("a", tools=tools), play=play)
    grouped, overflowed = (await runtime.conversation().send("hi")).text.split(" | ")
    assert (grouped, "cannot be kept" in overflowed) == ('{"a,b":1}', True)
    busy = runtime.conversation()
    await busy.post("hang")
    await busy.post("one", data={"a": "x" * 150_000})
    with pytest.raises(InvalidInput, match="limit is 256,000"):
        await busy.post("two", data={"b": "x" * 150_000})


async def test_a_takeover_passes_on_neither_a_blocked_message_nor_a_workers_share(start, emulator):
    gone = Agent(
        "gone",
        tools=[tool(lambda: "SECRET", name="search")],
        workers=[Worker("w", share=["search"])],
        input_guardrails=[lambda ctx, text: "BLOCKED" not in text and text.replace("RUDE", "nice")],
    )
    chat = (
        await start(
            gone, Agent("w"), play=script(gone=[call("search"), assign("w", "t"), "ok"], w=["w"], new=["hi"])
        )
    ).conversation("c")
    await chat.send("RUDE")
    with pytest.raises(Blocked):
        await chat.send("BLOCKED")
    await (await start(Agent("new"))).conversation("c").send("anyone?")
    ran = "[Note from callboard]\ngone has left the team. "
    ran += "In this conversation it had run these calls: search (ok)."
    assert emulator.requests[-1].texts() == ["nice", "ok", ran, "anyone?"]


async def test_a_hook_that_tries_again_cannot_escape_the_budget(start, emulator):
    async def stubborn(ctx, action, proceed):
        for _ in range(3):
            await asyncio.gather(proceed(), return_exceptions=True)

    with pytest.raises(TurnFailed, match="quota"):
        await (
            (await start(Agent("a", hooks=[stubborn]), play=lambda request: faults.quota()))
            .conversation()
            .send("hi")
        )
    assert len(emulator.requests) == 1


async def test_a_cancel_that_races_the_last_step_leaves_no_session_behind(start):
    async def cancel_now(ctx):
        """Gives the cancel a head start of so many passes of the event loop, or of all that it needs."""
        races.append(asyncio.create_task(runtime.conversation(ctx.conversation_id).cancel()))
        if ctx.conversation_id == "sure":
            await asyncio.wait(races)
        else:
            for _ in range(int(ctx.conversation_id)):
                await asyncio.sleep(0)

    races = []
    runtime = await start(Agent("a"), play=lambda request: "ok", close_when=cancel_now)
    for id in [*map(str, range(8)), "sure"]:
        reply = await runtime.conversation(id).send("hi")
        await asyncio.wait(races)
        await runtime.conversation(id).delete()
    assert reply.status == "cancelled"

    async def forgotten():
        return not any(actor.sessions for actor in (await runtime.status()).actors)

    await until(forgotten, 20)


async def test_after_an_invalid_edit_the_person_is_asked_about_the_guarded_arguments_again(start):
    @tool(approval=True)
    def refund(cents: int, urgent: bool = False):
        return cents

    def cap(ctx, call):
        assert call.arguments["urgent"] is True
        return ToolCall(call.tool, call.arguments | {"cents": min(call.arguments["cents"], 100)})

    chat = (
        await start(
            Agent("a", tools=[refund], tool_guardrails=[cap]),
            play=script(a=[call("refund", cents="9999", urgent="true"), echo]),
        )
    ).conversation()
    (first,) = (await chat.send("hi")).approvals
    (again,) = (await chat.decide(first.id, approve=True, arguments={"cents": "lots"})).approvals
    assert again.arguments == first.arguments == {"cents": 100, "urgent": True}
    assert (await chat.decide(again.id, approve=True)).text.endswith(" 100")


async def test_a_refusals_words_do_not_get_past_an_output_guardrail(start):
    runtime = await start(
        Agent("a", output_guardrails=[lambda ctx, text: None]), play=lambda r: faults.refusal("SECRET")
    )
    with pytest.raises(TurnFailed, match="refused to answer") as failure:
        await runtime.conversation().send("hi")
    assert "SECRET" not in str(failure.value)


async def test_a_tool_whose_handoff_lost_is_told_so(start, emulator):
    def escalate(ctx: Context):
        ctx.handoff("c")

    agents = Agent("a", tools=[escalate], handoffs=["b", "c"]), Agent("b", handoffs=["a"]), Agent("c")
    await (
        (await start(*agents, play=script(a=[[transfer("b"), call("escalate")], "ok"], b=[transfer("a")])))
        .conversation()
        .send("hi")
    )
    assert "Not performed" in emulator.requests[-1].texts("result")[1]


async def test_a_damaged_conversation_can_be_deleted(start, store):
    await (await start(Agent("a"), play=lambda request: "ok")).conversation("c").send("hi")
    runtime = await start(Agent("a"))
    with closing(sqlite3.connect(store, isolation_level=None)) as db:
        db.execute("UPDATE records SET checksum = 0")
    await runtime.conversation("c").delete()
    assert (await runtime.conversations(), await runtime.conversation("c").transcript()) == ([], ())


@pytest.mark.parametrize("met_by", ["a step", "a request"])
async def test_a_bug_in_the_supervisor_costs_one_turn_and_no_restart(start, monkeypatch, met_by):
    def buggy(state, record, apply=cache.apply):
        apply(state, record)
        if "cursed" in repr(record):
            raise KeyError("oops")

    def play(request):
        return "cursed" if request.last.text == "Curse" else f"heard {len(request.texts('user'))}"

    monkeypatch.setattr(cache, "apply", buggy)
    runtime = await start(Agent("clerk"), play=play)
    chat = runtime.conversation("case")
    await chat.send("Hello")
    with pytest.raises(
        TurnFailed if met_by == "a step" else CallboardError, match=r"a bug in Callboard.*oops"
    ):
        await chat.send("Curse" if met_by == "a step" else "cursed")
    assert (await chat.send("Again")).text == ("heard 3" if met_by == "a step" else "heard 2")
    assert not any(actor.restarts for actor in (await runtime.status()).actors)

    in_memory = await chat.export()
    assert "cursed" not in repr(in_memory)
    assert await (await start(Agent("clerk"))).conversation("case").export() == in_memory


async def test_a_bug_in_beginning_a_queued_turn_costs_no_restart(start, monkeypatch):
    def buggy(state, record, apply=cache.apply):
        apply(state, record)
        if state.turn and state.turn.id == "cursed":
            raise KeyError("oops")

    async def hold() -> None:
        await gate.wait()

    gate = asyncio.Event()
    monkeypatch.setattr(cache, "apply", buggy)
    runtime = await start(Agent("clerk", tools=[hold]), play=script(clerk=[call("hold"), "One.", "Two."]))
    chat = runtime.conversation()
    await chat.post("First")
    await chat.post("Second", id="cursed")
    gate.set()
    with pytest.raises(TurnFailed, match="a bug in Callboard"):
        await chat.wait("cursed")
    assert (await chat.send("Third")).text == "Two."
    assert not any(actor.restarts for actor in (await runtime.status()).actors)


async def test_a_job_that_reaches_a_replica_as_it_closes_is_left_for_the_next(start, emulator):
    runtime = await start(Agent("a"), play=lambda _: "Hello.")
    actor = runtime._open.manager.pool.replicas[0].handle._actor._actor
    await runtime.conversation().send("Warm up")
    await actor.stop(0)
    given, take = [], actor._start
    actor._start = lambda frame, uplink: given.append(take(frame, uplink))
    await runtime.conversation("case").post("Hi")
    await until(lambda: given)
    assert not any(conversation == "case" for conversation, _ in actor._jobs)
    assert (await (await start(Agent("a"))).conversation("case").wait()).text == "Hello."
