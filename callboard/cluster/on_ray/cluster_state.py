"""What a Ray cluster keeps for us: a key-value store, and actors' names. Every call blocks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.experimental import internal_kv
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_SPACE = b"callboard"


def get(key: str) -> bytes | None:
    return internal_kv._internal_kv_get(key.encode(), namespace=_SPACE)


def put(key: str, value: bytes) -> None:
    internal_kv._internal_kv_put(key.encode(), value, overwrite=True, namespace=_SPACE)


def delete(key: str) -> None:
    internal_kv._internal_kv_del(key.encode(), namespace=_SPACE)


def keys_after(prefix: str) -> list[str]:
    """The rest of each key that starts with `prefix`."""
    keys = internal_kv._internal_kv_list(prefix.encode(), namespace=_SPACE)
    return [key.decode().removeprefix(prefix) for key in keys]


def named_actors() -> list[tuple[str, str]]:
    """The namespace and name of each that is alive or restarting."""
    actors: Any = ray.util.list_named_actors(all_namespaces=True)
    return [(actor["namespace"], actor["name"]) for actor in actors]


def this_node() -> str:
    return ray.get_runtime_context().get_node_id()


def is_alive(node: str) -> bool:
    return any(one["NodeID"] == node and one["Alive"] for one in ray.nodes())  # type: ignore[no-untyped-call]


def on_node(id: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(id, soft=False)


@contextmanager
def lock(name: str, namespace: str, if_taken: Exception) -> Iterator[None]:
    """Holds an actor's name, which Ray frees if this process dies."""

    class Lock:
        """Local, so that its process has nothing to import."""

    holder: Any = ray.remote(Lock)
    here = on_node(this_node())  # Or another node's loss would free it.
    try:
        actor = holder.options(name=name, namespace=namespace, num_cpus=0, scheduling_strategy=here).remote()
    except ValueError:
        raise if_taken from None
    try:
        yield
    finally:
        ray.kill(actor)
