import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import ray
from packaging.requirements import Requirement

from callboard import Agent, ClusterError
from callboard.cluster.on_ray import embedded

PROGRAM = """
import os, subprocess, sys
import ray
from callboard import Agent, BlockingRuntime, Team
from callboard.testing import Emulator, call

def settings() -> str:
    names = ("RAY_AUTH", "RAY_ENABLE", "RAY_USAGE")
    lines = subprocess.run(["env"], capture_output=True, text=True).stdout.splitlines()
    return " ".join(["settings:", *sorted(line for line in lines if line.startswith(names))])

before, expected = dict(os.environ), settings()
with Emulator(lambda request: request.last.text if request.results else call("settings")) as emulator:
    with BlockingRuntime(Team(Agent("clerk", tools=[settings]), model=emulator.model())) as runtime:
        assert (told := runtime.conversation().send("Go").text) == expected, told
        runtime.scale("clerk", 2)  # Ray goes on working without them.
        assert dict(os.environ) == before, os.environ.items() ^ before.items()
        address = ray.get_runtime_context().gcs_address
        knock = f"import ray; ray._raylet.GcsClient(address={address!r}).internal_kv_keys(b'', None)"
        stranger = os.environ | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "another"}
        tried = subprocess.run([sys.executable, "-c", knock], env=stranger, capture_output=True, text=True)
        assert "AuthenticationError" in tried.stderr, tried.stderr
"""


@pytest.mark.parametrize("own", [{}, {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "of-the-users-cluster"}])
@pytest.mark.slow
def test_program_and_its_tools_keep_the_users_own_ray_settings(tmp_path, own):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    (tmp_path / "program.py").write_text(PROGRAM)
    ran = subprocess.run(
        [sys.executable, "program.py"], cwd=tmp_path, env=environment | own, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr


async def test_actors_have_the_priority_of_the_program(start):
    runtime = await start(Agent("clerk"), address=None)
    priorities = {os.getpriority(os.PRIO_PROCESS, actor.pid) for actor in (await runtime.status()).actors}
    assert priorities == {os.getpriority(os.PRIO_PROCESS, 0)}


@pytest.mark.parametrize("version", ["2.56.1", "2.6.1", "2.610.0", "3.0.0.dev0"])
def test_another_ray_is_not_started(monkeypatch, version):
    monkeypatch.setattr(ray, "__version__", version)
    with pytest.raises(ClusterError, match=f"{version} is installed.*pip install.*address"):
        embedded.start()


def test_newest_ray_that_an_install_can_bring_is_the_one_that_starts():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    (allowed,) = (one.specifier for one in map(Requirement, project["dependencies"]) if one.name == "ray")
    major, minor = map(int, embedded.RAY_VERSION.split("."))
    assert f"{major}.{minor}.0" in allowed and f"{major}.{minor + 1}.0" not in allowed
