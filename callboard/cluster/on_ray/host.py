"""The host that runs each actor in a Ray process of its own."""

import asyncio
import functools
import hashlib
import os
import threading
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import ray
from ray._private import state
from ray._private.runtime_env import packaging
from ray.exceptions import ActorDiedError, ActorUnschedulableError, RayError, RuntimeEnvSetupError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from callboard.cluster.background import Background
from callboard.cluster.deploy.bundle import bundle
from callboard.cluster.hosts import LOOPBACK, AgentCode, Gone, Handle, SocketAddress, Unreachable
from callboard.cluster.lifecycle.environment import ENVIRONMENT, Environment
from callboard.cluster.lifecycle.plan import AgentPlan, Shortage
from callboard.cluster.lifecycle.processes import AgentProcess
from callboard.cluster.links.sockets import SocketServer
from callboard.cluster.on_ray import connection, embedded, forks, pickles
from callboard.cluster.on_ray.cluster_state import on_node, this_node
from callboard.cluster.on_ray.nodes import (
    Node,
    Spread,
    autoscaler_refuses,
    check_room,
    has_autoscaler,
    has_room,
    requirements,
)
from callboard.messages.errors import ClusterError
from callboard.messages.values import new_id
from callboard.team.agent import Placement, needs
from callboard.team.team import Role
from callboard.toolkits.skill_copies import IN_ACTOR

T = TypeVar("T")

_CODE_KEPT_SECONDS = 365 * 86_400
"""Ray would drop the code after ten minutes, and a node that joins later needs it too."""
_SPARE_AFTER_SECONDS = 10
"""A spare actor starts after so much unbroken work, so a short program or a quiet team never pays for it."""
_NOMINAL_MEMORY = 1 << 20
"""For an actor that reserves nothing else, whose placement Ray would otherwise ignore. Other actors ask
for no memory, since an autoscaler adds no node whose declared resources lack it."""


_starting = threading.Lock()
_started = functools.cache(Background)


def _background() -> Background:
    """Starts Ray and runs managers. It lasts as long as the process, as the thread that starts Ray must."""
    with _starting:  # Two threads would otherwise each start a Ray.
        return _started("callboard-manager")


@dataclass(frozen=True)
class ActorNamespace:
    """Where a team's actors have their names, and whether they outlive the process that made them."""

    namespace: str
    prefix: str = ""
    detached: bool = False

    def handle(self, name: str, actor: Any = None) -> "RayHandle":
        return RayHandle(self.prefix + name, self.namespace, actor)

    def create(self, name: str, kind: type, *args: Any, **options: Any) -> "RayHandle":
        """An actor that already has this name is given instead."""
        named = _actor_class(kind).options(
            name=self.prefix + name,
            namespace=self.namespace,
            lifetime="detached" if self.detached else None,
            get_if_exists=True,
            **options,
        )
        return self.handle(name, named.remote(*args))


class RayHost:
    def __init__(
        self,
        address: str | None,
        pass_env: Sequence[str] = (),
        *,
        namespace: ActorNamespace | None = None,
        bundle_uri: str | None = None,
    ) -> None:
        self.bundle_uri = bundle_uri
        """Where Ray keeps the user's code for the nodes."""
        self.same_machine = address is None and namespace is None
        self.parallel_starts = max(1, (os.cpu_count() or 1) - 1)
        self._address = address
        self._pass_env = pass_env
        self._namespace = namespace or ActorNamespace(new_id("callboard"))
        self._spread = Spread()
        self._spare: Handle | None = None

    async def open(self) -> None:
        forks.claim_ray()
        connecting = asyncio.wrap_future(_background().submit(self._connect()))
        try:
            await asyncio.shield(connecting)
        except asyncio.CancelledError:
            await asyncio.wait([connecting])  # A Ray that is half started cannot be shut down cleanly.
            raise

    async def _connect(self) -> None:
        if self._address is not None:
            connection.join(self._address)
        elif ray.is_initialized():
            self.same_machine = len(_nodes()) == 1
        else:
            embedded.start()

    async def prepare(self, agents: Mapping[str, AgentPlan], files: Iterable[str | os.PathLike[str]]) -> None:
        nodes = _nodes()
        for name, agent in agents.items():
            _fits_already(nodes, name, agent.placement, max(agent.replicas[0], 1))
        if self.same_machine:
            return
        if unset := [name for name in self._pass_env if name not in os.environ]:
            raise ClusterError(f"{', '.join(unset)} cannot be passed on to the actors: it is not set here.")
        # A Ray job that has a working directory has already shipped what its author chose.
        if not ray.get_runtime_context().runtime_env.get("working_dir"):
            self.bundle_uri = await asyncio.to_thread(_upload, files)

    def shortage(self, placement: Placement) -> Shortage | None:
        if not (wanted := requirements(placement)) or has_room(_nodes(free=True), placement):
            return None
        reason = f"It needs {wanted}, which no node has free"
        if not has_autoscaler():
            return Shortage(f"{reason}.", "fixed")
        if autoscaler_refuses(needs(placement) or {"memory": _NOMINAL_MEMORY}):
            return Shortage(f"{reason}, and Ray's autoscaler can add no such node.", "refused")
        return Shortage(f"{reason}. It waits for Ray's autoscaler to add one.", "growing")

    async def keep_a_spare(self, is_busy: Callable[[], bool], idle_seconds: float) -> None:
        # Most of a start is imports. A cluster gets no spare, since the node that will need it is unknown.
        busy = idle = 0
        try:
            while self.same_machine:
                await asyncio.sleep(1)
                busy, idle = (busy + 1, 0) if is_busy() else (0, idle + 1)
                if busy >= _SPARE_AFTER_SECONDS and not self._spare:
                    self._spare = self._namespace.create(new_id("spare"), AgentProcess, num_cpus=0)
                    with suppress(Unreachable):
                        await self._spare.call("warm_up")
                elif idle >= idle_seconds:
                    self._drop_spare()
        finally:
            self._drop_spare()

    def _drop_spare(self) -> None:
        if spare := self.take_spare(Placement()):
            spare.kill()

    def take_spare(self, placement: Placement) -> Handle | None:
        if placement != Placement():
            return None
        spare, self._spare = self._spare, None
        return spare

    def spawn(
        self, name: str, kind: type, placement: Placement, *, replicas: int = 1, beside_store: bool = False
    ) -> Handle:
        group, _, replica = name.removeprefix("agent-").rpartition("-")
        nodes, there = _nodes(), None
        if _fits_already(nodes, group, placement, replicas):
            node = self._spread.place(nodes, group, int(replica), placement)
            # Softly, so that Ray restarts the actor elsewhere when its node is lost.
            there = NodeAffinitySchedulingStrategy(node.id, soft=True, _spill_on_unavailable=True)
        try:
            return self._namespace.create(
                name,
                kind,
                num_cpus=placement.cpus,
                num_gpus=placement.gpus,
                memory=None if needs(placement) else _NOMINAL_MEMORY,
                resources=dict(placement.resources),
                label_selector=dict(placement.labels),
                scheduling_strategy=on_node(this_node()) if beside_store else there,
                runtime_env={"working_dir": self.bundle_uri}
                if self.bundle_uri and issubclass(kind, AgentProcess)
                else None,
            )
        except (ValueError, TypeError) as error:
            raise ClusterError(f"Ray refuses the placement of agent {group!r}: {error}") from None

    def nodes_for(self, placement: Placement) -> list[str]:
        """The ids of the nodes on which such a replica could be put now."""
        fitting = [node for node in _nodes() if has_room([node], placement)]
        return [node.id for node in [one for one in fitting if one.resources.get("CPU")] or fitting]

    def spawn_on(self, node: str, kind: type) -> Handle:
        """A helper that has the user's code, and reserves nothing."""
        code = {"working_dir": self.bundle_uri} if self.bundle_uri else None
        return self._namespace.create(
            new_id("helper"),
            kind,
            num_cpus=0,
            scheduling_strategy=on_node(node),
            runtime_env=code,
            max_restarts=0,
        )

    def ship(self, role: Role) -> AgentCode:
        return pickles.ship(role)

    def environment(self) -> bytes:
        return ENVIRONMENT.pack(Environment.capture(same_machine=self.same_machine, names=self._pass_env))

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        return await asyncio.wrap_future(_background().submit(work))


def _nodes(*, free: bool = False) -> list[Node]:
    """With `free`, each has only the resources that nothing holds."""
    left = state.available_resources_per_node() if free else None  # type: ignore[no-untyped-call]
    return [
        Node(
            node["NodeID"],
            node["Resources"] if left is None else left.get(node["NodeID"], {}),
            node["Labels"],
        )
        for node in ray.nodes()  # type: ignore[no-untyped-call]
        if node["Alive"]
    ]


def _fits_already(nodes: Sequence[Node], agent: str, placement: Placement, replicas: int) -> bool:
    """Raises if the present nodes are too few, and no autoscaler could add one."""
    if not (fits := has_room(nodes, placement, replicas)) and not has_autoscaler():
        check_room(nodes, agent, placement, replicas)
    return fits


def _upload(files: Iterable[str | os.PathLike[str]]) -> str | None:
    if (code := bundle(files)) is None:
        return None
    uri = f"gcs://_ray_pkg_{hashlib.sha256(code).hexdigest()[:32]}.zip"
    packaging.pin_runtime_env_uri(uri, expiration_s=_CODE_KEPT_SECONDS)
    if not packaging.package_exists(uri):
        packaging.upload_package_to_gcs(uri, code)
    return uri


class _OnRay:
    socket_server: SocketServer | None

    def __init__(self, *args: Any) -> None:
        IN_ACTOR.set()
        super().__init__(*args)

    async def socket_address(self, callers_node: str) -> SocketAddress | None:
        server = self.socket_server
        if not server or (server.host == LOOPBACK and callers_node != this_node()):
            return None
        return SocketAddress(server.port, server.secret, server.host)

    def node(self) -> str:
        return str(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]

    def interface(self) -> str:
        # The socket is not encrypted, so where Ray's traffic is, other nodes keep to Ray's calls.
        return LOOPBACK if connection.uses_tls() else self.node()


@functools.cache
def _actor_class(kind: type) -> Any:
    # Ray must never repeat a call by itself: it would reorder it among newer ones.
    options: dict[str, Any] = {"max_restarts": -1, "max_task_retries": 0, "enable_task_events": False}
    on_ray = type(kind.__name__, (_OnRay, kind), {"__module__": __name__})
    return ray.remote(max_concurrency=10_000, **options)(on_ray)  # type: ignore[call-overload]


@dataclass(eq=False)
class RayHandle:
    """Follows its name: if the actor is gone for good, it finds the one that is made in its place."""

    name: str
    namespace: str
    actor: Any = None

    async def call(self, method: str, *args: Any) -> Any:
        self.actor = actor = self.actor or await asyncio.to_thread(self._find)
        if actor is None:
            raise Gone("there is no such actor")
        try:
            return await getattr(actor, method).remote(*args)
        except (ActorDiedError, ActorUnschedulableError, RuntimeEnvSetupError) as error:
            self.actor = None
            raise Gone(str(error).strip().rpartition("\n")[2]) from None
        except RayError as error:
            raise Unreachable(str(error)) from None

    async def socket_address(self) -> SocketAddress | None:
        address: SocketAddress | None = await self.call("socket_address", this_node())
        return address

    def _find(self) -> Any:
        try:
            return ray.get_actor(self.name, self.namespace)
        except ValueError:
            return None

    def restart(self) -> None:
        if actor := self.actor or self._find():
            ray.kill(actor, no_restart=False)

    def kill(self) -> None:
        if actor := self.actor or self._find():
            ray.kill(actor)
