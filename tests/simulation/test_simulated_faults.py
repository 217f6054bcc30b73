"""A failing test names its seed. CI tries hundreds, and CALLBOARD_SEEDS sets any other number."""

import logging
import os
import random

import pytest
from helpers import slow
from simulated_desk import World

SEEDS = int(os.environ.get("CALLBOARD_SEEDS", 300 if os.environ.get("CI") else 20))
FAULTS = ["kill agent", "kill agents", "kill supervisors", "freeze agent", "freeze supervisors", "program"]


@pytest.fixture(autouse=True)
def nothing_unexpected_is_logged(caplog):
    yield
    errors = [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]
    assert [record.getMessage() for record in errors if "has taken over" not in record.getMessage()] == []


def check_against(undisturbed, world):
    world.check()
    if not (world.had_unknown_outcome() or world.cancels or undisturbed.had_failure()):
        assert world.transcripts() == undisturbed.transcripts()
        assert world.replies == undisturbed.replies
        return True
    return False


@pytest.mark.parametrize("seed", range(SEEDS))
def test_promises_hold_under_a_bad_network_and_crashes(seed, tmp_path):
    undisturbed = World(seed, tmp_path / "calm.db").run()
    undisturbed.check()
    dice = random.Random(seed)
    faults = {dice.randint(1, undisturbed.boundaries): dice.choice(FAULTS) for _ in range(dice.randint(0, 4))}
    noise = dice.choice([0, 0.005, 0.02])
    check_against(
        undisturbed,
        World(seed, tmp_path / "rough.db", noise=noise, faults=faults, cancels=seed % 5 == 4).run(),
    )


@pytest.mark.parametrize("fault", ["program", *slow("kill agents", "kill supervisors")])
def test_a_crash_at_every_step_boundary(fault, tmp_path):
    seed = 25
    undisturbed = World(seed, tmp_path / "calm.db").run()
    assert all(undisturbed.events(kind) for kind in ("handoff", "assignment", "approval"))
    compared = 0
    for boundary in range(1, undisturbed.boundaries + 1):
        print("seed", seed, "boundary", boundary)
        world = World(seed, tmp_path / f"{boundary}.db", faults={boundary: fault}).run()
        compared += check_against(undisturbed, world)
        if fault == "kill supervisors":
            assert not world.had_unknown_outcome()
    assert compared > undisturbed.boundaries / 4
