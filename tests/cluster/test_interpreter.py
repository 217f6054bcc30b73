"""What an inline runtime does to the garbage collector of the user's process."""

import gc

import pytest

from callboard import Agent, Model, Runtime, Team


@pytest.fixture
def inline(tmp_path):
    before = gc.get_threshold()
    team = Team(Agent("desk"), model=Model("unused", base_url="http://127.0.0.1:9/v1"))
    yield Runtime(team, address="inline", store=tmp_path / "store.db")
    gc.set_threshold(*before)


async def test_pythons_threshold_is_raised_only_while_the_runtime_is_open(inline):
    gc.set_threshold(700, 10, 10)
    before = gc.get_threshold()
    async with inline:
        assert gc.get_threshold() == (20_000, *before[1:])
    assert gc.get_threshold() == before


@pytest.mark.parametrize("own", [0, 100, 50_000])
async def test_a_programs_own_threshold_stays(inline, own):
    gc.set_threshold(own)
    async with inline:
        assert gc.get_threshold()[0] == own
    assert gc.get_threshold()[0] == own


async def test_one_that_the_program_sets_meanwhile_outlasts_the_runtime(inline):
    gc.set_threshold(700)
    async with inline:
        gc.set_threshold(5_000)
    assert gc.get_threshold()[0] == 5_000
