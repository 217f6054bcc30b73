"""The tools that a model gets besides its agent's own: those for background work, and a client's."""

import functools
import json
from contextlib import suppress
from typing import Any

from callboard.actors.tools.schema_parameters import SchemaParameters
from callboard.messages.errors import Blocked
from callboard.messages.values import well_formed
from callboard.team.agent import Agent
from callboard.team.tools import Tool, tool


def list_background_work() -> None:
    """List the work that you began in the background and that has not ended, and your notes to come."""


def cancel_background_work(id: str) -> None:
    """Cancel work that you began in the background, or a note that is yet to come.

    Args:
        id: As you were told when it began, or as the list has it.
    """


QUERIES = (list_background_work, cancel_background_work)
"""The supervisor answers these, so the functions only describe them."""


async def ask_client(**_: Any) -> None:
    """There is nothing to start, since the client learns of the call from its response."""


def tools_for(agent: Agent, client_tools: str | None) -> list[Tool[..., Any]]:
    has_background = any(one.background for one in agent.tools) or any(
        one.background for one in agent.workers
    )
    tools = [*_queries()] if has_background else []
    for declared in json.loads(client_tools) if client_tools and agent.client_tools else ():
        parameters = SchemaParameters(declared.pop("parameters"))
        tools.append(Tool(ask_client, parameters=parameters, deferred=True, on_crash="retry", **declared))
    return tools


def checked_rewrite(declared: str, rewrite: str) -> str:
    """What a guardrail has made of a client's tools. They must still be the same tools."""
    with suppress(ValueError, TypeError, LookupError):
        shapes = [
            [(one["name"], *map(type, one.values())) for one in json.loads(text)]
            for text in (declared, rewrite)
        ]
        if shapes[0] == shapes[1]:
            return well_formed(rewrite)
    raise Blocked(
        "An input guardrail has rewritten the client's tools so that they can no longer be offered."
    )


@functools.cache
def _queries() -> tuple[Tool[..., Any], ...]:
    return tool(list_background_work), tool(cancel_background_work)
