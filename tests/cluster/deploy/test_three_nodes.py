import pytest
from helpers import missing
from postgres_server import Postgres
from sealing import can_seal, run_sealed


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("steps", ["three_nodes.py", "partition.py", "autoscaled.py", "operating.py"])
def test_team_on_several_nodes_and_postgres(steps):
    """The report of the steps is in this test's output."""
    if not can_seal():
        missing(
            "Network namespaces are not to be had: they need Linux, unshare, ip, and the right to use them."
        )
    with Postgres() as postgres:
        assert run_sealed(steps, postgres.url(), "-xv", "--tb=short", "--durations=0") == 0
