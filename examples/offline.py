"""Lets an example run without a key: a function then plays the model, behind a real HTTP server."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from callboard import Retries, Team
from callboard.testing import Emulator, Request


@contextmanager
def with_any_model(team: Team, play: Callable[[Request], Any], attempts: int = 1) -> Iterator[Team]:
    if os.environ.get("OPENAI_API_KEY") or os.environ.get("OPENAI_BASE_URL"):
        yield team
        return
    print("There is no OPENAI_API_KEY, so the models' replies are scripted.")
    with Emulator(play) as emulator:
        yield team.with_model(emulator.model(retries=Retries(attempts=attempts)))
