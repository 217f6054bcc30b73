"""LangGraph's swarm, in memory or, as the variant "postgres", with a checkpoint before each step goes on."""

import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from langchain.agents import create_agent
from langchain_core.messages import AIMessageChunk
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph_swarm import create_handoff_tool, create_swarm
from openai import DefaultAioHttpClient

from benchmarks import postgres
from benchmarks.overhead import workload


async def talk(app: Any, is_durable: bool, thread: str, message: str) -> AsyncIterator[str]:
    given, config = (
        {"messages": [{"role": "user", "content": message}]},
        {"configurable": {"thread_id": thread}},
    )
    async for _, (chunk, _) in app.astream(
        given, config, stream_mode="messages", subgraphs=True, durability="sync" if is_durable else None
    ):
        if isinstance(chunk, AIMessageChunk):
            yield chunk.text


@asynccontextmanager
async def _checkpointer(folder: str, variant: str) -> AsyncIterator[Any]:
    if not variant:
        yield InMemorySaver()
        return
    with postgres.server(folder) as database:
        async with AsyncPostgresSaver.from_conn_string(database) as saver:
            await saver.setup()
            yield saver


@asynccontextmanager
async def running(url: str, folder: str, variant: str) -> AsyncIterator[Callable[[], Any]]:
    async with DefaultAioHttpClient() as http, _checkpointer(folder, variant) as checkpointer:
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
        app = create_swarm(agents, default_active_agent="triage").compile(checkpointer=checkpointer)
        yield lambda: partial(talk, app, bool(variant), uuid.uuid4().hex)
