"""`callboard serve` and `callboard demo --web`, as processes."""

import asyncio
import json
import os
import re
import signal
import socket
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import httpx2
import psutil
import pytest
from helpers import until
from server_kit import STAFF, bearer, events_in

from callboard import Agent, Runtime, Team
from callboard.testing import call, faults

pytestmark = pytest.mark.slow

COMMAND = Path(sys.executable).with_name("callboard")
TEAM = '''
import time
from pathlib import Path

from callboard import Agent, Team

def wait_for(name: str) -> str:
    """Wait for a file."""
    Path(name + ".waiting").touch()
    while not Path(name).exists():
        time.sleep(0.02)
    return "came"

team = Team(Agent("solo", tools=[wait_for]), model="emulated")
'''


@asynccontextmanager
async def running(folder, *arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("CALLBOARD_")}
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        COMMAND, *arguments, cwd=folder, env=environment | variables, stdout=pipe, stderr=pipe
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()


async def client_of(process, token=None):
    async for line in process.stdout:
        if found := re.search(r"(http://127\.0\.0\.1:\d+)/(?:#token=(\w+))?\s", line.decode()):
            assert bool(token) != bool(found[2])  # Only a token that the server has made is printed.
            headers = bearer(token or found[2])
            return httpx2.AsyncClient(base_url=found[1], headers=headers, timeout=120, trust_env=False)
    raise AssertionError((await process.stderr.read()).decode())


async def test_sigterm_lets_turns_on_ray_finish_and_leaves_no_process(tmp_path, emulator):
    (tmp_path / "desk_team.py").write_text(TEAM)
    emulator.play = lambda asked: "Done." if asked.results else call("wait_for", name=asked.last.text)
    watched, abandoned = tmp_path / "watched", tmp_path / "abandoned"
    variables = {
        "OPENAI_BASE_URL": emulator.base_url,
        "OPENAI_API_KEY": "any",
        "CALLBOARD_STAFF_TOKEN": STAFF,
    }
    arguments = ("serve", "desk_team.py", "--port", "0", "--store", "desk.db", "--drain", "120")
    async with running(tmp_path, *arguments, **variables) as process, await client_of(process, STAFF) as http:
        assert (await http.get("/api/team", headers=bearer("wrong"))).status_code == 401
        await http.post("/api/conversations/left/messages", json={"text": str(abandoned), "wait": False})
        request = {"model": "solo", "input": str(watched), "stream": True}
        answer = asyncio.create_task(http.post("/v1/responses", json=request))
        await until(lambda: len(list(tmp_path.glob("*.waiting"))) == 2, seconds=120)
        children = psutil.Process(process.pid).children(recursive=True)
        async with http.stream("GET", "/api/conversations/left/events?follow=true") as endless:
            process.send_signal(signal.SIGTERM)
            await endless.aread()
        watched.touch()
        assert events_in(await answer)[-1]["type"] == "response.completed"
        assert process.returncode is None
        abandoned.touch()
        assert await process.wait() == 0
        assert "Traceback" not in (await process.stderr.read()).decode()
    assert children
    await until(lambda: not any(child.is_running() and child.status() != "zombie" for child in children))

    # This team's model has nothing to say, so the answer can only be the stored one.
    emulator.play = lambda _: "The turn was left open."
    team = Team(Agent("solo"), model=emulator.model())
    async with Runtime(team, address="inline", store=tmp_path / "desk.db") as runtime:
        assert (await runtime.conversation("left").wait()).text == "Done."


SMALL_SERVICE = """
import gc
import sys

from callboard import Agent, Team, tool

@tool(approval=True)
def inspect() -> dict:
    return {"ray": "ray" in sys.modules, "frozen": gc.get_freeze_count() > 0, "young": gc.get_threshold()[0]}

team = Team(Agent("solo", tools=[inspect]), model="emulated")
"""


def small_service(folder, emulator):
    (folder / "desk_team.py").write_text(SMALL_SERVICE)
    arguments = ("serve", "desk_team.py", "--port", "0", "--address", "inline", "--store", "desk.db")
    return running(folder, *arguments, OPENAI_BASE_URL=emulator.base_url)


async def test_an_inline_service_is_one_process_and_goes_on_after_it_is_killed(tmp_path, emulator, planner):
    planner.plans = {"inspect": call("inspect"), "think": faults.hang()}
    async with small_service(tmp_path, emulator) as process, await client_of(process) as http:
        waits = (await http.post("/api/conversations/waits/messages", json={"text": "inspect"})).json()
        await http.post("/api/conversations/runs/messages", json={"text": "think", "id": "m", "wait": False})
        await until(lambda: len(emulator.requests) == 2)
        assert psutil.Process(process.pid).children() == []
    planner.plans["think"] = "Thought."
    async with small_service(tmp_path, emulator) as process, await client_of(process) as http:
        assert (await http.get("/healthz")).json() == {"status": "ok"}
        assert (await http.get("/api/conversations/runs/turns/m")).json()["text"] == "Thought."
        assert [one["id"] for one in (await http.get("/api/inbox")).json()] == ["waits"]
        path = f"/api/conversations/waits/approvals/{waits['approvals'][0]['id']}"
        assert json.loads((await http.post(path, json={"approve": True})).json()["text"])["ray"] is False
        process.send_signal(signal.SIGTERM)
        assert await process.wait() == 0
    assert len(emulator.requests) == 4


async def test_the_server_tunes_its_garbage_collector_as_an_actor_does(tmp_path, emulator, planner):
    planner.plans = {"inspect": call("inspect")}
    async with small_service(tmp_path, emulator) as process, await client_of(process) as http:
        waits = (await http.post("/api/conversations/c/messages", json={"text": "inspect"})).json()
        path = f"/api/conversations/c/approvals/{waits['approvals'][0]['id']}"
        found = json.loads((await http.post(path, json={"approve": True})).json()["text"])
    assert (found["frozen"], found["young"]) == (True, 20_000)


async def test_without_a_token_each_start_makes_its_own(tmp_path, emulator):
    (tmp_path / "desk_team.py").write_text(TEAM)
    arguments, earlier = ("serve", "desk_team.py", "--port", "0", "--address", "inline"), ""
    for _ in range(2):
        async with (
            running(tmp_path, *arguments, OPENAI_BASE_URL=emulator.base_url) as process,
            await client_of(process) as http,
        ):
            for path in ("/api/conversations", "/v1/models", "/metrics"):
                assert (await http.get(path)).status_code == 200
                assert (await http.get(path, headers={"authorization": earlier})).status_code == 401
            earlier = http.headers["authorization"]


async def test_a_port_in_use_is_one_clear_error(tmp_path, emulator, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", emulator.base_url)
    (tmp_path / "desk_team.py").write_text(TEAM)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        async with running(
            tmp_path, "serve", "desk_team.py", "--port", str(taken.getsockname()[1])
        ) as process:
            _, errors = await process.communicate()
    assert process.returncode == 1
    assert re.fullmatch(r"Error: Cannot listen on 127.0.0.1, .*--port\.\n", errors.decode())


async def test_the_demo_opens_the_console_on_its_desk(tmp_path):
    async with (
        running(tmp_path, "demo", "--web", "--scripted", "--address", "inline") as process,
        await client_of(process) as http,
    ):
        assert "<title>Callboard</title>" in (await http.get("/")).text
        assert (await http.get("/api/team", headers={"authorization": ""})).status_code == 401
        question = (await http.get("/api/suggestions")).json()[0]
        reply = await http.post("/api/conversations/demo/messages", json={"text": question})
        assert reply.json()["agent"] == "billing"
        process.send_signal(signal.SIGINT)
        assert await process.wait() == 0
