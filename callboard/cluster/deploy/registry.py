"""What a Ray cluster remembers of a deployed team, in its own key-value store.

A controller with its shards is a generation. Its actors carry its id in their names, in the team's namespace.
"""

import os
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from typing import Self, TypeVar

from pydantic import Field

from callboard.cluster.lifecycle.environment import variables_of
from callboard.cluster.lifecycle.plan import AgentPlan, Checkpoint, Plan, Supervision
from callboard.cluster.on_ray import cluster_state
from callboard.cluster.on_ray.host import ActorNamespace
from callboard.cluster.on_ray.pickles import PickledCode
from callboard.journal.store import Store
from callboard.messages.codec import Codec
from callboard.messages.errors import Busy, ClusterError
from callboard.messages.values import Value, new_id
from callboard.team.agent import Placement
from callboard.team.chart import Chart
from callboard.team.identity import Claim

T = TypeVar("T")

VERSION = 5
"""Of all that a running deployment shares with its clients: frames, these entries, and pickled classes."""

_NAMESPACE_PREFIX = "callboard:"
_RELEASE_PREFIX = f"v{VERSION}"
_CURRENT_KEY = f"v{VERSION}/current"
_RELEASE_KEY = f"v{VERSION}/release/"
_KEPT_KEY = f"v{VERSION}/kept/"
_CHECKPOINT_KEY = f"v{VERSION}/checkpoint/"
_PROBATION_KEY = f"v{VERSION}/probation/"
_NOTES_KEY = "notes"  # Later versions read it too.


class CurrentRelease(Value):
    """All that a caller needs to find the release that serves now."""

    generation: str
    chart: Chart
    shards: int
    digest: str


class StoredAgentPlan(Value):
    code: PickledCode
    placement: Placement
    replicas: tuple[int, int]


class Release(Value):
    """A plan as plain data."""

    release: str
    """Its id."""
    callboard: str
    """A digest of the launcher's copy of this package."""
    chart: Chart
    agents: dict[str, StoredAgentPlan]
    store: Store
    shards: int
    supervision: Supervision
    environment: bytes | None = None
    bundle_uri: str | None = None
    node: str | None = None
    """The node that has the store's file."""
    ship: tuple[str, ...]
    digest: str
    """Of the team, so that an attached runtime can tell whose answers a batch has."""
    claim: Claim
    scaled: dict[str, int] = Field(default_factory=dict)

    @classmethod
    def of(cls, plan: Plan, **others: object) -> Self:
        agents = {name: vars(agent) for name, agent in plan.agents.items()}
        return cls.model_validate({**vars(plan), "agents": agents, **others})

    def plan(self) -> Plan:
        agents = {name: AgentPlan(**dict(agent)) for name, agent in self.agents.items()}
        return Plan(
            self.chart,
            agents,
            self.store,
            self.shards,
            self.supervision,
            self.environment,
            self.release,
            self.scaled,
        )


class Probation(Value):
    """Kept for a generation until all its agents have served."""

    fallback: Release | None = None
    is_restored: bool = False
    """It has served before, and is being brought back."""


class Notes(Value):
    """What outlasts a deployment, so that the next one finds its name and settings. Holds no secret."""

    claim: Claim | None = None
    store: Store | None = None
    node: str | None = None
    secret_store: str | None = None
    """The label of a store whose URL has a password."""
    shards: int | None = None
    supervision: Supervision | None = None
    ship: tuple[str, ...] = ()
    pass_env: tuple[str, ...] = ()
    """Only the names."""

    @classmethod
    def of(cls, release: Release) -> Self:
        is_secret = release.store.has_password
        return cls(
            claim=release.claim,
            store=None if is_secret else release.store,
            node=release.node,
            secret_store=release.store.label if is_secret else None,
            shards=release.shards,
            supervision=release.supervision,
            ship=release.ship,
            pass_env=tuple(map(os.fsdecode, variables_of(release.environment))),
        )


_NOTES: Codec[Notes] = Codec(Notes)
_PROBATION: Codec[Probation] = Codec(Probation)
_CURRENT: Codec[CurrentRelease] = Codec(CurrentRelease)
_RELEASE: Codec[Release] = Codec(Release)
_CHECKPOINT: Codec[Checkpoint] = Codec(Checkpoint)


def deployed_teams() -> list[str]:
    return sorted(cluster_state.keys_after(f"{_CURRENT_KEY}:"))


def known_teams() -> list[str]:
    """Those that were taken down."""
    return cluster_state.keys_after(f"{_NOTES_KEY}:")


def teams_of_other_versions() -> set[str]:
    """Told by the names of their living actors, since another version's entries cannot be read."""
    return {team for team, release, _ in _living_actors() if not release.startswith(f"{_RELEASE_PREFIX}_")}


def _living_actors() -> Iterator[tuple[str, str, str]]:
    """Each one's team, generation and name."""
    for namespace, actor in cluster_state.named_actors():
        release, slash, name = actor.partition("/")
        if slash and namespace.startswith(_NAMESPACE_PREFIX):
            yield namespace.removeprefix(_NAMESPACE_PREFIX), release, name


class Registry:
    """One team's entries. Every call blocks for a round trip to the head node."""

    def __init__(self, team: str) -> None:
        self.team = team
        self._namespace = _NAMESPACE_PREFIX + team

    def check_version(self) -> None:
        if self.team in teams_of_other_versions():
            raise ClusterError(
                f"The team {self.team!r} was deployed by another version of Callboard. Use that version, or "
                f"run `callboard down {self.team}` with it and then deploy the team with this one."
            )

    def namespace(self, id: str, release: str = "") -> ActorNamespace:
        return ActorNamespace(self._namespace, f"{id}/{release}/" if release else f"{id}/", detached=True)

    def lock(self) -> AbstractContextManager[None]:
        busy = Busy(f"Someone else is deploying {self.team!r} or taking it down. Try again later.")
        return cluster_state.lock("launcher", self._namespace, if_taken=busy)

    def generations(self) -> set[str]:
        """Those of which anything is left. An entry holds secrets, and may outlast its actors."""
        entries = (key.partition(":") for key in cluster_state.keys_after(_RELEASE_KEY))
        return {id for id, _, team in entries if team == self.team} | self.actors().keys()

    def actors(self) -> dict[str, list[str]]:
        """The names of the living actors, by generation."""
        found: dict[str, list[str]] = {}
        for team, release, name in _living_actors():
            if team == self.team:
                found.setdefault(release, []).append(name)
        return found

    def current(self) -> CurrentRelease | None:
        return self._get(_CURRENT_KEY, _CURRENT)

    def set_current(self, current: CurrentRelease) -> None:
        cluster_state.put(self._key(_CURRENT_KEY), _CURRENT.pack(current))

    def clear_current(self) -> None:
        cluster_state.delete(self._key(_CURRENT_KEY))

    def release(self, id: str) -> Release | None:
        """The current one of this generation."""
        return self._get(_RELEASE_KEY + id, _RELEASE)

    def add(self, release: Release) -> str:
        """Gives the id of a new generation, which begins with it."""
        self.set_release(id := new_id(_RELEASE_PREFIX), release)
        return id

    def set_release(self, id: str, release: Release) -> None:
        cluster_state.put(self._key(_RELEASE_KEY + id), _RELEASE.pack(release))

    def keep(self, id: str, release: Release) -> None:
        """One that runs in this generation, or that a rollback may return to."""
        cluster_state.put(self._key(f"{_KEPT_KEY}{id}/{release.release}"), _RELEASE.pack(release))

    def kept(self, id: str, release: str) -> Release:
        found = self._get(f"{_KEPT_KEY}{id}/{release}", _RELEASE)
        assert found, "a release is kept before any checkpoint names it"
        return found

    def keep_only(self, id: str, releases: Collection[str]) -> None:
        for key in cluster_state.keys_after(f"{_KEPT_KEY}{id}/"):
            if key.partition(":")[0] not in releases:
                cluster_state.delete(f"{_KEPT_KEY}{id}/{key}")

    def probation(self, id: str) -> Probation | None:
        return self._get(_PROBATION_KEY + id, _PROBATION)

    def begin_probation(self, id: str, probation: Probation) -> None:
        cluster_state.put(self._key(_PROBATION_KEY + id), _PROBATION.pack(probation))

    def end_probation(self, id: str) -> None:
        cluster_state.delete(self._key(_PROBATION_KEY + id))

    def last_good(self) -> Release | None:
        """The current release as it is scaled now, unless that is gone or has yet to prove itself."""
        current = self.current()
        if (
            current
            and not self.probation(current.generation)
            and (release := self.release(current.generation))
        ):
            checkpoint = self.checkpoint(current.generation)
            scaled = release.plan().as_scaled(checkpoint.least if checkpoint else {}).scaled
            return release.model_copy(update={"scaled": scaled})
        for id in self.generations():
            if (probation := self.probation(id)) and (
                good := self.release(id) if probation.is_restored else probation.fallback
            ):
                return good
        return None

    def notes(self) -> Notes | None:
        release = self.last_good()
        return Notes.of(release) if release else self._get(_NOTES_KEY, _NOTES)

    def save_notes(self, notes: Notes) -> None:
        cluster_state.put(self._key(_NOTES_KEY), _NOTES.pack(notes))

    def checkpoint(self, id: str) -> Checkpoint | None:
        return self._get(_CHECKPOINT_KEY + id, _CHECKPOINT)

    def save_checkpoint(self, id: str, checkpoint: Checkpoint) -> None:
        cluster_state.put(self._key(_CHECKPOINT_KEY + id), _CHECKPOINT.pack(checkpoint))

    def forget(self, id: str) -> None:
        self.end_probation(id)
        self.keep_only(id, ())
        cluster_state.delete(self._key(_RELEASE_KEY + id))
        cluster_state.delete(self._key(_CHECKPOINT_KEY + id))

    def _key(self, entry: str) -> str:
        return f"{entry}:{self.team}"

    def _get(self, entry: str, codec: Codec[T]) -> T | None:
        packed = cluster_state.get(self._key(entry))
        return codec.unpack(packed) if packed else None
