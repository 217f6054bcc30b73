"""A head node whose autoscaler starts nodes on this machine. test_three_nodes.py runs this, sealed."""

import json
import os
import time
from pathlib import Path

import pytest
import ray
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FakeMultiNodeProvider
from ray_nodes import Nodes, callboard, wait_until

from callboard import Agent, BlockingRuntime, CallboardError, Placement, Supervision, Team
from callboard.testing import Emulator, call, transfer

HEAD = "127.0.0.2"
CONFIG = {
    "cluster_name": "test",
    "max_workers": 2,
    "idle_timeout_minutes": 0.1,
    "provider": {
        # By its path, since its short name needs a file of defaults that Ray's wheel lacks.
        "type": "external",
        "module": f"{FakeMultiNodeProvider.__module__}.FakeMultiNodeProvider",
        "gcs_address": f"{HEAD}:6379",
        "head_node_id": FAKE_HEAD_NODE_ID,
        "launch_multiple": True,
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
    },
    "head_node_type": "ray.head.default",
    "available_node_types": {
        "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "worker": {
            "resources": {"CPU": 1, "object_store_memory": 100_000_000},
            "node_config": {},
            "min_workers": 0,
            "max_workers": 2,
        },
    },
    "auth": {},
    "file_mounts": {},
    "cluster_synced_files": [],
    **{f"{step}_commands": () for step in ("setup", "head_setup", "worker_setup", "worker_start_ray")},
}


def scan(folder: str) -> str:
    while not Path(folder, "go").exists():
        time.sleep(0.05)
    return "scanned"


def play(request):
    if request.agent == "triage":
        return transfer(request.last.text)
    return request.last.text if request.results else call("scan", folder=str(Path.home()))


@pytest.fixture(scope="module")
def runtime():
    config = Path.home() / "autoscaling.yaml"
    config.write_text(json.dumps(CONFIG))
    os.environ.update(RAY_FAKE_CLUSTER="1", RAY_enable_autoscaler_v2="1", AUTOSCALER_UPDATE_INTERVAL_S="1")
    with pytest.MonkeyPatch.context() as head_only:
        head_only.setenv("RAY_CLOUD_INSTANCE_ID", FAKE_HEAD_NODE_ID)
        head_only.setenv("RAY_OVERRIDE_NODE_ID_FOR_TESTING", FAKE_HEAD_NODE_ID)
        address = Nodes(HEAD, config).address
    with Emulator(play) as emulator:
        team = Team(
            Agent("triage", handoffs=["ocr", "vision"]),
            Agent("ocr", tools=[scan], replicas=(0, 2), placement=Placement(cpus=1)),
            Agent("vision", replicas=(0, 1), placement=Placement(gpus=1)),
            name="desk",
            model=emulator.model(),
        )
        supervision = Supervision(jobs_per_replica=2, shrink_after=3)
        BlockingRuntime(
            team, address=address, store=Path.home() / "desk.db", supervision=supervision
        ).deploy()
        with BlockingRuntime.attach("desk", address=address) as attached:
            yield attached


def nodes():
    return sum(node["Alive"] for node in ray.nodes())


def test_load_adds_nodes_and_idleness_gives_them_back(runtime):
    def replicas():
        return [actor for actor in runtime.status().actors if actor.name == "ocr"]

    assert (nodes(), replicas()) == (1, [])
    chats = [runtime.conversation() for _ in range(4)]
    for chat in chats:
        chat.post("ocr")
    waiting = wait_until(lambda: [actor for actor in replicas() if actor.state == "pending"])[0]
    assert (
        waiting.problem == "It needs 1 CPU, which no node has free. It waits for Ray's autoscaler to add one."
    )
    wait_until(lambda: [actor.state for actor in replicas()] == ["serving", "serving"])
    assert nodes() == 3
    (Path.home() / "go").touch()
    assert {chat.wait().text for chat in chats} == {"scanned"}
    wait_until(lambda: nodes() == 1)
    address = ray.get_runtime_context().gcs_address
    assert "No actor until there is work: ocr, vision" in callboard("status", "desk", "--address", address)


def test_what_no_kind_of_node_has_fails_the_turn_with_the_cause(runtime):
    with pytest.raises(CallboardError, match=r"needs 1 GPU.*autoscaler can add no such node"):
        runtime.conversation().send("vision")
