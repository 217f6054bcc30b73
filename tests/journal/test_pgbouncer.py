"""Behind a pooler in transaction mode, teams share server connections and nothing else."""

import asyncio

import psycopg
import pytest
from journal_rows import marks, row

from callboard import Agent, Runtime, Team

pytestmark = pytest.mark.slow


@pytest.fixture(params=[1, 3], ids=["one connection", "three connections"])
def store(postgres, request):
    with postgres.pooled(postgres.new_database(), request.param) as url:
        yield url


def test_each_team_reads_its_own_rows(claim):
    journals = {team: claim(run=team, team=team) for team in ("sales", "support")}
    for number in range(12):  # Past the count at which the client would prepare a statement.
        for team, journal in journals.items():
            journal.write([row("case", number, team)])
            assert marks(journal, "case") == [team] * (number + 1)


def test_nothing_is_left_on_a_server_connection(claim, store):
    journal = claim()
    for number in range(12):
        journal.write([row("case", number)])
    with psycopg.connect(store, autocommit=True, prepare_threshold=None) as other:
        for _ in range(3):
            assert not other.execute("SELECT name FROM pg_prepared_statements").fetchall()
            assert not other.execute("SELECT 1 FROM pg_locks WHERE locktype = 'advisory'").fetchall()
            changed = other.execute("SELECT name FROM pg_settings WHERE source = 'session'").fetchall()
            assert set(changed) <= {("application_name",), ("client_encoding",)}  # PgBouncer's own.


async def test_two_teams_keep_their_transcripts_apart(emulator, store):
    emulator.play = lambda request: f"{request.agent} heard {request.last.text}"
    teams = [Team(Agent(name), model=emulator.model()) for name in ("sales", "support")]

    async def talk(team, text):
        async with Runtime(team, address="inline", store=store, shards=2) as runtime:
            chat = runtime.conversation("same id")
            await chat.send(f"{text} for {team.name}")
            return [entry.text for entry in await chat.transcript()]

    for text in ("one", "two"):
        transcripts = await asyncio.gather(*(talk(team, text) for team in teams))
    for name, transcript in zip(("sales", "support"), transcripts, strict=True):
        said = [f"{text} for {name}" for text in ("one", "two")]
        assert transcript == [line for text in said for line in (text, f"{name} heard {text}")]
