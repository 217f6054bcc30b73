"""What passes between the manager and the actors that it keeps."""

from callboard.messages.codec import Codec
from callboard.messages.errors import Problem
from callboard.messages.values import Value
from callboard.supervisor.journal.base import Owner
from callboard.supervisor.journal.store import Store
from callboard.supervisor.membership import Load, Membership

HEARTBEAT_SECONDS = 1.0


class ShardConfig(Value):
    store: Store
    owner: Owner
    shards: int
    first_incarnation: bool
    membership: Membership


class LogLine(Value):
    """Output from an actor: a log record, or with no `logger`, what its code printed."""

    text: str
    logger: str | None = None
    level: int = 0


class Heartbeat(Value):
    pid: int
    node: str
    incarnation: str | None = None
    """None until the actor has been started."""
    problem: Problem | None = None
    warning: str | None = None
    """What is wrong although a restart would not mend it."""
    sessions: int = 0
    load: Load | None = None
    lines: tuple[LogLine, ...] = ()


SHARD_CONFIG: Codec[ShardConfig] = Codec(ShardConfig)
MEMBERSHIP: Codec[Membership] = Codec(Membership)
HEARTBEAT: Codec[Heartbeat] = Codec(Heartbeat)
