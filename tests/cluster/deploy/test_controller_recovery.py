"""What keeps a deployment's manager going: its checkpoint, and its watchdog."""

import asyncio
import subprocess

import pytest
from helpers import until

from callboard import Agent, CallboardError, Runtime, Team
from callboard.cluster.deploy import watchdog
from callboard.cluster.inline import InlineHost
from callboard.cluster.lifecycle.manager import ActorManager
from callboard.cluster.lifecycle.plan import Checkpoint
from callboard.messages.codec import Codec


@pytest.mark.parametrize("on_probation", [True, False])
async def test_turns_still_wait_for_a_release_on_probation_after_its_manager_restarts(
    emulator, store, on_probation
):
    broken = Agent("broken", resources={"pool": lambda: 1 / 0})
    team = Team(Agent("clerk", handoffs=["broken"]), broken, model=emulator.model())
    host, checkpoints = InlineHost(), []
    plan = await Runtime(team, store=store)._plan(host)
    first, second = ActorManager(host, plan, checkpoints.append), ActorManager(host, plan)
    first.pool.on_probation = on_probation
    try:
        await first.start()
        with pytest.raises(CallboardError, match="ZeroDivisionError"):
            await first.ready()
        codec = Codec(Checkpoint)
        second.resume(codec.unpack(codec.pack(checkpoints[-1])))
        with pytest.raises(CallboardError, match="ZeroDivisionError"):
            await second.ready()
        assert list(second.pool.membership.down) == ([] if on_probation else ["broken"])
    finally:
        await asyncio.gather(first.stop(), second.stop())


async def test_watchdog_that_is_killed_is_replaced(monkeypatch):
    started = []

    class Noted(subprocess.Popen):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            started.append(self)

    monkeypatch.setattr(subprocess, "Popen", Noted)
    watching = asyncio.create_task(watchdog.keep_watched(3_600))
    (first,) = await until(lambda: started)
    first.kill()
    await until(lambda: len(started) == 2 or watching.done())
    assert not watching.done() and started[1].poll() is None
    watching.cancel()
    await asyncio.wait([watching])
    assert started[1].poll() is not None
