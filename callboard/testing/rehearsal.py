"""A team that plays against a script, and what went wrong in it without failing a turn."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from callboard.runtime.blocking import BlockingConversation, BlockingRuntime
from callboard.team.team import Team
from callboard.testing.scripts import Script
from callboard.testing.wire.service import Play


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
