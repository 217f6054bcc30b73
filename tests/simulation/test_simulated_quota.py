"""Only the two sides of a quota and a store's sum, to reach races that whole runs seldom meet."""

import asyncio
import os
import random
from collections import deque
from contextlib import suppress
from types import SimpleNamespace

import pytest
from simulated_loop import Loop, Process

from callboard import LimitReached, Quota
from callboard.actors.drivers.rate_limit_client import RateLimitClient
from callboard.models.view import Prompt
from callboard.supervisor.quotas import Account, Quotas
from callboard.supervisor.rate_limiter import RateLimiter

SEEDS = int(os.environ.get("CALLBOARD_SEEDS", 3_000 if os.environ.get("CI") else 300))
PROMPT = Prompt("desk", "", (), tenant="acme")


class Wire:
    """One direction of a link. It keeps the order, and what is under way is lost with it."""

    def __init__(self, world, id, deliver):
        self.world, self.id, self.deliver = world, id, deliver
        self.is_up, self.frames = True, deque()

    def send(self, frame):
        self.frames.append(frame)
        self.world.loop.call_later(self.world.delay(), self._arrive)

    def _arrive(self):
        if self.is_up:
            self.deliver(self.frames.popleft())


class World:
    def __init__(self, seed):
        self.random, self.errors = random.Random(seed), []
        self.loop = Loop(self.errors.append)
        self.quota = Quota(cost=self.random.randint(1, 12), concurrent=self.random.choice([None, 1, 2, 3]))
        self.clients = {id: RateLimitClient() for id in "abc"[: self.random.randint(1, 3)]}
        self.peers = {}
        self.calls = self.stored = self.at_once = self.most_at_once = 0

    def delay(self):
        return self.random.random() * self.random.choice([0.001, 0.01, 0.1, 1])

    # What `Quotas` needs of a shard's cache

    def spawn(self, work):
        self.shard.start(work)

    async def read(self, *_, is_quick):
        await asyncio.sleep(self.delay())
        use = SimpleNamespace(tenant="acme", quota=self.quota, spent=self.stored)
        await asyncio.sleep(self.delay())
        return [use]

    # Faults

    def start_shard(self, earlier=()):
        self.shard, quotas = Process("shard"), Quotas(self, self.loop.time)
        quotas._tenants = {"acme"}
        self.limiter = RateLimiter(self.peers, quotas, earlier=earlier, is_alive=lambda _: True)
        self.shard.start(self.sweep(quotas))

    async def sweep(self, quotas):
        while True:
            await asyncio.sleep(1)
            await quotas.refresh(is_shared=False)

    def connect(self, id):
        client = self.clients[id]
        peer = self.peers[id] = Wire(self, id, client.receive)
        client.uplinks = [Wire(self, id, lambda frame: self.limiter.receive(peer, frame))]
        client.repeat(client.uplinks[0])

    def disconnect(self, id):
        if peer := self.peers.pop(id, None):
            peer.is_up = self.clients[id].uplinks[0].is_up = False
            self.limiter.leave(peer)
            self.loop.call_later(self.delay(), self.connect, id)

    async def strike(self):
        for _ in range(self.random.randint(0, 12)):
            await asyncio.sleep(self.delay())
            if self.random.random() < 0.8:
                self.disconnect(self.random.choice(list(self.clients)))
                continue
            for id in self.clients:
                self.disconnect(id)
            self.shard.kill()
            self.start_shard(earlier=self.clients)

    # The calls, of a dollar each

    async def call(self, client):
        cost, on_saved = 0, []
        async with client.quota(PROMPT, 1, lambda: cost, on_saved.append):
            cost, self.calls, self.at_once = 1, self.calls + 1, self.at_once + 1
            self.most_at_once = max(self.most_at_once, self.at_once)
            await asyncio.sleep(self.delay())
            self.at_once -= 1
        await asyncio.sleep(self.delay())
        self.stored += 1
        await asyncio.sleep(self.delay())
        on_saved[0]()

    async def call_until_refused(self, client):
        with suppress(LimitReached):
            while True:
                await self.call(client)

    async def run(self):
        self.start_shard()
        for id in self.clients:
            self.connect(id)
        callers = map(self.call_until_refused, [*self.clients.values()] * 2)
        await asyncio.wait_for(asyncio.gather(self.strike(), *callers), 100)


def run_seeds(count):
    for seed in range(count):
        world = World(seed)
        try:
            world.loop.run_until_complete(world.run())
        finally:
            world.loop.close()
        assert not world.errors, f"seed {seed}"
        assert world.calls <= world.quota.cost, f"seed {seed} passed the quota"
        assert world.calls == world.quota.cost, f"seed {seed} was refused early"
        assert world.most_at_once <= (world.quota.concurrent or 6), f"seed {seed} had too many at once"


def test_a_quota_is_spent_exactly_through_broken_links_and_restarts():
    run_seeds(SEEDS)


def test_it_takes_the_upper_bound(monkeypatch):
    monkeypatch.setattr(Account, "spent_at_most", property(lambda account: account.spent))
    with pytest.raises(AssertionError, match="passed the quota"):
        run_seeds(3_000)
