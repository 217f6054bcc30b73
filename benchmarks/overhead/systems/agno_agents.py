"""Agno. It has no handoff, so a tool that ends the run stands for one.

History is in a list or, as the variant "sessions", in Agno's own store in memory.
"""

import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from agno.agent import Agent
from agno.db.in_memory import InMemoryDb
from agno.models.message import Message
from agno.models.openai import OpenAIResponses
from agno.run.agent import RunContentEvent, RunOutput
from agno.tools import tool

from benchmarks.overhead import workload
from benchmarks.overhead.systems.client import client


def _transfer(target: str) -> Any:
    async def transfer() -> str:
        """Pass the customer on."""
        return target

    return tool(name=f"transfer_to_{target}", stop_after_tool_call=True, show_result=False)(transfer)


@asynccontextmanager
async def running(url: str, folder: str, variant: str) -> AsyncIterator[Callable[[], Any]]:
    sessions = {"db": InMemoryDb(), "add_history_to_context": True, "num_history_runs": 99} if variant else {}
    async with client(url) as openai:
        agents = {
            name: Agent(
                id="desk",  # An agent is shown only the earlier runs that have its id.
                model=OpenAIResponses(id="fast", async_client=openai, store=False),
                system_message=workload.instructions(name),
                tools=[
                    *([tool(workload.lookup)] if name != "triage" else []),
                    *map(_transfer, workload.others(name)),
                ],
                telemetry=False,
                **sessions,
            )
            for name in ("triage", *workload.SPECIALISTS)
        }

        def begin() -> Any:
            agent, history, session = "triage", [], uuid.uuid4().hex

            async def talk(message: str) -> AsyncIterator[str]:
                nonlocal agent, history
                history.append(Message(role="user", content=message))
                while True:
                    given = message if variant else history
                    run = agents[agent].arun(given, session_id=session, stream=True, yield_run_output=True)
                    async for event in run:
                        if isinstance(event, RunOutput):
                            history = [
                                one for one in event.messages if one.role not in ("system", "developer")
                            ]
                        elif isinstance(event, RunContentEvent) and event.content:
                            yield event.content
                    if history[-1].role != "tool":
                        return
                    agent, message = history[-1].content, "Go on."

            return talk

        yield begin
