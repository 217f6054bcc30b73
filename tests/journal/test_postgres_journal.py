import asyncio
import socket
import traceback
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from types import SimpleNamespace

import psycopg
import pytest
from helpers import until
from journal_rows import marks, row
from postgres_server import PASSWORD

from callboard import Agent, Runtime, StoreError, Team
from callboard.journal import postgres as journal_module
from callboard.journal import search_terms
from callboard.journal.base import Journal, Unavailable
from callboard.journal.store import Store
from callboard.testing import call


@pytest.fixture
def store(postgres):
    return postgres.new_database()


@contextmanager
def outage(postgres, mode="fast"):
    postgres.stop(mode)
    try:
        yield
    finally:
        postgres.start()


@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_write_waits_for_a_restart_of_the_server(postgres, claim, mode):
    journal = claim()
    journal.write([row("a", 0, "before")])
    with ThreadPoolExecutor(1) as thread:
        with outage(postgres, mode):
            writing = thread.submit(journal.write, [row("a", 1, "during")])
            assert not wait([writing], timeout=0.3).done
        writing.result()
    assert marks(journal, "a") == ["before", "during"]


def test_outage_past_the_bound_is_an_error_and_no_lasting_one(postgres, claim, monkeypatch):
    monkeypatch.setattr(journal_module, "_OUTAGE_SECONDS", 0.3)
    journal = claim()
    with outage(postgres), pytest.raises(StoreError, match="cannot be reached"):
        journal.write([row("a", 0, "lost")])
    journal.write([row("a", 0, "kept")])
    assert marks(journal, "a") == ["kept"]


def test_commit_whose_answer_was_lost_is_not_made_twice(claim, monkeypatch):
    journal, execute, lost = claim(), psycopg.Connection.execute, []

    def commit_and_hang_up(connection, *arguments):
        monkeypatch.undo()
        lost.extend(execute(connection, *arguments).fetchall())
        connection.close()
        raise psycopg.OperationalError("the connection is lost")

    monkeypatch.setattr(psycopg.Connection, "execute", commit_and_hang_up)
    journal.write([row("a", 0, "once")])
    assert lost == [(1,)]
    assert marks(journal, "a") == ["once"]


@pytest.mark.parametrize("code", ["deadlock_detected", "serialization_failure"])
@pytest.mark.parametrize("table", ["records", "search"])
async def test_statement_that_the_server_rolls_back_for_a_race_is_made_again(start, store, code, table):
    runtime = await start(Agent("a"), play=lambda _: "Noted.")
    with psycopg.connect(store) as db:
        db.execute(
            f"""CREATE SEQUENCE tries;
            CREATE FUNCTION lose() RETURNS trigger LANGUAGE plpgsql AS
            $$ BEGIN IF nextval('tries') < 3 THEN RAISE {code}; END IF; RETURN NEW; END $$;
            CREATE TRIGGER race BEFORE INSERT ON callboard_a.{table} FOR EACH ROW EXECUTE FUNCTION lose()"""
        )
    await runtime.conversation("case").send("Zanzibar")
    assert [one.id for one in await runtime.conversations(search="zanzibar")] == ["case"]


@pytest.fixture
def till():
    """An agent whose tool waits for `go`, and the play that calls it."""
    runs, go = [], asyncio.Event()

    async def pay() -> str:
        runs.append("pay")
        await go.wait()
        return "paid"

    def play(request):
        return request.last.text if request.results else call("pay")

    return SimpleNamespace(agent=Agent("clerk", tools=[pay]), play=play, runs=runs, go=go)


@pytest.mark.parametrize("supervisor_too", [False, True])
async def test_turn_rides_out_a_restart_of_the_server(postgres, start, till, supervisor_too):
    runtime = await start(till.agent, play=till.play)
    sending = asyncio.create_task(runtime.conversation().send("Pay"))
    await until(lambda: till.runs)
    (shard,) = runtime._open.manager.shards
    if supervisor_too:
        await shard.handle.call("stop", 0)
    with outage(postgres, "immediate"):
        till.go.set()
        if supervisor_too:
            shard.handle.restart()
            await until(lambda: shard.restarts.count and shard.incarnation)
        assert not (await asyncio.wait([sending], timeout=1.5))[0]
    assert ((await sending).text, till.runs) == ("paid", ["pay"])


async def test_long_outage_fails_the_caller_and_not_the_turn(postgres, start, till, monkeypatch):
    monkeypatch.setattr(journal_module, "_OUTAGE_SECONDS", 0.3)
    chat = (await start(till.agent, play=till.play)).conversation()
    sending = asyncio.create_task(chat.send("Pay"))
    await until(lambda: till.runs)
    with outage(postgres):
        till.go.set()
        with pytest.raises(StoreError, match="cannot be reached"):
            await sending
    await asyncio.sleep(0.5)  # For a read that began in the outage to give up.
    assert ((await chat.wait()).text, till.runs) == ("paid", ["pay"])


async def test_second_runtime_takes_over_and_the_first_says_so(start, store, emulator):
    first = await start(Agent("clerk"), play=lambda _: "Hello.")
    await first.conversation("case").send("one")
    async with Runtime(first.team, address="inline", store=store) as second:
        with pytest.raises(StoreError, match="Another runtime has taken over"):
            await first.conversation("case").send("stale")
        assert "taken over" in (await first.status()).actors[0].problem
        await second.conversation("case").send("two")
        texts = [entry.text for entry in await second.conversation("case").transcript()]
    assert texts == ["one", "Hello.", "two", "Hello."]


@pytest.mark.parametrize("teams", [("sales", "support"), ("a b", "a_b"), ("x" * 63 + "1", "x" * 63 + "2")])
def test_teams_share_a_database_without_meeting(claim, teams):
    one, other = (claim(run=team, team=team) for team in teams)
    one.write([row("case", 0, "one")])
    other.write([row("case", 0, "other")])
    assert (marks(one, "case"), marks(other, "case")) == (["one"], ["other"])


async def test_role_that_may_not_create_a_schema_is_told_what_to_ask_for_and_then_starts(start, store):
    with psycopg.connect(store, autocommit=True) as owner:
        owner.execute(f"CREATE ROLE clerk LOGIN PASSWORD '{PASSWORD}'")
        options = {"runtime": {"store": store.replace("tester", "clerk")}, "play": lambda _: "Hello."}
        with pytest.raises(StoreError, match="may not create one") as refusal:
            await start(Agent("desk"), **options)
        owner.execute(str(refusal.value).partition("run: ")[2])
    assert (await (await start(Agent("desk"), **options)).conversation().send("Hi")).text == "Hello."


async def test_team_goes_on_when_the_server_has_no_connection_left_for_readers(postgres, start, monkeypatch):
    monkeypatch.setattr(journal_module, "_OUTAGE_SECONDS", 0.3)
    postgres.execute(f"CREATE ROLE frugal LOGIN PASSWORD '{PASSWORD}'")
    store = postgres.new_database("OWNER frugal").replace("tester", "frugal")
    runtime = await start(Agent("desk"), runtime={"store": store}, play=lambda _: "Hello.")
    postgres.execute("ALTER ROLE frugal CONNECTION LIMIT 1")
    await runtime.conversation("case").send("Zanzibar")
    assert [one.id for one in await runtime.conversations(search="zanzibar")] == ["case"]


async def test_open_turn_goes_on_although_its_first_load_met_an_outage(start, till, monkeypatch):
    def out_of_reach(*_):
        monkeypatch.undo()
        raise Unavailable("The store cannot be reached.")

    await (await start(till.agent, play=till.play)).conversation().post("Pay")
    await until(lambda: till.runs)
    monkeypatch.setattr(Journal, "fetch", out_of_reach)
    runtime = await start(Agent("clerk"), play=lambda _: "Done.")

    async def has_gone_on():
        return not await runtime.conversations(status="running")

    await until(has_gone_on, 20)


def test_connection_that_takes_no_writes_is_given_up(postgres, claim, store):
    journal, name = claim(), store.rpartition("/test_")[2].partition("?")[0]
    journal._query("SET default_transaction_read_only = on")  # As behind a proxy whose server was demoted.
    journal.write([row("a", 0, "first")])
    postgres.execute(f"ALTER DATABASE test_{name} SET default_transaction_read_only = on")
    journal.close()
    with ThreadPoolExecutor(1) as thread:
        writing = thread.submit(journal.write, [row("a", 1, "second")])
        assert not wait([writing], timeout=0.3).done
        postgres.execute(f"ALTER DATABASE test_{name} RESET ALL")
        writing.result()
    assert marks(journal, "a") == ["first", "second"]


@pytest.mark.parametrize("encoding", ["UTF8", "SQL_ASCII"])
async def test_any_text_is_stored_whatever_the_clients_encoding(postgres, start, monkeypatch, encoding):
    store = postgres.new_database(f"ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0")
    monkeypatch.setenv("PGCLIENTENCODING", "LATIN1")
    runtime = await start(Agent("clerk"), play=lambda _: "Cześć.", runtime={"store": store})
    assert (await runtime.conversation("退款", owner="Łukasz").send("Dzień dobry")).text == "Cześć."
    (found,) = await runtime.conversations(search="dzien", owner="Łukasz")
    assert (found.id, found.owner) == ("退款", "Łukasz")


@pytest.mark.parametrize("encoding", ["LATIN1", "EUC_JP"])
async def test_database_that_cannot_hold_all_text_is_refused(postgres, start, encoding):
    store = postgres.new_database(f"ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0")
    with pytest.raises(StoreError, match=f"has the encoding {encoding}.*UTF8"):
        await start(Agent("clerk"), runtime={"store": store})


async def test_search_terms_of_messages_are_made_outside_any_transaction(start, monkeypatch):
    runtime = await start(Agent("clerk"), play=lambda _: "Noted.")
    journal = runtime._open.manager.shards[0].handle._actor._supervisor.cache.journal
    words_of, states = search_terms.words_of, []

    def watched(text):
        if text.startswith("said"):
            states.append(journal._db.info.transaction_status.name)
        return words_of(text)

    monkeypatch.setattr(search_terms, "words_of", watched)
    await runtime.conversation("short").send("said parcel")
    for _ in range(3):
        await runtime.conversation("long").send("said " * 9_000 + "parcel")
    assert [one.id for one in await runtime.conversations(search="parcel")] == ["long", "short"]
    assert states == ["IDLE"] * 4


def test_newer_format_is_refused(claim, store):
    claim()
    with psycopg.connect(store) as connection:
        connection.execute("UPDATE callboard_desk.format SET version = version + 1")
    with pytest.raises(StoreError, match="newer release"):
        Store.locate(store, "desk").open()


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://tester:{password}@127.0.0.1:{port}/desk", "cannot be reached.*refused"),
        ("postgresql://127.0.0.1:{port}/desk?password={password}", "cannot be reached.*refused"),
        ("postgresql://tester:{password}x@/postgres?host={folder}", "password authentication failed"),
        ("postgresql://tester:{password}@/nowhere?host={folder}", '"nowhere" does not exist'),
        ("postgresql://tester:a@{password}@127.0.0.1:{port}/desk", "malformed"),
        ("postgresql://tester:{password}/a@127.0.0.1:{port}/desk", "malformed"),
        ("postgresql://tester:{password}%zz@127.0.0.1:{port}/desk", "malformed"),
        ("postgresql://127.0.0.1:{password}", "malformed"),
    ],
)
async def test_bad_url_names_the_cause_and_never_the_password(postgres, url, cause):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        store = url.format(password=PASSWORD, port=unused.getsockname()[1], folder=postgres.folder)
        with pytest.raises(StoreError, match=cause) as raised:
            await Runtime(Team(Agent("clerk"), model="any"), address="inline", store=store).__aenter__()
    assert PASSWORD not in "".join(traceback.format_exception(raised.value))
