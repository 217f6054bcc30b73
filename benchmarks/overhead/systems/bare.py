"""No framework: a loop on the `openai` client that stores nothing."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

from openai import AsyncOpenAI

from benchmarks.overhead import workload
from benchmarks.overhead.systems.client import client

Items = list[dict[str, Any]]


def _tool(name: str, *parameters: str) -> dict[str, Any]:
    schema = {"type": "object", "properties": {one: {"type": "string"} for one in parameters}}
    return {"type": "function", "name": name, "parameters": schema}


async def respond(
    openai: AsyncOpenAI, agent: str, history: Items, say: Callable[[str], None]
) -> dict[str, Any]:
    tools = [_tool("lookup", "order"), *(_tool(f"transfer_to_{other}") for other in workload.others(agent))]
    instructions, item = workload.instructions(agent), {}
    async for event in await openai.responses.create(
        model="fast", instructions=instructions, input=history, tools=tools, store=False, stream=True
    ):
        if event.type == "response.output_text.delta":
            say(event.delta)
        elif event.type == "response.output_item.done":
            item = event.item.to_dict()
    return item


async def turn(
    agent: str,
    history: Items,
    model: Callable[[str, Items], Awaitable[Any]],
    lookup: Callable[..., Awaitable[str]],
) -> tuple[str, Items]:
    while (item := await model(agent, history))["type"] == "function_call":
        if item["name"] == "lookup":
            output = await lookup(**json.loads(item["arguments"]))
        else:
            agent, output = item["name"].removeprefix("transfer_to_"), "Done."
        history = [
            *history,
            item,
            {"type": "function_call_output", "call_id": item["call_id"], "output": output},
        ]
    return agent, [*history, item]


def conversation(
    take_turn: Callable[[str, Items, Callable[[str], None]], Awaitable[tuple[str, Items]]],
) -> Any:
    agent, history = "triage", []

    async def talk(message: str) -> AsyncIterator[str]:
        nonlocal agent, history
        deltas: asyncio.Queue[str | None] = asyncio.Queue()
        given = [*history, {"role": "user", "content": message}]
        work = asyncio.ensure_future(take_turn(agent, given, deltas.put_nowait))
        work.add_done_callback(lambda _: deltas.put_nowait(None))
        while delta := await deltas.get():
            yield delta
        agent, history = await work

    return talk


@asynccontextmanager
async def running(url: str, folder: str, variant: str) -> AsyncIterator[Callable[[], Any]]:
    async with client(url) as openai:

        def take_turn(agent: str, history: Items, say: Callable[[str], None]) -> Awaitable[tuple[str, Items]]:
            return turn(agent, history, lambda *given: respond(openai, *given, say), workload.lookup)

        yield lambda: conversation(take_turn)
