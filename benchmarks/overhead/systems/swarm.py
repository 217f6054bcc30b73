"""LangGraph's swarm, with its in-memory checkpointer."""

import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from langchain.agents import create_agent
from langchain_core.messages import AIMessageChunk
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph_swarm import create_handoff_tool, create_swarm
from openai import DefaultAioHttpClient

from benchmarks.overhead import workload


async def talk(app: Any, thread: str, message: str) -> AsyncIterator[str]:
    given, config = (
        {"messages": [{"role": "user", "content": message}]},
        {"configurable": {"thread_id": thread}},
    )
    async for _, (chunk, _) in app.astream(given, config, stream_mode="messages", subgraphs=True):
        if isinstance(chunk, AIMessageChunk):
            yield chunk.text


@asynccontextmanager
async def running(url: str, folder: str, variant: str) -> AsyncIterator[Callable[[], Any]]:
    async with DefaultAioHttpClient() as http:
        model = ChatOpenAI(
            model="fast",
            base_url=url,
            api_key="unused",
            use_responses_api=True,
            timeout=600,
            http_async_client=http,
        )
        agents = [
            create_agent(
                model,
                [
                    *([workload.lookup] if name != "triage" else []),
                    *(create_handoff_tool(agent_name=other) for other in workload.others(name)),
                ],
                system_prompt=workload.instructions(name),
                name=name,
            )
            for name in ("triage", *workload.SPECIALISTS)
        ]
        app = create_swarm(agents, default_active_agent="triage").compile(checkpointer=InMemorySaver())
        yield lambda: partial(talk, app, uuid.uuid4().hex)
