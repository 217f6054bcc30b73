"""Which node an actor starts on. Ray alone would put actors that reserve nothing on nodes at random."""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ray._private import ray_constants
from ray.core.generated import autoscaler_pb2
from ray.experimental import internal_kv

from callboard.messages.errors import ClusterError
from callboard.team.agent import Placement, needs

_SECONDS = 10
_UNMANAGED = "node_"
"""The start of the type that Ray's monitor makes up for a node that was started by hand."""


@dataclass(frozen=True)
class Node:
    id: str
    resources: Mapping[str, float]
    labels: Mapping[str, str]

    def room(self, placement: Placement) -> float:
        """How many such replicas the node could hold if it held nothing else."""
        if not all(_matches(self.labels.get(key), test) for key, test in placement.labels.items()):
            return 0
        wanted = needs(placement).items()
        return min(
            (int(self.resources.get(name, 0) / need + 1e-9) for name, need in wanted), default=math.inf
        )


def _matches(value: str | None, test: str) -> bool:
    """Ray's label selectors: `a`, `!a`, `in(a,b)` and `!in(a,b)`."""
    wanted = test.removeprefix("!")
    is_list = wanted.startswith("in(") and wanted.endswith(")")
    values = [one.strip() for one in wanted[3:-1].split(",")] if is_list else [wanted]
    return (value in values) != test.startswith("!")


def requirements(placement: Placement) -> str:
    resources = [f"{need:g} {name}" for name, need in needs(placement).items()]
    return " and ".join([*resources, *(f"the label {key}={test}" for key, test in placement.labels.items())])


def has_room(nodes: Sequence[Node], placement: Placement, replicas: int = 1) -> bool:
    return sum(node.room(placement) for node in nodes) >= replicas


def check_room(nodes: Sequence[Node], agent: str, placement: Placement, replicas: int) -> None:
    room = sum(node.room(placement) for node in nodes)
    if room < replicas:
        lack = f"the cluster has room for {room:g} of them, not {replicas}" if room else "no node has that"
        raise ClusterError(
            f"Each replica of agent {agent!r} needs {requirements(placement)}, and {lack}. "
            "Add a node, or change the agent's placement."
        )


class Spread:
    """Keeps an agent's replicas apart, and the nodes about equally full."""

    def __init__(self) -> None:
        self._placed: dict[tuple[str, int], str] = {}

    def place(self, nodes: Sequence[Node], group: str, replica: int, placement: Placement) -> Node:
        self._placed.pop((group, replica), None)
        total = Counter(self._placed.values())
        siblings = Counter(node for (other, _), node in self._placed.items() if other == group)
        chosen = min(
            (node for node in nodes if node.room(placement)),
            # By Ray's custom, a node that offers no CPU, such as a head node, is not meant for work.
            key=lambda node: (not node.resources.get("CPU"), siblings[node.id], total[node.id], node.id),
        )
        self._placed[group, replica] = chosen.id
        return chosen


def has_autoscaler() -> bool:
    """Its first version reports the types of its nodes. Its second needs an instance id on each."""
    report = json.loads(internal_kv._internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS) or "{}")
    if kinds := (report.get("autoscaler_report") or {}).get("active_nodes"):
        return any(not kind.startswith(_UNMANAGED) for kind in kinds)
    return any(node.instance_id for node in _autoscaler_status().cluster_resource_state.node_states)


def autoscaler_refuses(resources: Mapping[str, float]) -> bool:
    """Whether it has found no node to add for such an actor, and is adding none. Only the second tells."""
    state = _autoscaler_status().autoscaling_state
    return not (state.pending_instance_requests or state.pending_instances) and any(
        dict(request.resources_bundle) == resources for request in state.infeasible_resource_requests
    )


def _autoscaler_status() -> Any:
    packed = internal_kv.internal_kv_get_gcs_client().get_cluster_status(timeout_s=_SECONDS)  # type: ignore[no-untyped-call]
    return autoscaler_pb2.GetClusterStatusReply.FromString(packed)  # type: ignore[attr-defined]
