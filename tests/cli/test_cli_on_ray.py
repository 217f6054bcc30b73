import asyncio
import json
import os

import pytest
import ray

from callboard import Runtime
from callboard.cli.teams import load_team
from callboard.testing import call

TILL = """
import os, threading
from callboard import Agent, Team, tool

drawer = threading.Lock()  # Cannot be pickled, so the actor has to import this file.

@tool(approval=True)
def pay() -> int:
    with drawer:
        return os.getpid()

team = Team(Agent("till", tools=[pay]), model="emulated")
"""


@pytest.mark.slow
def test_a_turn_begun_by_run_is_finished_through_a_deployment(callboard, emulator, folder):
    (folder / "ma boutique é").mkdir()
    (folder / "ma boutique é/till.py").write_text(TILL)
    emulator.play = lambda request: request.last.text if request.results else call("pay")
    assert callboard("run", "ma boutique é/till.py", "Pay", inline=False).status == 3

    assert ray.is_initialized()  # The embedded Ray that `run` started stands in for a cluster.
    address = ray.get_runtime_context().gcs_address
    deployed = ["approvals", "--deployed", "till", "--address", address]
    # An earlier test may have started this Ray, with another endpoint in its environment.
    team = load_team("ma boutique é/till.py")
    asyncio.run(Runtime(team, address=address, pass_env=["OPENAI_BASE_URL"]).deploy())
    try:
        (approval,) = json.loads(callboard(*deployed, "--json", inline=False).out)
        done = callboard(*deployed, "--approve", approval["id"], inline=False)
    finally:
        asyncio.run(Runtime.down("till", address=address))
    assert done.status == 0 and int(done.out) != os.getpid()
