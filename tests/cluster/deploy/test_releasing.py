"""Replacing a deployment's code while it runs, on this process's embedded Ray."""

import asyncio
import os
import signal
from pathlib import Path

import pytest
import ray
from helpers import echo, until

from callboard import Agent, Conflict, InvalidInput, Placement, Runtime, Team, TeamError
from callboard.cluster.deploy.registry import Registry
from callboard.cluster.on_ray import cluster_state
from callboard.cluster.on_ray.host import RayHost
from callboard.testing import call

pytestmark = pytest.mark.slow


@pytest.fixture
async def deploy(emulator, tmp_path):
    held = str(tmp_path / "held")

    async def deploy(name, traffic=None, shards=1, **options):
        async def hold() -> str:
            await asyncio.to_thread(Path(held).touch)
            while await asyncio.to_thread(os.path.exists, held):
                await asyncio.sleep(0.05)
            return f"held by {name}"

        team = Team(
            Agent("desk", instructions=name, tools=[hold], **options), name="shop", model=emulator.model()
        )
        runtime = Runtime(team, store=tmp_path / "shop.db", shards=shards)
        return await runtime.deploy(release=name, traffic=traffic)

    await RayHost(None).open()
    emulator.play = lambda one: echo(one) or (call("hold") if one.last.text == "hold" else one.instructions)
    deploy.held = Path(held)
    yield deploy
    deploy.held.unlink(missing_ok=True)
    if Registry("shop").generations():
        await Runtime.down("shop")
    assert not [key for key in cluster_state.keys_after("v") if key.endswith(":shop")]


async def say(runtime, text="hi"):
    return (await runtime.conversation().send(text)).text


async def states(runtime):
    return [(one.name, one.state) for one in (await runtime.status()).releases]


async def settles_on(runtime, name):
    async def is_settled():
        return await states(runtime) == [(name, "current")]

    await until(is_settled)


async def test_deploy_trial_promotion_and_rollbacks_leave_the_shards_and_an_open_turn_alone(deploy, caplog):
    with pytest.raises(Conflict, match="none is deployed"):
        await deploy("v1", traffic=10)
    assert await deploy("v1") == "v1"
    async with Runtime.attach("shop") as runtime:
        supervisor = (await runtime.status()).actors[0].pid
        with pytest.raises(Conflict, match="no earlier release"):
            await runtime.rollback()
        slow = asyncio.create_task(say(runtime, "hold"))
        await until(deploy.held.exists)
        await deploy("v2")
        assert await say(runtime) == "v2"
        with pytest.raises(TeamError, match=r"ZeroDivisionError.*goes on serving"):
            await deploy("broken", resources={"pool": lambda: 1 / 0})
        await deploy("v3", traffic=100)
        assert await say(runtime) == "v3"
        assert await states(runtime) == [("v2", "current"), ("v3", "trial"), ("v1", "retiring")]
        with pytest.raises(Conflict, match="the number of shards changes"):
            await deploy("v4", traffic=5, shards=2)
        assert await runtime.promote() == "v3"
        assert (await runtime.rollback(), await say(runtime)) == ("v2", "v2")
        deploy.held.unlink()
        assert await slow == "held by v1"
        await settles_on(runtime, "v2")
        assert (await runtime.status()).actors[0].pid == supervisor
        assert "pauses" not in caplog.text

        await deploy("v5", shards=2)
        assert "This deploy pauses the team, because the number of shards changes" in caplog.text
        await until(lambda: len(runtime._deployment.shards) == 2)
        assert (await runtime.rollback(), await say(runtime)) == ("v2", "v2")
        assert sum(one.role == "supervisor" for one in (await runtime.status()).actors) == 2


async def test_a_scaled_number_outlasts_deploys_with_and_without_a_pause(deploy):
    async def replicas(release):
        async with Runtime.attach("shop") as runtime:
            return sum(
                (one.role, one.release) == ("agent", release) for one in (await runtime.status()).actors
            )

    await deploy("v1")
    async with Runtime.attach("shop") as runtime:
        await runtime.scale("desk", 2)
    await deploy("v2")
    assert await replicas("v2") == 2
    with pytest.raises(TeamError, match="The earlier release serves again"):
        await deploy("broken", shards=2, replicas=(1, 3), resources={"pool": lambda: 1 / 0})
    assert await replicas("v2") == 2
    await deploy("v3", shards=2)
    assert await replicas("v3") == 2
    await deploy("v4", replicas=(1, 3))
    assert await replicas("v4") == 1


async def test_a_release_takes_over_although_its_launcher_and_the_controller_die(deploy, tmp_path):
    gate = str(tmp_path / "gate")

    async def pool():
        while not await asyncio.to_thread(os.path.exists, gate):
            await asyncio.sleep(0.05)

    await deploy("v1")
    async with Runtime.attach("shop") as runtime:
        launcher = asyncio.create_task(deploy("v2", resources={"pool": pool}))

        async def is_starting():
            return ("v2", "starting") in await states(runtime)

        await until(is_starting)
        launcher.cancel()
        os.kill((await runtime.status()).keeper_pid, signal.SIGKILL)
        assert await say(runtime) == "v1"
        Path(gate).touch()
        await settles_on(runtime, "v2")
        assert await say(runtime) == "v2"
        (names,) = Registry("shop").actors().values()
        assert len(names) == 3  # The controller, a shard and a replica.


async def test_without_room_for_both_the_replicas_are_replaced_one_at_a_time(deploy, caplog):
    cpus = ray.cluster_resources()["CPU"]
    halves, whole = ({"replicas": count, "placement": Placement(cpus=cpus / count)} for count in (2, 1))
    await deploy("v1", **halves)
    async with Runtime.attach("shop") as runtime:
        slow = asyncio.create_task(say(runtime, "hold"))
        await until(deploy.held.exists)
        await deploy("v2", **halves)
        assert "replicas are replaced one at a time" in caplog.text
        assert await say(runtime) == "v2"
        deploy.held.unlink()
        assert await slow == "held by v1"
        await settles_on(runtime, "v2")
        await runtime.ready()

        with pytest.raises(TeamError, match="The earlier release serves again"):
            await deploy("broken", resources={"pool": lambda: 1 / 0}, **whole)
        assert "New turns wait" in caplog.text
        assert await say(runtime) == "v2"
        await deploy("v3", **whole)
        assert await say(runtime) == "v3"


@pytest.mark.parametrize("wrong", [{"release": "a/b"}, {"release": ""}, {"traffic": 101}, {"traffic": "5"}])
async def test_a_wrong_name_or_share_is_refused(wrong):
    with pytest.raises(InvalidInput):
        await Runtime(Team(Agent("desk"), model="m")).deploy(**wrong)
