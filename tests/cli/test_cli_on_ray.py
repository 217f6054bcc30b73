import asyncio
import json
import os

import pytest
import ray
from dialogue_kit import Crew, Held

from callboard import BlockingRuntime, Runtime
from callboard.cli.teams import load_team
from callboard.cluster.on_ray.host import RayHost
from callboard.testing import assign, call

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


SHOP = """
from callboard import Agent, Team, Worker

lead = Agent("lead", workers=[Worker("coder", supervise=True)])
team = Team(lead, Agent("coder"), name="workshop", model="emulated")
"""


@pytest.mark.slow
def test_tell_reaches_a_deployment(callboard, emulator, folder):
    (folder / "workshop.py").write_text(SHOP)
    last = Held("fixed")
    emulator.play = Crew(lead=[assign("coder", "fix")], coder=[last, "fixed, with tabs"])
    asyncio.run(RayHost(None).open())
    address = ray.get_runtime_context().gcs_address
    BlockingRuntime(load_team("workshop.py"), address=address, pass_env=["OPENAI_BASE_URL"]).deploy()
    try:
        with BlockingRuntime.attach("workshop", address=address) as runtime:
            chat = runtime.conversation("job")
            chat.post("go")
            asyncio.run(last.asked())
            where = ["--deployed", "workshop", "--address", address, "-c", "job"]
            told = callboard("tell", *where, "--to", "coder-1", "--text", "use tabs", "--by", "ada")
            last.release()
            assert (told.status, chat.wait().text) == (0, "coder-1 answered: fixed, with tabs")
            assert [one.by for one in chat.events() if one.type == "correction"] == ["ada"]
    finally:
        BlockingRuntime.down("workshop", address=address)
