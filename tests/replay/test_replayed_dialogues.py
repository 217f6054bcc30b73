"""The model here knows only the requests of the recording, so a replay must show it just the same."""

import re

import pytest
from dialogue_kit import Crew, Held, ask, check, message
from helpers import outline, until
from later_kit import at_rest
from workflow_kit import effect, reach

from callboard import Agent, Team, Worker, tool
from callboard.testing import assign, call, replay, save_conversations

_VARYING = re.compile(r"assignment_\w+|So far: \d+ seconds")


def act(what):
    return call("act", what=what)


class Parrot:
    """Answers by the crew's script, and afterwards as it did to the same request."""

    def __init__(self, **replies):
        self.crew, self.answers, self.is_replaying = Crew(**replies), {}, False
        self.surprises = []

    async def __call__(self, request):
        key = _VARYING.sub("", repr((request.agent, request.tools, outline(request))))
        if self.is_replaying:
            if key not in self.answers:
                self.surprises.append(key)
            return self.answers.get(key, "What?")
        self.answers[key] = await self.crew(request)
        return self.answers[key]


@pytest.fixture
def talking(start, emulator, store, tmp_path):
    """Gives a conversation, and a function that replays it from a file."""

    async def open_chat(parrot, *agents, tools=None, mode=None, **edge):
        agents = agents or (Agent("lead", workers=[Worker("coder", supervise=True, **edge)]),)
        agents = (*agents, Agent("coder", tools=tools or [effect([])]))
        team = Team(*agents, model=emulator.model(**mode or {}))

        def again():
            parrot.is_replaying = True
            report = replay(team, *save_conversations(team, tmp_path / "saved", store=store))
            assert not parrot.surprises
            assert not report.changed, str(report)
            (one,) = report.conversations
            assert not one.unrecorded and one.usage_after.model_calls == one.usage_before.model_calls
            for pair in one.turns:
                assert _VARYING.sub("", pair.after) == _VARYING.sub("", pair.before)

        return (await start(*agents, play=parrot, mode=mode)).conversation("job"), again

    return open_chat


def gate():
    """A tool that runs until the test ends it."""
    held = Held("built")

    async def build():
        return await held.give()

    return held, tool(build)


async def test_questions_follow_ups_and_tells_in_the_foreground(talking, mode):
    (building, build), question, last = gate(), Held(ask("too soon?")), Held("fixed")
    parrot = Parrot(
        lead=[assign("coder", "fix"), "?", message("coder-1", "tabs"), message("coder-1", "more"), "done"],
        coder=[act("a"), call("build"), question, ask("tabs?"), last, "fixed well", "did more"],
    )
    chat, again = await talking(parrot, tools=[effect([]), build], mode=mode)
    for words, moments in (("go", [building, question]), ("tabs", [last])):
        await chat.post(words)
        for moment in moments:
            await moment.asked()
            await chat.tell("coder-1", f"mind {moment.reply}", by="ada")
            moment.release()
        await chat.wait()
    again()


async def test_a_lead_meets_its_background_worker_where_it_was(talking):
    (building, build), step, last = gate(), Held(act("b")), Held("fixed")
    parrot = Parrot(
        lead=[assign("coder", "fix"), "started"], coder=[act("a"), step, call("build"), last, "fixed well"]
    )
    chat, again = await talking(parrot, tools=[effect([]), build], background=True)
    await chat.send("go")
    for number, moment in enumerate((step, building, last)):
        await moment.asked()
        looks = [check("coder-1")] if moment is step else []
        parrot.crew.add("lead", *looks, message("coder-1", f"mind {number}"), "sent")
        await chat.send(f"tell it {number}")
        await chat.tell("coder-1", f"and mind {number}")
        moment.release()
    await at_rest(chat)
    again()


async def test_a_message_that_came_too_late_is_a_follow_up_again(talking):
    work, thinking = Held("fixed"), Held(message("coder-1", "use tabs"))
    parrot = Parrot(lead=[assign("coder", "fix"), thinking, "sent"], coder=[act("a"), work, "with tabs"])
    chat, again = await talking(parrot, background=True)
    await chat.post("go")
    await thinking.asked()
    await chat.post("meanwhile")
    work.release()
    await reach(chat, done=1)
    thinking.release()
    await at_rest(chat)
    assert [one.follows is None for one in await chat.assignments()] == [True, False]
    again()


@pytest.mark.parametrize("by", ["lead", "staff", "staff, with no note"])
async def test_a_cancelled_worker_goes_on_from_where_it_was(talking, by):
    stuck = Held("never")
    parrot = Parrot(lead=[assign("coder", "fix"), "started"], coder=[["halfway", act("a")], stuck, "fixed"])
    chat, again = await talking(parrot, background=True)
    await chat.send("go")
    await stuck.asked()
    await chat.tell("coder-1", "use tabs")
    (work,) = await chat.assignments()
    if by == "lead":
        parrot.crew.add("lead", call("cancel_background_work", id="coder-1"))
    else:
        await (chat.cancel(assignment=work.id) if by == "staff" else chat.cancel(work.id))
        await at_rest(chat)
    parrot.crew.add("lead", message("coder-1", "go on"), "sent")
    await chat.send("once more")
    await at_rest(chat)
    again()


async def test_a_worker_that_was_left_in_the_middle_of_a_call(talking):
    building, build = gate()
    parrot = Parrot(
        lead=[assign("coder", "fix"), "started", call("cancel_background_work", id="coder-1"), "stopped"],
        coder=[act("a"), call("build")],
    )
    chat, again = await talking(parrot, tools=[effect([]), build], background=True)
    await chat.send("go")
    await building.asked()
    await chat.send("stop")
    again()


async def test_a_worker_hears_of_its_own_background_workers_at_the_same_steps(talking):
    waits = [Held(act("x")), Held(act("y"))]
    first, second = Held(act("a")), Held("fixed")
    parrot = Parrot(
        lead=[assign("senior", "ship")],
        senior=[assign("coder", "fix"), waits[0], message("coder-1", "tabs"), waits[1], "shipped"],
        coder=[first, ask("tabs?"), second],
    )
    senior = Agent("senior", tools=[effect([])], workers=[Worker("coder", supervise=True, background=True)])
    tools = [effect([], approval=True)]
    chat, again = await talking(parrot, Agent("lead", workers=["senior"]), senior, tools=tools)
    await chat.post("go")
    await waits[0].asked()
    first.release()

    async def approvals():
        return (await chat.summary()).approvals

    await chat.decide((await until(approvals))[0].id, approve=True, wait=False)
    await reach(chat, asked=1)
    waits[0].release()
    await waits[1].asked()
    second.release()
    await reach(chat, done=1)
    waits[1].release()
    assert await at_rest(chat) == ["shipped"]
    again()


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.slow
async def test_large_results_are_read_and_cleared_as_before(talking, background):
    def run_tests(size: int, number: int = 0) -> str:
        return "".join(f"{at:09}," for at in range(0, size, 10))

    def read(**arguments):
        return call("read_result", id="result-1", **arguments)

    steps = [call("run_tests", size=4_000, number=number) for number in range(20)]
    parrot = Parrot(
        lead=[assign("coder", "fix")],
        coder=[call("run_tests", size=1_300_000), read(offset=700_000), *steps, read(find="000555550"), "ok"],
    )
    chat, again = await talking(
        parrot, tools=[run_tests], mode={"context_window": 20_000}, background=background
    )
    await chat.send("go")
    await at_rest(chat)
    again()


async def test_only_to_whom_a_lead_writes_is_compared(start, emulator, store):
    def lead(*replies):
        return Crew(lead=[[assign("coder", "a"), assign("coder", "b")], *replies, "done"])

    agents = Agent("lead", workers=[Worker("coder", supervise=True)]), Agent("coder")
    await (await start(*agents, play=lead(message("coder-1", "add a test")))).conversation().send("go")
    for handle, is_changed in (("coder-1", False), ("coder-2", True)):
        emulator.play = lead(message(handle, "please test it"))
        assert bool(replay(Team(*agents, model=emulator.model()), store=store).changed) == is_changed
