"""DBOS on PostgreSQL, around the bare loop: a turn is a workflow, and each model call and tool is a step.

Tokens reach the reader through memory, and are not stored.
"""

import itertools
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from dbos import DBOS

from benchmarks import postgres
from benchmarks.overhead import workload
from benchmarks.overhead.systems import bare
from benchmarks.overhead.systems.client import client


@asynccontextmanager
async def running(url: str, folder: str, variant: str) -> AsyncIterator[Callable[[], Any]]:
    readers, numbers = {}, itertools.count()
    with postgres.server(folder) as database:
        async with client(url) as openai:
            DBOS(config={"name": "bench", "system_database_url": database, "log_level": "WARNING"})
            lookup = DBOS.step()(workload.lookup)

            @DBOS.step()
            async def model(reader: int, agent: str, history: bare.Items) -> dict[str, Any]:
                return await bare.respond(openai, agent, history, readers[reader])

            @DBOS.workflow()
            async def turn(reader: int, agent: str, history: bare.Items) -> tuple[str, bare.Items]:
                return await bare.turn(agent, history, partial(model, reader), lookup)

            async def take_turn(agent: str, history: bare.Items, say: Callable[[str], None]) -> Any:
                readers[reader := next(numbers)] = say
                try:
                    return await turn(reader, agent, history)
                finally:
                    del readers[reader]

            DBOS.launch()
            try:
                yield lambda: bare.conversation(take_turn)
            finally:
                DBOS.destroy()
