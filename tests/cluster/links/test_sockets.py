import asyncio
import socket
from itertools import pairwise

import msgpack
import pytest
from helpers import until

from callboard.cluster.hosts import LOOPBACK, SocketAddress, Unreachable
from callboard.cluster.links import link as links
from callboard.cluster.links import sockets
from callboard.cluster.links.batches import UP, Outbox
from callboard.cluster.links.link import Link
from callboard.cluster.links.sockets import SocketClient, SocketServer
from callboard.messages.agent_frames import Ping


def batch_of(data):
    return msgpack.packb([(data,)])


class Echo:
    """A shard that sends back each batch, and breaks the connection at one that says b"bye"."""

    def __init__(self):
        self.heard, self.unsent = [], asyncio.Queue()
        self.door = SocketServer(self.push, self.pull)

    def push(self, id, attempt, number, batch):
        self.heard.append((id, attempt, number, len(batch)))
        self.unsent.put_nowait(batch)
        return batch != batch_of(b"bye")

    async def pull(self, id, attempt, number):
        return await self.unsent.get()

    def visit(self, on_batch, first, secret=None):
        outbox = Outbox(UP["agent"])
        outbox.put((first,))

        async def run():
            client = SocketClient(on_batch)
            assert await client.connect(SocketAddress(self.door.port, b"", self.door.host))
            await client.run(secret or self.door.secret, "peer", 3, outbox)

        return outbox, asyncio.create_task(run())


@pytest.fixture
async def shard():
    shard = Echo()
    await shard.door.open(LOOPBACK)
    return shard


async def test_the_shortcut_serves_only_those_who_know_its_secret(shard):
    with pytest.raises(Unreachable):
        await shard.visit(print, b"forged", secret=bytes(32))[1]
    assert shard.heard == []


async def test_batches_of_any_size_cross_in_order_until_the_shard_refuses_one(shard):
    back = []
    outbox, visit = shard.visit(back.append, bytes(3_000_000))
    outbox.put((b"small",))
    await until(lambda: len(back) == 2)
    outbox.put((b"bye",))
    with pytest.raises(Unreachable):
        await visit
    sent = [batch_of(data) for data in (bytes(3_000_000), b"small", b"bye")]
    assert back == sent[:2]
    assert shard.heard == [("peer", 3, number, len(batch)) for number, batch in enumerate(sent)]


async def test_a_bug_in_the_reader_ends_the_link_with_that_bug(shard):
    with pytest.raises(ZeroDivisionError):
        await shard.visit(lambda batch: 1 / 0, b"hello")[1]


async def test_a_shard_that_falls_silent_counts_as_unreachable(shard, monkeypatch):
    monkeypatch.setattr(sockets, "_TICK", 0.001)
    with pytest.raises(Unreachable):
        await shard.visit(lambda batch: None, b"hello")[1]


async def test_a_visitor_who_never_gives_the_secret_is_sent_away(shard, monkeypatch):
    monkeypatch.setattr(sockets, "_GREETING_SECONDS", 0.05)
    reader, writer = await asyncio.open_connection(LOOPBACK, shard.door.port)
    assert await reader.read() == b""
    writer.close()


async def test_a_node_that_is_known_by_a_foreign_address_listens_on_loopback():
    shard, back = Echo(), []
    await shard.door.open("192.0.2.1")  # Only bound, which sends nothing.
    assert shard.door.host == LOOPBACK
    _, visit = shard.visit(back.append, b"hello")
    await until(lambda: back)
    visit.cancel()


async def test_a_link_whose_port_is_blocked_goes_through_ray_and_says_so(caplog):
    calls = []

    class Shard:
        async def socket_address(self):
            return SocketAddress(closed.getsockname()[1], bytes(32), "localhost")

        async def call(self, method, *args):
            calls.append(method)
            return True if method == "connect" else await asyncio.Event().wait()

    with socket.socket() as closed:
        closed.bind((LOOPBACK, 0))
        link = Link(Shard(), "peer", "caller", on_connect=lambda _: None, on_frame=print)
        await until(lambda: "pull" in calls)
        await link.close()
    assert calls == ["connect", "pull"] and "cannot be reached, so Ray's calls are used" in caplog.text


@pytest.mark.parametrize("lost", ["push", "pull"])
async def test_a_call_that_is_never_answered_breaks_the_connection(monkeypatch, lost):
    monkeypatch.setattr(links, "_CALL_SECONDS", 0.05)
    attempts = []

    class Shard:
        async def socket_address(self):
            return None

        async def call(self, method, id, attempt, *args):
            if method == lost:
                attempts.append(attempt)
                await asyncio.Event().wait()
            return msgpack.packb([]) if method == "pull" else True

    link = Link(Shard(), "peer", "agent", on_connect=lambda link: link.send(Ping(number=1)), on_frame=print)
    await until(lambda: 1 in attempts)
    await link.close()
    assert attempts[:2] == [0, 1]


async def test_a_backlog_leaves_the_event_loop_time_for_other_work(shard):
    outbox, visit = shard.visit(lambda batch: None, bytes(50_000))
    for _ in range(99):
        outbox.put((bytes(50_000),))
    counts = [0]
    while counts[-1] < 100:
        await asyncio.sleep(0)
        counts.append(len(shard.heard))
    visit.cancel()
    assert max(after - before for before, after in pairwise(counts)) <= 2
