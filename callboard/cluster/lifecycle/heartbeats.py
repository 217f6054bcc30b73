"""What passes between the manager and the actors that it keeps."""

from callboard.journal.base import Claimant
from callboard.journal.store import Store
from callboard.messages.codec import Codec
from callboard.messages.errors import Problem
from callboard.messages.values import Value
from callboard.supervisor.membership import Load, Membership

HEARTBEAT_SECONDS = 1.0
QUIET_HEARTBEAT_SECONDS = 5
"""While an actor has nothing new to tell. Ray calls are much of what an idle team costs."""


class ShardConfig(Value):
    store: Store
    claimant: Claimant
    shards: int
    first_incarnation: bool
    predecessor: str = ""
    """The only run from which it may take the store."""
    membership: Membership
    earlier_replicas: tuple[str, ...]
    """Those to which an earlier incarnation may have given slots."""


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
    predecessor: str | None = None
    """Set by a shard that has not started, as its store is this other run's. It must be started again to take
    that over, so that the late claim of a program that has died cannot fence off its successor."""
    warning: str | None = None
    """What is wrong although a restart would not mend it."""
    sessions: int = 0
    jobs_taken: int = 0
    """Ever. A short job may come and go between two heartbeats."""
    load: Load | None = None
    lines: tuple[LogLine, ...] = ()


SHARD_CONFIG: Codec[ShardConfig] = Codec(ShardConfig)
MEMBERSHIP: Codec[Membership] = Codec(Membership)
HEARTBEAT: Codec[Heartbeat] = Codec(Heartbeat)
