"""A team on three `ray start` nodes and PostgreSQL, under load all along. Each step builds on the last."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from pathlib import Path

import pytest
import yaml
from files_kit import need_sandbox
from ray_nodes import Nodes, callboard, wait_until
from samples import run, samples

from callboard import Agent, BlockingRuntime, ClusterError, NotFound, Placement, Runtime, Team, Workspace
from callboard.testing import Emulator, call, script, transfer

HEAD, LEFT, RIGHT = "127.0.0.2", "127.0.0.3", "127.0.0.4"
KEY = "key-that-only-the-launcher-has"

TEAM = """
from desk_tools import charge, look_around, refund
from callboard import Agent, Model, Team

team = Team(
    Agent("triage", handoffs=["billing"]),
    Agent("billing", description="{edition}", tools=[charge, look_around, refund]),
    name="desk",
    model=Model("emulated", base_url="{url}", api_key_env="DESK_KEY"),
)
"""
TOOLS = """
import asyncio, os
from callboard import Context, tool

{flaw}

async def charge(ctx: Context) -> str:
    from desk_edition import EDITION  # Which the launcher never imports.

    await asyncio.sleep(0.2)
    with open("{ledger}", "a") as ledger:
        ledger.write(f"{{ctx.conversation_id}}/{{ctx.turn}}\\n")
    await asyncio.sleep(0.2)
    return EDITION

def look_around() -> str:
    return " ".join(sorted(name for name in os.listdir() if name != "__pycache__"))

@tool(approval=True)
def refund() -> str:
    return "refunded"
"""


def play(request):
    if request.results:
        return request.last.text
    wanted = next(text for text in reversed(request.texts("user")) if text.startswith("Please "))
    return transfer("billing") if request.agent == "triage" else call(wanted.removeprefix("Please "))


class Desk:
    def __init__(self, nodes, emulator):
        self.nodes, self.emulator = nodes, emulator
        self.ledger = Path.home() / "ledger"
        self.at = ("--address", nodes.address)

    def deploy(self, edition, *options, flaw="", fails=False):
        """From a folder that is gone before any node could look into it again."""
        folder = Path.home() / "launcher"
        (folder / "prompts").mkdir(parents=True)
        (folder / "desk.py").write_text(TEAM.format(url=self.emulator.base_url, edition=edition))
        (folder / "desk_tools.py").write_text(TOOLS.format(ledger=self.ledger, flaw=flaw))
        (folder / "desk_edition.py").write_text(f"EDITION = {edition!r}")
        (folder / ".env").write_text(f"DESK_KEY={KEY}")
        (folder / "private-notes.txt").touch()
        (folder / "prompts/billing.md").touch()
        try:
            if edition == "first":  # Later releases keep these.
                options += ("--store", os.environ["SEALED_STORE"], "--pass-env=DESK_KEY", "--ship=prompts")
            return callboard("deploy", "desk.py", *self.at, *options, cwd=folder, fails=fails)
        finally:
            shutil.rmtree(folder)


class Load:
    """Callers that each take turn after turn, three to a conversation."""

    def __init__(self, runtime):
        self.replies = {}
        self._runtime = runtime
        self._stopping = threading.Event()
        self._threads = ThreadPoolExecutor(6)
        self._callers = [self._threads.submit(self._talk, number) for number in range(6)]

    def _talk(self, caller):
        for turn in count():
            if self._stopping.wait(0.3):
                return
            chat = self._runtime.conversation(f"load-{caller}-{turn // 3}")
            self.replies[f"{chat.id}/{turn}"] = chat.send("Please charge", id=str(turn))

    def goes_on(self):
        """Gives the texts of the next replies. A caller whose turn failed raises here."""
        before = len(self.replies)
        wait_until(lambda: any(one.done() for one in self._callers) or len(self.replies) >= before + 12)
        for caller in self._callers:
            assert not caller.done(), caller.exception()
        return self.texts()[before:]

    def texts(self):
        return [reply.text for reply in list(self.replies.values())]  # A copy, as the callers add to it.

    def stop(self):
        self._stopping.set()
        return [caller.result() for caller in self._callers]


@pytest.fixture(scope="module")
def desk():
    nodes = Nodes(HEAD)
    nodes.add(LEFT, "--labels=zone=left")
    nodes.add(RIGHT, "--labels=zone=right", '--resources={"scanner": 1}')
    with Emulator(play, api_key=KEY) as emulator:
        yield Desk(nodes, emulator)


@pytest.fixture(scope="module")
def runtime(desk):
    assert "Deployed desk" in desk.deploy("first")
    with BlockingRuntime.attach("desk", address=desk.nodes.address) as attached:
        yield attached


@pytest.fixture(scope="module")
def load(runtime):
    running = Load(runtime)
    yield running
    running._stopping.set()


def actors(runtime, name):
    return [actor for actor in runtime.status().actors if actor.name == name]


def first(status, name):
    return next(actor for actor in status.actors if actor.name == name)


def test_nodes_get_the_code_and_the_named_files_only(runtime):
    assert (runtime.team, runtime.chart.names) == (None, {"triage", "billing"})
    assert runtime.conversation().send("Please look_around").text == (
        "desk.py desk_edition.py desk_tools.py prompts"
    )
    assert {actor.node for actor in runtime.status().actors} == {LEFT, RIGHT}
    assert runtime.conversation("held").send("Please refund").status == "waiting"


def test_the_samples_in_the_manual_run_here(desk, runtime):
    names = {"Runtime": Runtime, "Agent": Agent, "Placement": Placement}
    names["team"] = Team(Agent("sample"), model=desk.emulator.model())
    here = {
        "10.0.0.5:6379": desk.nodes.address,
        "postgresql://desk@db/desk": os.environ["SEALED_STORE"],
        "I was charged twice": "Please look_around",
    }
    for sample in samples("docs/cluster.md"):
        for written, actual in here.items():
            sample = sample.replace(written, actual)
        asyncio.run(run(sample, names))
    assert names["reply"].agent == "billing"


def test_scaling_out_and_in(desk, runtime, load):
    load.goes_on()
    assert callboard("scale", "desk", "billing", 3, *desk.at) == "billing has 3 replicas.\n"
    assert sorted(Counter(actor.node for actor in actors(runtime, "billing")).values()) == [1, 2]
    wait_until(lambda: all(actor.sessions for actor in actors(runtime, "billing")))
    runtime.scale("billing", 1)
    assert [actor.state for actor in actors(runtime, "billing")] == ["serving"]
    load.goes_on()
    assert set(load.texts()) == {"first"}


def test_killed_manager_adopts_its_actors_and_watches_them(runtime, load):
    before = runtime.status()
    os.kill(before.keeper_pid, signal.SIGKILL)
    os.kill(first(before, "triage").pid, signal.SIGKILL)  # While nobody is watching.
    wait_until(lambda: [(one.state, one.restarts) for one in actors(runtime, "triage")] == [("serving", 1)])
    load.goes_on()
    after = runtime.status()
    assert after.keeper_pid != before.keeper_pid
    for name in ("supervisor", "billing"):
        assert first(after, name).pid == first(before, name).pid


def test_release_that_cannot_start_gives_way_to_the_earlier(desk, load):
    flaw = "assert '_ray_pkg_' not in __file__, 'it works only on my machine'"
    said = desk.deploy("flawed", flaw=flaw, fails=True)
    assert "only on my machine" in said and "The earlier release goes on serving" in said
    assert set(load.goes_on()) == {"first"}


def test_deploying_again_with_other_code_and_more_shards(desk, runtime, load):
    desk.deploy("second", "--shards=2")
    assert load.goes_on()[-1] == "second"
    assert (len(actors(runtime, "supervisor")), runtime.chart.agents[1].description) == (2, "second")
    assert set(load.texts()) == {"first", "second"}  # None was interrupted.
    (approval,) = runtime.approvals()
    assert runtime.conversation("held").decide(approval.id, approve=True).text == "refunded"


def test_a_trial_and_its_rollback_leave_the_shards_running(desk, runtime, load):
    shards = {actor.pid for actor in actors(runtime, "supervisor")}
    assert "trial" in desk.deploy("third", "--release=v3", "--traffic=100")
    assert load.goes_on()[-1] == "third"
    callboard("rollback", "desk", *desk.at)
    wait_until(lambda: len(runtime.status().releases) == 1)
    assert load.goes_on()[-1] == "second"
    assert {actor.pid for actor in actors(runtime, "supervisor")} == shards


def test_other_team_shares_the_cluster_and_keeps_to_its_nodes(desk, runtime, tmp_path):
    def team(**placement):
        clerk = Agent("billing", placement=Placement(**placement))
        return Team(clerk, name="other", model=emulator.model())

    options = {"address": desk.nodes.address, "store": tmp_path / "other.db"}
    with Emulator(lambda _: "Other.") as emulator:
        with pytest.raises(ClusterError, match="'billing' needs 1 GPU, and no node has that"):
            BlockingRuntime(team(gpus=1), **options).__enter__()
        with BlockingRuntime(team(labels={"zone": "right"}, resources={"scanner": 1}), **options) as other:
            assert other.conversation("held").send("Hello").text == "Other."
            assert len(other.conversations()) == 1
            # The supervisor stays with its file.
            assert [actor.node for actor in other.status().actors] == [HEAD, RIGHT]
            with pytest.raises(ClusterError, match="room for 1 of them, not 2"):
                other.scale("billing", 2)
            assert [actor.state for actor in actors(other, "billing")] == ["serving"]
    assert runtime.conversation("held").transcript()[-1].text == "refunded"


def test_files_and_skills_reach_every_node(desk, tmp_path):
    (skill := tmp_path / "stamp").mkdir()
    (skill / "SKILL.md").write_text("---\nname: stamp\ndescription: Stamps.\n---\nRun stamp.sh.")
    (skill / "stamp.sh").write_text("echo stamped >> form")
    need_sandbox()
    repo = Workspace(commands=True)
    right = Agent("right", tools=[repo], skills=[skill], placement=Placement(labels={"zone": "right"}))
    left = Agent("left", tools=[repo], handoffs=["right"], placement=Placement(labels={"zone": "left"}))
    shutil.rmtree(skill)
    replies = script(
        left=[call("run_command", command="echo signed >> form"), transfer("right")],
        right=[call("run_command", command="sh /skills/stamp/stamp.sh"), "Done."],
    )
    with Emulator(replies) as emulator:
        team = Team(left, right, name="forms", model=emulator.model())
        with BlockingRuntime(team, address=desk.nodes.address, store=os.environ["SEALED_STORE"]) as forms:
            chat = forms.conversation()
            chat.files.put("form", "filled\n")
            chat.send("Go")
            assert [first(forms.status(), name).node for name in ("left", "right")] == [LEFT, RIGHT]
            assert chat.files.get("form") == b"filled\nsigned\nstamped\n"


def test_losing_a_node_while_a_release_starts(desk, runtime, load):
    with ThreadPoolExecutor(1) as launcher:
        deploying = launcher.submit(desk.deploy, "fourth")
        wait_until(lambda: deploying.done() or len(runtime.status().releases) > 1)
        lost = wait_until(lambda: [actor for actor in actors(runtime, "billing") if actor.jobs])[0].node
        assert lost in {actor.node for actor in actors(runtime, "supervisor")}
        desk.nodes.kill(lost)
        deploying.result()
    wait_until(lambda: len(runtime.status().releases) == 1)
    survivors = {HEAD, LEFT, RIGHT} - {lost}
    wait_until(
        lambda: all(one.state == "serving" and one.node in survivors for one in runtime.status().actors)
    )
    assert "fourth" in load.goes_on()


def test_no_turn_was_lost_and_no_effect_repeated(desk, runtime, load):
    load.stop()
    effects = Counter(desk.ledger.read_text().split())
    assert set(effects.values()) == {1}
    for turn, reply in load.replies.items():
        assert reply.status == "done"
        assert turn in effects or "unknown" in reply.text
    assert sum(summary.turns for summary in runtime.conversations(limit=None)) == len(load.replies) + 3
    print(f"{len(load.replies)} turns, {sum('unknown' in one.text for one in load.replies.values())} unknown")


def test_status_command(desk):
    lines = [line.split() for line in callboard("status", "desk", *desk.at).splitlines()]
    assert lines[0] == ["desk:", "0", "turns", "running,", "0", "queued"]
    assert ["NODE", "ACTORS", "SESSIONS", "JOBS"] in lines
    assert [line[1] for line in lines if line[:1] == ["billing/0"]] == ["serving"]
    assert "1" in [
        line[-1] for line in lines if line[:1] in (["supervisor/0"], ["supervisor/1"])
    ]  # Restarts.


def test_a_kuberay_workers_init_container_gets_past_its_health_check(desk):
    """KubeRay gives it the worker's `env` alone, and has it run this command until that succeeds."""

    def passes(variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        for variable in variables:
            secret = variable.get("valueFrom", {}).get("secretKeyRef")
            environment[variable["name"]] = os.environ[secret["key"]] if secret else variable["value"]
        command = [sys.executable, "-m", "ray.scripts.scripts", "health-check", *desk.at]
        return subprocess.run(command, env=environment, capture_output=True).returncode == 0

    manifest = yaml.safe_load((Path(__file__).parents[3] / "deploy/kuberay.yaml").read_text())["spec"]
    variables = manifest["workerGroupSpecs"][0]["template"]["spec"]["containers"][0]["env"]
    assert passes(variables) and manifest["autoscalerOptions"]["env"] == variables
    assert not passes([variable for variable in variables if "value" in variable])


def test_wrong_address_token_and_version_are_named(desk):
    with ThreadPoolExecutor(4) as threads:
        status = partial(threads.submit, callboard, "status", "desk", fails=True)
        port = status(f"--address={HEAD}:6380")
        web_server = status(f"--address={desk.emulator.origin.removeprefix('http://')}")
        token = status(*desk.at, RAY_AUTH_TOKEN="0" * 64)
        version = status(*desk.at, prelude="import ray; ray.__version__ = '2.0.0'")
    assert "No Ray cluster answers" in port.result()
    assert "is not a Ray head node" in web_server.result()
    assert "token is wrong" in token.result()
    assert "Version mismatch" in version.result() and "Ray: 2.0.0" in version.result()


async def test_wrong_name_and_second_cluster_are_named(desk):
    with pytest.raises(NotFound, match="Did you mean 'desk'"):
        await Runtime.attach("desc").__aenter__()
    with pytest.raises(ClusterError, match="already uses the Ray at"):
        await Runtime.attach("desk", address=f"{HEAD}:6380").__aenter__()


def test_down_leaves_no_actor_and_tells_callers(desk, runtime):
    pids = [runtime.status().keeper_pid, *(actor.pid for actor in runtime.status().actors)]
    assert "desk is down" in callboard("down", "desk", *desk.at)
    wait_until(lambda: not any(Path(f"/proc/{pid}").exists() for pid in pids))
    with pytest.raises(ClusterError, match="was taken down"):
        runtime.conversation().send("Please charge")
    logs = [path for path in Path.home().glob("ray/session_2*/logs/**/*") if path.is_file()]
    assert logs and not [path for path in logs if KEY.encode() in path.read_bytes()]
