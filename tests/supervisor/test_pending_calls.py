import asyncio
import uuid
from datetime import date
from decimal import Decimal

import pytest
from helpers import asked, everything, outline, until
from later_kit import at_rest, events_of
from pydantic import BaseModel, Field

from callboard import (
    Agent,
    Conflict,
    Context,
    InvalidInput,
    NotFound,
    TeamError,
    ToolFailed,
    tool,
    workflow,
)
from callboard.testing import assign, call


class Inspection(BaseModel):
    damaged: bool


@pytest.fixture
def runs():
    return []


@pytest.fixture
def inspect(runs):
    def inspect(ctx: Context, order: str):
        runs.append(order)
        ctx.data["sent"] = order
        return f"R-{order}"

    return lambda **terms: tool(inspect, deferred=True, **terms)


@pytest.fixture
def returns(start, planner, inspect):
    async def open_runtime(mode=None, **terms):
        planner.plans["go"] = call("inspect", order="7")
        return await start(Agent("a", tools=[inspect(**terms)], handoffs=["b"]), Agent("b"), mode=mode)

    return open_runtime


async def test_a_call_waits_through_a_restart_and_its_result_counts_once(returns, runs, emulator, mode):
    reply = await (await returns(mode)).conversation("case").send("go")
    (pending,) = reply.pending
    assert (reply.status, pending.reference, pending.tool) == ("waiting", "R-7", "inspect")
    assert (pending.conversation, pending.agent, pending.arguments) == ("case", "a", {"order": "7"})
    runtime = await returns(mode)
    chat = runtime.conversation("case")
    assert (await runtime.pending(), await chat.data()) == ([pending], {"sent": "7"})
    first, second = await asyncio.gather(
        runtime.resolve("R-7", {"a": 1, "b": 2}, by="warehouse"), chat.resolve(pending.id, {"b": 2, "a": 1})
    )
    assert first == second == await runtime.resolve(pending.id, {"a": 1, "b": 2})
    assert (first.id, first.status, runs, await runtime.pending()) == (reply.id, "done", ["7"], [])
    assert [kind for kind, _ in outline(emulator.requests[-1])] == ["user", "call", "result"]
    assert [event.outcome for event in await events_of(chat, "resolution", "tool_result")] == ["ok", "ok"]
    for other in ({"result": {"a": 2}}, {"error": "lost"}, {"result": {"a": 1, "b": 2}, "handoff": "b"}):
        with pytest.raises(Conflict, match="already resolved"):
            await runtime.resolve("R-7", **other)


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        ({"id": "R-8"}, NotFound, "R-8"),
        ({"id": 7}, InvalidInput, "as text"),
        ({"result": {"damaged": "perhaps"}}, InvalidInput, "damaged: 'perhaps' is not of type 'boolean'"),
        ({"result": None}, InvalidInput, "does not fit"),
        ({"result": object()}, InvalidInput, "cannot be stored as JSON"),
        ({"result": "x" * 1_000_001}, InvalidInput, "the limit is"),
        ({"error": "lost"}, InvalidInput, "either a result"),
        ({"handoff": "c"}, InvalidInput, "cannot hand off to 'c'"),
        ({"by": ""}, InvalidInput, "printable"),
    ],
)
async def test_a_wrong_answer_is_refused_and_the_call_stays(returns, given, error, words):
    runtime = await returns(result=Inspection)
    chat = runtime.conversation()
    (pending,) = (await chat.send("go")).pending
    for resolve in (chat.resolve, runtime.resolve):
        with pytest.raises(error, match=words):
            await resolve(**{"id": "R-7", "result": {"damaged": True}, **given})
    with pytest.raises(NotFound):
        await chat.decide(pending.id, approve=True)
    assert await runtime.pending() == [pending]
    assert (await chat.resolve("R-7", Inspection(damaged=False))).text == '{"damaged":false}'


class Payment(BaseModel):
    amount: Decimal = Field(gt=0)
    day: date


@pytest.mark.parametrize("wrong", [{"amount": "12,50"}, {"amount": "-1"}, {"day": "31.12.2026"}])
async def test_a_result_that_fits_the_schema_but_not_the_type_is_refused(returns, wrong):
    runtime = await returns(result=Payment)
    (pending,) = (await runtime.conversation().send("go")).pending
    right = {"amount": "12.50", "day": "2026-12-31"}
    with pytest.raises(InvalidInput, match=f"does not fit the tool 'inspect': {next(iter(wrong))}: "):
        await runtime.resolve("R-7", right | wrong)
    assert await runtime.pending() == [pending]
    assert await runtime.resolve("R-7", right) == await runtime.resolve("R-7", right)


async def test_an_error_and_a_handoff(returns):
    runtime = await returns()
    for id in "12":
        await runtime.conversation(id).send("go")
    with pytest.raises(Conflict, match="Several pending calls"):
        await runtime.resolve("R-7", "fine")
    assert (await runtime.conversation("1").resolve("R-7", error="lost", by="Ann")).text == "Error: lost"
    assert [event.by for event in await events_of(runtime.conversation("1"), "resolution")] == ["Ann"]
    assert (await runtime.resolve("R-7", "fine", handoff="b")).agent == "b"


async def test_on_expiry_the_outcome_is_unknown_and_a_late_result_is_refused(returns):
    runtime = await returns(expires=0.3)
    chat = runtime.conversation()
    (pending,) = (await chat.send("go")).pending
    assert pending.expires_at == pytest.approx(pending.created_at + 0.3)
    assert "unknown: no result came in time" in (await at_rest(chat))[0]
    with pytest.raises(Conflict, match="has expired"):
        await runtime.resolve("R-7", "late")


async def test_a_cancel_lapses_it_and_a_delete_forgets_its_reference(returns, emulator):
    runtime = await returns()
    chat = runtime.conversation()
    await chat.send("go")
    await chat.cancel()
    with pytest.raises(Conflict, match="lapsed"):
        await runtime.resolve("R-7", "late")
    await chat.send("hello")
    assert "unknown" in emulator.requests[-1].texts("result")[0]
    await chat.delete()
    with pytest.raises(NotFound):
        await runtime.resolve("R-7", "late")


async def test_two_calls_and_an_approval_are_answered_in_any_order(returns, planner, runs):
    runtime = await returns(approval=lambda order: order == "8")
    planner.plans["go"] = [call("inspect", order=order) for order in "78"]
    chat = runtime.conversation()
    reply = await chat.send("go")
    reply = await chat.decide(reply.approvals[0].id, approve=True)
    assert [one.reference for one in reply.pending] == ["R-7", "R-8"]
    reply = await chat.resolve("R-8", "eight")
    assert (reply.status, [one.reference for one in reply.pending]) == ("waiting", ["R-7"])
    assert (await chat.resolve("R-7")).text == "Done. | eight"


async def test_in_the_background_it_holds_up_nothing(returns, planner):
    runtime = await returns(background=True)
    planner.plans["list"] = call("list_background_work")
    chat = runtime.conversation()
    assert (await chat.send("go")).status == "done"
    (pending,) = await until(runtime.pending)
    assert pending.handoffs == () and (await chat.send("list")).text.endswith("waits for a result for R-7")
    await chat.fork()
    assert (await runtime.resolve("R-7", "as new")).text.endswith("is done: as new")


async def test_a_workers_call_makes_its_assignment_wait(start, planner, inspect):
    planner.plans["go"], planner.replies["look"] = assign("w", "look"), [call("inspect", order="7")]
    runtime = await start(Agent("a", workers=["w"]), Agent("w", tools=[inspect()]))
    chat = runtime.conversation()
    assert (await chat.send("go")).pending[0].agent == "w"
    assert [one.status for one in await chat.assignments()] == ["waiting"]
    assert (await chat.resolve("R-7", "fine")).text == "fine"


async def test_what_the_function_asked_for_waits_for_the_result(start, planner, emulator):
    reference = uuid.uuid4()

    @tool(deferred=True, share=True)
    def verify(ctx: Context):
        ctx.handoff("b")
        return reference

    planner.plans["a", "go"] = call("verify")
    runtime = await start(Agent("a", tools=[verify], handoffs=["b"]), Agent("b"))
    assert (await runtime.conversation().send("go")).agent == "a"
    assert (await runtime.resolve(str(reference), "verified")).agent == "b"
    assert "returned: verified" in everything(asked(emulator, "b")[0])


async def test_a_function_that_fails_leaves_nothing_pending(start, planner):
    @tool(deferred=True)
    def ship():
        raise ValueError("no courier")

    planner.plans["go"] = call("ship")
    reply = await (await start(Agent("a", tools=[ship]))).conversation().send("go")
    assert (reply.text, reply.pending) == ("Error: ValueError: no courier", ())


async def test_a_workflow_gets_the_typed_result_after_a_replay_or_gives_up(start, inspect, runs):
    typed = inspect(result=Inspection)

    @workflow(tools=[typed])
    async def flow(ctx, message):
        try:
            async with asyncio.timeout(0.2 if message == "impatient" else None):
                return repr(await ctx.call(typed, order=message))
        except (TimeoutError, ToolFailed) as error:
            return type(error).__name__

    runtime = await start(flow)
    assert (await runtime.conversation().send("impatient")).text == "TimeoutError"
    for order in "12":
        await runtime.conversation().send(order)
    runtime = await start(flow)
    assert (await runtime.resolve("R-1", {"damaged": True})).text == "Inspection(damaged=True)"
    assert (await runtime.resolve("R-2", error="lost")).text == "ToolFailed"
    assert (runs, await runtime.pending()) == (["impatient", "1", "2"], [])


async def test_a_clients_tools_last_one_turn_and_replace_none_of_the_agents(start, planner, emulator, runs):
    def act():
        runs.append("own")

    schema = {"type": "object", "properties": {"to": {"type": "string"}}, "required": ["to"]}
    declared = [{"name": "navigate", "description": "Opens a page.", "parameters": schema}, {"name": "act"}]
    planner.plans["go"] = [call("navigate", to="/cart"), call("navigate"), call("act")]
    runtime = await start(Agent("a", tools=[act], client_tools=True))
    chat = runtime.conversation()
    (pending,) = (await chat.send("go", client_tools=declared)).pending
    assert (pending.resolver, pending.arguments, runs) == ("client", {"to": "/cart"}, ["own"])
    assert "opened | Error: invalid arguments" in (await chat.resolve(pending.id, "opened")).text
    await chat.send("hello")
    assert [request.tools for request in emulator.requests] == [("act", "navigate")] * 2 + [("act",)]
    await (await start(Agent("a"))).conversation().send("hello", client_tools=declared)
    assert emulator.requests[-1].tools == ()


@pytest.mark.parametrize(
    "declared",
    [
        [{"name": "a b"}],
        ["a"],
        [{"name": "a"}] * 2,
        [{"name": "a", "parameters": 5}],
        [{"name": f"t{n}"} for n in range(129)],
    ],
)
async def test_malformed_client_tools_are_refused(start, declared):
    with pytest.raises(InvalidInput, match="client"):
        await (await start(Agent("a"))).conversation().send("go", client_tools=declared)


def test_a_result_type_needs_a_deferred_tool():
    with pytest.raises(TeamError, match="needs deferred=True"):
        tool(lambda: None, name="a", result=Inspection)
