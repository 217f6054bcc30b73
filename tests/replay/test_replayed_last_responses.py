"""A cut excuses what had yet to come, but no change in the response that both sides were acting on."""

from dataclasses import replace

import pytest
from dialogue_kit import Crew, Held
from later_kit import at_rest
from test_replayed_cut_offs import pay
from test_replayed_dialogues import act, gate
from test_replayed_parallel_waits import approvals, cancel
from workflow_kit import effect

from callboard import Agent, Team, Worker
from callboard.testing import assign, call, replay, save_conversations

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("cut", ["worker", "background worker", "turn"])]

BUILD, A, B = call("build"), act("a"), act("b")


@pytest.fixture
def difference(start, emulator, store, tmp_path, cut):
    """Records a coder that is cut off after its replies. Gives a function that replays it with others."""

    async def record(*replies):
        (building, build), stuck = gate(), Held("never")
        tools = {"build": build, "pay": pay, "act": effect([])}

        def members(**edits):
            lead = Agent("lead", workers=[Worker("coder", background=cut == "background worker")])
            edited = [replace(one, **edits.get(name, {})) for name, one in tools.items()]
            return lead, Agent("coder", tools=edited, workers=["tester"]), Agent("tester")

        def again(*replies, **edits):
            crew.replies = {"lead": [assign("coder", "fix")], "coder": list(replies)}
            team = Team(*members(**edits), model=emulator.model())
            (one,) = replay(team, *save_conversations(team, tmp_path / "saved", store=store)).conversations
            return one.difference and (one.difference.before, one.difference.after)

        crew = Crew(lead=[assign("coder", "fix")], coder=[*replies, stuck])
        chat = (await start(*members(), play=crew)).conversation()
        await chat.post("go")
        if call("pay") in replies[-1]:
            await approvals(chat, 1)
        else:
            await (building if BUILD in replies[-1] else stuck).asked()
        await (chat.cancel() if cut == "turn" else cancel(chat, 0))
        await at_rest(chat)
        return again

    return record


@pytest.mark.parametrize("first", [BUILD, A, call("pay")], ids=["in a tool", "in a model call", "waiting"])
async def test_one_call_more_or_fewer_is_reported(difference, first):
    again = await difference([first, B])
    assert not again([first, B])
    assert again([first]) == ('coder calls act({"what": "b"})', "nothing more")
    assert again([first, B, act("c")]) == ("nothing more", 'coder calls act({"what": "c"})')
    assert again([first, B, assign("tester", "test")]) == ("nothing more", "coder assigns work to tester")


async def test_the_same_calls_in_fewer_responses_are_no_change(difference):
    again = await difference([A], [B, BUILD])
    assert not again([A, B], [BUILD])
    assert not again([A, B, BUILD])


async def test_an_approval_that_is_no_longer_asked_for_is_reported(difference):
    again = await difference([call("pay")])
    found = again([call("pay")], pay={"approval": False})
    assert found == ("coder asks for approval of pay({})", "nothing more")


async def test_a_new_approval_of_the_call_that_was_cut_off_is_reported(difference):
    again = await difference([BUILD])
    assert "approval of build" in again([BUILD], build={"approval": True})[1]
