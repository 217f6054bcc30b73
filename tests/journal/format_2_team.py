"""The team that wrote format_2.sql."""

import asyncio

from callboard import Agent, Context, Limits, Person, Team, Worker, WorkflowContext, tool, workflow


@tool(approval=True, background=True)
def refund(ctx: Context, cents: int):
    return f"refunded {cents} to {ctx.owner}"


@tool(deferred=True)
def inspect(order: str):
    return f"RMA-{order}"


@tool(approval=True)
def publish(text: str):
    return f"published {text}"


@workflow(workers=[Worker("auditor", retries=1)], tools=[publish])
async def report(ctx: WorkflowContext, message: str):
    await ctx.say(f"Begun in {await ctx.now() // 1e9:.0f}")
    found = await asyncio.gather(*(ctx.assign("auditor", task) for task in ("flaky", "steady")))
    loser = asyncio.create_task(ctx.sleep(900))
    await ctx.sleep(0.01)
    loser.cancel()
    return await ctx.call(publish, text=" and ".join(found))


def team(model):
    return Team(
        Agent("desk", tools=[refund, inspect], handoffs=["staff", "report"]),
        Agent("auditor"),
        Person("staff", handoffs=["desk"]),
        report,
        model=model,
        limits=Limits(fan_out=1),
    )
