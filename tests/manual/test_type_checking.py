"""A type checker follows a user's program through the public names."""

import subprocess
import sys

import pytest

PROGRAM = """
from typing import assert_type
from pydantic import BaseModel
from callboard import Agent, BlockingRuntime, Context, Handoff, Runtime, Team, filters, tool
from callboard import WorkflowContext, workflow

@tool(approval=True)
async def refund(ctx: Context, cents: int) -> str:
    return ctx.key

team = Team(Agent("a", tools=[refund], handoffs=[Handoff("b", filter=filters.nest())]), Agent("b"), model="m")

async def main() -> str:
    async with Runtime(team) as runtime:
        chat = runtime.conversation()
        async for event in chat.stream("hi", when_busy="reject"):
            print(event.type)
        await chat.send("hi", when_busy="later")  # wrong
        await refund(Context(), "five")  # wrong
        return (await chat.decide("id", approve=True)).text

with BlockingRuntime(team) as blocking:
    text: str = blocking.conversation().decide("id", approve=True).text
    number: int = blocking.conversation().send("hi").text  # wrong

class Plan(BaseModel):
    steps: list[str]

planner, writer = Agent("planner", output=Plan), Agent("writer")

@tool
def count(text: str) -> int:
    return len(text)

async def fetch(url: str) -> list[float]:
    return []

@workflow
async def draft(ctx: WorkflowContext, topic: str) -> Plan:
    return Plan(steps=[topic])

@workflow(workers=["planner", "writer", "draft"], tools=[refund, count, fetch])
async def research(ctx: WorkflowContext, question: str) -> str:
    assert_type(await ctx.assign(planner, question), Plan)
    text: str = await ctx.assign(writer, question)
    assert_type(await ctx.assign(draft, question), Plan)
    assert_type(await ctx.call(refund, cents=5), str)
    assert_type(await ctx.call(count, text=question), int)
    assert_type(await ctx.call(fetch, url=question), list[float])
    await ctx.assign(planner, 5)  # wrong
    return await ctx.assign(planner, question)  # wrong

Team(research, draft, planner, writer, model="m")
"""


@pytest.mark.slow
def test_a_users_program_is_type_checked(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", tmp_path / "program.py"], capture_output=True, text=True
    )
    flagged = [int(line.split(":")[1]) for line in checked.stdout.splitlines() if ": error:" in line]
    assert flagged == [number for number, line in enumerate(PROGRAM.splitlines(), 1) if "# wrong" in line], (
        checked.stdout
    )
