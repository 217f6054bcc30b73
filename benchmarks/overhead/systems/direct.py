"""Callboard as it comes: embedded Ray and a SQLite file. The variant is the model's state mode."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from benchmarks.overhead import workload
from callboard import Agent, Conversation, Model, Runtime, Team

SETTLE_SECONDS = 14
"""A runtime starts a spare process after ten seconds. That is a cost of starting, not of a turn."""


def team(url: str, state: Any = "local") -> Team:
    agents = [
        Agent(
            name,
            instructions=workload.instructions(name),
            tools=[workload.lookup] if name in workload.SPECIALISTS else [],
            handoffs=workload.others(name),
        )
        for name in ("triage", *workload.SPECIALISTS)
    ]
    return Team(*agents, model=Model("fast", base_url=url, state=state))


async def talk(chat: Conversation, message: str) -> str:
    return "".join([event.delta or "" async for event in chat.stream(message)])


@asynccontextmanager
async def running(url: str, folder: str, variant: str) -> AsyncIterator[Callable[[], Any]]:
    async with Runtime(team(url, variant or "local"), store=os.path.join(folder, "bench.db")) as runtime:
        await runtime.ready()
        yield lambda: partial(talk, runtime.conversation())
        assert not any(actor.restarts for actor in (await runtime.status()).actors), "an actor was restarted"
