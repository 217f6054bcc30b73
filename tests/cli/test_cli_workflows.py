"""Workflows, assignments and retries on the command line."""

import json
import os
import re
import shlex

import pytest

from callboard.testing import call, faults, script, transfer

RESEARCH = """
import asyncio
from callboard import Agent, Limits, Model, Retries, Team, Worker, workflow

@workflow(workers=["search"])
async def desk(ctx, question):
    return await ctx.assign("search", question)

@workflow(workers=[Worker("searcher", retries=1, limits=Limits(model_calls=3), share_result=True)])
async def search(ctx, question):
    await ctx.say("Searching.")
    tasks = (ctx.assign("searcher", f"topic {n}") for n in range(int(question)))
    found = await asyncio.gather(*tasks, return_exceptions=True)
    return f"Found {sum(isinstance(one, str) for one in found)}."

team = Team(desk, search, Agent("searcher"), model=Model("emulated", retries=Retries(attempts=1)))
"""
ONLY_CODE = """
from callboard import Team, tool, workflow

@tool(approval=True)
def publish(title: str) -> str:
    return f"Published {title}."

@workflow(tools=[publish])
async def release(ctx, title):
    await ctx.say("Asking.")
    return await ctx.call(publish, title=title)

team = Team(release)
"""


@pytest.fixture
def research(folder, workers):
    (folder / "research.py").write_text(RESEARCH)
    workers.replies["topic 27"] = [faults.server_error(503)]
    workers.replies["topic 28"] = [faults.quota()] * 2


def test_check_draws_workflows_and_how_workers_are_supervised(callboard, research):
    outline = callboard("check", "research.py").out
    assert "is valid: 1 agent and 2 workflows." in outline
    assert "search (a workflow)" in outline
    assert "searcher (retries: 1; limits: model_calls=3; shares its result)" in outline
    chart = callboard("check", "research.py", "--mermaid").out
    assert ('a1[["search"]]' in chart, 'a2["searcher"]' in chart, "retries" in chart) == (True, True, True)


def test_run_keeps_progress_off_the_answer_and_show_gives_the_tree(callboard, research):
    ran = callboard("run", "research.py", "30", "-c", "case")
    assert ran.out == "Found 29.\n"
    assert "search: Searching." in ran.err
    assert "searcher #28 failed, and will try again" in ran.err

    shown = callboard("show", "-c", "case").out
    assert "31 assignments: 30 done, 1 failed" in shown
    assert re.search(r"^search +done +1 +[\d.]+s +[1-9][\d,]* +- +30$", shown, re.M)
    assert re.search(r"^  searcher +done +2 .* topic 27$", shown, re.M)
    assert re.search(r"^  searcher +failed .* topic 28 \(.+\)$", shown, re.M)
    assert re.search(r"^  10 more +10 done\.", shown, re.M)
    assert len(callboard("show", "-c", "case", "--assignments").out.splitlines()) == 2 + 31
    above, *below = json.loads(callboard("show", "-c", "case", "--json").out)["assignments"]
    assert [one["parent"] for one in below] == [above["id"]] * 30


def test_a_team_of_workflows_needs_no_model(callboard, folder):
    (folder / "only_code.py").write_text(ONLY_CODE)
    for name in ("OPENAI_BASE_URL", "OPENAI_API_KEY"):
        os.environ.pop(name, None)
    checked = callboard("check", "only_code.py", "--live")
    assert (checked.status, "no model to check" in checked.out) == (0, True)
    ran = callboard("run", "only_code.py", "News", "--local")
    assert (ran.status, ran.out, "release: Asking." in ran.err) == (3, "", True)
    assert callboard(*shlex.split(ran.err.partition("To approve: callboard")[2])).out == "Published News.\n"
    assert "release: Published More." in callboard("chat", "only_code.py", stdin=b"More\ny\n").out


def test_run_says_how_to_retry_and_the_retry_runs_no_tool_again(callboard, emulator):
    emulator.play = script(
        triage=[transfer("billing")], billing=[call("look_up", order="7"), faults.quota(), "Paid."]
    )
    failed = callboard("run", "shop.py", "Is it paid?")
    assert (failed.status, "looking" in failed.err) == (1, True)
    again = shlex.split(failed.err.partition("To go on from there: callboard")[2])
    retried = callboard(*again)
    assert (retried.status, retried.out, "look" in retried.err) == (0, "Paid.\n", False)
    assert "nothing to retry" in callboard(*again).err
    assert callboard("run", "shop.py", "--retry").status == 2


def test_chat_retries_a_turn_that_failed_before_it_was_opened(callboard, emulator):
    emulator.play = script(triage=[faults.quota(), faults.quota(), "Hello."])
    assert "type /retry" in callboard("chat", "shop.py", "-c", "case", stdin=b"Hi\n").out
    out = callboard("chat", "shop.py", "-c", "case", stdin=b"/retry\n" * 3).out
    assert (out.count("type /retry"), out.count("triage: Hello."), out.count("nothing to retry")) == (2, 1, 1)
    assert emulator.requests[-1].texts("user") == ["Hi"]


RACE = """
import asyncio
from callboard import Team, tool, workflow

@tool(approval=True)
def publish(title: str) -> str:
    return title

@workflow(tools=[publish])
async def release(ctx, message):
    both = asyncio.gather(ctx.call(publish, title="one"), ctx.call(publish, title="two"))
    await asyncio.wait([both, asyncio.create_task(ctx.sleep(60))], return_when="FIRST_COMPLETED")
    return f"Published {both.result()}." if both.done() else "Nobody answered."

team = Team(release)
"""


@pytest.mark.slow
def test_chat_asks_for_approvals_that_race_a_timer(callboard, folder):
    (folder / "race.py").write_text(RACE)
    assert "Published" not in callboard("chat", "race.py", "-c", "case", stdin=b"Go\n").out
    assert "Published ['one', 'two']." in callboard("chat", "race.py", "-c", "case", stdin=b"y\ny\n").out
