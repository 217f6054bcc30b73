"""Files, commands, memory, skills and found tools on real Ray and both stores, while processes are killed."""

import asyncio
import os
import signal
from pathlib import Path

import pytest
from files_kit import edit, need_sandbox, results, run
from helpers import until

from callboard import Agent, Runtime, Team, Worker, Workspace, tool
from callboard.testing import assign, call

SKILLS = Path(__file__).parents[2] / "examples/skills"
STEPS = 12


def play(request):
    done = results(request)
    if request.agent == "lead":
        return "done" if done else [assign("coder", str(number)) for number in range(3)]
    name = f"{request.texts('user')[-1][-1]}.{len(done)}"
    steps = [call("load_skill", name="fixing-tests"), call("search_tools", query="weather")]
    for _ in range(STEPS // 3):
        steps += edit("log", "end", f"{name}\nend"), run(f"sleep 0.1; echo {name} >> log")
        steps.append(call("memory_edit_file", path="log", old="end", new=f"{name}\nend"))
    return steps[len(done)] if len(done) < len(steps) else "finished"


@pytest.mark.slow
@pytest.mark.timeout(400)
async def test_every_write_happens_once(emulator, each_store):
    need_sandbox()
    emulator.play = play
    tools = [Workspace(commands=True), Workspace("memory", scope="owner")]
    weather = tool(lambda: "fine", name="weather", on_demand=True)
    team = Team(
        Agent("lead", tools=tools, workers=[Worker("coder", files="write")]),
        Agent("coder", tools=[*tools, weather], skills=[SKILLS], replicas=2),
        model=emulator.model(),
    )
    async with Runtime(team, store=each_store, shards=2) as runtime:
        chat = runtime.conversation("job", owner="ann")
        for name in ("files", "memory"):
            await chat.workspace(name).put("log", "end\n")
        sending = asyncio.create_task(chat.send("go"))
        for calls, victims in ((12, {"coder"}), (22, {"supervisor"}), (32, {"coder", "supervisor", "lead"})):
            await until(lambda calls=calls: len(emulator.requests) >= calls, 120)
            await runtime.ready()
            for actor in (await runtime.status()).actors:
                if actor.name in victims and actor.pid:
                    os.kill(actor.pid, signal.SIGKILL)
        assert (await sending).text == "done"
        logs = [await chat.workspace(name).get("log") for name in ("files", "memory")]
    wanted = [f"{worker}.{step + 2}" for worker in range(3) for step in range(STEPS)]
    assert sorted(b"".join(logs).decode().split()) == sorted([*wanted, "end", "end"])
    last = next(request for request in reversed(emulator.requests) if request.agent == "coder")
    assert "weather" in last.tools and "never the test" in results(last)[0]
