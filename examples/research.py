"""A research lead whose workers run in parallel, with typed tasks and typed results.

OPENAI_API_KEY=... python examples/research.py
"""

import asyncio
import os
from typing import Literal

from pydantic import BaseModel, Field

from callboard import Agent, Limits, Runtime, Team, Worker, filters


class Question(BaseModel):
    subject: str
    question: str


class Finding(BaseModel):
    answer: str
    confidence: Literal["low", "medium", "high"]


class Report(BaseModel):
    recommendation: str
    reasons: list[str] = Field(min_length=1)


team = Team(
    Agent(
        "lead",
        instructions="Split the request into one question for each subject, and assign them all at once. "
        "Then weigh the findings.",
        # Each researcher gets its question and none of the conversation.
        workers=[Worker("researcher", input=Question, filter=filters.nothing(), timeout=120)],
        output=Report,
    ),
    Agent(
        "researcher",
        description="Answers one question about one subject.",
        instructions="Answer from what you know, in at most three sentences.",
        output=Finding,
    ),
    name="research",
    model=os.environ.get("OPENAI_MODEL", "gpt-5.4-mini"),
    limits=Limits(fan_out=5, model_calls=20),
)


async def main(address: str | None = None) -> None:
    async with Runtime(team, address=address) as runtime:
        chat = runtime.conversation()
        async for event in chat.stream(
            "Should a small team keep its job queue in SQLite, PostgreSQL or Redis?"
        ):
            if event.type in ("assignment", "return"):
                print(f"{event.agent} -> {event.target}: {event.text}")
        reply = await chat.wait()
        report: Report = reply.output
        print(report.recommendation, *report.reasons, sep="\n- ")
        print(f"{reply.usage.model_calls} model calls, {reply.usage.total_tokens} tokens")


if __name__ == "__main__":
    asyncio.run(main())
