"""A team that plays against a script, and what went wrong in it without failing a turn."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from callboard.messages.errors import TeamError
from callboard.runtime.blocking import BlockingConversation, BlockingRuntime
from callboard.team.names import suggestion
from callboard.team.team import Team
from callboard.testing.scripts import Script
from callboard.testing.wire.player import Play


class Rehearse(Protocol):
    """The type of the `rehearse` fixture."""

    def __call__(
        self,
        team: Team,
        play: Play | None = None,
        /,
        *,
        strict: bool = False,
        resources: Mapping[str, Any] | None = None,
        **replies: Sequence[Any],
    ) -> BlockingConversation: ...


class RehearsalWarning(UserWarning):
    """A test passed, although a reply was never asked for or a tool call or a worker failed."""


@dataclass(frozen=True)
class Rehearsal:
    runtime: BlockingRuntime
    play: Play
    strict: bool

    def problems(self) -> Iterator[str]:
        for agent, replies in self.play.unused.items() if isinstance(self.play, Script) else ():
            yield f"Agent {agent!r} never asked for {len(replies)} of its replies: {replies!r:.200}"
        for summary in self.runtime.conversations(limit=None):
            for event in self.runtime.conversation(summary.id).export()["events"]:
                if event["type"] == "tool_result" and event["outcome"] == "error":
                    yield f"The call of agent {event['agent']!r} to {event['tool']!r} failed. {event['text']}"
                elif event["type"] == "return" and event["outcome"] == "failed":
                    yield f"An assignment to {event['agent']!r} failed. {event['text']}"


def replace_resources(team: Team, replacements: Mapping[str, Any]) -> None:
    """Changes the team's agents, so give it a copy."""
    known = {name for agent in team.agents.values() for name in agent.resources}
    for name in replacements.keys() - known:
        raise TeamError(f"No agent has a resource {name!r} to replace. {suggestion(name, sorted(known))}")
    for agent in team.agents.values():
        agent.resources = {
            name: _factory(replacements[name]) if name in replacements else factory
            for name, factory in agent.resources.items()
        }


def _factory(given: Any) -> Callable[[], Any]:
    # Being callable is not enough, since a mock is too. The test's own object is neither entered nor closed.
    is_factory = inspect.isroutine(given) or inspect.isclass(given) or type(given) is partial
    return given if is_factory else partial(nullcontext, given)
