"""A play function made from each agent's replies, in order."""

import threading
from collections.abc import Mapping
from typing import Any

from callboard.testing.request import Request


class Script:
    def __init__(self, replies: Mapping[Any, object]) -> None:
        self._replies = {
            agent: list(lines) if isinstance(lines, list | tuple) else [lines]
            for agent, lines in replies.items()
        }
        self._given = dict.fromkeys(self._replies, 0)
        self._lock = threading.Lock()

    def __call__(self, request: Request) -> object:
        with self._lock:
            reply = self._take(request)
        return reply(request) if callable(reply) else reply

    @property
    def unused(self) -> dict[str | None, list[object]]:
        """The replies that nobody has asked for yet, by agent. Empty once the script has been played out."""
        left = {agent: lines[self._given[agent] :] for agent, lines in self._replies.items()}
        return {agent: lines for agent, lines in left.items() if lines}

    def _take(self, request: Request) -> object:
        agent = request.agent
        if agent not in self._replies:
            known = ", ".join(map(repr, self._replies)) or "nobody"
            raise AssertionError(f"The script has no replies for {agent!r}, only for {known}.")
        given = self._given[agent]
        if given == len(self._replies[agent]):
            raise AssertionError(
                f"The script for {agent!r} ran out: it has {given}, and reply {given + 1} was asked for "
                f"after {request.last if request.seen else 'no input'}."
            )
        self._given[agent] += 1
        return self._replies[agent][given]


def script(replies: Mapping[Any, object] | None = None, /, **by_agent: object) -> Script:
    """Each agent's replies in order. A reply may be a function of the request.

    The mapping is for names that are not identifiers. Its key None takes requests that name no agent.
    """
    return Script({**(replies or {}), **by_agent})
