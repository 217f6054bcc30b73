import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from helpers import asked, until
from supervised_team import TOOLS, attempts, model_of, obey, release, team

from callboard import Agent, Runtime
from callboard.testing import assign

PROGRAM = """
import sys
from supervised_team import TOOLS, team
from callboard import Agent, BlockingRuntime, Model

url, store, approved = sys.argv[1:]
desk = team(Model("emulated", base_url=url), Agent("aide", tools=TOOLS))
with BlockingRuntime(desk, store=store) as runtime:
    assert runtime.conversation("waiting").send(f"pay_approved {approved}").status == "waiting"
    runtime.conversation("open").post("delegate")
    runtime.conversation("open").post("queued", id="queued")
    for event in runtime.conversation("open").events():
        if event.type == "return":
            print("returned", flush=True)
"""


@pytest.mark.slow
async def test_next_runtime_finishes_what_a_killed_program_left(emulator, store, tmp_path):
    quick, slow, approved = folders = [tmp_path / name for name in ("quick", "slow", "approved")]
    for folder in folders:
        folder.mkdir()
    release(quick)
    release(approved)
    tasks = [assign("aide", f"pay_retry {quick}"), assign("aide", f"pay_retry {slow}")]
    emulator.play = lambda request: tasks if request.last.text == "delegate" else obey(request)

    command = [sys.executable, "-c", PROGRAM, emulator.base_url, store, approved]
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parent)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as program:
        try:
            assert program.stdout.readline() == "returned\n"
            await until(lambda: attempts(slow))
        finally:
            for process in [program, *psutil.Process(program.pid).children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
    release(slow)

    async with Runtime(team(model_of(emulator), Agent("aide", tools=TOOLS)), store=store) as runtime:
        await until(lambda: len(attempts(slow)) == 2)  # Nobody has to ask for the turn.
        chat = runtime.conversation("open")
        assert (await chat.wait("queued")).text == "You said queued."
        assert [entry.text for entry in await chat.transcript()] == [
            "delegate",
            "paid in attempt 1 | paid in attempt 2",
            "queued",
            "You said queued.",
        ]
        assert (len(attempts(quick)), len(asked(emulator, "aide"))) == (1, 4)
        assert len({key for key, _ in attempts(slow)}) == 1

        (approval,) = await runtime.approvals()
        assert not attempts(approved)
        for _ in range(2):
            reply = await runtime.conversation("waiting").decide(approval.id, approve=True)
            assert reply.text == "paid in attempt 1"
        assert len(attempts(approved)) == 1
