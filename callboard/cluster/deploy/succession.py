"""What a new release takes over from the one before it: its name, its store, and each setting not given."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from callboard.cluster.deploy.registry import (
    Notes,
    Registry,
    Release,
    deployed_teams,
    known_teams,
    teams_of_other_versions,
)
from callboard.cluster.lifecycle.environment import ENVIRONMENT
from callboard.cluster.lifecycle.plan import Supervision
from callboard.cluster.on_ray import cluster_state
from callboard.journal.store import Store
from callboard.journal.team_stores import find_store
from callboard.messages.errors import ClusterError, StoreError
from callboard.team.identity import Claim, Shelf, identify
from callboard.team.team import Team


@dataclass(frozen=True)
class Settings:
    """None stands for one that was not given."""

    store: str | os.PathLike[str] | None
    shards: int | None
    supervision: Supervision | None
    pass_env: Sequence[str] | None
    ship: Sequence[str | os.PathLike[str]] | None

    def filled_from(self, earlier: Release | Notes) -> "Settings":
        return replace(
            self,
            shards=self.shards or earlier.shards,
            supervision=self.supervision or earlier.supervision,
            ship=earlier.ship if self.ship is None else self.ship,
        )


def variables_again(team: str, notes: Notes) -> dict[bytes, bytes]:
    """After `down` the cluster has only their names, so the values are this process's."""
    if unset := [name for name in notes.pass_env if name not in os.environ]:
        raise ClusterError(
            f"{team!r} was last given {', '.join(unset)}. The cluster has forgotten the values, and they are "
            "not set here. Set them, or name the variables to pass on with --pass-env ('' for none)."
        )
    return {os.fsencode(name): os.fsencode(os.environ[name]) for name in notes.pass_env}


def with_variables(environment: bytes | None, variables: dict[bytes, bytes]) -> bytes | None:
    return environment and ENVIRONMENT.pack(
        ENVIRONMENT.unpack(environment).model_copy(update={"environment": variables})
    )


def claim_of(team: Team, *, has_store: bool) -> Claim:
    """Its `name` is the deployment's."""
    if team._is_named and has_store:
        return Claim.of(team)
    names = {*deployed_teams(), *known_teams(), *teams_of_other_versions()}
    shelf = Shelf(
        kind="deployment",
        keys=names,
        key_of=str,
        claims=[notes.claim for name in names if (notes := Registry(name).notes()) and notes.claim],
        agents_in=lambda _: (),
        to_start_anew=lambda _: "name a store for it",
        is_shared=True,
    )
    return identify(team, shelf)[0]


def store_for(
    team: Team, given: str | os.PathLike[str] | None, registry: Registry, earlier: Release | None
) -> tuple[Store, str | None]:
    """The store, and the node that has its file."""
    notes = registry.notes() or Notes()
    kept, node = (earlier.store, earlier.node) if earlier else (notes.store, notes.node)
    if not kept or (given is not None and Store.locate(given, kept.team).location != kept.location):
        if given is None and notes.secret_store:
            raise StoreError(
                f"{registry.team!r} last ran on {notes.secret_store}, whose password the cluster has "
                "forgotten. Name the store again."
            )
        store = find_store(team, given, claim=True)
        return store, cluster_state.this_node() if store.is_file else None
    if not kept.is_file:
        kept.open().close()  # A database that is out of reach must not cost the release that serves.
        return kept, None
    here = cluster_state.this_node()
    if node and node != here and cluster_state.is_alive(node):
        return kept, node
    if given is None and not os.path.isfile(kept.location):
        raise StoreError(
            f"{registry.team!r} last ran on {kept.location}, which this node does not have. "
            "Deploy from the node that has it, or name a store."
        )
    return kept, here


def own_digest() -> str:
    """Of this package's code, since two installs from git may have the same version number."""
    root = Path(__file__).parents[2]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(root.rglob("*.py")))).hexdigest()[:16]


def why_pause(earlier: Release, release: Release) -> str | None:
    """The change that the running shards cannot take."""
    if earlier.callboard != release.callboard:
        return "Callboard's own version changes"
    if (earlier.store.location, earlier.node) != (release.store.location, release.node):
        return "the store changes"
    return "the number of shards changes" if earlier.shards != release.shards else None
