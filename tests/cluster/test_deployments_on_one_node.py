"""Two deployments with SQLite stores, on this process's embedded Ray."""

import asyncio
import json
from types import SimpleNamespace

import pytest
import pytest_asyncio

from callboard import Agent, Busy, ClusterError, NotFound, Placement, Runtime, StoreError, Team
from callboard.cli import cluster as commands
from callboard.cluster.ray_host import RayHost
from callboard.testing import Emulator

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def runtime_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deployments")
    await RayHost(None).open()
    with Emulator(lambda request: f"{request.instructions} heard {len(request.texts('user'))}") as emulator:

        def make(name, address=None, **options):
            team = Team(Agent("clerk", instructions=name, **options), name=name, model=emulator.model())
            return Runtime(team, address=address, store=folder / f"{name}.db")

        launches = [make(name).deploy() for name in ("sales", "support", "sales")]
        outcomes = await asyncio.gather(*launches, return_exceptions=True)
        make.failures = [outcome for outcome in outcomes if outcome]
        yield make
        await Runtime.down("sales")


async def test_second_launcher_of_one_team_is_refused(runtime_of):
    assert [type(failure) for failure in runtime_of.failures] == [Busy]


async def test_deployment_owns_its_file(runtime_of):
    with pytest.raises(StoreError, match="Another runtime is using the store"):
        await runtime_of("sales", "inline").__aenter__()


async def test_status_can_be_watched_and_read_as_json(runtime_of, monkeypatch, capsys):
    pauses = []

    def sleep(seconds):
        pauses.append(seconds)
        if len(pauses) % 2 == 0:
            raise KeyboardInterrupt

    monkeypatch.setattr(commands, "time", SimpleNamespace(sleep=sleep))
    commands.status("sales", watch=True, json=True)
    first, second = map(json.loads, capsys.readouterr().out.splitlines())
    assert [actor["name"] for actor in first["actors"]] == ["supervisor", "clerk"]
    assert first["team"] == second["team"] == "sales"

    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    commands.status("sales", watch=True)
    screen = capsys.readouterr().out
    assert screen.count("clerk/0") >= 2 and "\x1b[2K" in screen  # Drawn again in place.


async def test_teams_do_not_meet_and_clients_share_one(runtime_of):
    async with (
        Runtime.attach("sales") as sales,
        Runtime.attach("sales") as colleague,
        Runtime.attach("support") as support,
    ):
        assert (await sales.conversation("case").send("Hello")).text == "sales heard 1"
        assert (await support.conversation("case").send("Hello")).text == "support heard 1"
        await Runtime.down("support")
        assert (await colleague.conversation("case").send("Hello")).text == "sales heard 2"
    with pytest.raises(NotFound, match="No team 'support' is deployed"):
        await Runtime.down("support")
    async with runtime_of("support", "inline") as local:
        assert (await local.conversation("case").send("Hello")).text == "support heard 2"


async def test_what_cannot_work_is_refused_before_anything_is_replaced(runtime_of):
    with pytest.raises(ClusterError, match="needs 1 abacus, and no node has that"):
        await runtime_of("sales", placement=Placement(resources={"abacus": 1})).deploy()
    with pytest.raises(ClusterError, match="NO_SUCH_KEY cannot be passed on"):
        await Runtime(runtime_of("sales").team, pass_env=["NO_SUCH_KEY"]).deploy()


async def test_placement_that_ray_refuses_is_an_error_and_no_wait(runtime_of):
    with pytest.raises(ClusterError, match="Ray refuses the placement of agent 'clerk'"):
        await runtime_of("odd", placement=Placement(resources={"CPU": 1})).__aenter__()
