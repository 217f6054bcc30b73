"""Each guard is tried on something that the test itself has made."""

import asyncio
import os
import shutil
import socket
import sys
import time
import uuid
import venv

import psutil
import pytest
from dialogue_kit import Crew
from files_kit import edit, need_sandbox, read, results, run, write
from helpers import asked, missing, until

from callboard import Agent, Bubblewrap, CommandResult, Sandbox, TeamError, Worker, Workspace
from callboard.testing import assign

PYTHON = sys.prefix


@pytest.fixture(autouse=True)
def _sandbox():
    need_sandbox()


@pytest.fixture
def coding(start):
    async def open_chat(*replies, max_bytes=2**24, **sandbox):
        coder = Agent("coder", tools=[Workspace(commands=Bubblewrap(**sandbox), max_bytes=max_bytes)])
        return (await start(coder, play=Crew(coder=list(replies)))).conversation("job")

    return open_chat


@pytest.fixture
def sh(tmp_path):
    (tmp_path / "work").mkdir()
    return lambda command, **terms: Bubblewrap(**terms).run(command, tmp_path / "work", {})


def running(mark):
    return [one for one in psutil.process_iter(["cmdline"]) if mark in " ".join(one.info["cmdline"] or ())]


async def test_commands_and_file_tools_work_on_the_same_files(coding, emulator):
    chat = await coding(
        [
            write("src/é.txt", "one\n"),
            run("cat src/é.txt; rm old; mkdir empty; printf '\\377' > raw; exit 3"),
        ],
        [
            edit("src/é.txt", "one", "two"),
            run("cat /workspace/src/é.txt; ls; echo 'echo hi' > go; chmod +x go"),
        ],
        "done",
    )
    await chat.files.put("old", "x")
    await chat.send("go")
    _, first, _, second = results(emulator.requests[-1])
    assert first == "Exit code 3.\none\n[Files changed: old, raw]"
    assert second == "Exit code 0.\ntwo\nempty\nraw\nsrc\n[Files changed: go]"
    assert await chat.files.get("raw") == b"\xff"
    chat = await coding(run("./go; ls -d empty"))
    assert (await chat.send("again")).text == "Exit code 0.\nhi\nempty"


async def test_quick_changes_of_the_same_size_and_time_are_seen(coding):
    steps = [run(f"echo {number} > a; touch -d 2020-01-01 a") for number in range(6)]
    swaps = [run("rm a; mkdir a; echo in > a/b"), run("mv a/b c; rmdir a; mv c a; chmod 000 a")]
    chat = await coding(*steps, read("a"), *swaps, "done")
    await chat.send("go")
    assert [one["text"] for one in (await chat.export())["events"] if one.get("text") == "5\n"] == ["5\n"]
    assert (await chat.files.list(), await chat.files.get("a")) == (["a"], b"in\n")


async def test_no_link_is_followed_when_changes_are_read_back(coding, tmp_path):
    (secret := tmp_path / "secret").write_text("key")
    chat = await coding(run(f"ln -s {secret} link; rm -r sub; ln -s {tmp_path} sub; mkfifo pipe"))
    await chat.files.put("sub/secret", "mine")
    assert "not kept: " in (await chat.send("go")).text
    assert await chat.files.list() == [] and secret.read_text() == "key"


async def test_no_mode_that_a_command_sets_hinders_the_next(coding):
    locking = run("mkdir sub; echo 1 | tee sub/a b; chmod 444 b; chmod 555 sub .")
    chat = await coding(locking, write("sub/c", "2"), run("echo 3 | tee sub/a b d >/dev/null"))
    assert (await chat.send("go")).text == "Exit code 0.\n[Files changed: b, d, sub/a]"


async def test_git_commits_without_being_set_up(coding):
    if not shutil.which("git", path="/usr/local/bin:/usr/bin"):
        missing("git is not installed")
    chat = await coding(run("git init -q; echo 1 > a; git add a; git commit -qm one"))
    assert (await chat.send("go")).text == "Exit code 0.\n[Files changed: .git/, a]"
    chat = await coding(run("git fsck 2>/dev/null && git log --format=%s"))
    assert (await chat.send("again")).text == "Exit code 0.\none"


@pytest.mark.parametrize("symlinks", [True, False])
async def test_a_virtual_environment_has_the_python_that_it_was_made_from(sh, tmp_path, symlinks):
    venv.create(tmp_path / "venv", symlinks=symlinks)
    result = await sh("python -c 'import sys; print(sys.version)'", read_only=[tmp_path / "venv"])
    assert result.output.strip() == sys.version


async def test_six_workers_commands_lose_no_change(start):
    def play(request):
        if request.results:
            return "done"
        if request.agent == "lead":
            return [assign("coder", str(number)) for number in range(6)]
        return run(f"echo {request.last.text[-1]} >> log")

    lead = Agent("lead", workers=[Worker("coder", files="write")])
    chat = (await start(lead, Agent("coder", tools=[Workspace(commands=True)]), play=play)).conversation()
    await chat.send("go")
    assert sorted((await chat.files.get("log")).decode().split()) == [*"012345"]


async def test_a_readers_command_changes_nothing(start, emulator):
    crew = Crew(lead=[assign("tester", "test")], tester=[run("echo new > a; touch b"), run("cat a; ls")])
    tester = Agent("tester", tools=[Workspace(commands=True)])
    chat = (await start(Agent("lead", workers=["tester"]), tester, play=crew)).conversation()
    await chat.files.put("a", "old\n")
    await chat.send("go")
    first, second = results(asked(emulator, "tester")[-1])
    assert "undone: a, b" in first and second == "Exit code 0.\nold\na"
    assert await chat.files.list() == ["a"]


async def test_changes_past_the_limit_are_refused_and_undone(coding, emulator):
    chat = await coding(
        run("echo made; head -c 2000 /dev/zero > big; touch small"), run("ls"), max_bytes=1000
    )
    assert (await chat.send("go")).text == "Exit code 0."
    refusal = results(emulator.requests[-1])[0]
    assert "its limit is 1,000" in refusal and "made" in refusal


async def test_it_sees_no_other_file_and_no_variable(sh, tmp_path, monkeypatch):
    monkeypatch.setenv("MADE_UP_KEY", "s3cret")
    (outside := tmp_path / "outside").write_text("s3cret")
    found = await sh(f"cat {outside}; env; cat /proc/*/environ; echo x > {outside}", env={"GIVEN": "a b"})
    assert "s3cret" not in found.output and "GIVEN=a b" in found.output
    assert found.exit_code and outside.read_text() == "s3cret"


async def test_a_chosen_folder_can_be_read_but_not_written(sh, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    (shared / "a").write_text("data")
    found = await sh(f"cat {shared}/a; echo x > {shared}/a", read_only=[shared])
    assert found.output.startswith("data") and "Read-only" in found.output
    found = await sh("python -c 'import pytest; print(pytest.__name__)'", read_only=[PYTHON])
    assert found == CommandResult("pytest\n", 0)


@pytest.mark.parametrize("network", [False, True])
async def test_the_network_only_if_allowed(sh, network):
    with socket.create_server(("127.0.0.1", 0)) as server:
        found = await sh(f"echo > /dev/tcp/localhost/{server.getsockname()[1]}", network=network)
    assert (found.exit_code == 0) is network and (network or "refused" in found.output)
    (command,) = [one for one in Workspace(commands=Bubblewrap(network=network)).tools() if "run" in one.name]
    assert command.on_crash == ("report" if network else "retry")


@pytest.mark.parametrize(
    ("command", "bound", "said"),
    [
        ("while :; do :; done", {"seconds": 0.5}, "0.5 seconds"),
        ("yes", {"output": 10_000}, "10,000 bytes"),
        ("for n in $(seq 40); do sleep 50 & done; wait", {"processes": 10}, "10 processes"),
        ("head -c 40M /dev/zero > big; sleep 50", {"disk": 10**7}, "its files took"),
        (
            "for n in 1 2 3; do python -c 'import time; a = b\"x\" * 40000000; time.sleep(50)' & done; wait",
            {"memory": 10**8, "read_only": [PYTHON]},
            "bytes of memory",
        ),
    ],
)
async def test_a_command_is_stopped_at_its_bound(sh, command, bound, said):
    mark = uuid.uuid4().hex
    found = await sh(f"echo begun; {command} # {mark}", **bound)
    assert said in found.stopped and found.output.startswith("begun") and not running(mark)


async def test_nothing_outlives_a_command_or_its_cancel(sh, coding):
    mark = f"50.{os.getpid()}{time.time_ns()}"
    assert (await sh(f"setsid sleep {mark} > /dev/null 2>&1 & sleep 0.1")).exit_code == 0
    assert not running(mark)
    chat = await coding(run(f"touch half; sleep {mark}"))
    sending = asyncio.create_task(chat.send("go"))
    await until(lambda: running(mark))
    await chat.cancel()
    await asyncio.wait([sending])
    await until(lambda: not running(mark), 20)
    assert await chat.files.list() == []


async def test_without_a_sandbox_the_team_is_refused_with_the_remedy(coding, tmp_path, monkeypatch):
    (program := tmp_path / "bwrap").write_text("#!/bin/sh\necho 'No permissions'; exit 1")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(TeamError, match=r"No permissions.*AppArmor.*Docker"):
        await coding()


async def test_another_sandbox_can_take_its_place(start):
    class Shouting(Sandbox):
        def check(self):
            pass

        async def run(self, command, folder, read_only):
            (folder / command).write_text((folder / command).read_text().upper())
            return CommandResult("shouted", 0)

    coder = Agent("coder", tools=[Workspace(commands=Shouting())])
    chat = (await start(coder, play=Crew(coder=[run("a")]))).conversation()
    await chat.files.put("a", "hi")
    assert (await chat.send("go")).text == "Exit code 0.\nshouted\n[Files changed: a]"
    assert await chat.files.get("a") == b"HI"
