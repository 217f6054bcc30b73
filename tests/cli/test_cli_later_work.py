import json
import subprocess
import sys

import pytest
from test_cli_terminal import terminal  # noqa: F401

from callboard.testing import call, transfer

TEAM = """
from callboard import Agent, Context, Person, Team, tool

@tool(deferred=True)
def ship():
    return "P7"

@tool(approval=True, background=True)
def refund():
    return "refunded"

def remind(ctx: Context, text: str, delay: float):
    ctx.schedule(text, delay=delay)

def close(ctx: Context):
    ctx.close()

bot = Agent("bot", tools=[ship, refund, remind, close], handoffs=["staff"])
team = Team(bot, Person("staff", handoffs=["bot"]), model="emulated")
"""


@pytest.fixture(autouse=True)
def office(folder, planner):
    (folder / "office.py").write_text(TEAM)
    planner.plans = {name: call(name) for name in ("ship", "refund", "close")} | {
        "human": transfer("staff"),
        "soon": call("remind", text="ping", delay=2),
        "late": call("remind", text="ping", delay=600),
        "last": call("remind", text="close", delay=1),
    }


@pytest.mark.slow
def test_pending_lists_and_resolves(callboard):
    waiting = callboard("run", "office.py", "ship")
    assert waiting.status == 3 and "callboard pending office.py --resolve pending_" in waiting.err
    callboard("run", "office.py", "human", "-c", "case")
    out = callboard("pending").out
    assert (
        "bot waits for the result of ship(), with the reference P7" in out
        and "staff is to answer: human" in out
    )
    _, person = json.loads(callboard("pending", "--json").out)
    resolve = ("pending", "office.py", "--address", "inline", "--resolve")
    for words, status, cause in (
        (("P8", "--text", "x"), 1, "No call 'P8'"),
        (("P7",), 2, "--resolve goes with"),
        (("P7", "--result", "{"), 1, "must be JSON"),
        ((person["id"], "--result", "5"), 1, "must be text"),
    ):
        refused = callboard(*resolve, *words)
        assert refused.status == status and cause in refused.err
    assert callboard(*resolve, "P7", "--result", '{"a": 1}').out == '{"a":1}\n'
    assert callboard(*resolve, person["id"], "--text", "Hello.", "--by", "Ann").out == "Hello.\n"
    assert "staff is answered by Ann" in callboard("show", "-c", "case").out
    assert callboard("pending").out == "No call is pending.\n"


def test_the_hint_for_a_typed_result_asks_for_json(callboard, folder):
    typed = TEAM.replace("deferred=True", "deferred=True, result=create_model('Parcel', kg=(int, ...))")
    (folder / "typed.py").write_text(f"from pydantic import create_model\n{typed}")
    assert "--result JSON" in callboard("run", "typed.py", "ship").err


def test_show_names_the_tool_of_a_background_call(callboard):
    callboard("run", "office.py", "refund", "-c", "case")
    assert callboard("show", "-c", "case", "--assignments").out.endswith("refund {}\n")


def test_run_says_what_it_leaves_in_the_store(callboard):
    done = callboard("run", "office.py", "refund", "-c", "case")
    assert done.status == 0 and "To approve: callboard approvals" in done.err
    assert "1 background task and 1 timer" in callboard("run", "office.py", "late", "-c", "case").err
    (approval,) = json.loads(callboard("approvals", "--json").out)
    assert callboard("approvals", "office.py", "--approve", approval["id"]).out.endswith(
        "is done: refunded\n"
    )


def test_in_a_chat_the_customer_talks_on_and_can_stand_in_for_staff(callboard):
    lines = b"refund\nhello\n/staff\ny\nhuman\n/staff\nAnn here.\nbot\n/staff\n"
    out = callboard("chat", "office.py", stdin=lines).out
    parts = ["bot: re hello", "Approve?", "is to answer: human", "staff: Ann here.", "staff hands off to bot"]
    assert [out.index(part) for part in parts] == sorted(out.index(part) for part in parts)
    assert "is done: refunded" in out


@pytest.mark.slow
async def test_a_turn_that_nobody_asked_for_shows_at_the_prompt_and_keeps_the_draft(terminal):  # noqa: F811
    screen = terminal("chat", "office.py")
    await screen.answer("you:", "soon\r")
    await screen.shows("bot: Done.")
    await screen.answer("you:", "half a thou")
    await screen.shows("bot: heard ping\nyou: half a thou", last=True)
    screen.type("ght\r")
    await screen.shows("bot: re half a thought")


@pytest.mark.slow
def test_it_also_shows_while_a_pipe_is_silent():
    command = [sys.executable, "-m", "callboard", "chat", "office.py", "--address", "inline"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as chat:
        print("last", file=chat.stdin, flush=True)
        assert chat.stdout.read().endswith("The conversation is closed.\n")
        assert chat.wait() == 0


@pytest.mark.slow
def test_the_demo_shows_it_all(callboard):
    out = callboard("demo", "--scripted", "--background").out
    parts = [
        "billing: I have asked the auditor",
        "billing: I have asked our staff to approve the refund",
        "billing: Invoice 1043",
        "billing: Refunded $49",
        "billing: I said that I would come back",
        "staff: I have read your case",
        "billing: I am back",
    ]
    assert [out.index(part) for part in parts] == sorted(out.index(part) for part in parts)
    assert "billing: The auditor has checked. Invoice 1042: charged twice" in out
