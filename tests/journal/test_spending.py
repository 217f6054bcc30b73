import asyncio
from datetime import UTC, datetime, timedelta

from callboard import Agent, Price
from callboard.testing import Answer


async def test_spending_outlives_a_delete_a_fork_and_a_new_price(start, emulator):
    emulator.play = lambda _: Answer("Hi.", usage={"input_tokens": 1_000_000, "output_tokens": 0})
    first_day = datetime.now(UTC).date()
    runtime = await start(Agent("clerk"), model=emulator.model(price=Price(1, 0)), runtime={"shards": 2})
    await asyncio.gather(*(runtime.conversation(f"c{n}").send("Hi") for n in range(6)))
    fork = await runtime.conversation("c0").fork("fork")
    assert (await fork.summary()).usage.model_calls == 0
    await runtime.conversation("c0").delete()

    runtime = await start(Agent("clerk"), model=emulator.model(price=Price(100, 0)))
    await runtime.conversation("fork").send("Hi")
    assert [(await runtime.conversation(id).summary()).usage.cost for id in ("c1", "fork")] == [1, 100]
    (row,) = await runtime.usage(by=["agent", "model"], since=first_day)
    assert (row.agent, row.model, row.usage.model_calls, row.usage.cost) == ("clerk", "emulated", 7, 106)
    assert await runtime.usage(until=first_day - timedelta(1)) == []
