"""The host that runs each actor in a Ray process of its own."""

import asyncio
import functools
import os
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from callboard.cluster import embedded, shipping
from callboard.cluster.background import Background
from callboard.cluster.hosts import Cargo, Handle, Unreachable
from callboard.cluster.surroundings import SURROUNDINGS, Surroundings
from callboard.messages.errors import ClusterError
from callboard.team.agent import Placement
from callboard.team.team import Role

T = TypeVar("T")


@functools.cache
def _background() -> Background:
    """Starts Ray and runs keepers. It lasts as long as the process, as the thread that starts Ray must."""
    return Background("callboard-keeper")


class RayHost:
    def __init__(self, address: str | None, pass_env: Sequence[str]) -> None:
        self._address = address
        self._pass_env = pass_env
        self._same_machine = address is None
        self.parallel_starts = max(1, (os.cpu_count() or 1) - 1)

    async def open(self) -> None:
        connecting = asyncio.wrap_future(_background().submit(self._connect()))
        try:
            await asyncio.shield(connecting)
        except asyncio.CancelledError:
            await asyncio.wait([connecting])  # A Ray that is half started cannot be shut down cleanly.
            raise

    async def _connect(self) -> None:
        if ray.is_initialized():
            self._same_machine = self._same_machine and len(ray.nodes()) == 1  # type: ignore[no-untyped-call]
        elif self._address is None:
            embedded.start()
        else:
            try:
                ray.init(address=self._address, log_to_driver=False, logging_level="error")  # type: ignore[arg-type]
            except Exception as error:
                raise ClusterError(f"The Ray cluster at {self._address} cannot be joined: {error}") from None

    def spawn(self, name: str, kind: type, placement: Placement, *, beside_store: bool = False) -> Handle:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        actor = _actor_class(kind).options(
            num_cpus=placement.cpus,
            num_gpus=placement.gpus,
            resources=dict(placement.resources),
            label_selector=dict(placement.labels),
            scheduling_strategy=here if beside_store else "SPREAD",
        )
        return RayHandle(actor.remote())

    def ship(self, role: Role) -> Cargo:
        return shipping.ship(role)

    def surroundings(self) -> bytes:
        return SURROUNDINGS.pack(Surroundings.capture(same_machine=self._same_machine, names=self._pass_env))

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        return await asyncio.wrap_future(_background().submit(work))


@functools.cache
def _actor_class(kind: type) -> Any:
    # Ray must never repeat a call by itself: it would reorder it among newer ones.
    options: dict[str, Any] = {"max_restarts": -1, "max_task_retries": 0, "enable_task_events": False}
    return ray.remote(max_concurrency=10_000, **options)(kind)  # type: ignore[call-overload]


@dataclass(frozen=True)
class RayHandle:
    actor: Any

    async def call(self, method: str, *args: Any) -> Any:
        try:
            return await getattr(self.actor, method).remote(*args)
        except RayError as error:
            raise Unreachable(str(error)) from None

    def restart(self) -> None:
        ray.kill(self.actor, no_restart=False)

    def kill(self) -> None:
        ray.kill(self.actor)
