"""A failing test names its seed. `make simulate` runs many more."""

import os

import pytest
from seed_runs import run_seeds
from simulated_releases import FEATURES, ReleasesWorld

from callboard.messages.schedules import Schedule
from callboard.supervisor import retirement
from callboard.supervisor.dispatch import Dispatcher
from callboard.supervisor.quotas import Account

SEEDS = int(os.environ.get("CALLBOARD_SEEDS", 20 if os.environ.get("CI") else 8))


@pytest.mark.slow
def test_turns_keep_to_their_release_and_quotas_and_schedules_hold():
    assert run_seeds(ReleasesWorld, SEEDS) >= FEATURES


def end_releases_that_have_work(patch):
    patch.setattr(retirement, "_keeps", lambda *_: False)


def give_jobs_to_the_newest(patch):
    def member(dispatcher, state, job, original=Dispatcher.member):
        is_shared = job.agent in ("front", "back")
        return (
            f"{dispatcher.releases(state).newest}/{job.agent}"
            if is_shared
            else original(dispatcher, state, job)
        )

    patch.setattr(Dispatcher, "member", member)


def never_refuse(patch):
    patch.setattr(Account, "refusal", lambda *_: None)
    patch.setattr(Account, "has_room", True)


def fire_rounds_twice(patch):
    def next_due(schedule, now, original=Schedule.next):
        due, is_first[0] = original(schedule, now), not is_first[0]
        return schedule.at if is_first[0] else due

    is_first = [False]
    patch.setattr(Schedule, "next", next_due)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "complaint"),
    [
        (end_releases_that_have_work, "has changed its release"),
        (give_jobs_to_the_newest, "has mixed releases"),
        (never_refuse, "against Quota"),
        (fire_rounds_twice, "fired twice"),
    ],
)
def test_a_planted_fault_is_found(plant, complaint, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=complaint):
        run_seeds(ReleasesWorld, 30)
