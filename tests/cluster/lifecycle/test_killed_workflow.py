"""A workflow on real Ray, while its actor, a worker, the supervisor and the whole program are killed."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from helpers import collect, until
from supervised_team import attempts, model_of, release
from supervised_workflow import team
from workflow_kit import reach

from callboard import Runtime

PROGRAM = """
import sys
from supervised_workflow import team
from callboard import BlockingRuntime, Model

url, store, folder = sys.argv[1:]
with BlockingRuntime(team(Model("emulated", base_url=url)), store=store) as runtime:
    for event in runtime.conversation("case").stream(folder):
        if event.type == "return":
            print(event.text, flush=True)
"""
ANSWER = "did ?b, did ?c, did ?a; did ?quick; paid in attempt 1"


async def kill(runtime, *names):
    await runtime.ready()
    for actor in (await runtime.status()).actors:
        if actor.name in names:
            os.kill(actor.pid, signal.SIGKILL)


async def finish(chat, folder):
    (approval,) = (await chat.wait()).approvals
    release(folder)
    assert (await chat.decide(approval.id, approve=True)).text == ANSWER
    assert len(attempts(folder)) == 1
    assert [(one.task, one.status) for one in await chat.assignments()] == [
        *((f"?{name}", "done") for name in "abc"),
        ("?slow", "cancelled"),
        ("?quick", "done"),
    ]


@pytest.mark.slow
@pytest.mark.timeout(400)
async def test_each_process_is_killed_in_turn(workers, emulator, store, tmp_path):
    async with Runtime(team(model_of(emulator)), store=store) as runtime:
        chat = runtime.conversation("case")
        await chat.post(str(tmp_path))
        for done, (task, victim) in enumerate((("?b", "flow"), ("?c", "supervisor"), ("?a", "flow")), 1):
            workers.release(task)
            await reach(chat, done=done)
            await kill(runtime, victim)
        await until(lambda: "?slow" in workers.tasks and "?quick" in workers.tasks)
        await kill(runtime, "w")
        workers.release("?quick")
        await reach(chat, cancelled=1)
        await kill(runtime, "flow", "supervisor")
        await chat.wait()

        async def holds_nothing():
            return not any(actor.sessions for actor in (await runtime.status()).actors)

        await until(holds_nothing)
        await kill(runtime, "flow")
        await finish(chat, tmp_path)
        assert [workers.tasks.count(f"?{name}") for name in "abc"] == [1, 1, 1]
        assert [event.text for event in await collect(chat.events())].count("Nearly there") == 1


@pytest.mark.slow
async def test_the_next_program_finishes_what_a_killed_one_left(workers, emulator, store, tmp_path):
    command = [sys.executable, "-c", PROGRAM, emulator.base_url, store, tmp_path]
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parent)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as program:
        try:
            for task in ("?b", "?c", "?a"):
                workers.release(task)
                assert program.stdout.readline() == f"did {task}\n"
            await workers.asked("?slow", "?quick")
        finally:
            for process in [program, *psutil.Process(program.pid).children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
    workers.release("?quick")
    async with Runtime(team(model_of(emulator)), store=store) as runtime:
        await finish(runtime.conversation("case"), tmp_path)
    assert [workers.tasks.count(f"?{name}") for name in "abc"] == [1, 1, 1]
