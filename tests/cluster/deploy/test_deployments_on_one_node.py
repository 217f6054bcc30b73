"""Two deployments with SQLite stores, on this process's embedded Ray."""

import asyncio
import json
import os
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import httpx2
import pytest
import pytest_asyncio
import ray
from helpers import until

from callboard import (
    Agent,
    Busy,
    ClusterError,
    NotFound,
    Placement,
    Runtime,
    StoreError,
    Supervision,
    Team,
    TeamError,
)
from callboard.cli import cluster as commands
from callboard.cluster.deploy.controller import REPLY, DeploymentController
from callboard.cluster.deploy.deployment import Deployment
from callboard.cluster.deploy.registry import VERSION, Registry
from callboard.cluster.lifecycle.environment import EMBEDDED_SETTINGS, TOKEN
from callboard.cluster.on_ray import cluster_state, embedded
from callboard.cluster.on_ray.host import RayHost
from callboard.testing import Emulator

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def runtime_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deployments")
    await RayHost(None).open()
    with Emulator(lambda request: f"{request.instructions} heard {len(request.texts('user'))}") as emulator:

        def make(name, address=None, supervision=None, pass_env=(), shards=1, **options):
            team = Team(Agent("clerk", instructions=name, **options), name=name, model=emulator.model())
            return Runtime(
                team,
                address=address,
                store=folder / f"{name}.db",
                supervision=supervision,
                pass_env=pass_env,
                shards=shards,
            )

        async def launch(name):
            try:
                await make(name).deploy()
            except Busy:
                make.refused.append(name)

        make.refused = []
        try:
            async with asyncio.TaskGroup() as launches:
                for name in ("sales", "support", "sales"):
                    launches.create_task(launch(name))
            yield make
        finally:
            for name in ("sales", "support"):
                if Registry(name).generations():
                    await Runtime.down(name)


async def test_second_launcher_of_one_team_is_refused(runtime_of):
    assert runtime_of.refused == ["sales"]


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


async def test_deploying_right_after_an_abandoned_deployment_replaces_it(runtime_of):
    registry = Registry("support")
    before = registry.generations()
    abandoned = asyncio.create_task(runtime_of("support").deploy())
    first = await until(lambda: registry.actors().keys() - before)
    abandoned.cancel()
    await asyncio.wait([abandoned])
    await runtime_of("support", supervision=Supervision(frozen_after=2)).deploy()
    assert registry.generations() == {registry.current().generation} != first


async def test_frozen_manager_is_replaced(runtime_of):
    """On the deployment of the test before, which is quick to call an actor frozen."""
    async with Runtime.attach("support") as support:
        frozen = (await support.status()).keeper_pid
        os.kill(frozen, signal.SIGSTOP)
        assert (await support.conversation().send("Hello")).text == "support heard 1"
        assert (await support.status()).keeper_pid != frozen


async def abandon(runtime):
    """Interrupts the launcher as soon as its new generation has an actor. Gives that one's id."""
    registry = Registry(runtime.chart.name)
    before = registry.generations()
    launcher = asyncio.create_task(runtime.deploy())
    (release,) = await until(lambda: registry.actors().keys() - before)
    launcher.cancel()
    await asyncio.wait([launcher])
    return release


async def test_abandoned_release_that_cannot_start_brings_back_the_earlier_by_itself(runtime_of):
    registry = Registry("sales")
    earlier = registry.current().generation
    flawed = await abandon(runtime_of("sales", shards=2, resources={"pool": lambda: 1 / 0}))
    await until(lambda: registry.current().generation not in (earlier, flawed), seconds=120)
    async with Runtime.attach("sales") as sales:
        assert (await sales.conversation("case").send("Hello")).text == "sales heard 3"
        await sales.ready()
    (restored,) = registry.generations()
    assert registry.probation(restored) is registry.probation(flawed) is None


async def test_a_failed_deploy_during_a_roll_back_still_brings_back_the_earlier(runtime_of, tmp_path, caplog):
    def pool():
        while (tmp_path / "held").exists():
            time.sleep(0.05)

    registry, flaw = Registry("twice"), {"pool": lambda: 1 / 0}
    await runtime_of("twice", resources={"pool": pool}).deploy()
    try:
        (tmp_path / "held").touch()  # Keeps the release that is brought back on probation.
        flawed = await abandon(runtime_of("twice", shards=2, resources=flaw))
        assert "goes on starting" in caplog.text
        await until(lambda: flawed not in registry.generations(), seconds=120)
        (restored,) = registry.generations()
        again = asyncio.create_task(runtime_of("twice", shards=2, resources=flaw).deploy())
        await until(lambda: restored not in registry.generations() or again.done(), seconds=120)
        (tmp_path / "held").unlink()
        with pytest.raises(TeamError, match="The earlier release serves again"):
            await again
    finally:
        if registry.generations():
            await Runtime.down("twice")


async def test_abandoned_first_release_that_cannot_start_leaves_nothing(runtime_of, monkeypatch, caplog):
    monkeypatch.setenv("DESK_KEY", "the-key")
    await abandon(runtime_of("first", pass_env=["DESK_KEY"], resources={"pool": lambda: 1 / 0}))
    assert "any client of this Ray cluster can read the value of DESK_KEY" in caplog.text
    assert "the-key" not in caplog.text
    await until(lambda: not Registry("first").generations(), seconds=120)
    assert not [key for key in cluster_state.keys_after("") if key.endswith(":first")]


async def test_deployment_can_be_served_over_http(runtime_of, tmp_path):
    token = "a-staff-token-of-this-test"
    server = await asyncio.create_subprocess_exec(
        Path(sys.executable).with_name("callboard"),
        *("serve", "--deployed", "sales", "--port", "0", "--address", ray.get_runtime_context().gcs_address),
        cwd=tmp_path,
        env={name: value for name, value in os.environ.items() if not name.startswith("CALLBOARD_")}
        | {"CALLBOARD_STAFF_TOKEN": token, **EMBEDDED_SETTINGS, TOKEN: embedded._token()},
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        greeting, _, url = (await server.stdout.readline()).decode().strip().rpartition(" ")
        assert greeting == "Serving sales at"
        async with httpx2.AsyncClient(
            base_url=url, timeout=None, trust_env=False, headers={"authorization": f"Bearer {token}"}
        ) as http:
            reply = await http.post("/api/conversations/web/messages", json={"text": "Hello"})
        assert reply.json()["text"] == "sales heard 1"
        server.terminate()
        assert await server.wait() == 0
    finally:
        if server.returncode is None:
            server.kill()
            await server.wait()
    async with Runtime.attach("sales") as sales:
        assert (await sales.conversation("web").send("Hello")).text == "sales heard 2"


async def test_down_forgets_the_keys_of_a_release_that_has_lost_all_its_actors(runtime_of):
    sales, lost = Registry("sales"), Registry("lost")
    id = lost.add(sales.release(sales.current().generation))
    await Runtime.down("lost")
    assert lost.release(id) is None
    assert sales.release(sales.current().generation)


@pytest.mark.parametrize("release", ["release_0a1b", f"v{VERSION}0_0a1b"])
async def test_deployment_of_another_version_is_refused_and_left_alone(runtime_of, release):
    class Supervisor:
        pass

    registry = Registry("other")
    registry.set_current(Registry("sales").current())
    attached_before = Deployment("other")
    registry.clear_current()
    theirs = registry.namespace(release).create("supervisor-0", Supervisor, num_cpus=0)
    unnamed = Team(Agent("other"), model="m")
    try:
        for request in (
            runtime_of("other").deploy,
            Runtime(unnamed).deploy,
            Runtime.attach("other").__aenter__,
            lambda: Runtime.down("other"),
            attached_before.status,
            lambda: attached_before.check_shard(0),
        ):
            with pytest.raises(ClusterError, match=r"another version.*`callboard down other` with it"):
                await request()
        assert registry.actors() == {release: ["supervisor-0"]} and registry.generations() == {release}
        async with Runtime.attach("sales") as unaffected:
            await unaffected.ready()
    finally:
        theirs.kill()
    await until(lambda: not registry.actors())
    with pytest.raises(NotFound):
        await Runtime.down("other")


async def test_manager_that_cannot_open_answers_with_the_cause(runtime_of, monkeypatch):
    monkeypatch.setattr(Registry, "release", lambda *_: 1 / 0)
    answer = REPLY.unpack(await DeploymentController("odd", "release", ()).ready())
    assert "ZeroDivisionError" in answer.problem.message


async def test_what_cannot_work_is_refused_before_anything_is_replaced(runtime_of):
    with pytest.raises(ClusterError, match="needs 1 abacus, and no node has that"):
        await runtime_of("sales", placement=Placement(resources={"abacus": 1})).deploy()
    with pytest.raises(ClusterError, match="NO_SUCH_KEY cannot be passed on"):
        await Runtime(runtime_of("sales").team, pass_env=["NO_SUCH_KEY"]).deploy()


async def test_placement_that_ray_refuses_is_an_error_and_no_wait(runtime_of):
    with pytest.raises(ClusterError, match="Ray refuses the placement of agent 'clerk'"):
        await runtime_of("odd", placement=Placement(resources={"CPU": 1})).__aenter__()
