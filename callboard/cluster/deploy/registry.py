"""What a Ray cluster remembers of a deployed team, in its own key-value store.

Each deployment of a team is a release. Its actors carry its id in their names, in the team's namespace.
"""

from typing import Self, TypeVar

import ray
from ray.experimental import internal_kv

from callboard.cluster.lifecycle.plan import Notes, Plan, Post
from callboard.cluster.lifecycle.supervision import Supervision
from callboard.cluster.on_ray.host import Quarters
from callboard.cluster.on_ray.pickles import Shipped
from callboard.messages.codec import Codec
from callboard.messages.errors import ClusterError
from callboard.messages.values import Value
from callboard.supervisor.journal.store import Store
from callboard.team.agent import Placement
from callboard.team.chart import Chart

T = TypeVar("T")

_SPACE = b"callboard"


class Sign(Value):
    """All that a caller needs to find the release that serves now."""

    release: str
    chart: Chart
    shards: int


class StoredPost(Value):
    cargo: Shipped
    placement: Placement
    replicas: tuple[int, int]


class Release(Value):
    """A plan as plain data."""

    chart: Chart
    posts: dict[str, StoredPost]
    store: Store
    shards: int
    supervision: Supervision
    surroundings: bytes | None = None
    code: str | None = None
    node: str | None = None
    """The node that has the store's file."""

    @classmethod
    def of(cls, plan: Plan, code: str | None) -> Self:
        node = ray.get_runtime_context().get_node_id() if plan.store.is_file else None
        posts = {name: vars(post) for name, post in plan.posts.items()}
        return cls.model_validate({**vars(plan), "posts": posts, "code": code, "node": node})

    def plan(self) -> Plan:
        posts = {name: Post(post.cargo, post.placement, post.replicas) for name, post in self.posts.items()}
        return Plan(self.chart, posts, self.store, self.shards, self.supervision, self.surroundings)


_SIGN: Codec[Sign] = Codec(Sign)
_RELEASE: Codec[Release] = Codec(Release)
_NOTES: Codec[Notes] = Codec(Notes)


def deployed_teams() -> list[str]:
    keys = internal_kv._internal_kv_list(b"sign:", namespace=_SPACE)
    return sorted(key.decode().removeprefix("sign:") for key in keys)


class Registry:
    """One team's entries. Every call blocks for a round trip to the head node."""

    def __init__(self, team: str) -> None:
        self.team = team
        self.namespace = f"callboard:{team}"

    def quarters(self, release: str) -> Quarters:
        return Quarters(self.namespace, f"{release}/", detached=True)

    def releases(self) -> set[str]:
        """Those of which anything is left. A plan holds keys, and may outlast its actors."""
        keys = internal_kv._internal_kv_list(b"plan of ", namespace=_SPACE)
        plans = (key.decode().removeprefix("plan of ").partition(":") for key in keys)
        return {id for id, _, team in plans if team == self.team} | self.actors().keys()

    def actors(self) -> dict[str, list[str]]:
        """The names of the living actors, by release."""
        found: dict[str, list[str]] = {}
        for actor in ray.util.list_named_actors(all_namespaces=True):
            assert isinstance(actor, dict)
            release, slash, name = actor["name"].partition("/")
            if actor["namespace"] == self.namespace and slash:
                found.setdefault(release, []).append(name)
        return found

    def sign(self) -> Sign | None:
        return self._get("sign", _SIGN)

    def put_up(self, sign: Sign) -> None:
        self._put("sign", _SIGN.pack(sign))

    def take_down(self) -> None:
        self._delete("sign")

    def release(self, id: str) -> Release | None:
        return self._get(f"plan of {id}", _RELEASE)

    def add(self, id: str, release: Release) -> None:
        self._put(f"plan of {id}", _RELEASE.pack(release))

    def notes(self, id: str) -> Notes | None:
        return self._get(f"notes of {id}", _NOTES)

    def note(self, id: str, notes: Notes) -> None:
        self._put(f"notes of {id}", _NOTES.pack(notes))

    def forget(self, id: str) -> None:
        self._delete(f"plan of {id}")
        self._delete(f"notes of {id}")

    def _key(self, entry: str) -> bytes:
        return f"{entry}:{self.team}".encode()

    def _get(self, entry: str, codec: Codec[T]) -> T | None:
        packed = internal_kv._internal_kv_get(self._key(entry), namespace=_SPACE)
        try:
            return codec.unpack(packed) if packed else None
        except ValueError:
            raise ClusterError(
                f"The team {self.team!r} was deployed by another version of Callboard. "
                "Use that version, or take the team down and deploy it again."
            ) from None

    def _put(self, entry: str, packed: bytes) -> None:
        internal_kv._internal_kv_put(self._key(entry), packed, overwrite=True, namespace=_SPACE)

    def _delete(self, entry: str) -> None:
        internal_kv._internal_kv_del(self._key(entry), namespace=_SPACE)
