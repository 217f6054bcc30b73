import asyncio

import pytest
from replay_kit import PRICED

from callboard import Team
from callboard.testing import replay, save_conversations


@pytest.fixture
def replayed(emulator, store, tmp_path):
    """Through a saved file, which must have all that the store gives."""

    def play(*members):
        team = Team(*members, model=emulator.model(**PRICED))
        report = replay(team, *save_conversations(team, tmp_path / "saved", store=store))
        assert not report.changed, str(report)
        return report.conversations

    return lambda *members: asyncio.to_thread(play, *members)
