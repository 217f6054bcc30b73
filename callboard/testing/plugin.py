"""Fixtures that pytest finds wherever Callboard is installed."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from callboard.runtime.blocking import BlockingConversation, BlockingRuntime
from callboard.team.model import Price
from callboard.team.team import Team, replace_resources
from callboard.testing.emulator import Emulator
from callboard.testing.rehearsal import Rehearsal, RehearsalWarning, Rehearse
from callboard.testing.scripts import script
from callboard.testing.wire.service import Play

_REHEARSALS = pytest.StashKey[list[Rehearsal]]()


@pytest.fixture
def emulator() -> Iterator[Emulator]:
    """A running emulator. Set its `play`, and read its `requests`."""
    with Emulator() as running:
        yield running


@pytest.fixture
def rehearse(
    emulator: Emulator, tmp_path_factory: pytest.TempPathFactory, request: pytest.FixtureRequest
) -> Iterator[Rehearse]:
    """`rehearse(team, agent=[replies], ...)` gives a conversation with the team, in this process.

    An unused reply, or a tool call or worker that failed, is a warning, or with `strict=True` a failure.
    `resources={name: ...}` replaces the agents' resources of that name.
    """

    def start(team: Team, play: Play | None = None, /, **replies: Any) -> BlockingConversation:
        # An agent may have either name. Its replies are neither a bool nor a mapping.
        strict = isinstance(replies.get("strict"), bool) and replies.pop("strict")
        is_option = isinstance(replies.get("resources"), Mapping | None)
        team = team.with_model(emulator.model(price=Price(0, 0)))  # The team may have a cost limit.
        replace_resources(team, (is_option and replies.pop("resources", None)) or {})
        emulator.play = play = play or script(replies)
        store: Path = tmp_path_factory.mktemp("callboard") / "store.db"
        runtime = exits.enter_context(BlockingRuntime(team, address="inline", store=store))
        request.node.stash.setdefault(_REHEARSALS, []).append(Rehearsal(runtime, play, strict))
        return runtime.conversation()

    with ExitStack() as exits:
        yield start


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    """Here and not in the fixture, so that the test itself fails, and only if it would have passed."""
    yield
    for rehearsal in item.stash.get(_REHEARSALS, []):
        if problems := "\n".join(dict.fromkeys(rehearsal.problems())):
            if rehearsal.strict:
                pytest.fail(problems, pytrace=False)
            item.warn(RehearsalWarning(problems))
