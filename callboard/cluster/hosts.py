"""What the rest of the cluster code needs of a place that runs actors: Ray, or this process."""

from collections.abc import Coroutine
from typing import Any, NamedTuple, Protocol, TypeVar

from callboard.team.agent import Placement
from callboard.team.team import Role

T = TypeVar("T")

LOOPBACK = "127.0.0.1"


class Unreachable(Exception):
    """A call to an actor failed. It may or may not have run."""


class Gone(Unreachable):
    """The actor will not come back by itself."""


class SocketAddress(NamedTuple):
    port: int
    secret: bytes
    host: str


class Handle(Protocol):
    """An actor that comes back blank whenever it dies, until it is killed."""

    async def call(self, method: str, *args: Any) -> Any: ...

    async def socket_address(self) -> SocketAddress | None:
        """A shard's socket, if it has one that is meant for this node."""

    def restart(self) -> None: ...

    def kill(self) -> None: ...


class Host(Protocol):
    parallel_starts: int
    """How many agents that no turn waits for may start at once."""

    async def open(self) -> None: ...

    def spawn(
        self, name: str, kind: type, placement: Placement, *, replicas: int = 1, beside_store: bool = False
    ) -> Handle:
        """The name ends in `-` and the replica's number. Raises `ClusterError` if so many cannot fit."""

    def ship(self, role: Role) -> "AgentCode":
        """Raises `TeamError` for code that cannot reach an actor."""

    def environment(self) -> bytes | None:
        """What an actor's process takes from this one, unless it is this one."""

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Do the manager's work where the caller's own code cannot hold it up."""


class AgentCode(Protocol):
    def load(self) -> Role: ...
