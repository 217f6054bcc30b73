"""Whole programs, as a user writes them: each starts its own Ray."""

import os
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import uuid
from pathlib import Path

import psutil
import pytest

from callboard.testing import Emulator, call, faults

pytestmark = pytest.mark.slow


@pytest.fixture
def launch(tmp_path, monkeypatch):
    mark = uuid.uuid4().hex
    folder = tmp_path / "mon équipe"
    folder.mkdir()
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    started = []

    def survivors():
        return [
            p
            for p in psutil.process_iter(["environ"])
            if (p.info["environ"] or {}).get("LAUNCHED_BY_TEST") == mark
        ]

    def run(program, *args):
        (folder / "program.py").write_text(textwrap.dedent(program))
        with monkeypatch.context() as env:
            env.setenv("LAUNCHED_BY_TEST", mark)
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            started.append(
                subprocess.Popen(
                    [sys.executable, "program.py", *args],
                    cwd=folder,
                    text=True,
                    start_new_session=True,
                    **pipes,
                )
            )
        return started[-1]

    run.survivors = survivors
    yield run
    for process in started:
        process.kill()


def test_a_script_runs_teams_quietly_gets_clear_errors_and_leaves_no_process(launch):
    def play(request):
        return " ".join(request.texts("user", "result")) if request.results else call("double", n=21)

    with socket.socket() as unused, Emulator(play, models=["known"]) as emulator:
        unused.bind(("127.0.0.1", 0))
        process = launch(
            """
            import asyncio, os, sys, threading
            from callboard import Agent, CallboardError, Model, Runtime, Team

            url, nowhere = sys.argv[1:]
            lock = threading.Lock()

            def double(n: int):
                return 2 * n

            def locked():
                with lock:
                    pass

            def attempt(team):
                try:
                    team.run("hi")
                except CallboardError as error:
                    print(type(error).__name__, error)

            attempt(Team(Agent("a", tools=[double, locked]), model="known"))
            os.environ["OPENAI_BASE_URL"] = url
            team = Team(Agent("a", tools=[double]), model="known")
            print(team.run("first").text)

            async def main():
                async with Runtime(team) as runtime:
                    (earlier,) = await runtime.conversations()
                    print((await runtime.conversation(earlier.id).send("second")).text)
                attempt(team.with_model("unknown"))

            asyncio.run(main())
            attempt(team.with_model(Model("known", api_key_env="NO_SUCH_KEY")))
            attempt(team.with_model(Model("known", base_url=nowhere)))
            """,
            emulator.base_url,
            f"http://127.0.0.1:{unused.getsockname()[1]}/v1",
        )
        out, err = process.communicate()
    assert (process.returncode, err) == (0, "")
    assert launch.survivors() == []
    unshippable, first, second, unknown, keyless, unreachable = out.splitlines()
    assert unshippable.startswith("TeamError The tool 'locked' of agent 'a' cannot be sent to its actor")
    assert (first, second) == ("first 42", "first 42 second 42")
    assert unknown.startswith("TurnFailed") and "'unknown'" in unknown
    assert keyless.startswith("TurnFailed") and "NO_SUCH_KEY" in keyless
    assert unreachable.startswith("TurnFailed") and "127.0.0.1" in unreachable


def test_a_programs_own_sigterm_handler_runs_and_nothing_is_printed(launch):
    process = launch(
        """
        import signal
        from callboard import Agent, BlockingRuntime, Team

        signal.signal(signal.SIGTERM, lambda *_: print("stopping"))
        with BlockingRuntime(Team(Agent("a"), model="m")):
            signal.raise_signal(signal.SIGTERM)
        """
    )
    assert process.communicate() == ("stopping\n", "")


def test_ctrl_c_cancels_the_turn_and_leaves_no_process(launch):
    asked = threading.Event()
    with Emulator(lambda request: asked.set() or faults.hang()) as emulator:
        process = launch(
            """
            import sys
            from callboard import Agent, BlockingRuntime, Model, Team

            team = Team(Agent("a"), model=Model("m", base_url=sys.argv[1]))
            try:
                team.run("hi")
            finally:
                with BlockingRuntime(team, address="inline") as runtime:
                    print(runtime.conversations()[0].status)
            """,
            emulator.base_url,
        )
        assert asked.wait(120)
        assert len(launch.survivors()) > 3
        os.killpg(process.pid, signal.SIGINT)  # As a terminal does.
        out, err = process.communicate()
    assert (out, err.splitlines()[-1]) == ("idle\n", "KeyboardInterrupt")
    assert launch.survivors() == []


def test_an_everyday_script_works_from_threads_and_on_a_second_ray_and_a_fork_is_refused(
    launch, emulator, monkeypatch
):
    order = {"item": "tea", "options": {"size": "large"}}
    calls = [call("quote", order=order), call("count", item="tea")]
    emulator.play = lambda request: " ".join(request.texts("result")) or calls
    monkeypatch.setenv("OPENAI_BASE_URL", emulator.base_url)
    process = launch(Path(__file__).with_name("everyday_script.py").read_text())
    out, err = process.communicate()
    assert (process.returncode, err) == (0, "")
    threads, fork, second_ray = out.splitlines()
    expected = '[{"lines":[{"amount":"4.90"}]},{"line":{"amount":"4.90"}},"large",23416728348467685] 7'
    assert threads == second_ray == expected
    assert "is a fork of one that had already used Ray" in fork
    assert launch.survivors() == []


def test_a_workflow_of_the_main_script_runs_with_its_models_and_cached_tools(launch):
    with Emulator(lambda request: '{"steps": [{"n": 20}, {"n": 1}]}') as emulator:
        process = launch(
            """
            from __future__ import annotations
            import asyncio, functools, sys
            from pydantic import BaseModel
            from typing_extensions import TypeAliasType
            from callboard import Agent, Model, Team, WorkflowContext, workflow

            Number = TypeAliasType("Number", int)

            class Plan(BaseModel):
                steps: list[Step]

            class Step(BaseModel):
                n: Number

            @functools.cache
            def twice(n):
                return 2 * n

            class Doubled(BaseModel):  # Only an annotation names it.
                n: int

            def double(step: Step) -> Doubled:
                return {"n": twice(step.n)}

            planner = Agent("planner", output=Plan)

            @workflow(tools=[double])
            async def add(ctx: WorkflowContext, plan: Plan) -> Step:
                steps = await asyncio.gather(*(ctx.call(double, step=step) for step in plan.steps))
                return Step(n=sum(step.n for step in steps))

            @workflow(workers=["planner", "add"])
            async def solve(ctx: WorkflowContext, question: str) -> Step:
                return await ctx.assign(add, await ctx.assign(planner, question))

            output = Team(solve, add, planner, model=Model("m", base_url=sys.argv[1])).run("Go").output
            print(isinstance(output, Step), output.n)
            """,
            emulator.base_url,
        )
        assert process.communicate(timeout=180) == ("True 42\n", "")
