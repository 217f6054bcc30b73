"""The OpenAI Agents SDK, with history in a list or, as the variant "sqlite", in its own session store."""

import os
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from agents import Agent, OpenAIResponsesModel, Runner, SQLiteSession, function_tool, set_tracing_disabled

from benchmarks.overhead import workload
from benchmarks.overhead.systems.client import client


@asynccontextmanager
async def running(url: str, folder: str, variant: str) -> AsyncIterator[Callable[[], Any]]:
    set_tracing_disabled(True)
    async with client(url) as openai:
        model, tools = OpenAIResponsesModel("fast", openai), [function_tool(workload.lookup)]
        agents = {
            name: Agent(
                name,
                instructions=workload.instructions(name),
                model=model,
                tools=tools if name != "triage" else [],
            )
            for name in ("triage", *workload.SPECIALISTS)
        }
        for name, agent in agents.items():
            agent.handoffs = [agents[other] for other in workload.others(name)]

        def begin() -> Any:
            session = (
                SQLiteSession(uuid.uuid4().hex, os.path.join(folder, "sessions.db")) if variant else None
            )
            agent, history = agents["triage"], []

            async def talk(message: str) -> AsyncIterator[str]:
                nonlocal agent, history
                given = message if session else [*history, {"role": "user", "content": message}]
                run = Runner.run_streamed(agent, given, session=session)
                async for event in run.stream_events():
                    if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                        yield event.data.delta
                agent, history = run.last_agent, [] if session else run.to_input_list()

            return talk

        yield begin
