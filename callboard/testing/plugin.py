"""Fixtures that pytest finds wherever Callboard is installed."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from callboard.runtime.blocking import BlockingConversation, BlockingRuntime
from callboard.team.team import Team
from callboard.testing.emulator import Emulator
from callboard.testing.scripts import Rehearse, script
from callboard.testing.wire.player import Play


@pytest.fixture
def emulator() -> Iterator[Emulator]:
    """A running emulator. Set its `play`, and read its `requests`."""
    with Emulator() as running:
        yield running


@pytest.fixture
def rehearse(emulator: Emulator, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Rehearse]:
    """`rehearse(team, agent=[replies], ...)` gives a conversation with the team, in this process."""

    def start(team: Team, play: Play | None = None, /, **replies: Sequence[Any]) -> BlockingConversation:
        emulator.play = play or script(replies)
        store: Path = tmp_path_factory.mktemp("callboard") / "store.db"
        runtime = BlockingRuntime(team.with_model(emulator.model()), address="inline", store=store)
        return exits.enter_context(runtime).conversation()

    with ExitStack() as exits:
        yield start
