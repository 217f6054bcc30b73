"""Microsoft Agent Framework's handoff workflow, in memory."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from agent_framework import Agent, AgentResponseUpdate, tool
from agent_framework.openai import OpenAIChatClient
from agent_framework.orchestrations import HandoffAgentUserRequest, HandoffBuilder

from benchmarks.overhead import workload
from benchmarks.overhead.systems.client import client


@asynccontextmanager
async def running(url: str, folder: str, variant: str) -> AsyncIterator[Callable[[], Any]]:
    async with client(url) as openai:
        model, tools = OpenAIChatClient(model="fast", async_client=openai), [tool(workload.lookup)]
        agents = {
            name: Agent(
                client=model,
                name=name,
                instructions=workload.instructions(name),
                tools=tools if name != "triage" else [],
                default_options={"store": False},
                require_per_service_call_history_persistence=True,
            )
            for name in ("triage", *workload.SPECIALISTS)
        }

        def begin() -> Any:
            builder = HandoffBuilder(participants=list(agents.values())).with_start_agent(agents["triage"])
            for name, agent in agents.items():
                builder.add_handoff(agent, [agents[other] for other in workload.others(name)])
            workflow, request = builder.build(), None

            async def talk(message: str) -> AsyncIterator[str]:
                nonlocal request
                if request:
                    events = workflow.run(
                        responses={request: HandoffAgentUserRequest.create_response(message)}, stream=True
                    )
                else:
                    events = workflow.run(message, stream=True)
                async for event in events:
                    if event.type == "request_info":
                        request = event.request_id
                    elif event.type == "output" and isinstance(event.data, AgentResponseUpdate):
                        # It gives the text once more when it is complete, which is no delta.
                        raw = getattr(event.data.raw_representation, "raw_representation", None)
                        if getattr(raw, "type", "").endswith("text.delta"):
                            yield event.data.text

            return talk

        yield begin
