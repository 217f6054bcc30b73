"""Deployments that the first release made, taken over by the present code. Each step builds on the last."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest
from ray_nodes import Nodes, callboard, wait_until
from released import unpack_release

from callboard import Attachment, BlockingRuntime, ClusterError
from callboard.server import bookmarks
from callboard.testing import Emulator, call, transfer

TEAM = """
from callboard import Agent, Handoff, Model, Team, filters, tool

def whose_code() -> str:
    import callboard
    return callboard.__file__

@tool(approval=True)
def refund() -> str:
    return "refunded"

def broken():
    raise OSError("no database")

team = Team(
    Agent("triage", handoffs=[Handoff("billing", filter=[filters.redact("4242"), filters.last(5)])]),
    Agent("billing", tools=[whose_code, refund], resources={resources}),
    name="{name}",
    model=Model("emulated", base_url="{url}"),
)
"""
HOME = Path.home()
STORES = {"postgres": os.environ.get("SEALED_STORE"), "sqlite": HOME / "desk.db"}


def play(request):
    if request.results:
        return request.last.text
    wanted = next(text for text in reversed(request.texts("user")) if text.startswith("Please "))
    return transfer("billing") if request.agent == "triage" else call(wanted.split()[1])


@pytest.fixture(scope="module")
def at():
    nodes = Nodes("127.0.0.2")
    return ("--address", nodes.address)


@pytest.fixture(scope="module")
def deploy(at):
    def run(name, *, released=False, resources="None", fails=False):
        # A job's actors import from its launcher's folder first.
        folder = unpack_release(HOME / "released") if released else HOME / "present"
        folder.mkdir(exist_ok=True)
        (folder / "desk.py").write_text(TEAM.format(name=name, url=emulator.base_url, resources=resources))
        command = [sys.executable, "-m", "callboard", "deploy", "desk.py", *at]
        command += ["--store", STORES[name]] if released else []  # The present code keeps that store.
        ran = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert ran.returncode == int(fails), ran.stderr
        return ran.stderr

    with Emulator(play) as emulator:
        yield run


def stored_format():
    with psycopg.connect(STORES["postgres"]) as connection:
        return connection.execute("SELECT version FROM callboard_postgres.format").fetchone()[0]


@pytest.mark.timeout(600)
def test_a_released_deployment_is_shown_used_and_replaced(at, deploy):
    deploy("postgres", released=True)
    status = json.loads(callboard("status", "postgres", "--json", *at))
    assert [actor["state"] for actor in status["actors"]] == ["serving"] * 3

    with BlockingRuntime.attach("postgres", address=at[1]) as runtime:
        chat = runtime.conversation("case")
        picture = Attachment(kind="image", url="data:image/png;base64," + "A" * 100_000)
        assert "/released/" in chat.send("Please whose_code 4242", attachments=[picture]).text
        (approval,) = chat.send("Please refund").approvals
        before = chat.export()
        assert stored_format() == 1
        with pytest.raises(ClusterError, match="Deploy it again"):
            runtime._background.submit(bookmarks.find(runtime._inner, "any")).result()

        # The earlier release's pickles come back under the present code.
        assert "The earlier release serves again" in deploy(
            "postgres", resources="{'db': broken}", fails=True
        )
        assert stored_format() == 3
        # Only the present code tells when an approval was asked for.
        timed = {"created_at": before["updated_at"]}
        expected = json.loads(json.dumps(before), object_hook=lambda d: d | timed if "approver" in d else d)
        assert chat.export() == expected
        assert chat.decide(approval.id, approve=True).text == "refunded"
        assert "/released/" not in runtime.conversation().send("Please whose_code").text

        deploy("postgres")
        assert "/released/" not in chat.send("Please whose_code").text
        assert chat.transcript()[0].attachments == (picture,)
    callboard("down", "postgres", *at)
    wait_until(lambda: not any(Path(f"/proc/{actor['pid']}").exists() for actor in status["actors"]))


@pytest.mark.timeout(600)
def test_a_released_deployment_is_taken_down_and_its_file_goes_on(at, deploy):
    deploy("sqlite", released=True)
    with BlockingRuntime.attach("sqlite", address=at[1]) as runtime:
        (approval,) = runtime.conversation("case").send("Please refund").approvals
        status = runtime.status()
    callboard("down", "sqlite", *at)
    pids = [status.keeper_pid, *(actor.pid for actor in status.actors)]
    wait_until(lambda: not any(Path(f"/proc/{pid}").exists() for pid in pids))
    assert "No team" in callboard("status", "sqlite", *at, fails=True)

    deploy("sqlite")
    with BlockingRuntime.attach("sqlite", address=at[1]) as runtime:
        assert runtime.conversation("case").decide(approval.id, approve=True).text == "refunded"
