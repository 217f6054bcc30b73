"""The tools and transfers that are on offer for one step."""

from callboard.actors import user_code
from callboard.actors.job import JobContext, Toolset
from callboard.team.agent import check_tool_names


async def current_toolset(job: JobContext) -> Toolset:
    agent = job.agent
    tools = list(agent.tools)
    if agent.tool_sources:
        for server in agent.tool_sources:
            tools += await job.replica.mcp_tools(server)
        check_tool_names(agent, tools)
    toolset: Toolset = {tool.name: tool for tool in tools}
    for edge in agent.workers if job.assignment else (*agent.handoffs, *agent.workers):
        if edge.when is None or await user_code.consult("condition", edge.when, job.context()):
            toolset[edge.tool_name] = edge
    return toolset
