"""A redeploy keeps all that it is not given. On this process's embedded Ray."""

import runpy
from pathlib import Path

import pytest

from callboard import ClusterError, Conflict, Runtime, Supervision
from callboard.cluster.deploy.registry import Registry
from callboard.cluster.lifecycle.environment import variables_of
from callboard.cluster.on_ray import cluster_state
from callboard.cluster.on_ray.host import RayHost

pytestmark = pytest.mark.slow


async def test_a_redeploy_keeps_the_name_the_store_and_the_settings(emulator, tmp_path, monkeypatch):
    def team(agent, key="TILL_KEY"):
        model = f"Model('m', base_url={emulator.base_url!r}, api_key_env={key!r})"
        Path("till.py").write_text(f"from callboard import *\nteam = Team(Agent({agent!r}), model={model})")
        return runpy.run_path("till.py")["team"]

    async def say():
        async with Runtime.attach("cashier") as runtime:
            return (await runtime.conversation("case").send("Hi")).text

    await RayHost(None).open()
    emulator.play = lambda request: f"heard {request.texts('user').count('Hi')}"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TILL_KEY", "the-key")
    Path("prompt.txt").write_text("Be kind.")
    registry, supervision = Registry("cashier"), Supervision(restarts=7)
    given = {"shards": 2, "supervision": supervision, "pass_env": ["TILL_KEY"], "ship": ["prompt.txt"]}
    await Runtime(team("cashier"), store="kept.db", **given).deploy()
    try:
        assert await say() == "heard 1"
        async with Runtime.attach("cashier") as runtime:
            assert len([one async for one in runtime.map(["Row"], name="march")]) == 1
        monkeypatch.delenv("TILL_KEY")
        await Runtime(team("teller")).deploy()
        release = registry.release(serving := registry.current().generation)
        assert (release.shards, release.supervision, release.ship) == (2, supervision, ("prompt.txt",))
        async with Runtime.attach("cashier") as runtime:
            assert (await runtime.status()).store == str(tmp_path / "kept.db")
            with pytest.raises(Conflict, match="before the team was edited"):
                await anext(runtime.map(["Row"], name="march"))

        for lacking in (Runtime(team("teller", "OTHER_KEY")), Runtime(team("teller"), pass_env=[])):
            with pytest.raises(ClusterError, match=r"_KEY is not set.*Nothing was deployed or replaced"):
                await lacking.deploy()
        assert (registry.release(serving), await say()) == (release, "heard 2")

        await Runtime.down("cashier")
        assert b"the-key" not in cluster_state.get("notes:cashier")
        with pytest.raises(ClusterError, match=r"last given TILL_KEY.*not set here"):
            await Runtime(team("teller")).deploy()
        monkeypatch.setenv("TILL_KEY", "a-new-key")
        await Runtime(team("teller")).deploy()
        assert await say() == "heard 3" and not Path(".callboard").exists()
        release = registry.last_good()
        assert (release.shards, release.supervision, release.ship) == (2, supervision, ("prompt.txt",))
        assert variables_of(release.environment) == {b"TILL_KEY": b"a-new-key"}

        await Runtime.down("cashier")
        monkeypatch.delenv("TILL_KEY")
        monkeypatch.setenv("OTHER_KEY", "another")
        await Runtime(team("teller", "OTHER_KEY"), pass_env=["OTHER_KEY"], ship=[], shards=1).deploy()
        release = registry.last_good()
        assert (release.shards, release.ship, *variables_of(release.environment)) == (1, (), b"OTHER_KEY")
    finally:
        if registry.generations():
            await Runtime.down("cashier")
