"""A bug that one conversation meets, wherever it is, fails that one clearly. The others do not notice."""

import asyncio
import sqlite3
from contextlib import closing

import pytest
from helpers import until

from callboard import Agent, CallboardError, StoreError, tool
from callboard.actors.agent import AgentActor
from callboard.actors.job import JobContext
from callboard.journal import commit
from callboard.supervisor.alarms import Alarms
from callboard.supervisor.dispatch import Dispatcher
from callboard.supervisor.ledger import Ledger
from callboard.supervisor.routing import queries, timers
from callboard.supervisor.routing.state import State
from callboard.supervisor.storage import eviction, next_commit, search_updates, snapshots
from callboard.supervisor.storage.eviction import Eviction
from callboard.supervisor.subscribers import Subscribers
from callboard.supervisor.supervisor import Supervisor
from callboard.testing import call

POINTS = [
    (Supervisor, "_follow_up"),
    (Supervisor, "_acknowledge"),
    (Supervisor, "_on_calling"),
    (Alarms, "arm"),
    (Dispatcher, "deliver"),
    (Dispatcher, "observe"),
    (Subscribers, "publish"),
    (Subscribers, "relay"),
    (Ledger, "before_step"),
    (Eviction, "used"),
    (State, "summary"),
    (next_commit, "index_rows"),
    (snapshots, "unpack"),
    (commit, "rows_of"),
    (timers, "fire"),
    (AgentActor, "_session"),
    (JobContext, "finish"),
]
HARMLESS = {("arm", 1), ("rows_of", 1)}
"""These come while the conversation has no open work, or in a commit that is then made again."""


class Bug:
    """Raises in the work for the conversation "cursed", so many times."""

    def __init__(self, monkeypatch, owner, name, times):
        self.times, original = times, getattr(owner, name)

        def buggy(*args, **options):
            if self.times and any(map(self._is_cursed, args)):
                self.times -= 1
                raise KeyError("oops")
            return original(*args, **options)

        monkeypatch.setattr(owner, name, buggy)

    def _is_cursed(self, one):
        if isinstance(one, list):
            return any(map(self._is_cursed, one))
        names = one, getattr(getattr(one, "state", one), "id", None), getattr(one, "conversation", None)
        return "cursed" in names


@pytest.fixture
async def desk(start):
    """Gives a runtime in which the conversation "other" has a tool running, and a check that it ends well."""
    runs, gate = [], asyncio.Event()

    async def hold() -> str:
        runs.append("held")
        await gate.wait()
        return "Held."

    def play(request):
        if request.results:
            return request.last.text
        return call("hold" if request.last.text == "Hold" else "ask")

    ask = tool(lambda: "Asked.", name="ask", approval=True, expires=0.05)
    runtime = await start(Agent("a", tools=[hold, ask]), play=play)
    other = asyncio.create_task(runtime.conversation("other").send("Hold"))
    await until(lambda: runs)

    async def check():
        gate.set()
        assert (await other).text == "Held." and runs == ["held"]
        assert not any(actor.restarts for actor in (await runtime.status()).actors)

    return runtime, check


async def whole_turn(chat):
    """It meets a model call, a commit, a timer and streamed text."""
    reply = await chat.send("Ask")
    while reply.status == "waiting":
        await asyncio.sleep(0.05)
        reply = await chat.wait()
    return reply


@pytest.mark.parametrize("times", [1, 10_000], ids=["once", "always"])
@pytest.mark.parametrize(("owner", "name"), POINTS, ids=[name for _, name in POINTS])
async def test_a_bug_stays_in_its_conversation(desk, monkeypatch, owner, name, times):
    runtime, check_the_other = desk
    bug, chat = Bug(monkeypatch, owner, name, times), runtime.conversation("cursed")
    if (name, times) in HARMLESS:
        assert (await whole_turn(chat)).status == "done" and bug.times < times
    else:
        with pytest.raises(CallboardError, match="a bug in Callboard"):
            await whole_turn(chat)
    await check_the_other()
    assert (await whole_turn(runtime.conversation())).status == "done"
    if times == 1:
        assert (await whole_turn(chat)).status == "done"
    bug.times = 0
    await chat.delete()
    assert (await whole_turn(chat)).status == "done"


async def test_a_bug_in_loading_open_work_ends_only_that_work(start, monkeypatch):
    agent = Agent("a", tools=[tool(lambda: "Asked.", name="ask", approval=True)])
    runtime = await start(agent, play=lambda request: "Done." if request.results else call("ask"))
    waiting = {id: await runtime.conversation(id).send("Ask") for id in ("cursed", "other")}
    Bug(monkeypatch, Supervisor, "_recover", 1)
    runtime = await start(agent, play=lambda request: "Done." if request.results else call("ask"))
    with pytest.raises(CallboardError, match="a bug in Callboard"):
        await runtime.conversation("cursed").wait()
    assert (
        await runtime.conversation("other").decide(waiting["other"].approvals[0].id, approve=True)
    ).text == "Done."


async def test_a_bug_in_a_read_fails_only_that_read(desk, monkeypatch):
    runtime, check_the_other = desk
    monkeypatch.setattr(queries, "assignments", lambda state: {}["oops"])
    with pytest.raises(CallboardError, match=r"a bug in Callboard.*oops"):
        await runtime.conversation("other").assignments()
    await check_the_other()


async def test_a_bug_in_indexing_one_conversation_fails_neither_the_sweep_nor_a_search(start, monkeypatch):
    monkeypatch.setattr(eviction, "IDLE_SECONDS", 0)
    bug = Bug(monkeypatch, search_updates, "search_texts", 10_000)
    runtime = await start(Agent("a"), play=lambda _: "Hello.")
    for id in ("cursed", "other"):
        await runtime.conversation(id).send("Zanzibar")
    await until(lambda: bug.times < 10_000)
    assert [one.id for one in await runtime.conversations(search="zanzibar")] == ["other"]
    assert not any(actor.restarts for actor in (await runtime.status()).actors)


async def test_a_row_that_the_store_rejects_costs_only_its_own_conversation(desk, store):
    runtime, check_the_other = desk
    with closing(sqlite3.connect(store, isolation_level=None)) as db:
        db.execute(
            """CREATE TRIGGER picky BEFORE INSERT ON records WHEN instr(NEW.data, CAST('Poison' AS BLOB))
               BEGIN SELECT RAISE(ABORT, 'no poison'); END"""
        )
    chats = [runtime.conversation() for _ in range(3)]
    sent = (chat.post(text) for chat, text in zip(chats, ("Ask", "Poison", "Ask"), strict=True))
    before, refused, after = await asyncio.gather(*sent, return_exceptions=True)
    assert isinstance(refused, StoreError) and "no poison" in str(refused)
    assert isinstance(before, str) and isinstance(after, str)
    assert (await whole_turn(chats[1])).status == "done"
    await check_the_other()


async def test_a_delete_that_meets_a_bug_erases_nothing_behind_the_conversations_back(desk, monkeypatch):
    runtime, check_the_other = desk
    chat = runtime.conversation("cursed")
    await whole_turn(chat)
    Bug(monkeypatch, Supervisor, "_follow_up", 2)
    with pytest.raises(CallboardError, match="a bug in Callboard"):
        await chat.delete()
    assert (await chat.summary()).turns == 1
    await check_the_other()
