import asyncio

import pytest

from callboard import Agent
from callboard.cluster.lifecycle.processes import SupervisorProcess


async def test_a_shard_whose_program_died_while_it_started_leaves_the_store_alone(start, monkeypatch):
    sent, real_start = asyncio.Queue(), SupervisorProcess.start

    async def held_up(_, *message):
        sent.put_nowait(message)
        await asyncio.Event().wait()

    monkeypatch.setattr(SupervisorProcess, "start", held_up)
    dying = asyncio.create_task(start(Agent("desk")))
    message = await sent.get()
    dying.cancel()
    with pytest.raises(asyncio.CancelledError):
        await dying
    monkeypatch.setattr(SupervisorProcess, "start", real_start)
    runtime = await start(Agent("desk"), play=lambda _: "Hi")

    orphan = SupervisorProcess()
    await orphan.start(*message)
    try:
        assert (await runtime.conversation("a").send("Hello")).text == "Hi"
    finally:
        await orphan.stop(0)
