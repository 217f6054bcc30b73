import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_random_kills_lose_no_turn_and_repeat_no_effect():
    options = ["--conversations", "60", "--kills", "3", "--shards", "2"]
    ran = subprocess.run(
        [sys.executable, "-m", "benchmarks.chaos", *options],
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert ran.stdout.startswith("60 conversations, 3 actors killed")  # Ray's own notices stay out of it.
