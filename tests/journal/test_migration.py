"""A store that the first release has just written is taken over whole, in SQLite and in PostgreSQL."""

import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import httpx2
import psycopg
import pytest
from helpers import missing

from callboard import Agent, Handoff, StoreError, filters, tool
from callboard.journal.store import Store
from callboard.messages.requests import Browse, GetSpending
from callboard.server import Access, create_app
from callboard.supervisor.storage import snapshots
from callboard.testing import call, transfer

pytestmark = pytest.mark.slow

FIRST_RELEASE = "312731a"
RELEASED_PROGRAM = """
import asyncio, json, sys
import httpx2
from callboard import *
from callboard.server import create_app

@tool(approval=True)
def refund():
    return "refunded"

def lookup():
    return "A long result. " * 1_000

async def main(store, url):
    triage = Agent("desk", handoffs=[Handoff("billing", filter=filters.nest())])
    team = Team(triage, Agent("billing", tools=[refund, lookup]), model=Model("m", base_url=url))
    async with Runtime(team, address="inline", store=store) as runtime:
        picture = Attachment(kind="image", url="data:image/png;base64," + "A" * 100_000)
        chat = runtime.conversation("case")
        await chat.send("Hello", attachments=[picture], data={"customer": "Ada"})
        await chat.send("Please lookup")
        await chat.fork("fork")
        await chat.send("Please refund")
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(create_app(runtime))) as http:
            body = {"model": "desk", "messages": [{"role": "user", "content": "Served"}]}
            (await http.post("http://localhost/v1/chat/completions", json=body)).raise_for_status()
        ids = [summary.id for summary in await runtime.conversations()]
        exports = {id: await runtime.conversation(id).export() for id in ids}
        print(json.dumps(exports), flush=True)
        if sys.stdin.readline():
            try:
                await chat.send("Too late")
            except StoreError as error:
                print(error)

asyncio.run(main(*sys.argv[1:]))
"""

KILLED_MIGRATIONS = """
import itertools, os, signal, sys
from callboard.journal.base import Claimant
from callboard.journal.store import Store

def migrate(statements):
    journal = Store.locate(sys.argv[1], "desk").open()
    query, left = journal._query, iter(range(statements))

    def dying(*arguments):
        rows = query(*arguments)
        if next(left, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        return rows

    journal._query = dying
    journal.claim(Claimant(shard=0, run="next", attempt=0), take_over=True)

for statements in itertools.count():
    if not (child := os.fork()):
        migrate(statements)
        os._exit(0)
    print(os.waitpid(child, 0)[1], flush=True)
    if not sys.stdin.readline():
        break
"""


def play(request):
    wanted = next(text for text in reversed(request.texts("user")) if not text.startswith("You are"))
    if request.results or not wanted.startswith("Please "):
        return "Done."
    return transfer("billing") if request.agent == "desk" else call(wanted.removeprefix("Please "))


def run(program, *arguments, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", program, *arguments], **pipes, **options)


@pytest.fixture
def released(store, emulator, tmp_path):
    """The first release, still running, and its exports of all that it has stored."""
    emulator.play = play
    git = ["git", "-c", "safe.directory=*", "-C", Path(__file__).parents[2]]
    try:
        code = subprocess.check_output([*git, "archive", FIRST_RELEASE, "callboard"])
    except (OSError, subprocess.CalledProcessError):
        missing(f"The commit {FIRST_RELEASE} is not to be had: that takes git and a clone with its history.")
    subprocess.run(["tar", "-x", "-C", tmp_path], input=code, check=True)
    with run(RELEASED_PROGRAM, store, emulator.base_url, cwd=tmp_path) as program:
        yield program, json.loads(program.stdout.readline())


@pytest.fixture
def exports(released):
    program, exports = released
    program.communicate()
    return exports


def contents(store):
    """The format's number, and every row of every table."""
    is_file = os.path.exists(store)
    with closing(
        sqlite3.connect(store) if is_file else psycopg.connect(store, options="-c search_path=callboard_desk")
    ) as db:
        names = (
            "name FROM sqlite_master WHERE type = 'table'"
            if is_file
            else "tablename FROM pg_tables WHERE schemaname = 'callboard_desk'"
        )
        tables = {
            name: sorted(db.execute(f"SELECT * FROM {name}"), key=repr)
            for (name,) in db.execute(f"SELECT {names}").fetchall()
        }
        return db.execute("PRAGMA user_version" if is_file else "SELECT * FROM format").fetchone()[0], tables


def is_within(old, new):
    """Fields may have been added since."""
    if isinstance(old, dict):
        return all(key in new and is_within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new))
    return old == new


@pytest.fixture
def take_over(start):
    @tool(approval=True)
    def refund():
        return "refunded"

    desk = Agent("desk", handoffs=[Handoff("billing", filter=filters.nest())])
    return lambda: start(desk, Agent("billing", tools=[refund]))


async def test_everything_is_there_and_goes_on(exports, store, take_over, emulator):
    with closing(Store.locate(store, "desk").open(read_only=True)) as journal:
        spent = journal.spending(GetSpending(by=("agent", "model")))
    assert contents(store)[0] == 1
    runtime = await take_over()
    assert await runtime.usage(by=["agent", "model"]) == spent
    assert [(row.agent, row.model, row.usage.cost) for row in spent] == [
        ("billing", "", None),
        ("desk", "", None),
    ]
    originals = [export["usage"] for export in exports.values() if export["id"] != "fork"]
    assert sum(row.usage.input_tokens for row in spent) == sum(usage["input_tokens"] for usage in originals)
    assert {one.id for one in await runtime.conversations()} == set(exports) and len(exports) == 3
    for id, export in exports.items():
        assert is_within(export, await runtime.conversation(id).export())

    (approval,) = await runtime.approvals()
    assert (await runtime.conversation("case").decide(approval.id, approve=True)).text == "Done."
    assert emulator.requests[-1].texts("result") == ["A long result. " * 1_000, "refunded"]
    assert [len(url) for seen in emulator.requests[-1].seen for url in seen.attachments] == [100_022]

    *old, new = await runtime.conversation("case").model_calls()
    assert {one.not_recorded for one in old} == {
        ("model", "instructions", "tools", "output_schema", "seconds")
    }
    assert (old[0].items[0].text, old[-1].response.calls[0].name, new.model) == (
        "Hello",
        "refund",
        "emulated",
    )

    said = [("user", "Served"), ("assistant", "Done."), ("user", "More")]
    body = {"model": "desk", "messages": [{"role": role, "content": text} for role, text in said]}
    app = create_app(runtime, Access(staff_token=(token := "staff-token-0123456789")))
    headers = {"authorization": f"Bearer {token}"}
    async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app), headers=headers) as http:
        answer = (await http.post("http://localhost/v1/chat/completions", json=body)).json()
    assert answer["callboard"]["conversation"] in exports  # Its bookmark was followed.
    version, tables = contents(store)
    assert version == 3
    assert not any(row[0].startswith("callboard:") for row in tables["records"] + tables["conversations"])


def test_a_reader_changes_nothing(exports, store):
    before = contents(store)
    with closing(Store.locate(store, "desk").open(read_only=True)) as journal:
        assert {summary.id for summary in journal.browse(Browse())} == set(exports)
        assert snapshots.load(journal, "case").state.status == "waiting"
    assert contents(store) == before


def test_a_migration_that_is_killed_after_any_statement_leaves_the_store_as_it_was(exports, store):
    before, kills = contents(store), 0
    with run(KILLED_MIGRATIONS, store) as program:
        while (status := int(program.stdout.readline())) == 9:
            assert contents(store) == before
            kills += 1
            print(file=program.stdin, flush=True)
    version, tables = contents(store)
    assert (status, version, len(tables["bookmarks"])) == (0, 3, 1) and kills > 10
    assert tables["records"] == [row for row in before[1]["records"] if row[0] in exports]


@pytest.mark.parametrize("store", ["postgres"], indirect=True)
async def test_a_released_runtime_that_still_runs_can_no_longer_write(released, store, take_over):
    program, exports = released
    Store.locate(store, "desk").open().close()  # As a launcher does, before the earlier release has drained.
    assert contents(store)[0] == 1
    runtime = await take_over()
    assert "Another runtime has taken over" in program.communicate("Go on\n")[0]
    assert is_within(exports["case"], await runtime.conversation("case").export())


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
async def test_a_damaged_bookmark_does_not_keep_the_store_closed(exports, store, take_over):
    with closing(sqlite3.connect(store, isolation_level=None)) as db:
        db.execute(
            "UPDATE records SET checksum = 0 WHERE conversation LIKE 'callboard:%' OR conversation = 'fork'"
        )
    runtime = await take_over()
    assert {one.id for one in await runtime.conversations()} == set(exports)
    with pytest.raises(StoreError, match="corrupt in conversation 'fork'"):
        await runtime.conversation("fork").summary()
