from types import SimpleNamespace

import pytest

from callboard.cluster.hosts import Unreachable
from callboard.cluster.shortcut import Door, quickest_way


async def test_the_shortcut_serves_only_those_who_know_its_secret():
    heard = []

    async def push(batch):
        heard.append(len(batch))
        return batch

    def shard(secret):
        async def whereabouts():
            return door.port, secret

        return SimpleNamespace(door=whereabouts)

    door = Door({"push": push})
    await door.open()
    async with quickest_way(shard(bytes(32))) as call:
        with pytest.raises(Unreachable):
            await call("push", b"forged")
    async with quickest_way(shard(door.secret)) as call:
        assert await call("push", bytes(3_000_000)) == bytes(3_000_000)
    assert heard == [3_000_000]
