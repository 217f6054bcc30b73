"""What passes between the keeper and the actors that it keeps."""

from callboard.messages.codec import Codec
from callboard.messages.errors import Problem
from callboard.messages.values import Value
from callboard.supervisor.journal.base import Owner
from callboard.supervisor.journal.store import Store
from callboard.supervisor.membership import Load, Roster

BEAT_SECONDS = 1.0


class ShardOrders(Value):
    store: Store
    owner: Owner
    shards: int
    first_life: bool
    roster: Roster


class Line(Value):
    """Output from an actor: a log record, or with no `logger`, what its code printed."""

    text: str
    logger: str | None = None
    level: int = 0


class Pulse(Value):
    pid: int
    node: str
    life: str | None = None
    """None until the actor has been started."""
    problem: Problem | None = None
    ailment: str | None = None
    """What is wrong although a restart would not mend it."""
    sessions: int = 0
    load: Load | None = None
    lines: tuple[Line, ...] = ()


SHARD_ORDERS: Codec[ShardOrders] = Codec(ShardOrders)
ROSTER: Codec[Roster] = Codec(Roster)
PULSE: Codec[Pulse] = Codec(Pulse)
