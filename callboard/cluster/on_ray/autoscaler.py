"""What can be told of a cluster's autoscaler. Ray does not publish its configuration. Every call blocks."""

import json
from collections.abc import Mapping
from typing import Any

from ray._private import ray_constants
from ray.core.generated import autoscaler_pb2
from ray.experimental import internal_kv

_SECONDS = 10
_UNMANAGED = "node_"
"""The start of the type that Ray's monitor makes up for a node that was started by hand."""


def is_present() -> bool:
    """Its first version reports the types of its nodes. Its second needs an instance id on each."""
    report = json.loads(internal_kv._internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS) or "{}")
    if kinds := (report.get("autoscaler_report") or {}).get("active_nodes"):
        return any(not kind.startswith(_UNMANAGED) for kind in kinds)
    return any(node.instance_id for node in _status().cluster_resource_state.node_states)


def refuses(resources: Mapping[str, float]) -> bool:
    """Whether it has found no node to add for such an actor, and is adding none. Only the second tells."""
    state = _status().autoscaling_state
    return not (state.pending_instance_requests or state.pending_instances) and any(
        dict(request.resources_bundle) == resources for request in state.infeasible_resource_requests
    )


def _status() -> Any:
    packed = internal_kv.internal_kv_get_gcs_client().get_cluster_status(timeout_s=_SECONDS)  # type: ignore[no-untyped-call]
    return autoscaler_pb2.GetClusterStatusReply.FromString(packed)  # type: ignore[attr-defined]
