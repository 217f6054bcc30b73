"""A research team directed by code: a plan, parallel searches, a review loop and an approval.

python examples/research_workflow.py
"""

import asyncio
import os
from pathlib import Path

from offline import with_any_model
from pydantic import BaseModel

from callboard import Agent, Context, Runtime, Team, ToolFailed, Worker, WorkflowContext, tool, workflow
from callboard.testing import faults, script


class Plan(BaseModel):
    queries: list[str]


class Review(BaseModel):
    accepted: bool
    advice: str


@tool(approval=True, on_crash="retry")
def publish(ctx: Context, text: str) -> str:
    """Save the report. A repeated call has the same key, and so writes the same file."""
    file = Path(f"report-{ctx.key[-6:]}.md")
    file.write_text(text, encoding="utf-8")
    return str(file)


planner = Agent("planner", instructions="Split the question into up to three queries.", output=Plan)
searcher = Agent("searcher", instructions="Answer the query in two sentences, from what you know.")
writer = Agent("writer", instructions="Write a short report from the findings.")
reviewer = Agent(
    "reviewer", instructions="Accept the report if it ends with a recommendation.", output=Review
)


@workflow(workers=["planner", Worker("searcher", retries=2), "writer", "reviewer"], tools=[publish])
async def research(ctx: WorkflowContext, question: str) -> str:
    """Research a question and publish a report."""
    plan = await ctx.assign(planner, question)
    await ctx.say(f"Searching in {len(plan.queries)} directions.")
    searches = (ctx.assign(searcher, query) for query in plan.queries)
    findings = [
        one for one in await asyncio.gather(*searches, return_exceptions=True) if isinstance(one, str)
    ]

    # In a named session, the writer remembers its draft.
    draft = await ctx.assign(writer, "\n".join(["Findings:", *findings]), session="draft")
    for _ in range(3):
        review = await ctx.assign(reviewer, draft)
        if review.accepted:
            break
        draft = await ctx.assign(writer, f"Revise it: {review.advice}", session="draft")

    try:
        return f"Published as {await ctx.call(publish, text=draft)}."
    except ToolFailed as error:
        return f"Not published: {error.outcome}."


team = Team(
    research, planner, searcher, writer, reviewer, model=os.environ.get("OPENAI_MODEL", "gpt-5.4-mini")
)

SCRIPT = {
    "planner": [{"queries": ["SQLite as a queue", "PostgreSQL as a queue"]}],
    "searcher": [
        faults.server_error(503),
        *[lambda request: f"{request.last.text.partition('task: ')[2]} works."] * 2,
    ],
    "writer": ["Both work.", "Both work. Use the one that you already run."],
    "reviewer": [{"accepted": False, "advice": "Recommend one."}, {"accepted": True, "advice": ""}],
}


async def main(address: str | None = None) -> None:
    with with_any_model(team, script(SCRIPT)) as ready:
        async with Runtime(ready, address=address) as runtime:
            chat = runtime.conversation()
            async for event in chat.stream("Where should a small team keep its job queue?"):
                if event.type == "retry":
                    print(f"  {event.agent} failed, and will go on")
                elif event.type == "return" or (event.type == "message" and not event.assignment):
                    print(f"{event.agent}: {event.text}")
            reply = await chat.wait()
            for approval in reply.approvals:
                answer = await asyncio.to_thread(input, f"Publish {approval.arguments['text']!r}? [y/n] ")
                reply = await chat.decide(approval.id, approve=answer.strip().lower() == "y")
            print(reply.text)


if __name__ == "__main__":
    asyncio.run(main())
