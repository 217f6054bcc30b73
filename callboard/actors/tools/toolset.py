"""The tools and transfers that a model is offered for one call."""

from typing import Any

from callboard.actors import user_code
from callboard.actors.job import JobContext
from callboard.team.agent import check_tool_names
from callboard.team.edges import Edge
from callboard.team.tools import Tool

Toolset = dict[str, Tool[..., Any] | Edge]


async def current_toolset(job: JobContext) -> Toolset:
    agent = job.agent
    tools = list(agent.tools)
    if agent.tool_sources:
        for source in agent.tool_sources:
            tools += await source.tools()
        check_tool_names(agent, tools)
    toolset: Toolset = {tool.name: tool for tool in tools}
    for edge in agent.workers if job.assignment else (*agent.handoffs, *agent.workers):
        if edge.when is None or await user_code.consult("condition", edge.when, job.context()):
            toolset[edge.tool_name] = edge
    return toolset
