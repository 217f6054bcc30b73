"""Whether a conversation has failed goes by the turn that ran last, and not by the last to arrive."""

import asyncio
from contextlib import suppress

import pytest
from helpers import until
from workflow_kit import effect

from callboard import Agent, Conflict, Handoff, Person, TurnFailed
from callboard.testing import call, faults, script, transfer

DOWN = faults.HttpError(400, "outage")


@pytest.fixture
def begin(start, emulator):
    """A conversation in mid-turn, and the function that lets it go on with these answers."""

    async def begin(*answers, address="inline"):
        async def play(request):
            while not is_free:
                await asyncio.sleep(0.01)
            return left.pop(0)

        async def finish(*turns):
            is_free.append(True)
            for turn in turns:
                with suppress(TurnFailed):
                    await chat.wait(turn)
            return bool(await runtime.conversations(failed=True))

        is_free, left = [], list(answers)
        runtime = await start(Agent("a", tools=[effect([])]), play=play, address=address)
        await (chat := runtime.conversation()).post("first", id="first")
        await until(lambda: emulator.requests)
        return chat, finish

    return begin


@pytest.mark.parametrize("address", ["inline", pytest.param(None, marks=pytest.mark.slow)])
async def test_a_queued_message_fails_after_a_later_one_has_joined_the_turn_before(begin, address):
    chat, finish = await begin(call("act", what="x"), "One.", DOWN, "Two.", address=address)
    await chat.post("queued", id="queued")
    await chat.post("steering", when_busy="steer")
    assert await finish("queued")
    assert (await chat.retry()).text == "Two."


async def test_a_queued_message_succeeds_after_the_turn_that_a_later_one_joined_has_failed(begin):
    chat, finish = await begin(call("act", what="x"), DOWN, "Two.")
    await chat.post("queued", id="queued")
    await chat.post("steering", when_busy="steer")
    assert not await finish("queued")
    with pytest.raises(Conflict, match="nothing to retry"):
        await chat.retry()


async def test_a_turn_fails_after_the_message_behind_it_was_cancelled(begin):
    chat, finish = await begin(DOWN, "One.")
    await chat.cancel(await chat.post("queued"))
    assert await finish("first")
    assert (await chat.retry()).text == "One."


async def test_a_note_that_a_filter_has_lost_is_not_retried_without_it(start):
    def broken_for_notes(entries):
        return [entry for entry in entries if entry.role != "note" or 1 / 0]

    a = Agent(
        "a",
        tools=[effect([], background=True, approval=True)],
        handoffs=[Handoff("b", filter=broken_for_notes)],
    )
    play = script(a=[call("act", what="x"), transfer("b")], b=["Hello."])
    (approval,) = (
        await (chat := (await start(a, Agent("b"), play=play)).conversation()).send("Go")
    ).approvals
    with pytest.raises(TurnFailed, match="filter"):
        await chat.decide(approval.id, approve=True)
    with pytest.raises(Conflict, match="cannot bring back the note"):
        await chat.retry()


async def test_the_answer_of_a_person_who_has_left_the_team_is_refused_and_not_lost(start):
    def team(name):
        return Agent("a", handoffs=[name]), Person(name)

    runtime = await start(*team("staff"), play=lambda request: transfer("staff"))
    (pending,) = (await runtime.conversation("c").send("Help")).pending
    with pytest.raises(Conflict, match="no longer in the team"):
        await (await start(*team("support"))).conversation("c").resolve(pending.id, "Refunded.")
    assert (
        await (await start(*team("staff"))).conversation("c").resolve(pending.id, "Refunded.")
    ).text == "Refunded."
