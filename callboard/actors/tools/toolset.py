"""The tools and transfers that a model is offered for one call."""

from typing import Any

from callboard.actors import user_code
from callboard.actors.job import Desk
from callboard.team.agent import check_tool_names
from callboard.team.edges import Edge
from callboard.team.tools import Tool

Offer = dict[str, Tool[..., Any] | Edge]


async def make_offer(desk: Desk) -> Offer:
    agent = desk.agent
    tools = list(agent.tools)
    if agent.tool_sources:
        for source in agent.tool_sources:
            tools += await source.tools()
        check_tool_names(agent, tools)
    offer: Offer = {tool.name: tool for tool in tools}
    for edge in agent.workers if desk.job.assignment else (*agent.handoffs, *agent.workers):
        if edge.when is None or await user_code.consult("condition", edge.when, desk.context()):
            offer[edge.tool_name] = edge
    return offer
