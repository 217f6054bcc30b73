from decimal import Decimal

import pytest
from helpers import collect
from later_kit import events_of
from pydantic import BaseModel
from workflow_kit import effect

from callboard import Agent, Blocked, Handoff, InvalidInput, TurnFailed, Worker, filters, tool
from callboard.testing import Call, assign, call, faults, script, transfer


async def test_a_decision_says_who_and_with_which_arguments(start, planner):
    planner.plans["pay"] = call("act", what="all")
    chat = (await start(Agent("a", tools=[effect([], approval=True)]))).conversation()
    for by, edit in (("ann", {"what": "half"}), ("bob", None)):
        (approval,) = (await chat.send("pay")).approvals
        for repeater in (by, "eve"):
            await chat.decide(approval.id, approve=True, arguments=edit, by=repeater)
    decisions = await events_of(chat, "decision")
    assert [(one.by, one.arguments) for one in decisions] == [
        ("ann", {"what": "half"}),
        ("bob", {"what": "all"}),
    ]
    assert (
        decisions[0].approval.arguments == {"what": "all"}
        and decisions[0].at >= decisions[0].approval.created_at
    )


async def test_cancels_and_a_close_say_who(start, planner):
    planner.plans["go"] = [assign("w", "?a"), assign("w", "?b")]
    chat = (await start(Agent("a", workers=["w"]), Agent("w"))).conversation()
    await chat.post("go")
    await planner.asked("?a", "?b")
    await chat.cancel(assignment=(await chat.assignments())[0].id, by="ann")
    await chat.cancel(await chat.post("queued"), by="bob")
    await chat.cancel(by="cy")
    await chat.close(by="di")
    acted = [(event.type, event.by) for event in await collect(chat.events()) if event.by]
    assert acted == [("return", "ann"), ("done", "bob"), ("done", "cy"), ("closed", "di")]
    assert not any(event.by for event in await collect(chat.events(view="user")))


async def test_a_cancel_keeps_the_streamed_text_in_its_event_and_in_no_history(start):
    chat = (await start(Agent("a"), play=script(a=faults.hang("Half of this", after=2)))).conversation()
    async for event in chat.stream("go"):
        if event.delta:
            await chat.cancel()
    assert event.text.startswith("Half") and (event.reply.status, event.reply.text) == ("cancelled", "")
    assert [entry.text for entry in await chat.transcript()] == ["go"]


async def test_the_users_view_has_no_tools_workers_or_errors(start):
    play = script(
        a=[[call("act", what="secret"), assign("w", "secret")], "Done.", faults.quota()], w="secret"
    )
    chat = (await start(Agent("a", tools=[effect([])], workers=["w"]), Agent("w"), play=play)).conversation()
    seen = await collect(chat.stream("go", view="user"))
    with pytest.raises(TurnFailed) as failure:
        await collect(chat.stream("again", view="user"))
    stored = await collect(chat.events(view="user"))
    assert [event.type for event in stored] == ["input", "message", "done", "input", "failed"]
    assert "secret" not in repr(seen + stored) and str(failure.value) not in repr(stored)
    assert (await events_of(chat, "failed"))[0].usage_by_agent["a"].model_calls == 1
    with pytest.raises(InvalidInput, match="view"):
        await collect(chat.events(view="client"))


async def test_long_numbers_stay_exact_from_the_model_and_from_an_edit(start, planner):
    paid = []

    @tool(approval=True)
    def pay(amount: Decimal, account: int, rate: float = 0.5):
        paid.append((str(amount), account, rate))

    asked = '{"amount": 0.12345678901234567890123, "account": 123456789012345678901}'
    planner.plans["pay"] = Call("pay", asked)
    chat = (await start(Agent("a", tools=[pay]))).conversation()
    for edit in (None, asked.replace("0.1", "9.1")):
        (approval,) = (await chat.send("pay")).approvals
        assert approval.exact_arguments == asked.replace("}", ', "rate": 0.5}')
        for wrong in ("null", "[1]", "{", '{"amount": NaN}'):
            with pytest.raises(InvalidInput, match="arguments are"):
                await chat.decide(approval.id, approve=True, arguments=wrong)
        await chat.decide(approval.id, approve=True, arguments=edit)
    assert paid == [(f"{n}.12345678901234567890123", 123456789012345678901, 0.5) for n in (0, 9)]


async def test_a_delivery_tells_of_redacted_tasks_and_of_the_recipients_guardrails(start):
    class Why(BaseModel):
        reason: str

    def guard(ctx, text):
        return False if "evil" in text else text.replace("Ann", "A.")

    redact = filters.redact("4111")
    front = Agent(
        "a", handoffs=[Handoff("b", input=Why, filter=redact)], workers=[Worker("b", filter=redact)]
    )
    play = script(
        a=["ok", [assign("b", "Ann has 4111"), assign("b", "evil"), transfer("b", reason="4111")]],
        b=["ok"] * 2,
    )
    chat = (await start(front, Agent("b", input_guardrails=[guard]), play=play)).conversation()
    await chat.send("evil")
    await chat.send("I am Ann")
    with pytest.raises(Blocked):
        await chat.send("evil again")
    task, blocked, handoff = [
        await chat.delivery(e.envelope) for e in await events_of(chat, "assignment", "handoff")
    ]
    assert (task.text, task.is_text_redacted, task.received.text) == (
        "Ann has [redacted]",
        True,
        "A. has [redacted]",
    )
    assert (blocked.is_text_redacted, blocked.received.text) == (False, None)
    assert handoff.is_text_redacted and [entry.text for entry in handoff.received.entries] == [
        "ok",
        "I am A.",
    ]
    first, _, last = [
        await chat.delivery(f"{event.entry.id}.message") for event in await events_of(chat, "input")
    ]
    assert (first.received, last.received.entries) == (None, ())
