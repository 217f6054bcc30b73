"""The `rehearse` fixture, in a pytest of its own, as a user runs it."""

import re
import subprocess
import sys
from unittest.mock import MagicMock

import pytest

from callboard import Agent, Context, Team, TeamError, workflow
from callboard.testing import call

TESTS = """
import pytest
from callboard import Agent, Team
from callboard.testing import call

def refund(cents: int) -> float:
    return 1 / cents

team = Team(Agent("desk", tools=[refund]), model="m")
SCRIPTS = {
    "fine": {"desk": [call("refund", cents=5), "Done."]},
    "unused": {"desk": ["Done.", "Never said."]},
    "no_such_agent": {"desk": ["Done."], "dsek": ["Hello."]},
    "misnamed": {"desk": [call("refnud", cents=5), "Done."]},
    "bad_arguments": {"desk": [call("refund", dollars=5), "Done."]},
    "crashed": {"desk": [call("refund", cents=0), "Done."]},
}

@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", SCRIPTS)
def test_it(rehearse, name, strict):
    assert rehearse(team, strict=strict, **SCRIPTS[name]).send("Hi").text == "Done."
"""


@pytest.mark.slow
def test_a_slip_in_a_script_warns_and_fails_a_strict_test(tmp_path):
    (tmp_path / "test_desk.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:schemathesis", "--show-capture=no"]
    out = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "5 failed, 7 passed, 5 warnings" in out
    assert set(re.findall(r"FAILED .*-(\w+)\]", out)) == {"True"}
    failures, warnings = out.split("warnings summary")
    for words in (
        "['Never said.']",
        "Agent 'dsek'",
        "to 'refnud' failed",
        "cents: Field req",
        "ZeroDivision",
    ):
        assert words in failures and words in warnings


def real_database():
    raise ConnectionError


def count(ctx: Context) -> int:
    return ctx.resources["db"].count() + ctx.resources["offset"]


TEAM = Team(Agent("desk", tools=[count], resources={"db": real_database, "offset": lambda: 1}), model="m")


def test_a_resource_is_replaced_by_an_object_or_by_a_factory(rehearse):
    mock = MagicMock(**{"count.return_value": 2})

    class Fake:
        def count(self):
            return 4

    for replacement, text in [(mock, "3"), (Fake, "5"), (lambda: Fake(), "5")]:
        replies = [call("count"), lambda request: request.last.text]
        assert rehearse(TEAM, resources={"db": replacement}, desk=replies).send("Hi").text == text
    assert TEAM.agents["desk"].resources["db"] is real_database
    with pytest.raises(TeamError, match="No agent has a resource 'bd'"):
        rehearse(TEAM, resources={"bd": mock})


@pytest.mark.parametrize("name", ["strict", "resources"])
def test_an_agent_may_have_an_options_name(rehearse, name):
    assert rehearse(Team(Agent(name), model="m"), **{name: ["Hello."]}).send("Hi").text == "Hello."


WORKFLOW_TESTS = """
import asyncio
import pytest
from callboard import Agent, Team, workflow
from callboard.testing import faults

def share(cents: int) -> float:
    return 1 / cents

@workflow(workers=["clerk"], tools=[share])
async def split(ctx, cents):
    await asyncio.gather(ctx.assign("clerk", "Note it"), ctx.call(share, cents=cents), return_exceptions=True)
    return "Done."

CASES = {
    "fine": ("5", ["Noted."]),
    "unused": ("5", ["Noted.", "Never said."]),
    "crashed": ("0", ["Noted."]),
    "worker": ("5", [faults.quota()]),
}

@pytest.mark.parametrize("name", CASES)
def test_it(rehearse, name):
    chat = rehearse(Team(split, Agent("clerk"), model="m"), strict=True, clerk=CASES[name][1])
    assert chat.send(CASES[name][0]).text == "Done."
"""


@pytest.mark.slow
def test_strict_finds_what_a_workflow_swallowed(tmp_path):
    (tmp_path / "test_split.py").write_text(WORKFLOW_TESTS)
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider"]
    out = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert re.findall(r"FAILED \S+\[(\w+)\]", out) == ["unused", "crashed", "worker"]
    assert "An assignment to 'clerk' failed." in out


def test_a_workflows_resource_is_replaced(rehearse):
    def balance(ctx: Context) -> int:
        return ctx.resources["db"].balance()

    @workflow(tools=[balance], resources={"db": lambda: 1 / 0})
    async def report(ctx, message):
        return f"{await ctx.call(balance) + 1}"

    fake = MagicMock(**{"balance.return_value": 41})
    assert rehearse(Team(report), strict=True, resources={"db": fake}).send("Go").text == "42"
