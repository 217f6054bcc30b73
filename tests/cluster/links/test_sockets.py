import asyncio

import pytest
from helpers import until

from callboard.cluster.hosts import Unreachable
from callboard.cluster.links import sockets
from callboard.cluster.links.batches import Outbox
from callboard.cluster.links.sockets import SocketClient, SocketServer


class Echo:
    """A shard that sends back each batch, and breaks the connection at b"bye"."""

    def __init__(self):
        self.heard, self.unsent = [], asyncio.Queue()
        self.door = SocketServer(self.push, self.pull)

    def push(self, id, attempt, number, batch):
        self.heard.append((id, attempt, number, len(batch)))
        self.unsent.put_nowait(batch)
        return batch != b"bye"

    async def pull(self, id, attempt, number):
        return await self.unsent.get()

    def visit(self, on_batch, first, secret=None):
        outbox = Outbox()
        outbox.put(first)
        door = (self.door.port, secret or self.door.secret)
        return outbox, asyncio.create_task(SocketClient(on_batch).run(door, "peer", 3, outbox))


@pytest.fixture
async def shard():
    shard = Echo()
    await shard.door.open()
    return shard


async def test_the_shortcut_serves_only_those_who_know_its_secret(shard):
    with pytest.raises(Unreachable):
        await shard.visit(print, b"forged", secret=bytes(32))[1]
    assert shard.heard == []


async def test_batches_of_any_size_cross_in_order_until_the_shard_refuses_one(shard):
    back = []
    outbox, visit = shard.visit(back.append, bytes(3_000_000))
    outbox.put(b"small")
    await until(lambda: len(back) == 2)
    outbox.put(b"bye")
    with pytest.raises(Unreachable):
        await visit
    assert back == [bytes(3_000_000), b"small"]
    assert shard.heard == [("peer", 3, 0, 3_000_000), ("peer", 3, 1, 5), ("peer", 3, 2, 3)]


async def test_a_bug_in_the_reader_ends_the_link_with_that_bug(shard):
    with pytest.raises(ZeroDivisionError):
        await shard.visit(lambda batch: 1 / 0, b"hello")[1]


async def test_a_shard_that_falls_silent_counts_as_unreachable(shard, monkeypatch):
    monkeypatch.setattr(sockets, "_TICK", 0.001)
    with pytest.raises(Unreachable):
        await shard.visit(lambda batch: None, b"hello")[1]
