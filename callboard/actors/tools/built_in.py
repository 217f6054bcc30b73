"""A model's tools besides its agent's own: for background work, dialogue and results, and a client's."""

import functools
import json
from collections.abc import Callable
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


def message_worker(worker: str, text: str) -> None:
    """Write to a worker to which you gave a task.

    One that is still at work reads this before its next step. One that has ended, or has asked you a
    question, goes on with all that it knew, and answers again.

    Args:
        worker: Its handle, as you were told it: its name, a hyphen and a number.
        text: A correction, an answer, or what to do next.
    """


def check_worker(worker: str) -> None:
    """See how a worker stands, what it has cost and what it did last. This does not disturb it.

    Args:
        worker: Its handle, as you were told it: its name, a hyphen and a number.
    """


def ask_assigner(question: str) -> None:
    """Ask whoever gave you the task, if you cannot go on without knowing. The result is their answer.

    Args:
        question: With all that they need to answer it, since they do not see your work.
    """


def read_result(id: str, offset: int = 0, find: str | None = None) -> None:
    """Read a page of a result of which you were shown only a part, or search it.

    Args:
        id: As the result gave it, such as result-1.
        offset: The number of characters to pass over.
        find: In place of a page, list the places where exactly this text occurs.
    """


READER = read_result.__name__
QUERIES = (list_background_work, cancel_background_work, check_worker)
"""The supervisor answers these. All the functions above only describe their tools."""
_PRIVATE = {one.__name__: one for one in (*QUERIES, message_worker, ask_assigner, read_result)}


def is_private(name: str, offered: object) -> bool:
    """Whether a call can quote what a lead and its workers tell each other."""
    return offered.function in _PRIVATE.values() if isinstance(offered, Tool) else name in _PRIVATE


async def ask_client(**_: Any) -> None:
    """There is nothing to start, since the client learns of the call from its response."""


def tools_for(agent: Agent, client_tools: str | None, is_supervised: bool) -> list[Tool[..., Any]]:
    functions: list[Callable[..., None]] = []
    goes_on_later = any(one.background for one in agent.tools) or any(one.background for one in agent.workers)
    if goes_on_later or any(kit.sets_timers for kit in agent.toolkits):
        functions += list_background_work, cancel_background_work
    if any(edge.supervise for edge in agent.workers):
        functions += message_worker, check_worker
    tools = [*map(_as_tool, [*functions, ask_assigner] if is_supervised else functions)]
    for declared in json.loads(client_tools) if client_tools and agent.client_tools else ():
        parameters = SchemaParameters(declared.pop("parameters"))
        tools.append(Tool(ask_client, parameters=parameters, deferred=True, on_crash="retry", **declared))
    return tools


@functools.cache
def reader(name: str) -> Tool[..., Any]:
    return tool(read_result, name=name)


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
def _as_tool(function: Callable[..., None]) -> Tool[..., Any]:
    return tool(function)
