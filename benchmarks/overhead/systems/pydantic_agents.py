"""Pydantic AI, with history in a list. An output tool that ends the run stands for a handoff."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from pydantic_ai import Agent, ToolOutput
from pydantic_ai.messages import PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from benchmarks.overhead import workload
from benchmarks.overhead.systems.client import client


def _transfer(target: str) -> Any:
    async def transfer() -> tuple[str]:
        """Pass the customer on."""
        return (target,)

    return ToolOutput(transfer, name=f"transfer_to_{target}")


@asynccontextmanager
async def running(url: str, folder: str, variant: str) -> AsyncIterator[Callable[[], Any]]:
    async with client(url) as openai:
        model = OpenAIResponsesModel("fast", provider=OpenAIProvider(openai_client=openai))
        agents = {
            name: Agent(
                model,
                instructions=workload.instructions(name),
                tools=[workload.lookup] if name != "triage" else [],
                output_type=[str, *map(_transfer, workload.others(name))],
                model_settings={"openai_store": False},
            )
            for name in ("triage", *workload.SPECIALISTS)
        }

        def begin() -> Any:
            agent, history = "triage", []

            async def talk(message: str | None) -> AsyncIterator[str]:
                nonlocal agent, history
                while True:
                    async with agents[agent].iter(message, message_history=history) as run:
                        async for node in run:
                            if Agent.is_model_request_node(node):
                                async with node.stream(run.ctx) as events:
                                    async for event in events:
                                        if text := _text(event):
                                            yield text
                    history, message = run.result.all_messages(), None
                    if isinstance(run.result.output, str):
                        return
                    (agent,) = run.result.output

            return talk

        yield begin


def _text(event: object) -> str:
    match event:
        case (
            PartStartEvent(part=TextPart(content=text))
            | PartDeltaEvent(delta=TextPartDelta(content_delta=text))
        ):
            return text
    return ""
