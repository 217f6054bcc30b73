"""An item that is retried from outside its batch still belongs to it."""

import pytest
from helpers import collect

from callboard import Agent, LimitReached, Price
from callboard.testing import Answer, faults


async def test_a_retry_counts_for_the_batch_and_stops_at_its_max_cost(start, emulator):
    model = emulator.model(price=Price(1, 1))
    runtime = await start(Agent("a"), model=model, play=lambda request: faults.HttpError(400, "outage"))
    outcomes = await collect(runtime.map(["a", "b", "c"], name="march", max_cost=2))
    emulator.play = lambda request: Answer("Done.", usage={"input_tokens": 1_000_000, "output_tokens": 0})
    *paid, last = (runtime.conversation(one.conversation) for one in outcomes)
    for chat in paid:
        await chat.retry()
    (retried,) = await runtime.retry_failed()
    with pytest.raises(LimitReached, match="max_cost=2"):
        await last.wait(retried.turn)
    assert [(one.batch, one.known_cost) for one in await runtime.usage(by=["batch"])] == [("march", 2)]
