"""A store that cannot be used gives a clear error, and nothing in it changes."""

import os
import shutil
import sqlite3
import subprocess
import sys
import textwrap
from contextlib import closing
from pathlib import Path

import pytest
from helpers import missing

from callboard import Agent, Runtime, StoreError, Team
from callboard.journal.store import Store
from callboard.testing import call

TEAM = Team(Agent("a"), model="unused")


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store.db"


@pytest.fixture
async def used(emulator, store):
    emulator.play = lambda request: "ok"
    async with Runtime(TEAM.with_model(emulator.model()), address="inline", store=store) as runtime:
        for id in ("one", "two"):
            await runtime.conversation(id).send(f"hello {id}")
    return store


def execute(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute(statement)


DAMAGE = {
    "newer release of Callboard \\(format 4": lambda path: execute(path, "PRAGMA user_version = 4"),
    "another program's database": lambda path: execute(path, "PRAGMA application_id = 7"),
    "is corrupt, or is not a Callboard journal": lambda path: path.write_bytes(b"my notes\n" * 100),
    "is corrupt. Restore it": lambda path: path.write_bytes(path.read_bytes()[:5000]),
}


@pytest.mark.parametrize("message", DAMAGE)
async def test_a_file_that_cannot_be_read_is_refused_and_left_as_it_is(used, message):
    DAMAGE[message](used)
    before = used.read_bytes()
    with pytest.raises(StoreError, match=message):
        await Runtime(TEAM, address="inline", store=used).__aenter__()
    assert used.read_bytes() == before


async def test_an_altered_record_is_noticed_and_other_conversations_go_on(used, start):
    used.write_bytes(used.read_bytes().replace(b"hello one", b"hello 0ne"))
    runtime = await start(Agent("a"))
    with pytest.raises(StoreError, match="corrupt in conversation 'one'"):
        await runtime.conversation("one").send("more")
    assert (await runtime.conversation("two").send("more")).text == "ok"


async def test_a_second_runtime_on_one_file_is_refused_and_the_first_goes_on(start, store, tmp_path):
    first = await start(Agent("a"), play=lambda request: "ok")
    (tmp_path / "link.db").symlink_to(store)
    for path in (store, tmp_path / "link.db"):
        with pytest.raises(StoreError, match="Another runtime is using the store"):
            await Runtime(TEAM, address="inline", store=path).__aenter__()
    assert (await first.conversation().send("hi")).text == "ok"


def on_a_small_disk(folder, program, *args, megabytes=1):
    """Runs a program for which `folder` is a private file system."""
    private = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    mount = ["sh", "-c", f'mount -t tmpfs -o size={megabytes}m tmpfs "$0" && cd "$0" && exec "$@"', folder]
    if (
        not shutil.which("unshare")
        or subprocess.run([*private, *mount, "true"], capture_output=True).returncode
    ):
        missing("A private file system cannot be mounted here (it takes Linux and `unshare`).")
    ran = subprocess.run(
        [*private, *mount, sys.executable, "-c", textwrap.dedent(program), *args],
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stderr
    return ran.stdout.splitlines()


@pytest.mark.slow
def test_a_full_disk_refuses_messages_and_loses_no_result_and_a_read_only_one_is_named(emulator, tmp_path):

    emulator.play = lambda request: request.last.text if request.results else call("pay")
    program = """
        import os, subprocess, sys
        from callboard import Agent, BlockingRuntime, Model, StoreError, Team

        def pay():
            print("paying")
            with open("ballast", "wb", buffering=0) as file:
                file.write(bytes(2_000_000))
            return "paid"

        def attempt(action, *args):
            try:
                action(*args)
            except StoreError as error:
                print(error)

        team = Team(Agent("a", tools=[pay]), model=Model("m", base_url=sys.argv[1]))
        with BlockingRuntime(team, address="inline", store="store.db") as runtime:
            attempt(runtime.conversation("c").send, "pay")
            attempt(runtime.conversation("refused").send, "hello")
            os.remove("ballast")
            while True:
                try:
                    print(runtime.conversation("c").wait().text, [one.id for one in runtime.conversations()])
                    break
                except StoreError:
                    pass  # From a commit that failed just before there was room again.
        subprocess.run(["mount", "-o", "remount,ro", os.getcwd()], check=True)
        attempt(BlockingRuntime(team, address="inline", store="store.db").__enter__)
    """
    paying, in_turn, refused, recovered, read_only = on_a_small_disk(tmp_path, program, emulator.base_url)
    assert (paying, recovered) == ("paying", "paid ['c']")
    assert "the disk is full" in in_turn
    assert "the disk is full" in refused
    assert "Read-only file system" in read_only


@pytest.mark.slow
def test_on_a_full_disk_reads_go_on_and_the_server_is_not_ready_until_there_is_room(emulator, tmp_path):
    emulator.play = lambda request: call("pay") if request.last.text == "pay" else f"re {request.last.text}"
    program = """
        import asyncio, os, sys
        sys.path[:0] = sys.argv[2:]
        from helpers import until
        from server_kit import serving
        from callboard import Agent, Model, Runtime, Team, tool

        team = Team(Agent("a", tools=[tool(lambda: "paid", name="pay", approval=True)]),
                    model=Model("m", base_url=sys.argv[1]))

        async def main():
            async def health(status):
                async def has_it():
                    return (response := await served.get("/healthz")).status_code == status and response
                print((await until(has_it)).json()["status"])

            async def send(id, text):
                print((await served.post(f"/api/conversations/{id}/messages", text=text)).status_code)

            async def read():
                paths = ("conversations/old/transcript", "conversations", "inbox", "waiting")
                responses = [await served.get(f"/api/{path}") for path in paths]
                said, listed, inbox, counts = (one.raise_for_status().json() for one in responses)
                ids = sorted(one["id"] for one in listed)
                print([one["text"] for one in said], ids, len(inbox), counts["approvals"])
                (await served.get("/metrics")).raise_for_status()

            runtime = Runtime(team, address="inline", store="store.db")
            async with runtime, serving(runtime) as served:
                await send("old", "one")
                await send("waits", "pay")
                await health(200)
                with open("ballast", "wb", buffering=0) as file:
                    file.write(bytes(9_000_000))
                await send("old", "refused")
                await health(503)
                await read()
                await asyncio.sleep(2.5)  # It tries the disk meanwhile.
                print((await served.get("/healthz")).status_code)
                await read()
                os.remove("ballast")
                await health(200)
                await send("old", "two")
                (approval,) = await runtime.approvals()
                print((await runtime.conversation("waits").decide(approval.id, approve=True)).text)
                await read()

        asyncio.run(main())
    """
    tests = Path(__file__).parent.parent
    kept = "['one', 're one'] ['old', 'waits'] 1 1"
    assert on_a_small_disk(tmp_path, program, emulator.base_url, tests, tests / "server", megabytes=8) == [
        *("200", "200", "ok"),
        *("503", "cannot_write", kept, "503", kept),
        *("ok", "200", "re paid", "['one', 're one', 'two', 're two'] ['old', 'waits'] 0 0"),
    ]


@pytest.mark.parametrize(
    "given",
    [
        "host=db user=me password=s3cret dbname=x",
        "dsn=x;uid=me;pwd=s3cret",
        " sslmode = require password = 's3cret://'",
        "Server=db;User Id=me;Password=s3cret",
        "me:s3cret@db/x",
        Path("postgresql://me:s3cret@db/x"),
    ],
)
def test_a_connection_string_is_refused_unquoted_and_becomes_no_file(given, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StoreError, match="postgresql://USER@HOST") as refusal:
        TEAM.run("hi", address="inline", store=given)
    assert "s3cret" not in str(refusal.value) and not os.listdir()


@pytest.mark.parametrize(
    "given", ["day=monday/a.db", "user=ann/a.db", "./host=db user=me", "ann@shop.db", "postgres.db"]
)
def test_a_path_that_resembles_a_connection_string_is_a_file(given):
    assert Store.locate(given, "a").location == os.path.abspath(given)
