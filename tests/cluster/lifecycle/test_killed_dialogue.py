"""A long run and its dialogue on real Ray, while each of its actors is killed."""

import json
import os
import signal

import pytest
from dialogue_kit import Held, ask, message, times_seen
from helpers import asked, everything, until
from later_kit import at_rest, events_of

from callboard import Agent, Limits, Worker, tool
from callboard.testing import assign, call

STEPS, WINDOW = 500, 60_000
TASK = "make test 4711 pass"


@tool(on_crash="retry")
def work(step: int) -> str:
    return "." * 700_000 + "needle" + "." * 700_000 if step == 1 else f"{step:05}," * 2_000


class Project:
    """Goes by what each request shows. The coder's steps in `stops` wait for the test."""

    def __init__(self, *stops):
        self.stops = {step: Held(call("work", step=step)) for step in stops}

    async def __call__(self, request):
        if request.instructions.startswith("You condense"):
            return "It has been working."
        if request.agent == "coder":
            return await self._code(request)
        if request.last.text == "go":
            return assign("coder", TASK)
        if request.last.text.startswith("say "):
            return message("coder-1", request.last.text.removeprefix("say "))
        return request.last.text

    async def _code(self, request):
        if request.last.name == "read_result":
            return request.last.text.splitlines()[1].partition(":")[0]
        step = max((json.loads(text).get("step", 0) for text in request.texts("call")), default=0) + 1
        if step > STEPS:
            return call("read_result", id="result-1", find="needle")
        if step == 300 and not times_seen(request, "three spaces"):
            return ask("tabs or spaces?")
        return await self.stops[step].give() if step in self.stops else call("work", step=step)


@pytest.mark.slow
async def test_a_long_run_its_corrections_and_its_question_survive_kills(start, emulator):
    project = Project(2, 100, 200, 400)
    edge = Worker("coder", supervise=True, background=True, limits=Limits(model_calls=600))
    agents = Agent("lead", workers=[edge]), Agent("coder", tools=[work])
    runtime = await start(*agents, play=project, mode={"context_window": WINDOW}, address=None)
    chat = runtime.conversation()

    async def kill(*names):
        await runtime.ready()
        for actor in (await runtime.status()).actors:
            if actor.name in names:
                os.kill(actor.pid, signal.SIGKILL)

    await chat.send("go")
    for step, write, victims in (
        (2, None, ["coder"]),
        (100, lambda: chat.send("say keep the API"), ["coder", "lead"]),
        (200, lambda: chat.tell("coder-1", "mind the docs"), ["supervisor"]),
    ):
        await project.stops[step].asked()
        if write:
            await write()
        await kill(*victims)
        project.stops[step].release()
    assert "asks: tabs or spaces?" in (await at_rest(chat))[-1]
    await kill("supervisor", "lead", "coder")
    await chat.send("say three spaces")
    await project.stops[400].asked()
    project.stops[400].release()
    count = len(emulator.requests)
    await until(lambda: len(emulator.requests) > count + 5)
    await kill("coder")  # At no chosen moment.
    assert (await at_rest(chat))[-1].endswith("is done: offset=700000")

    working = [one for one in asked(emulator, "coder") if not one.instructions.startswith("You condense")]
    assert max(len(everything(one)) for one in working) < 4 * WINDOW
    for words in (TASK, "keep the API", "mind the docs", "three spaces"):
        times = [times_seen(one, words) for one in working]
        assert times == sorted(times) and times[-1] == 1, words
    calls = [one.arguments["step"] for one in await events_of(chat, "tool_call") if one.tool == "work"]
    assert calls == list(range(1, STEPS + 1))
    assert [one.status for one in await chat.assignments()] == ["asked", "done"]
    assert {one.outcome for one in await events_of(chat, "compaction")} == {"cleared", "summarised"}
