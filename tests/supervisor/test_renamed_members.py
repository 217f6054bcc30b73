"""Renaming a member under an open turn repeats nothing that the turn has done."""

import pytest
from helpers import everything
from workflow_kit import effect

from callboard import Agent, Diverged, workflow
from callboard.testing import Call, call


@pytest.fixture
def runs():
    return []


@pytest.fixture
def members(emulator, runs):
    tools = [effect(runs, "refund"), effect(runs, "voucher", approval=True)]

    async def settle(ctx, message):
        await ctx.call("refund", what="49")
        return await ctx.call("voucher", what="5")

    def play(request):
        if request.agent == "triage":
            return Call(next(iter(request.tools)), "{}")
        return call("voucher", what="5") if "refund" in everything(request) else call("refund", what="49")

    def make(kind, name):
        member = workflow(settle, name=name, tools=tools) if kind == "workflow" else Agent(name, tools=tools)
        return Agent("triage", handoffs=[name]), member

    emulator.play = play
    return make


@pytest.mark.parametrize("kind", ["workflow", "agent"])
async def test_the_turn_fails_until_the_name_is_back(start, members, runs, kind):
    (approval,) = (await (await start(*members(kind, "billing"))).conversation("c").send("Go")).approvals
    chat = (await start(*members(kind, "payments"))).conversation("c")
    with pytest.raises(Diverged, match="'billing' was working on this turn"):
        await chat.decide(approval.id, approve=True)
    with pytest.raises(Diverged):
        await chat.retry()
    await (await start(*members(kind, "billing"))).conversation("c").retry()
    assert runs.count("49") == 1


async def test_the_successor_is_told_what_had_run_when_the_user_writes_again(start, members, runs):
    chat = (await start(*members("agent", "billing"))).conversation("c")
    await chat.send("Go")
    await chat.cancel()
    reply = await (await start(*members("agent", "payments"))).conversation("c").send("Hello?")
    assert (reply.agent, runs) == ("payments", ["49"])
