"""A call that has waited, or is made again, is judged by the team and the data as they are now."""

import asyncio
import json
import os
import signal
import sys
from pathlib import Path
from typing import Annotated
from uuid import UUID, uuid4

import psutil
import pytest
from helpers import until
from later_kit import at_rest
from pydantic import Field

from callboard import Agent, Blocked, Context, Handoff, MCPServer, ToolCall, tool, workflow
from callboard.testing import call

REFUND = call("refund", cents=900)


def desk(notes, hangs=False, guardrails=(), **terms):
    async def refund(ctx: Context, cents: int) -> str:
        with notes.open("a") as file:
            print(cents, ctx.key, file=file)
        await asyncio.sleep(100 if hangs else 0)
        return "Refunded."

    return Agent("a", tools=[tool(refund, **terms)], tool_guardrails=guardrails)


def refunds(notes):
    return [tuple(line.split()) for line in notes.read_text().splitlines()]


def refunding(request):
    return request.results[0].text if request.results else REFUND if request.last.text == "Go" else "Noted."


@pytest.fixture
def notes(tmp_path):
    (path := tmp_path / "refunds").touch()
    return path


async def open_approval(chat):
    async def is_settled():
        summary = await chat.summary()
        return summary.approvals or (summary.status == "idle" and not summary.background)

    await until(is_settled)
    (approval,) = (await chat.summary()).approvals
    return approval


@pytest.mark.parametrize(
    ("background", "edit", "address"),
    [
        (False, None, "inline"),
        (True, None, "inline"),
        (False, {"cents": 9_999}, "inline"),
        (False, None, None),
    ],
)
async def test_a_users_verdict_does_not_run_what_now_needs_staff(start, notes, background, edit, address):
    terms = {"approval": True, "background": background}
    runtime = await start(desk(notes, approver="user", **terms), play=refunding)
    (first,) = (await runtime.conversation("c").send("Go")).approvals
    chat = (await start(desk(notes, **terms), address=address)).conversation("c")
    await chat.decide(first.id, approve=True, arguments=edit)
    second = await open_approval(chat)
    assert (second.approver, second.arguments, refunds(notes)) == ("staff", edit or {"cents": 900}, [])
    await chat.decide(second.id, approve=True)
    await at_rest(chat)
    assert [cents for cents, _ in refunds(notes)] == [str(second.arguments["cents"])]


@pytest.mark.parametrize(
    ("before", "after"), [("user", {}), ("staff", {"approval": True, "approver": "user"})]
)
async def test_a_verdict_stands_if_the_tool_needs_no_more(start, notes, before, after):
    runtime = await start(desk(notes, approval=True, approver=before), play=refunding)
    (approval,) = (await runtime.conversation("c").send("Go")).approvals
    chat = (await start(desk(notes, **after))).conversation("c")
    assert (await chat.decide(approval.id, approve=True)).text == "Refunded."


async def interrupt(start, notes, **terms):
    chat = (await start(desk(notes, hangs=True, on_crash="retry", **terms), play=refunding)).conversation("c")
    if terms.get("approval"):
        (approval,) = (await chat.send("Go")).approvals
        running = asyncio.create_task(chat.decide(approval.id, approve=True))
    else:
        running = asyncio.create_task(chat.send("Go"))
    await until(lambda: refunds(notes))
    running.cancel()


def cap(ctx, call):
    raise Blocked("Too much.")


def halve(ctx, call):
    return ToolCall("refund", {"cents": call.arguments["cents"] // 2})


@pytest.mark.parametrize("guardrail", [cap, halve])
async def test_a_retry_that_a_guardrail_stops_has_an_unknown_outcome(start, notes, guardrail):
    await interrupt(start, notes)
    chat = (await start(desk(notes, guardrails=[guardrail], on_crash="retry"))).conversation("c")
    assert "unknown" in (await chat.wait()).text and len(refunds(notes)) == 1


@pytest.mark.parametrize(
    ("before", "approve"), [({}, True), ({}, False), ({"approval": True, "approver": "user"}, True)]
)
async def test_a_retry_waits_for_an_approval_that_it_lacks(start, notes, before, approve):
    await interrupt(start, notes, **before)
    chat = (await start(desk(notes, approval=True, on_crash="retry"))).conversation("c")
    (approval,) = (await chat.wait()).approvals
    assert "may have taken effect" in approval.reason and len(first := refunds(notes)) == 1
    reply = await chat.decide(approval.id, approve=approve)
    assert ("Refunded." if approve else "unknown") in reply.text
    assert refunds(notes) == first * (1 + approve)


@pytest.mark.parametrize("terms", [{"approval": True}, {"guardrails": [halve]}])
async def test_a_retry_under_the_same_team_runs_as_before(start, notes, terms):
    await interrupt(start, notes, **terms)
    chat = (await start(desk(notes, on_crash="retry", **terms))).conversation("c")
    assert "Refunded." in (await chat.wait()).text
    first, second = refunds(notes)
    assert first == second


def calling(*calls):
    return lambda request: "Sorry." if request.results or request.agent == "b" else list(calls)


def is_verified(ctx):
    return ctx.data["verified"]


def revoke(ctx: Context) -> None:
    ctx.data["verified"] = False


@pytest.mark.parametrize("sibling", [REFUND, call("revoke")])
async def test_a_handoff_whose_condition_has_ended_is_refused(start, notes, emulator, sibling):
    tools = [*desk(notes, approval=True).tools, revoke]
    first = Agent("a", tools=tools, handoffs=[Handoff("b", when=is_verified)])
    runtime = await start(first, Agent("b"), play=calling(sibling, call("transfer_to_b")))
    reply = await (chat := runtime.conversation()).send("Go", data={"verified": True})
    if sibling is REFUND:
        await chat.set_data({"verified": False})
        reply = await chat.decide(reply.approvals[0].id, approve=True)
    assert reply.agent == "a" and "transfer_to_b" in emulator.requests[-1].results[-1].text


async def test_a_condition_is_read_again_while_a_sibling_keeps_the_job_running(start, notes):
    has_begun, may_end = asyncio.Event(), asyncio.Event()

    async def linger() -> None:
        has_begun.set()
        await may_end.wait()

    tools = [*desk(notes, approval=True, when=is_verified).tools, linger]
    runtime = await start(Agent("a", tools=tools), play=calling(REFUND, call("linger")))
    await (chat := runtime.conversation()).post("Go", data={"verified": True})
    await has_begun.wait()
    await chat.set_data({"verified": False})
    (approval,) = (await chat.summary()).approvals
    asyncio.get_running_loop().call_later(0.2, may_end.set)
    assert (await chat.decide(approval.id, approve=True)).text == "Sorry." and not refunds(notes)


def server(guardrails=(), **properties):
    schema = {
        "type": "object",
        "properties": {"cents": {"type": "integer"}, **properties},
        "$defs": {
            "Card": {"type": "object", "properties": {"fee": {"default": 500}}},
            "Rule": {"type": "object", "properties": {"not": {"$ref": "#/$defs/Rule", "default": {}}}},
        },
    }
    command = [sys.executable, Path(__file__).with_name("echo_server.py"), json.dumps(schema)]
    return Agent("a", tools=[MCPServer(command, approval=True)], tool_guardrails=guardrails)


def echoing(request):
    return request.results[0].text if request.results else call("echo", cents=9, cards=[{}])


CARDS = {"type": "array", "items": {"anyOf": [{"type": "null"}, {"$ref": "#/$defs/Card"}]}}


@pytest.mark.parametrize(
    ("added", "edit", "shown"),
    [
        ({"fee": {"default": 500}}, None, {"fee": 500}),
        ({"fee": {"default": 500}}, {"cents": 9, "cards": [{}]}, {"fee": 500}),
        ({"cards": CARDS}, None, {"cards": [{"fee": 500}]}),
    ],
)
async def test_a_default_that_a_server_has_added_is_shown_before_it_runs(start, added, edit, shown):
    (first,) = (await (await start(server(), play=echoing)).conversation("c").send("Go")).approvals
    chat = (await start(server(**added))).conversation("c")
    (second,) = (await chat.decide(first.id, approve=True, arguments=edit)).approvals
    assert second.arguments == first.arguments | shown
    # The server fills in its own defaults, as it may tell them from what was given.
    assert json.loads((await chat.decide(second.id, approve=True)).text) == first.arguments


async def test_the_default_that_was_approved_runs_after_a_server_has_changed_it(start):
    runtime = await start(server(fee={"default": 5}), play=echoing)
    (approval,) = (await runtime.conversation("c").send("Go")).approvals
    chat = (await start(server(fee={"default": 500}))).conversation("c")
    sent = json.loads((await chat.decide(approval.id, approve=True)).text)
    assert sent == approval.arguments == {"cents": 9, "cards": [{}], "fee": 5}


async def test_nothing_runs_if_a_server_comes_back_with_another_default(start, tmp_path):
    def set_fee(fee):
        schema.write_text(json.dumps({"type": "object", "properties": {"fee": {"default": fee}}}))

    schema, pid = tmp_path / "schema", tmp_path / "pid"
    script = 'echo $$ > "$3"; exec "$0" "$1" "$(cat "$2")"'
    command = ["sh", "-c", script, sys.executable, Path(__file__).with_name("echo_server.py"), schema, pid]
    set_fee(5)
    chat = (await start(Agent("a", tools=[MCPServer(command, approval=True)]), play=echoing)).conversation()
    (approval,) = (await chat.send("Go")).approvals
    set_fee(500)
    os.kill(first := int(pid.read_text()), signal.SIGTERM)
    await until(lambda: not psutil.pid_exists(first))
    assert "Nothing ran" in (await chat.decide(approval.id, approve=True)).text
    assert (await chat.send("Go")).approvals[0].arguments["fee"] == 500


def frozen(ctx, call):
    raise Blocked("Refunds are frozen.")


def halved(ctx, call):
    return ToolCall(call.tool, {"cents": call.arguments["cents"] // 2})


@pytest.mark.parametrize(
    ("guardrail", "approval", "cents"), [(halved, False, ["450"]), (halved, True, []), (frozen, False, [])]
)
async def test_a_background_call_that_had_not_started_is_checked_again(
    start, notes, guardrail, approval, cents
):
    async def only_slow_in_the_background(ctx):
        if ctx.assignment:
            is_detached.set()
            await asyncio.Future()
        return True

    is_detached, terms = asyncio.Event(), {"background": True, "guardrails": [halved]}
    runtime = await start(desk(notes, when=only_slow_in_the_background, **terms), play=refunding)
    await runtime.conversation("c").send("Go")
    await is_detached.wait()
    chat = (
        await start(desk(notes, background=True, guardrails=[guardrail], approval=approval))
    ).conversation("c")
    if approval:
        assert (await open_approval(chat)).arguments == {"cents": 450}
    else:
        await at_rest(chat)
    assert [one for one, _ in refunds(notes)] == cents


@pytest.mark.parametrize(
    ("properties", "shown"),
    [
        ({"card": {"$ref": "#/$defs/Card", "default": {}}}, {"card": {"fee": 500}}),
        ({"cards": {"items": {"$ref": "#/$defs/Rule"}}}, {}),
        ({"cards": {"items": {"properties": {"note": {"type": "string", "default": None}}}}}, {}),
    ],
)
async def test_nested_endless_and_invalid_defaults_need_one_approval(start, properties, shown):
    chat = (await start(server(**properties), play=echoing)).conversation()
    (approval,) = (await chat.send("Go")).approvals
    assert approval.arguments == {"cents": 9, "cards": [{}]} | shown
    assert json.loads((await chat.decide(approval.id, approve=True)).text) == {"cents": 9, "cards": [{}]}


async def test_a_guardrail_may_remove_an_argument_that_has_a_default(start):
    def only_cents(ctx, call):
        return ToolCall(call.tool, {"cents": call.arguments["cents"]})

    chat = (await start(server([only_cents], cards={"default": []}), play=echoing)).conversation()
    (approval,) = (await chat.send("Go")).approvals
    assert (await chat.decide(approval.id, approve=True)).text.endswith('{"cents": 9}')


async def test_a_rewritten_call_with_a_changing_default_is_retried(start):
    ran = []

    @tool(on_crash="retry")
    async def refund(cents: int, reference: Annotated[UUID, Field(default_factory=uuid4)]):
        ran.append((cents, reference))
        await asyncio.sleep(100 if len(ran) == 1 else 0)

    def less_fee(ctx, call):
        return ToolCall("refund", call.arguments | {"cents": call.arguments["cents"] - 10})

    agent = Agent("a", tools=[refund], tool_guardrails=[less_fee])
    await (await start(agent, play=refunding)).conversation("c").post("Go")
    await until(lambda: ran)
    await (await start(agent)).conversation("c").wait()
    assert ran == [(890, ran[0][1])] * 2


async def test_a_workflow_learns_of_an_edit_from_the_tools_result(start):
    @tool(approval=True)
    def refund(cents: int) -> int:
        return cents

    @workflow(tools=[refund])
    async def settle(ctx, _):
        return f"Refunded {await ctx.call(refund, cents=5_000)}."

    (approval,) = (await (chat := (await start(settle)).conversation()).send("Go")).approvals
    assert (await chat.decide(approval.id, approve=True, arguments={"cents": 50})).text == "Refunded 50."
