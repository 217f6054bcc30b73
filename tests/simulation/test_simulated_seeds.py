import pytest
from many_seeds import WORLDS, run_seed
from simulated_tools import current


@pytest.mark.parametrize("kind", WORLDS)
def test_a_seed_gives_the_same_run_each_time(kind):
    def outcome(seed):
        run_seed(seed, kind)
        return current.world.states

    assert outcome(1) == outcome(1) != outcome(2)
