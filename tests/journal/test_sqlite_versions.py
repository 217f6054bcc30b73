"""The store under other builds of SQLite than this Python's own. `.ci/sqlite` installs them."""

import os
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import missing

from callboard import StoreError
from callboard.journal.search_terms import terms
from callboard.journal.store import Store

OLDEST, ERASING_IN_PLACE = "3.26.0", "3.42.0"
PROGRAM = """
import os, sys
sys.setdlopenflags(os.RTLD_LAZY)  # This Python may have been built for a newer library.
import asyncio, sqlite3
from callboard import Person, Runtime, Team
assert sqlite3.sqlite_version == sys.argv[1], sqlite3.sqlite_version

async def main():
    async with Runtime(Team(Person("staff")), address="inline", store="store.db") as runtime:
        for step in sys.argv[2:]:
            verb, word = step.split()
            if verb == "add":
                await runtime.conversation(word, owner=word).load([{"role": "user", "content": "parcel"}])
            elif verb == "batch":
                assert len([one async for one in runtime.map([word, word], name="batch") if one.reply]) == 2
            elif verb == "close":
                await runtime.conversation(word).close()
            else:
                await runtime.conversation(word).delete()
            found = await runtime.conversations(search="parcel")
        print(*sorted(one.id for one in found))

asyncio.run(main())
"""


@pytest.fixture
def under(tmp_path):
    """Takes steps on one store with that SQLite, and gives the conversations that a search then finds."""
    if not (root := os.environ.get("CALLBOARD_SQLITES")):
        missing('Other builds of SQLite are not at hand: export CALLBOARD_SQLITES="$(.ci/sqlite)"')

    def run(version, *steps):
        library = {"LD_PRELOAD": str(Path(root, version, "lib/libsqlite3.so.0"))}
        command = [sys.executable, "-c", PROGRAM, version, *steps]
        ran = subprocess.run(command, cwd=tmp_path, env=os.environ | library, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stderr
        return ran.stdout.split()

    return run


def traces_of(word, folder):
    """The index shares a term's start with its neighbour's, so only its end is looked for."""
    stored = b"".join(file.read_bytes() for file in folder.glob("store.db*"))
    wanted = (word, *(term[4:] for term in terms([word], owner=word, status=None)))
    return [trace for trace in wanted if trace.encode() in stored]


@pytest.mark.slow
def test_file_moves_between_old_and_new_and_each_erases_all(under, tmp_path):
    # Closing a conversation indexes it again, which leaves its earlier terms behind in the old one.
    assert under(OLDEST, "add zanzibar", "add quixote", "add xylophone", "close quixote", "add zebra") == [
        "quixote",
        "xylophone",
        "zanzibar",
        "zebra",
    ]
    assert under(ERASING_IN_PLACE, "close zanzibar", "delete zanzibar", "delete quixote") == [
        "xylophone",
        "zebra",
    ]
    assert traces_of("zanzibar", tmp_path) == traces_of("quixote", tmp_path) == []
    assert under(OLDEST, "add yak", "delete xylophone") == ["yak", "zebra"]
    assert traces_of("xylophone", tmp_path) == []
    assert under(ERASING_IN_PLACE, "delete yak") == ["zebra"]
    assert len(traces_of("zebra", tmp_path)) == 3


@pytest.mark.slow
def test_a_batch_runs_on_the_oldest(under):
    assert len(under(OLDEST, "batch parcel")) == 2


def test_sqlite_that_is_too_old_is_refused_before_a_file_is_made(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 22, 0))
    with pytest.raises(StoreError, match=r"needs SQLite 3\.26 or newer"):
        Store.locate(tmp_path / "store.db", "desk").open()
    assert list(tmp_path.iterdir()) == []
