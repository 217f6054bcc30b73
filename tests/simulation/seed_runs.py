"""A failing test names its seed. CALLBOARD_SEEDS sets how many, and CALLBOARD_FIRST_SEED where they begin."""

import os
from collections import Counter

from many_seeds import run_seed

SEEDS = int(os.environ.get("CALLBOARD_SEEDS", 200 if os.environ.get("CI") else 20))
FIRST = int(os.environ.get("CALLBOARD_FIRST_SEED", "0"))
BATCH = 20


def run_seeds(kind, count, first=0):
    """Raises at the first broken promise, and otherwise gives the features that came up."""
    seen = Counter()
    for seed in range(first, first + count):
        print("seed", seed)
        seen += run_seed(seed, kind)
    return seen.keys()
