"""A guardrail that breaks has judged nothing. Nothing passes, is lost or is told, and it is asked again."""

import re

import pytest
from helpers import asked, echo, everything
from later_kit import events_of
from workflow_kit import effect

from callboard import Agent, Blocked, TurnFailed, Worker, tool, workflow
from callboard.testing import assign, call, script, transfer


class Moderation:
    is_down = True

    def __call__(self, ctx, value):
        if self.is_down:
            raise ConnectionError(f"moderation.internal did not answer about {value}")


@pytest.fixture
def moderation():
    return Moderation()


async def fails_and_then_works(chat, moderation, message):
    seen = []
    with pytest.raises(TurnFailed, match="raised, so nothing passed") as failure:
        async for event in chat.stream(message):
            seen.append(event.model_dump_json())
    assert not isinstance(failure.value, Blocked) and failure.value.retryable
    assert "moderation.internal" not in "".join(seen)
    moderation.is_down = False
    return await chat.retry()


@pytest.mark.parametrize("kind", ["input", "tool", "output"])
async def test_a_retry_asks_it_again(start, planner, moderation, kind):
    runs = []
    planner.plans["Go"] = lambda request: call("act", what="it")
    agent = Agent("a", tools=[effect(runs)], **{f"{kind}_guardrails": [moderation]})
    reply = await fails_and_then_works((await start(agent)).conversation(), moderation, "Go")
    assert (reply.text, runs) == (
        ("Not run: the turn ended before this call could start.", [])
        if kind == "tool"
        else ("acted it", ["it"])
    )


async def test_a_handoff_loses_no_earlier_message(start, emulator, moderation):
    members = Agent("a", handoffs=["b"]), Agent("b", input_guardrails=[moderation])
    chat = (await start(*members, play=script(a=["Noted.", transfer("b")], b=["Sent."]))).conversation()
    await chat.send("I have moved")
    await fails_and_then_works(chat, moderation, "Send it")
    assert [request.texts("user") for request in asked(emulator, "b")] == [["I have moved", "Send it"]]


async def test_a_workflow_goes_on_with_its_progress_and_its_call(start, moderation):
    runs = []

    @workflow(tools=[effect(runs)], output_guardrails=[moderation])
    async def flow(ctx, message):
        await ctx.say("Working.")
        return await ctx.call("act", what=message)

    chat = (await start(flow)).conversation()
    assert (await fails_and_then_works(chat, moderation, "it")).text == "acted it" and runs == ["it"]
    assert [event.text for event in await events_of(chat, "message")] == ["Working.", "acted it"]


async def test_a_workers_retries_ask_it_again(start):
    answers = iter([ConnectionError(), None, None])

    def moderate(ctx, text):
        if error := next(answers):
            raise error

    members = Agent("a", workers=[Worker("w", retries=1)]), Agent("w", input_guardrails=[moderate])
    runtime = await start(*members, play=script(a=[assign("w", "Look"), echo], w=["Found."]))
    assert (await runtime.conversation().send("Go")).text == "Found."


@pytest.mark.parametrize("recovers", [True, False])
async def test_the_next_message_is_taken_with_the_first_if_that_can_be_judged(
    start, planner, emulator, moderation, recovers
):
    def moderate(ctx, text):
        return moderation(ctx, text) if text == "first" else None

    chat = (await start(Agent("a", input_guardrails=[moderate]))).conversation()
    with pytest.raises(TurnFailed):
        await chat.send("first")
    moderation.is_down = not recovers
    await chat.send("second")
    assert emulator.requests[-1].texts() == ["first", "second"][not recovers :]
    assert len(await events_of(chat, "warning")) == (not recovers)


async def test_all_that_a_client_can_write_passes_the_input_guardrails(start, planner, emulator):
    def no_cards(ctx, text):
        return re.sub(r"\d{16}", "[card]", text)

    card, guarded = "4242424242424242", {"input_guardrails": [no_cards], "client_tools": True}
    pay = tool(lambda: "Paid.", name="pay", approval=True, approver="user")
    planner.plans = {("a", "Go"): transfer("b"), ("b", "Go"): [call("pay"), call("look"), call("look")]}
    chat = (await start(Agent("a", handoffs=["b"]), Agent("b", tools=[pay], **guarded))).conversation()
    await chat.load([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": card}])
    reply = await chat.send("Go", client_tools=[{"name": "look", "description": card}])
    await chat.decide(reply.approvals[0].id, approve=False, reason=card)
    await chat.resolve(reply.pending[0].id, {"number": card})
    await chat.resolve(reply.pending[1].id, error=card)
    request = emulator.requests[-1]
    assert everything(request).count("[card]") == 4 and card not in str(request.body)
