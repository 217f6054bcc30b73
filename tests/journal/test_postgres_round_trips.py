"""What a turn asks of PostgreSQL, and what it does not wait for."""

import asyncio
from dataclasses import dataclass, field

import psycopg
import pytest
from helpers import until

from callboard import Agent
from callboard.journal.store import schema_of
from callboard.supervisor.storage import eviction
from callboard.testing import call

SCHEMA = schema_of("a")


def look() -> str:
    return "On its way."


AGENT = Agent("a", tools=[look])


def play(request):
    return "Done." if request.results else call("look")


@pytest.fixture
def store(postgres):
    return postgres.new_database()


@dataclass
class Proxy:
    """Counts each time that the server answers what it was sent, on any connection."""

    socket: str
    url: str = ""
    trips: int = 0
    writers: list = field(default_factory=list)

    async def connect(self, from_client, to_client):
        from_server, to_server = await asyncio.open_unix_connection(self.socket)
        self.writers += (to_client, to_server)
        is_asked = False

        async def up():
            nonlocal is_asked
            while data := await from_client.read(1 << 20):
                is_asked = True
                to_server.write(data)
            to_server.close()

        sending = asyncio.create_task(up())
        while data := await from_server.read(1 << 20):
            # What a client sends without waiting for an answer has then arrived, as across a network.
            await asyncio.sleep(0.02)
            self.trips, is_asked = self.trips + is_asked, False
            to_client.write(data)
        sending.cancel()


@pytest.fixture
async def proxy(postgres, store):
    proxy = Proxy(f"{postgres.folder}/.s.PGSQL.5432")
    server = await asyncio.start_server(proxy.connect, "127.0.0.1")
    port = server.sockets[0].getsockname()[1]
    proxy.url = f"{store.partition('?')[0]}?host=127.0.0.1&port={port}"
    yield proxy
    for one in (server, *proxy.writers):
        one.close()


async def test_a_turn_with_one_tool_in_a_new_conversation_takes_at_most_8_round_trips(proxy, start):
    runtime = await start(AGENT, play=play, runtime={"store": proxy.url})
    counts = []
    for _ in range(10):
        before = proxy.trips
        assert (await runtime.conversation().send("Where is it?")).text == "Done."
        counts.append(proxy.trips - before)
    # The median, since the first turn connects, and the look for due timers falls into some.
    assert 0 < sorted(counts)[len(counts) // 2] <= 8


def is_held_up(postgres):
    return postgres.execute("SELECT count(*) FROM pg_locks WHERE NOT granted")


async def test_a_turn_goes_on_while_a_read_is_held_up(start, store, postgres):
    runtime = await start(AGENT, play=play)
    await runtime.conversation("first").send("kettle")
    with psycopg.connect(store) as other:
        other.execute(f"LOCK TABLE {SCHEMA}.search")
        search = asyncio.create_task(runtime.conversations(search="kettle"))
        await until(lambda: is_held_up(postgres))
        async with asyncio.timeout(60):
            assert (await runtime.conversation("second").send("toaster")).text == "Done."
        assert not search.done()
    assert [one.id for one in await search] == ["first"]


async def test_a_list_and_a_count_are_answered_while_a_commit_is_held_up(start, store, postgres):
    runtime = await start(AGENT, play=play)
    await runtime.conversation("first").send("kettle")
    with psycopg.connect(store) as other:
        other.execute(f"LOCK TABLE {SCHEMA}.records IN EXCLUSIVE MODE")
        turn = asyncio.create_task(runtime.conversation("second").send("toaster"))
        await until(lambda: is_held_up(postgres))
        async with asyncio.timeout(60):
            assert [one.id for one in await runtime.conversations()] == ["first"]
            assert await runtime.waiting() == (0, 0, 0)
        assert not turn.done()
    assert (await turn).text == "Done."


def indexed(store):
    with psycopg.connect(store) as db:
        return {id for (id,) in db.execute(f"SELECT conversation FROM {SCHEMA}.search")}


async def test_no_commit_indexes_and_search_still_finds_every_message_also_after_a_restart(start, store):
    async def found(word):
        return [one.id for one in await runtime.conversations(search=word)]

    runtime = await start(AGENT, play=play)
    await runtime.conversation("old").send("kettle")
    assert indexed(store) == set()
    assert await found("kettle") == ["old"]
    await runtime.conversation("old").send("toaster")
    await runtime.conversation("new").send("blender")
    runtime = await start(AGENT)
    assert indexed(store) == {"old"}
    assert [await found(word) for word in ("kettle", "toaster", "blender")] == [["old"], ["old"], ["new"]]


async def test_a_conversation_is_indexed_when_it_leaves_memory(start, store, monkeypatch):
    monkeypatch.setattr(eviction, "IDLE_SECONDS", 0)
    runtime = await start(AGENT, play=play)
    await runtime.conversation("left").send("kettle")
    assert await until(lambda: indexed(store)) == {"left"}
