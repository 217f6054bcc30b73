"""A command that runs a team for a moment never stops one that runs on the same PostgreSQL store."""

import threading
import time
from contextlib import closing

import psycopg
import pytest

from callboard import BlockingRuntime, StoreError
from callboard.cli.teams import load_team
from callboard.journal import postgres_presence
from callboard.journal.base import Claimant, InUse
from callboard.journal.store import Store
from callboard.testing import call, script, transfer


@pytest.fixture
def store(postgres, monkeypatch):
    monkeypatch.setattr(postgres_presence, "BEAT_SECONDS", 0.1)
    with postgres.pooled(postgres.new_database(), 2) as url:
        yield url


def claimed(store, run):
    journal = store.open()
    journal.claim(Claimant(shard=0, run=run, attempt=0), take_over=True)
    return journal


def test_commands_are_refused_until_the_team_has_stopped(callboard, folder, emulator, store):
    emulator.play = script(triage=[transfer("billing"), "Hello."], billing=[call("refund", cents=5), "Done."])
    (folder / "rows.csv").write_text("text\nHi\n")
    team = load_team("shop.py")
    with BlockingRuntime(team, address="inline", store=store) as runtime:
        (approval,) = runtime.conversation().send("Refund").approvals
        approve = ("approvals", "shop.py", "--approve", approval.id)
        for words in (
            approve,
            ("run", "shop.py", "Hi"),
            ("chat", "shop.py"),
            ("batch", "shop.py", "rows.csv", "--out", "out.jsonl"),
        ):
            refused = callboard(*words, "--store", store)
            assert refused.status == 1
            assert "--deployed" in refused.err
        with pytest.raises(StoreError, match="A team is running"):
            team.run("Hi", address="inline", store=store)
        assert runtime.conversation().send("Hi").text == "Hello."
    began = time.monotonic()
    assert callboard(*approve, "--store", store).out == "Done.\n"
    assert time.monotonic() - began < postgres_presence.SILENCE_SECONDS / 2


def test_a_killed_teams_store_is_free_after_a_silence(store, monkeypatch):
    monkeypatch.setattr(postgres_presence, "SILENCE_SECONDS", 1)
    found = Store.locate(store, "shop")
    with closing(claimed(found, "silent")):
        claimed(found.if_unused(), "command").close()


def test_a_team_that_starts_after_the_check_is_not_stopped(store):
    found = Store.locate(store, "shop")
    unused = found.if_unused()
    with closing(claimed(found, "team")), closing(unused.open()) as late, pytest.raises(InUse):
        late.claim(Claimant(shard=0, run="command", attempt=0), take_over=True)


def test_a_team_of_the_release_before_is_known_by_its_polling(store):
    found, stop = Store.locate(store, "shop"), threading.Event()
    found.open().close()
    with psycopg.connect(store, autocommit=True, prepare_threshold=None) as old:
        old.execute("UPDATE callboard_shop.format SET version = 2")

        def poll():
            while not stop.wait(0.05):
                old.execute('SELECT id FROM "callboard_shop".conversations WHERE due < 1')

        (thread := threading.Thread(target=poll)).start()
        try:
            with pytest.raises(InUse):
                found.if_unused()
        finally:
            stop.set()
            thread.join()
    found.if_unused()
