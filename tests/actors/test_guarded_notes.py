"""A note is no way round an input guardrail, however it reaches the agent."""

import re

import pytest
from helpers import asked

from callboard import Agent, Blocked, Handoff, Person, Worker, filters, tool
from callboard.testing import assign, call, script, transfer

CARD = "4242424242424242"


@tool(share=True)
def read_ticket():
    return f"My card is {CARD}"


def search():
    return f"My card is {CARD}"


@tool(share=True)
def read_log():
    return "line\n" * 30_000 + f"My card is {CARD}\n" + "line\n" * 30_000


def without_cards(ctx, text):
    return text.replace(CARD, "[card]")


def no_cards(ctx, text):
    return CARD not in text


def members(guardrail):
    workers = [Worker("billing", share=["search"]), Worker("clerk", share_result=True)]
    return (
        Agent("triage", tools=[read_ticket, search, read_log], handoffs=["billing"], workers=workers),
        Agent("billing", input_guardrails=[guardrail], handoffs=["staff"]),
        Agent("clerk"),
        Person("staff", handoffs=["billing"]),
    )


def shown_to_billing(emulator):
    return " ".join(str(request.body) for request in asked(emulator, "billing"))


@pytest.mark.parametrize("guardrail", [without_cards, no_cards])
@pytest.mark.parametrize(
    "triage",
    [
        [call("read_ticket"), transfer("billing")],
        [call("search"), assign("billing", "Check."), "Checked."],
        [assign("clerk", "Look."), transfer("billing")],
    ],
)
async def test_a_shared_result_passes_the_receivers_guardrails(start, emulator, triage, guardrail):
    play = script(triage=triage, clerk=[f"My card is {CARD}"], billing=["Done."])
    reply = await (await start(*members(guardrail), play=play)).conversation().send("Hello")
    assert reply.status == "done" and CARD not in (shown := shown_to_billing(emulator))
    assert (
        "My card is [card]" if guardrail is without_cards else ": [This message cannot be shown.]"
    ) in shown


@pytest.mark.parametrize("address", ["inline", None])
async def test_a_note_that_is_handed_on_passes_them(start, emulator, address):
    play = script(triage=["Hello.", transfer("billing")], billing=["Done."])
    chat = (await start(*members(without_cards), play=play, address=address)).conversation()
    await chat.send("Hello")
    await chat.wait(await chat.note(f"My card is {CARD}"))
    assert "My card is [card]" in (shown := shown_to_billing(emulator)) and CARD not in shown


async def test_a_note_that_came_during_a_takeover_passes_them(start, emulator):
    play = script(triage=[transfer("billing")], billing=["Hello.", "Done."])
    chat = (await start(*members(without_cards), play=play)).conversation()
    await chat.send("Hello")
    await chat.take_over("I have it.", by="Ann")
    (pending,) = (await chat.wait(await chat.note(f"My card is {CARD}"))).pending
    await chat.resolve(pending.id, "Back to you.", handoff="billing")
    assert "My card is [card]" in (shown := shown_to_billing(emulator)) and CARD not in shown


async def test_a_large_shared_result_is_read_as_they_left_it(start, emulator):
    find = call("read_result", id="result-1", find="My card")
    play = script(triage=[call("read_log"), transfer("billing")], billing=[find, "Done."])
    await (await start(*members(without_cards), play=play)).conversation().send("Hello")
    assert "My card is [card]" in (shown := shown_to_billing(emulator)) and CARD not in shown


async def test_a_blocked_outcome_still_tells_that_the_work_is_done(start, emulator):
    billing = Agent("billing", tools=[tool(search, background=True)], input_guardrails=[no_cards])
    chat = (await start(billing, play=script(billing=[call("search"), "Started.", "Done."]))).conversation()
    await chat.send("Hello")
    with pytest.raises(Blocked):
        await chat.wait((await chat.assignments())[0].id)
    await chat.send("Well?")
    assert re.search(
        r"call to search \(\w+\) is done: \[This message cannot", shown := shown_to_billing(emulator)
    )
    assert CARD not in shown


async def test_a_nested_history_loses_only_what_is_blocked(start, emulator):
    triage = Agent("triage", tools=[read_ticket], handoffs=[Handoff("billing", filter=filters.nest())])
    play = script(triage=[call("read_ticket"), "Refund it?", transfer("billing")], billing=["Done."])
    runtime = await start(triage, Agent("billing", input_guardrails=[no_cards]), play=play)
    await (chat := runtime.conversation()).send("Order 7,\nplease")
    await chat.send("Yes")
    history, newest = asked(emulator, "billing")[0].texts()
    assert history.endswith("user: Order 7,\n  please\n[This message cannot be shown.]\ntriage: Refund it?")
    assert newest == "Yes" and CARD not in shown_to_billing(emulator)


async def test_a_successor_is_still_told_what_has_run(start, emulator):
    play = script(gone=[call("search"), "Found."], heir=["Done."])
    await (await start(Agent("gone", tools=[search]), play=play)).conversation("old").send("Hello")
    heir = Agent("heir", input_guardrails=[lambda ctx, text: text == "Hello"])
    await (await start(heir, play=play)).conversation("old").send("Hello")
    assert "it had run these calls: search (ok)" in str(emulator.requests[-1].body)


async def test_an_agent_does_not_judge_a_note_twice_or_its_own_result(start):
    judged = []
    guarded = {"input_guardrails": [lambda ctx, text: judged.append((ctx.agent, CARD in text))]}
    triage = Agent("triage", tools=[read_ticket], handoffs=["billing"], **guarded)
    play = script(
        triage=[call("read_ticket"), transfer("billing"), transfer("billing")],
        billing=[transfer("triage"), "Done."],
    )
    runtime = await start(triage, Agent("billing", handoffs=["triage"], **guarded), play=play)
    await runtime.conversation().send("Hello")
    assert [agent for agent, has_card in judged if has_card] == ["billing"]
