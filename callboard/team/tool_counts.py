"""How many tools a model can be sent."""

import os
import re
import warnings

from callboard.messages.errors import TeamError
from callboard.team.agent import Agent
from callboard.team.model import Model

SEARCH = "search_tools"
_CHAT_TOOLS = 128
_ENFORCED = re.compile(r"^(openai|azure|groq)$|//[^/]*\b(openai|azure|groq)\.com\b")


def most_tools(model: Model | None) -> int | None:
    """For the model and its fallbacks."""
    return None if model is None else _CHAT_TOOLS if model.api == "chat" else most_tools(model.fallback)


def check_tool_count(agent: Agent, model: Model | None) -> None:
    is_searched = any(one.on_demand for one in agent.tools) or any(
        one.has_on_demand for one in agent.tool_sources
    )
    if is_searched and any(one.name == SEARCH for one in agent.tools):
        raise TeamError(f"{agent} has a tool {SEARCH!r}, and on_demand gives it another. Rename yours.")
    count = sum(not one.on_demand for one in agent.tools) + len(agent.handoffs) + len(agent.workers)
    count += is_searched + sum(len(one.chosen or ()) for one in agent.tool_sources if not one.has_on_demand)
    while model and count > _CHAT_TOOLS:
        if model.api == "chat":
            problem = (
                f"{agent} has {count} tools, and Chat Completions takes {_CHAT_TOOLS}. Declare those that "
                "it seldom needs with on_demand=True."
            )
            if _ENFORCED.search(
                model.vendor or model.base_url or os.environ.get("OPENAI_BASE_URL", "openai")
            ):
                raise TeamError(problem)
            warnings.warn(problem, stacklevel=4)  # Some servers take more.
        model = model.fallback
