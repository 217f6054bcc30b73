"""A workflow whose answer shows the order of its results, and who won its race."""

import asyncio

from supervised_team import pay

from callboard import Agent, Team, WorkflowContext, tool, workflow

approved_pay = tool(pay, approval=True)


@workflow(workers=["w"], tools=[approved_pay])
async def flow(ctx: WorkflowContext, folder: str) -> str:
    found = [await one for one in asyncio.as_completed([ctx.assign("w", f"?{name}") for name in "abc"])]
    racers = [asyncio.create_task(ctx.assign("w", task)) for task in ("?slow", "?quick")]
    (winner,), (loser,) = await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
    loser.cancel()
    await ctx.say("Nearly there")
    await ctx.sleep(1)
    return f"{', '.join(found)}; {winner.result()}; {await ctx.call(approved_pay, folder=folder)}"


def team(model) -> Team:
    return Team(flow, Agent("w"), model=model)
