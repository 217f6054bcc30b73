"""Forking a long conversation does not hold up its shard."""

from contextlib import closing

from callboard import Agent
from callboard.journal.store import Store
from callboard.supervisor.storage import cache, forks

LONG = "A long answer. " * 400


async def test_the_loop_applies_none_of_the_history_and_no_row_holds_all_of_it(start, store, monkeypatch):
    chat = (await start(Agent("a"), play=lambda _: LONG)).conversation()
    for _ in range(3):
        await chat.send("Go on")
    applied, apply = [], cache.apply
    monkeypatch.setattr(cache, "apply", lambda state, record: (applied.append(record), apply(state, record)))
    monkeypatch.setattr(forks, "RECORDS_A_ROW", 5)
    await chat.fork("copy")
    assert [record.kind for record in applied] == ["handled"]
    with closing(Store.locate(store, "a").open(read_only=True)) as journal:
        assert max(map(len, journal.read("copy"))) == 5

    transcript = await chat.transcript()
    await chat.delete()
    fork = (await start(Agent("a"))).conversation("copy")
    assert await fork.transcript() == transcript
    assert (await fork.send("Go on")).text == LONG
