"""Callboard as it comes, on embedded Ray and SQLite. The variant may name "inline", "postgres" or both."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from typing import Any

from benchmarks import postgres
from benchmarks.overhead import workload
from callboard import Agent, Conversation, Model, Runtime, Team

SETTLE_SECONDS = 17
"""A runtime starts a spare process after ten seconds of work. That is a cost of starting, not of a turn."""


def team(url: str, state: Any = "local", sleepers: int = 0) -> Team:
    replicas = (0, 1) if sleepers else 1
    others = [Agent(f"other_{number}", replicas=replicas) for number in range(sleepers)]
    agents = [
        Agent(
            name,
            instructions=workload.instructions(name),
            tools=[workload.lookup] if name in workload.SPECIALISTS else [],
            handoffs=workload.others(name) + [other.name for other in others if name == "triage"],
            replicas=replicas,
        )
        for name in ("triage", *workload.SPECIALISTS)
    ]
    return Team(*agents, *others, model=Model("fast", base_url=url, state=state))


async def talk(chat: Conversation, message: str) -> AsyncIterator[str]:
    async for event in chat.stream(message):
        if event.delta:
            yield event.delta


@asynccontextmanager
async def running(url: str, folder: str, variant: str) -> AsyncIterator[Callable[[], Any]]:
    address, file = "inline" if "inline" in variant else None, os.path.join(folder, "bench.db")
    with postgres.server(folder) if "postgres" in variant else nullcontext(file) as store:
        async with Runtime(team(url), address=address, store=store) as runtime:
            await runtime.ready()
            yield lambda: partial(talk, runtime.conversation())
            assert not any(one.restarts for one in (await runtime.status()).actors), "an actor was restarted"
