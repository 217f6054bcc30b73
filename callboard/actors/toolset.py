"""What an agent may call in one step: its tools, its edges, and those that the runtime adds."""

from typing import TYPE_CHECKING, Any

from callboard.actors.tools import built_in
from callboard.actors.tools.on_demand import Catalog, catalog_of
from callboard.actors.user_code import consult, guard
from callboard.messages.bounds import NO_TOOLS
from callboard.team.agent import check_tool_names
from callboard.team.edges import Edge
from callboard.team.tool_counts import most_tools
from callboard.team.tools import Tool

if TYPE_CHECKING:
    from callboard.actors.job import JobContext

Offered = dict[str, Tool[..., Any] | Edge]


class Toolset(Offered):
    """By name. It has what the newest response may call, whether the model was shown it or not."""

    catalog: Catalog | None = None
    _screened_client_tools: str | None = None

    async def refresh(self, job: "JobContext") -> None:
        agent, has_model, tools = job.agent, job.role.has_model, await _own_tools(job)
        offered: Offered = {tool.name: tool for tool in tools}
        for edge in agent.workers if job.assignment else (*agent.handoffs, *agent.workers):
            if edge.when is None or await consult("condition", edge.when, job.context()):
                offered[edge.tool_name] = edge
        if has_model:
            extras = built_in.tools_for(
                agent, await self._client_tools(job), bool(job.body and job.body.handle)
            )
            hidden = tuple(tool for tool in tools if tool.on_demand)
            self.catalog = catalog_of(hidden) if hidden else None
            for extra in (self.catalog.tool, *extras) if self.catalog else extras:
                offered.setdefault(extra.name, extra)  # A client must not replace one of the agent's.
        self.clear()
        self.update(offered)
        self.offer_reader(job)

    def shown(self, job: "JobContext") -> Offered:
        """Without those on demand that were not found. Where there is a limit, the newest finds stay."""
        if not self.catalog:
            return self
        shown = {name: one for name, one in self.items() if not getattr(one, "on_demand", False)}
        found = [name for name in job.session.found if name in self and name not in shown]
        if most := most_tools(job.model):
            found = found[max(len(shown) + len(found) - most, 0) :]
        in_order = sorted(found, key=lambda name: (job.session.found[name], name))
        return shown | {name: self[name] for name in in_order}

    def offer_reader(self, job: "JobContext") -> None:
        """Last, so that the other tools keep their places."""
        if (name := job.session.aside.reader) and job.role.has_model and NO_TOOLS not in job.frame.data:
            self.setdefault(name, built_in.reader(name))

    async def _client_tools(self, job: "JobContext") -> str | None:
        """The model reads what a client has declared, so it is input."""
        declared = job.frame.client_tools
        if self._screened_client_tools is None and declared and job.agent.client_tools:
            text = await guard(job.agent.input_guardrails, job.context(), declared)
            self._screened_client_tools = built_in.checked_rewrite(declared, text)
        return self._screened_client_tools


async def _own_tools(job: "JobContext") -> list[Tool[..., Any]]:
    agent, tools = job.agent, list(job.agent.tools)
    if agent.tool_sources:
        for server in agent.tool_sources:
            tools += await job.replica.mcp_tools(server, job.context())
        check_tool_names(agent, tools)
    if job.role.has_model and job.frame.files and not job.frame.files.can_write:
        tools = [tool for tool in tools if not (tool.on_files and tool.on_files[1] == "write")]
    if conditions := dict.fromkeys(tool.when for tool in tools if tool.when):
        holds = {when: await consult("condition", when, job.context()) for when in conditions}
        tools = [tool for tool in tools if not tool.when or holds[tool.when]]
    return tools
