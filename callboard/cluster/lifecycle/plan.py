"""What a keeper is told to run, and what it notes down so that a successor can take over its actors."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from callboard.cluster.hosts import Cargo, Handle
from callboard.cluster.lifecycle.supervision import Supervision
from callboard.messages.values import Value
from callboard.supervisor.journal.store import Store
from callboard.team.agent import Placement
from callboard.team.chart import Chart


@dataclass(frozen=True)
class Post:
    """What it takes to run one agent."""

    cargo: Cargo
    placement: Placement
    replicas: tuple[int, int]


@dataclass(frozen=True)
class Plan:
    chart: Chart
    posts: Mapping[str, Post]
    store: Store
    shards: int
    supervision: Supervision
    surroundings: bytes | None


@runtime_checkable
class Cluster(Protocol):
    """A host that has nodes."""

    async def prepare(self, posts: Mapping[str, Post], files: Iterable[str | os.PathLike[str]]) -> None:
        """Check that the agents fit on the nodes, and make their code available there."""

    async def keep_a_spare(self) -> None:
        """Until cancelled, keep a blank agent actor ready."""

    def take_spare(self, placement: Placement) -> Handle | None:
        """That actor, if there is one and it will do."""


class WardNote(Value):
    name: str
    replica: int
    life: str | None = None
    """Set if it was serving."""
    has_served: bool
    draining: bool
    restarts: int


class Notes(Value):
    """Saved before any actor hears of a number in them, so a successor's numbers are all higher."""

    run: str
    attempts: int
    version: int
    crashed: tuple[str, ...]
    shards: tuple[WardNote, ...]
    replicas: tuple[WardNote, ...]
    least: dict[str, int]
    on_trial: bool


def shard_name(number: int) -> str:
    return f"supervisor-{number}"
