"""Each example runs as its reader would run it, but inline and with the emulator as the endpoint."""

import asyncio
import io
import json
import os
import runpy
import subprocess
import sys
import time
from pathlib import Path

import pytest
from files_kit import need_sandbox
from helpers import asked, everything

from callboard.testing import assign, call, script, transfer

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(emulator, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_BASE_URL", emulator.base_url)

    def run(name, play, typed=""):
        emulator.play = play
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        if started := runpy.run_path(str(EXAMPLES / name))["main"]("inline"):
            asyncio.run(started)
        assert not emulator.refusals
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(("typed", "data"), [("y\n", "{'refunded_cents': 8900}"), ("n\n", "{}")])
def test_support_desk(example, emulator, typed, data):
    billing = [call("look_up_order", order="A-17"), call("refund", order="A-17", cents=8900), "That is all."]
    printed = example("support_desk.py", script(triage=[transfer("billing")], billing=billing), typed)
    assert printed.endswith(f"billing: That is all.\n{data}\n")
    seen = everything(asked(emulator, "billing")[-1])
    assert "Desk lamp" in seen and "4242" not in seen


def test_research(example, emulator):
    subjects, all_at_work = ["SQLite", "PostgreSQL", "Redis"], asyncio.Barrier(3)

    async def play(request):
        if request.agent == "researcher":
            await all_at_work.wait()
            (subject,) = [one for one in subjects if one in everything(request)]
            return {"answer": f"{subject} works.", "confidence": "high"}
        if not request.results:
            return [assign("researcher", subject=one, question="Is it a good queue?") for one in subjects]
        return {
            "recommendation": "Any.",
            "reasons": [json.loads(one.text)["answer"] for one in request.results],
        }

    assert "Any.\n- SQLite works.\n- PostgreSQL works.\n- Redis works.\n5 model calls" in example(
        "research.py", play
    )


def test_autonomous(example):
    play = script(writer=["Bread.", "Bread before dawn.", transfer("editor")], editor=["Warm before dawn."])
    assert (
        example("autonomous.py", play)
        == "writer: Bread.\nwriter: Bread before dawn.\neditor: Warm before dawn.\n"
    )


def test_mcp_team(example, emulator):
    play = script(
        librarian=[
            transfer("scribe"),
            call("read_notes"),
            lambda request: json.loads(request.last.text)["boiler"],
        ],
        scribe=[call("write_note", title="boiler", text="3 May"), lambda request: request.last.text],
    )
    assert example("mcp_team.py", play) == "Written.\n3 May\n"
    assert asked(emulator, "librarian")[0].tools == ("read_notes", "transfer_to_scribe")


@pytest.fixture
def keyless(monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)

    def run(name, *arguments, typed=""):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        asyncio.run(runpy.run_path(str(EXAMPLES / name))["main"]("inline", *arguments))
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("typed", "reports"), [("y\n", ["Both work. Use the one that you already run."]), ("n\n", [])]
)
def test_research_workflow(keyless, tmp_path, typed, reports):
    printed = keyless("research_workflow.py", typed=typed)
    assert printed.count("searcher failed, and will go on") == 1 and printed.count("as a queue works.") == 2
    assert [file.read_text() for file in tmp_path.glob("report-*.md")] == reports
    assert ("Not published: denied." in printed) == (not reports)


def test_document_pipeline(keyless, tmp_path):
    (folder := tmp_path / "papers").mkdir()
    (folder / "a.md").write_text("# Bread\nFlour and water.", encoding="utf-8-sig")
    (folder / "b.txt").write_bytes(b"\xff\xfe\xfa")
    _, good, bad = keyless("document_pipeline.py", folder).splitlines()
    assert good == "- a.md: Bread. It has 3 words." and bad.startswith("- b.txt was skipped.")
    (folder / "a.md").unlink()
    assert good in keyless("document_pipeline.py", folder)


def test_testing_a_team(tmp_path):
    # Outside this project, as a user has it: the fixtures come from the installed package alone.
    for name in ("support_desk.py", "test_support_desk.py"):
        (tmp_path / name).write_bytes((EXAMPLES / name).read_bytes())
    done = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "2 passed" in done.stdout, done.stdout


def test_supervised_coders(keyless):
    printed = keyless("supervised_coders.py")
    for lines in (
        ["correction for coder-1: From now on, keep the old names.", "coder-1 done: I have ported billing."],
        ["coder-2 asked: Some files", "follow-up for coder-2: Yes", "coder-2 done: I have ported shipping."],
        [
            "coder-3 done",
            "follow-up for coder-3: FAILED search/part_17.py",
            "coder-3: done, model calls: 2\n",
        ],
    ):
        places = [printed.index(line) for line in lines]
        assert places == sorted(places)
    assert printed.count("lead: Its tests pass.") == 3


def test_fixing_a_test_goes_on_after_a_kill(tmp_path):
    need_sandbox()
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("OPENAI", "RAY_"))
    }
    options = {"cwd": tmp_path, "env": environment, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, EXAMPLES / "fix_a_test.py", "out"]
    with subprocess.Popen(command, **options) as first:
        assert any("CHANGES.md" in line for line in first.stdout)
        time.sleep(0.3)  # So that the command has usually made its change.
        first.kill()
    assert not (tmp_path / "out").exists()
    assert "The tests pass." in subprocess.run(command, check=True, **options).stdout
    assert (tmp_path / "out/CHANGES.md").read_text().count("No cent is lost") == 1
    assert subprocess.run([sys.executable, "-m", "unittest"], cwd=tmp_path / "out").returncode == 0


def test_remote_agent_runs_without_a_key(tmp_path):
    keyless = {name: value for name, value in os.environ.items() if not name.startswith("OPENAI_")}
    command = [sys.executable, EXAMPLES / "remote_agent.py"]
    ran = subprocess.run(command, cwd=tmp_path, env=keyless, capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (0, "")
    assert "travel -> assistant: May I run book" in ran.stdout
    assert "travel -> assistant: Booked: Lyon, for 80 euros" in ran.stdout


def test_tenants_runs_without_a_key(tmp_path):
    keyless = {name: value for name, value in os.environ.items() if not name.startswith("OPENAI_")}
    command = [sys.executable, EXAMPLES / "tenants.py"]
    ran = subprocess.run(command, cwd=tmp_path, env=keyless, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    for expected in (
        "report of acme",
        "not in your plan",
        "402",
        "09:00:00 (Europe/Berlin)",
        "key-of-acme key-of-bolt",
    ):
        assert expected in ran.stdout
