"""Runs each of the simulated worlds for many seeds, on every core. `make simulate` calls this."""

import argparse
import gc
import logging
import os
import random
import sys
import tempfile
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from logging.handlers import BufferingHandler
from pathlib import Path

import openai  # noqa: F401 - its import draws random bytes, which in a run would shift every id
import pytest
import simulated_dialogue
import simulated_everything
import simulated_files
import simulated_releases
import simulated_remote
import simulated_takeovers
from simulated_dialogue import DialogueWorld
from simulated_everything import CrossedWorld
from simulated_files import FilesWorld
from simulated_releases import ReleasesWorld
from simulated_remote import RemoteWorld
from simulated_takeovers import TakeoverWorld

from callboard.cluster.links import link
from callboard.messages import blobs, large_texts
from callboard.supervisor.storage import cache

FEATURES = (
    simulated_everything.FEATURES
    | simulated_dialogue.FEATURES
    | simulated_files.FEATURES
    | simulated_releases.FEATURES
    | simulated_remote.FEATURES
    | simulated_takeovers.FEATURES
)
WORLDS = (CrossedWorld, DialogueWorld, FilesWorld, ReleasesWorld, RemoteWorld, TakeoverWorld)
MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
"""A simulated crash never loses what the system has yet to write, so waiting for a disk shows nothing."""


def run_seed(seed, kind):
    """Raises if a promise is broken, and otherwise tells what happened."""
    logs = BufferingHandler(sys.maxsize)
    logs.setLevel(logging.ERROR)
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(dir=MEMORY) as folder:
        patch.setattr(os, "urandom", random.Random(seed).randbytes)  # Ids decide some orders.
        patch.setattr(logging.getLogger(), "handlers", [*logging.getLogger().handlers, logs])
        # So that snapshots, attachments in parts and retries come up in a short run.
        patch.setattr(cache, "SNAPSHOT_ROWS", 2)
        patch.setattr(blobs, "PART", blobs.LARGE_URL // 2)
        patch.setattr(link, "_CALL_SECONDS", 3)
        patch.setattr(large_texts, "LONGEST_INLINE", simulated_dialogue.LONGEST_INLINE)
        world = kind(seed, Path(folder) / "store.db")
        world.run().check()
    errors = [text for text in map(logs.format, logs.buffer) if "has taken over" not in text]
    assert not errors, errors
    return world.tally()


def _try_seed(seed):
    try:
        return sum((run_seed(seed, kind) for kind in WORLDS), Counter())
    except (Exception, pytest.fail.Exception):
        print(f"Seed {seed} failed.\n{traceback.format_exc()}", flush=True)
        return Counter(runs=1, failed=1)
    finally:
        gc.collect()


def _collect_only_between_runs():
    _try_seed(0)  # So that what is imported or cached on first use is frozen too.
    gc.freeze()
    gc.disable()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=1_000)
    options, total = parser.parse_args(), Counter()
    seeds = range(options.first, options.first + options.seeds)
    with ProcessPoolExecutor(initializer=_collect_only_between_runs) as pool:
        for tally in pool.map(_try_seed, seeds, chunksize=min(20, len(seeds) // 20 + 1)):
            total += tally
            if total["runs"] % 1_000 == 0 or total["runs"] == len(seeds):
                counts = ", ".join(f"{total[name]} {name}" for name in ("failed", "commits", "faults"))
                print(f"{total['runs']} seeds from {options.first}: {counts}", flush=True)
    print("Runs with each feature:", ", ".join(f"{name} {total[name]}" for name in sorted(FEATURES)))
    print(f"Features in a run: {sum(total[name] for name in FEATURES) / len(seeds):.1f} of {len(FEATURES)}")
    return bool(total["failed"])


if __name__ == "__main__":
    sys.exit(main())
