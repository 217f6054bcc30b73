"""What the actor manager tells a supervisor, and what it hears back."""

import hashlib

from pydantic import Field

from callboard.messages.errors import Problem
from callboard.messages.releases import name_of_release
from callboard.messages.values import Value
from callboard.team.chart import Chart


class Membership(Value):
    """The replicas that may hold jobs. One that is missing from it is gone, whatever it may still send."""

    version: int
    chart: Chart
    release: str = ""
    """The one that takes new turns, and whose chart that is."""
    others: dict[str, Chart] = Field(default_factory=dict)
    """The release on trial, and those that retire."""
    trial: str | None = None
    traffic: float = 0
    """The trial's share of the conversations, in percent."""
    ending: tuple[str, ...] = ()
    """Those that retire and had no work on any shard. A shard that still has none gives them no more."""
    replicas: dict[str, str] = Field(default_factory=dict)
    """Each replica's id, which is new for every incarnation, and its agent, as `member_in` names it."""
    draining: tuple[str, ...] = ()
    crashed: tuple[str, ...] = ()
    down: dict[str, Problem] = Field(default_factory=dict)
    """Agents that cannot be started, and why."""

    @property
    def retiring(self) -> set[str]:
        return self.others.keys() - {self.trial}

    def release_for(self, conversation: str) -> str:
        """By the trial's name, so that a greater share keeps those that a smaller one had."""
        if not self.trial:
            return self.release
        digest = hashlib.blake2s(f"{name_of_release(self.trial)} {conversation}".encode(), digest_size=4)
        return self.trial if int.from_bytes(digest.digest()) < self.traffic / 100 * 2**32 else self.release


class Load(Value):
    membership: int
    held: dict[str, int]
    """Jobs, by replica."""
    waiting: dict[str, int]
    """Jobs without a replica, by agent."""
    conversations: int
    running: int
    queued: int
    open_work: dict[str, tuple[int, tuple[str, ...]]] = Field(default_factory=dict)
    """For each release that retires: how many conversations keep it alive, and some of them."""
