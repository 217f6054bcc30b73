import pytest
from seed_runs import BATCH, FIRST, SEEDS, run_seeds
from simulated_files import FEATURES, FilesWorld

from callboard.actors.files import writing
from callboard.supervisor.routing import file_writes


@pytest.mark.parametrize("first", range(FIRST, FIRST + SEEDS // 2, BATCH // 2))
@pytest.mark.slow
def test_each_write_that_was_told_of_is_in_the_files_once(first):
    assert run_seeds(FilesWorld, BATCH // 2, first) >= FEATURES


def write_over_others(patch):
    patch.setattr(file_writes, "_check", lambda state, tree, write: None)


def forget_a_write_when_its_job_ends(patch):
    async def settle(job):
        pass

    patch.setattr(writing, "settle", settle)


def keep_what_was_uploaded(patch):
    patch.setattr(file_writes, "remove_unused", lambda state: ())


@pytest.mark.parametrize(
    ("plant", "complaint"),
    [
        (write_over_others, "a write was lost"),
        (forget_a_write_when_its_job_ends, "applied twice|a write stands"),
        (keep_what_was_uploaded, "nothing needs"),
    ],
)
@pytest.mark.slow
def test_a_planted_fault_in_the_files_is_found(plant, complaint, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=complaint):
        run_seeds(FilesWorld, 100)
