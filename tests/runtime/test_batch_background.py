"""An item is finished only when its background work, and the turns that this starts, have ended."""

import re

import pytest
from helpers import collect

from callboard import Agent, Conflict, Context, LimitReached, Price, tool
from callboard.runtime.caller import Caller
from callboard.testing import Answer, call, faults

DOLLAR = {"input_tokens": 1_000_000, "output_tokens": 0}


@tool(approval=True, background=True)
def refund() -> str:
    return "refunded"


@tool(background=True)
def export() -> str:
    return "exported"


def play(asked):
    """Calls the tools that a message names, and repeats an outcome."""
    if asked.results:
        return "Under way."
    return [
        call(name)
        for name in asked.last.text.split()
        if name in asked.tools and "Note" not in asked.last.text
    ] or asked.last.text


async def only(runtime, message, **options):
    (outcome,) = await collect(runtime.map([message], name="n", **options))
    return outcome


async def test_an_item_ends_with_the_last_turn_of_a_chain_of_work(start, emulator):
    @tool(background=True)
    async def mail(ctx: Context) -> str:
        ctx.schedule("Much later.", delay=86_400)
        return "mailed"

    def chained(asked):
        return call("mail") if asked.last.text.endswith("exported") else play(asked)

    runtime = await start(Agent("a", tools=[export, mail]), play=chained)
    for is_stored in (False, True):
        outcome = await only(runtime, "export")
        assert outcome.reply.text.endswith("mailed") and outcome.is_from_earlier_run == is_stored
        assert outcome.usage.model_calls == len(emulator.requests) == 5
    await runtime.conversation(outcome.conversation).send("A person talks on")
    assert (await only(runtime, "export")).reply == outcome.reply


async def test_an_item_waits_for_a_person_once_the_rest_of_its_work_has_ended(start):
    runtime = await start(Agent("a", tools=[refund, export]), play=play)
    for _ in range(2):
        waiting = await only(runtime, "refund export")
        assert waiting.reply.status == "waiting" and waiting.reply.text.endswith("exported")
    (approval,) = waiting.reply.approvals
    await runtime.conversation(waiting.conversation).decide(approval.id, approve=True, wait=False)
    reply = (await only(runtime, "refund export")).reply
    assert (reply.status, reply.approvals) == ("done", ()) and reply.text.endswith("refunded")


async def test_work_that_staff_withdraw_cancels_the_item(start):
    runtime = await start(Agent("a", tools=[refund]), play=play)
    chat = runtime.conversation((await only(runtime, "refund")).conversation)
    await chat.cancel((await chat.assignments())[0].id)
    reply = (await only(runtime, "refund")).reply
    assert (reply.status, reply.text) == ("cancelled", "Under way.")


async def test_work_that_the_agent_itself_withdraws_does_not(start):
    async def regretting(asked):
        if len(results := asked.texts("result")) == 1:
            return call("cancel_background_work", id=re.search(r"assignment_\w+", results[0])[0])
        return "Never mind." if results else play(asked)

    runtime = await start(Agent("a", tools=[refund]), play=regretting)
    for _ in range(2):
        reply = (await only(runtime, "refund")).reply
        assert (reply.status, reply.text) == ("done", "Never mind.")


async def test_a_failed_outcome_fails_the_item_and_is_retried_without_its_tool(start, emulator):
    def failing(asked):
        return play(asked) if asked.results or asked.last.text == "export" else faults.server_error()

    runtime = await start(Agent("a", tools=[export]), play=failing)
    for _ in range(2):
        assert "500" in str((outcome := await only(runtime, "export")).error)
    emulator.play = lambda _: "Mended."
    for _ in range(2):
        assert (await only(runtime, "export")).reply.text == "Mended."
    assert len(await runtime.conversation(outcome.conversation).assignments()) == 1


async def test_the_budget_counts_background_work_before_it_admits_the_next_item(start, emulator):
    def priced(asked):
        answer = play(asked)
        return Answer(answer, usage=DOLLAR) if isinstance(answer, str) else Answer(calls=answer, usage=DOLLAR)

    runtime = await start(Agent("a", tools=[export]), play=priced, model=emulator.model(price=Price(1, 1)))
    with pytest.raises(LimitReached):
        await collect(runtime.map(["export"] * 2, name="n", max_cost=3))
    (summary,) = await runtime.conversations()
    assert summary.usage.cost == 3


async def test_the_answer_belongs_to_the_team_that_heard_the_outcome(start):
    async def under(instructions):
        return await start(Agent("a", instructions=instructions, tools=[refund]), play=play)

    waiting = await only(await under("one"), "refund")
    runtime = await under("two")
    assert (await only(runtime, "refund", if_edited="rerun")).conversation == waiting.conversation
    await runtime.conversation(waiting.conversation).decide(waiting.reply.approvals[0].id, approve=True)
    assert (await only(runtime, "refund", if_edited="rerun")).reply.text.endswith("refunded")
    with pytest.raises(Conflict, match="edited"):
        await only(await under("one"), "refund")


async def test_an_item_without_background_work_takes_three_requests(start, monkeypatch):
    runtime, asked, ask = await start(Agent("a", tools=[export]), play=play), [], Caller.ask

    async def counting(self, conversation, request, **options):
        asked.append(request)
        return await ask(self, conversation, request, **options)

    monkeypatch.setattr(Caller, "ask", counting)
    for total in (3, 6):
        await only(runtime, "Hello")
        assert len(asked) == total
