"""The frames by which a replica gets and returns a slot at a model endpoint, or of a quota."""

from typing import Literal

from callboard.messages.errors import Problem
from callboard.messages.steps import Rank
from callboard.messages.values import Value


class AcquireSlot(Value):
    """Asks for a slot at a model endpoint, or with `held`, declares one that was granted before."""

    kind: Literal["acquire"] = "acquire"
    slot: str
    endpoint: str
    max_concurrent: int | None = None
    requests_per_minute: int | None = None
    held: bool = False
    age: float = 0
    """With `held`: the seconds since the slot was granted, for the count of requests per minute."""
    rank: Rank = "live"
    tenant: str | None = None
    group: str = ""
    """The tenant, or else the owner, or else the conversation. Groups take turns."""
    is_quota: bool = False
    """The slot is one of the tenant's quota, and the endpoint only names that."""
    may_cost: float | None = None
    """For a quota: about the most that the call can cost. None if its model has no price."""
    is_under_quota: bool = False
    """For a model: the call has a slot of its tenant's quota, and cannot have missed a change to that."""


class Throttle(Value):
    """The endpoint answered a request with 429."""

    longest_wait: float
    first_wait: float
    retry_after: float | None = None
    gives_way: bool = False


class ReleaseSlot(Value):
    kind: Literal["release"] = "release"
    slot: str
    endpoint: str
    succeeded: bool = False
    throttle: Throttle | None = None
    cost: float = 0
    is_stored: bool = False
    """Follows a release with a `cost`: the store has that now, and the shard may or may not have read it."""


class SlotsDeclared(Value):
    """On a new link, after the slots that the replica still holds. Any others that it had are free."""

    kind: Literal["slots_declared"] = "slots_declared"


class Throttled(Value):
    """Whether all requests to the endpoint now need a slot, also where the model declares no limit."""

    kind: Literal["throttled"] = "throttled"
    endpoint: str
    is_on: bool


class GrantSlot(Value):
    kind: Literal["grant"] = "grant"
    slot: str
    refusal: Problem | None = None
    has_new_quota: bool | None = None
    """Nothing is granted. The call is to begin again, under the quota that its tenant has now."""


class HasQuota(Value):
    """For the tenant's jobs that are at work, which would else hear of it only with their next step."""

    kind: Literal["has_quota"] = "has_quota"
    tenant: str


AboutSlots = AcquireSlot | ReleaseSlot | SlotsDeclared
