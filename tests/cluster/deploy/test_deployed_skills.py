"""Skills reach actors that import the team's file without its folders. On this process's embedded Ray."""

import importlib
import shutil
import sys

import pytest

from callboard import Runtime, Team
from callboard.cluster.deploy.registry import Registry
from callboard.cluster.on_ray.host import RayHost
from callboard.testing import call

pytestmark = pytest.mark.slow

DESK = """
from pathlib import Path
from callboard import Agent, Team, TeamError, Worker

def run_own_copy() -> str:
    try:
        return Team(clerk, model="unused").run("Hi", address="inline", store={store!r}).text
    except TeamError as error:
        return str(error)

folders = ["relative", Path(__file__).parent / "beside", Path(__file__).parents[1] / "outside"]
desk = Agent("desk", skills=folders, tools=[run_own_copy], workers=[Worker("clerk", share=["load_skill"])])
clerk = Agent("clerk", skills=["relative"], replicas=(0, 1))
"""
FOLDERS = {"relative": "project/relative", "beside": "project/beside", "outside": "outside"}


async def test_skills_travel_although_the_actor_declares_the_agent_again(emulator, tmp_path, monkeypatch):
    def play(request):
        if request.results:
            return request.last.text
        return call("load_skill", name=name) if (name := request.last.text) in FOLDERS else call(name)

    await RayHost(None).open()
    emulator.play = play
    for name, folder in FOLDERS.items():
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "SKILL.md").write_text(f"---\nname: {name}\ndescription: d\n---\nRule {name}")
    (tmp_path / "project/skilled_desk.py").write_text(DESK.format(store=str(tmp_path / "inner.db")))
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.syspath_prepend(tmp_path / "project")
    module = importlib.import_module("skilled_desk")
    for folder in FOLDERS.values():  # As on another machine.
        shutil.rmtree(tmp_path / folder)
    try:
        team = Team(module.desk, module.clerk, name="skilled", model=emulator.model())
        await Runtime(team, store=tmp_path / "skilled.db").deploy()
        async with Runtime.attach("skilled") as runtime:
            for name in FOLDERS:
                assert (await runtime.conversation().send(name)).text == f"Rule {name}"
            refusal = (await runtime.conversation().send("run_own_copy")).text
            assert "relative does not exist. Name the folder in `ship`." in refusal
    finally:
        del sys.modules["skilled_desk"]
        if Registry("skilled").generations():
            await Runtime.down("skilled")
