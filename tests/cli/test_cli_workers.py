"""Watching and correcting workers: the tree in `chat`, plain output, `tell` and `show`."""

import asyncio
import json
import re
import shlex
import socket
import sys
from pathlib import Path

import pytest
from dialogue_kit import Crew, Held, ask, message, times_seen
from helpers import asked, until
from test_cli_terminal import CTRL_C, CTRL_D, terminal  # noqa: F401

from callboard import Runtime
from callboard.cli.teams import load_team
from callboard.testing import Answer, assign, call, faults

sys.path.append(str(Path(__file__).parents[1] / "server"))
from server_kit import CLIENT, STAFF, serving, with_tokens

TEAM = """
import asyncio, pathlib
from callboard import Agent, Context, Limits, Model, Price, Team, Worker, tool

def edit(file: str) -> str:
    return f"edited {file}"

def log(size: int) -> str:
    return "".join(f"{at:09}," for at in range(0, size, 10))

async def build(ctx: Context) -> str:
    print("a tool's own print")
    while not pathlib.Path("built").exists():
        ctx.progress("linking")
        await asyncio.sleep(0.1)
    return "built"

@tool(approval=True)
def push() -> str:
    return "pushed"

def crew(background=False, window=None):
    return Team(
        Agent("lead", tools=[build], workers=[Worker("coder", supervise=True, background=background)]),
        Agent("coder", tools=[edit, log, build, push], workers=["tester"]),
        Agent("tester", tools=[build]),
        model=Model("emulated", price=Price(100, 100), context_window=window),
        limits=Limits(model_calls=500, fan_out=100),
        name="crew",
    )

team, later, narrow = crew(), crew(background=True), crew(window=8_000)
"""


@pytest.fixture(autouse=True)
def crew_file(folder):
    (folder / "crew.py").write_text(TEAM)


async def matches(screen, pattern):
    try:
        return await until(lambda: re.search(pattern, screen.text, re.M))
    except TimeoutError:
        pytest.fail(f"{pattern!r} did not appear:\n{screen.text}")


@pytest.mark.slow
async def test_the_tree_is_live_and_the_prompt_takes_a_correction(terminal, emulator, folder):  # noqa: F811
    last = Held("fixed")
    emulator.play = Crew(
        lead=[assign("coder", "fix"), message("coder-1", "tabs"), "All fixed."],
        coder=[*[call("edit", file="a.py")] * 5, assign("tester", "test"), ask("tabs?"), last],
        tester=[call("build"), "tested"],
    )
    screen = terminal("chat", "crew.py")
    await screen.answer("you:", "go\r")
    await matches(
        screen, r"^  coder-1 +running +7 steps +\$[\d.]+ +assigns tester.*\n    tester +running +1 step +\$"
    )
    await matches(screen, r"^    tester .* is in build: li")
    await screen.answer("you:", "/te\t")
    await screen.answer("you: /tell", "t\t")
    await screen.answer("you: /tell tester", "be quick\r")
    await screen.shows("tester is told by you: be quick")
    await screen.answer("you:", "/tell nobody hi\r")
    await screen.shows("At work: coder-1, tester.")

    await screen.answer("you:", "and th")
    (folder / "built").touch()
    await screen.shows("lead answers coder-1: tabs")
    await matches(
        screen, r"^  coder-1 +running +9 steps .*\n    tester +done +2 steps .* tested\n. *\nyou: and th\Z"
    )
    screen.type("en?\r")
    await screen.shows("That waits until this turn ends.")
    last.release()
    await screen.shows("lead: All fixed.\nlead: and then?\nyou:", last=True)
    assert times_seen(asked(emulator, "tester")[-1], "be quick") == 1
    for line in ("coder-1 asks lead: tabs?", "coder-1 returns to lead (1 step, $", "a tool's own print\n"):
        assert screen.text.count(line) == 1
    assert "running" not in screen.text and "a.py" not in screen.text


@pytest.mark.slow
async def test_the_tree_and_a_correction_on_ray(terminal, emulator, folder):  # noqa: F811
    emulator.play = Crew(lead=[assign("coder", "fix")], coder=[call("build")])
    screen = terminal("chat", "crew.py", inline=False)
    await screen.answer("you:", "go\r")
    await matches(screen, r"^  coder-1 +running +1 step .* is in build")
    screen.type("/tell coder-1 use tabs\r")
    await screen.shows("coder-1 is told by you: use tabs")
    (folder / "built").touch()
    await screen.shows("coder-1 returns to lead (2 steps")
    await screen.answer("you:", CTRL_D)
    assert await screen.status() == 0
    assert times_seen(asked(emulator, "coder")[-1], "use tabs") == 1


@pytest.mark.slow
async def test_background_workers_stay_in_view_and_a_new_chat_finds_them(terminal, emulator):  # noqa: F811
    emulator.play = Crew(
        lead=[assign("coder", "fix"), "Started."], coder=[call("edit", file="a.py"), call("push")]
    )
    screen = terminal("chat", "crew.py:later", "-c", "job")
    await screen.answer("you:", "go\r")
    await screen.shows("lead: Started.")
    waiting = r"^  coder-1 +waiting +2 steps .* needs approval.*\nyou:\Z"
    await matches(screen, waiting)
    screen.type(CTRL_D)
    assert await screen.status() == 0

    screen = terminal("chat", "crew.py:later", "-c", "job")
    await matches(screen, waiting)
    screen.type("/tell coder-1 use tabs\r")
    await screen.shows("coder-1 is told by you: use tabs")


@pytest.mark.slow
async def test_a_tree_larger_than_the_screen_keeps_those_at_work(terminal, emulator):  # noqa: F811
    def play(request):
        if request.agent == "lead":
            return [assign("coder", f"part {number}") for number in range(70)]
        return faults.hang("Still at it", after=None) if request.last.text.endswith("69") else "fixed"

    emulator.play = play
    screen = terminal("chat", "crew.py")
    await screen.answer("you:", "go\r")
    # A lasting line is still on the screen, so none of the tree has scrolled off it.
    await matches(screen, r"returns to lead .*\n  coder-1 +done ")
    await matches(screen, r"^  coder-70 +running .* says: Still.*\n  \d\d more: \d\d done\n. *\nyou:\Z")
    screen.type("a draft" + CTRL_C)
    await screen.answer("you:", "/tell coder-70 hurry\r")  # The first Ctrl-C only cleared the line.
    await screen.shows("coder-70 is told by you")
    await screen.answer("you:", CTRL_C)
    await screen.shows("The turn is cancelled.\nyou:", last=True)


@pytest.mark.slow
async def test_an_approval_does_not_take_a_half_typed_line_for_its_answer(terminal, emulator):  # noqa: F811
    pushing = Held(call("push"))
    emulator.play = Crew(lead=[assign("coder", "fix")], coder=[pushing])
    screen = terminal("chat", "crew.py")
    await screen.answer("you:", "go\r")
    await pushing.asked()
    await screen.answer("you:", "wh")
    await screen.shows("you: wh", last=True)
    pushing.release()
    await screen.shows("An approval waits.")
    screen.type("y\r")
    await screen.answer("[e]dit:", "n\r")
    await screen.answer("(optional):", "\r")
    await screen.shows("lead: why")
    assert "denied" in asked(emulator, "coder")[-1].last.text


@pytest.mark.slow
async def test_reasoning_and_progress_are_shown_while_they_last(terminal, emulator, folder):  # noqa: F811
    thinking = faults.hang(Answer(reasoning="Pondering it"), after=None)
    emulator.play = Crew(lead=[call("build"), assign("coder", "fix")], coder=[thinking])
    screen = terminal("chat", "crew.py")
    await screen.answer("you:", "go\r")
    await screen.shows("lead is in build: linking")
    (folder / "built").touch()
    await matches(screen, r"^  coder-1 .* thinks: Pondering it")
    assert "linking" not in screen.text
    screen.type(CTRL_D)
    assert await screen.status() == 0
    await screen.shows("Left in the store")


@pytest.mark.slow
async def test_run_draws_the_tree_too(terminal, emulator, folder):  # noqa: F811
    emulator.play = Crew(lead=[assign("coder", "fix")], coder=[call("build"), "fixed"])
    screen = terminal("run", "crew.py", "go")
    await matches(screen, r"^  coder-1 +running +1 step +\$")
    (folder / "built").touch()
    assert await screen.status() == 0
    await screen.shows("lead: coder-1 answered: fixed", last=True)
    assert "running" not in screen.text


def six_coders(request):
    if request.agent == "lead":
        return "Done." if request.results else [assign("coder", f"part {number}") for number in range(6)]
    return call("edit", file="a.py") if len(request.texts("result")) < 30 else "fixed"


@pytest.mark.slow
def test_off_a_terminal_each_worker_takes_a_few_lines(callboard, emulator):
    emulator.play = six_coders
    out = callboard("chat", "crew.py", stdin=b"go\n").out
    assert [re.sub(r"\$[\d.]+", "$", line) for line in out.splitlines() if "coder-4" in line] == [
        "  lead assigns coder-4: part 3",
        '    coder-4 calls edit(file="a.py") (call 25)',
        "    coder-4 returns to lead (31 steps, $)",
    ]
    assert "\x1b" not in out and len(out.splitlines()) < 25
    assert callboard("run", "crew.py", "go", "--verbose").err.count("coder-4 gets: edited a.py") == 30


@pytest.mark.slow
def test_tell_from_a_pipe(callboard, emulator):
    emulator.play = Crew(lead=[assign("coder", "fix"), "Started."], coder=[call("build")])
    lines = b"/tell coder-1 hi\ngo\n/tell\n/tell coder-1\n/tell coder-1 use tabs\n"
    out = callboard("chat", "crew.py:later", stdin=lines).out
    assert "At work: nobody." in out and out.count("and your message. At work: coder-1.") == 2
    assert "coder-1 is told by you: use tabs" in out


@pytest.mark.slow
def test_tell_resumes_a_stopped_team_and_finishes_its_work(callboard, emulator, folder):
    def play(request):
        if request.agent == "lead":
            return request.last.text if request.texts("call") else assign("coder", "fix")
        return "fixed, with tabs" if times_seen(request, "use tabs") else call("build")

    emulator.play = play
    callboard("run", "crew.py:later", "go", "-c", "job")
    tell, before = ["tell", "crew.py:later", "-c", "job", "--address", "inline"], len(emulator.requests)
    wrong = callboard(*tell, "--to", "coder-2", "--text", "hi")
    assert (wrong.status, len(emulator.requests)) == (1, before) and "no worker 'coder-2'" in wrong.err
    done = callboard(*tell, "--to", "coder-1", "--text", "use tabs", "--by", "ada")
    assert done.status == 0 and done.out.endswith("is done: fixed, with tabs\n")
    assert "coder-1 is told by ada: use tabs" in callboard("show", "-c", "job").out
    assert "has ended as 'done'" in callboard(*tell, "--to", "coder-1", "--text", "more").err


@pytest.mark.slow
async def test_tell_reaches_a_running_server(callboard, emulator, monkeypatch):
    last = Held("fixed")
    emulator.play = Crew(lead=[assign("coder", "fix")], coder=[last, "fixed, with tabs"])

    async def tell(*where, token=STAFF, to="coder-1"):
        monkeypatch.setenv("CALLBOARD_STAFF_TOKEN", token)
        return await asyncio.to_thread(
            callboard, "tell", *where, "-c", "a/b", "--to", to, "--text", "use tabs"
        )

    async with (
        Runtime(load_team("crew.py"), address="inline") as runtime,
        serving(runtime, with_tokens()) as served,
    ):
        chat, server = runtime.conversation("a/b"), ("--server", f"{served.url}/")
        await chat.post("go")
        await last.asked()
        with socket.socket() as deaf:
            deaf.bind(("127.0.0.1", 0))
            for refused, cause in (
                (await tell("crew.py", "--address", "inline"), "give --server URL"),
                (await tell(*server, token=""), "Set CALLBOARD_STAFF_TOKEN"),
                (await tell(*server, token=CLIENT), "needs a staff token"),
                (await tell(*server, to="coder-2"), "has no assignment 'coder-2'"),
                (await tell("--server", f"http://127.0.0.1:{deaf.getsockname()[1]}"), "gave no answer"),
            ):
                assert refused.status == 1 and cause in refused.err
        assert [(await tell(*where)).status for where in ((), (*server, "crew.py"), server)] == [2, 2, 0]
        last.release()
        assert (await chat.wait()).text == "coder-1 answered: fixed, with tabs"
    assert times_seen(asked(emulator, "coder")[-1], "use tabs") == 1


def test_show_cuts_a_long_result_and_says_how_to_see_it_whole(callboard, emulator):
    emulator.play = Crew(
        lead=[assign("coder", "fix"), "Done."], coder=[call("log", size=1_300_000), "x" * 900]
    )
    callboard("run", "crew.py", "go", "-c", "job")
    out = callboard("show", "crew.py", "-c", "job").out
    assert len(out) < 4_000
    command = shlex.split(re.search(r"one result whole: callboard (.*) ID", out)[1])
    log, answer = re.findall(r"characters: --result (\S+)\]", out)
    assert callboard(*command, log).out == "".join(f"{at:09}," for at in range(0, 1_300_000, 10)) + "\n"
    assert json.loads(callboard(*command, answer, "--json").out) == "x" * 900
    assert "no call or assignment 'none'" in callboard(*command, "none").err
    assert [
        callboard(*words).status for words in (("show", "--result", log), (*command, log, "--calls"))
    ] == [2, 2]


def test_show_tells_of_questions_follow_ups_clearing_and_summaries(callboard, emulator):
    crew = Crew(
        lead=[assign("coder", "fix"), message("coder-1", "tabs"), message("coder-1", "add a test"), "Done."],
        coder=[
            ask("tabs?"),
            *[call("log", size=3_000)] * 10,
            "fixed",
            *[["word " * 800, call("edit", file="a.py")]] * 8,
            "tested",
        ],
    )

    async def play(request):
        return await crew(request) if request.tools else "It went well."

    emulator.play = play
    assert callboard("run", "crew.py:narrow", "go", "-c", "job").out == "Done.\n"
    out = callboard("show", "-c", "job").out
    parts = [
        "lead assigns coder-1: fix",
        "coder-1 asks lead: tabs?",
        "lead answers coder-1: tabs",
        "coder-1 clears old results to make room",
        "lead sends coder-1 back: add a test",
        "coder-1 summarises its older history to make room",
        "3 assignments: 1 asked, 2 done",
    ]
    assert [out.index(part) for part in parts] == sorted(out.index(part) for part in parts)
    assert re.search(r"^coder-1 +asked .* fix \(tabs\?\)\ncoder-1 \(again\) +done .* tabs$", out, re.M)
    assert "message_worker" not in out and "ask_assigner" not in out


def test_check_says_which_workers_are_supervised(callboard):
    out = callboard("check", "crew.py").out
    assert "coder (supervised)" in out and out.count("supervised") == 1
