import io
import os
import sys
from dataclasses import dataclass
from unittest import mock

import pytest

from callboard.cli.main import main

TEAM = """
from callboard import Agent, Context, Team, tool

def look_up(order: str) -> str:
    print("looking")
    return f"order {order} is paid"

@tool(approval=True)
def refund(cents: int) -> str:
    return f"refunded {cents}"

def close_case(ctx: Context) -> None:
    ctx.close()

team = Team(
    Agent("triage", handoffs=["billing"]),
    Agent("billing", tools=[look_up, refund, close_case], workers=["auditor"]),
    Agent("auditor", tools=[look_up]),
    name="shop",
    model="emulated",
)
"""


@dataclass
class Finished:
    status: int
    out: str
    err: str


@pytest.fixture
def folder(tmp_path, monkeypatch, emulator):
    """The current folder, with shop.py in it. What loading a team does to this process is undone."""
    (tmp_path / "shop.py").write_text(TEAM)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    with mock.patch.dict(os.environ, OPENAI_BASE_URL=emulator.base_url):
        yield tmp_path
        of_ray = {name: value for name, value in os.environ.items() if name.startswith("RAY_")}
    # An embedded Ray that started here outlasts the test, and later tests' programs need its token.
    os.environ.update(of_ray)
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__") if hasattr(module, "__dict__") else "").startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def callboard(folder, monkeypatch, capsys):
    """Runs the command in this process, by default with its actors inline."""

    def run(*words, stdin=b"", inline=True):
        runs_a_team = inline and words[0] in ("run", "chat", "demo", "approvals", "batch")
        runs_a_team = runs_a_team and "--address" not in words
        monkeypatch.setattr(sys, "argv", ["callboard", *words, *(["--address", "inline"] * runs_a_team)])
        monkeypatch.setattr(
            sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin)), encoding="utf-8")
        )
        with pytest.raises(SystemExit) as exited:
            main()
        return Finished(exited.value.code, *capsys.readouterr())

    return run
