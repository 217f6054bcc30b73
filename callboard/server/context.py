"""What every route is given."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field

from starlette.requests import Request

from callboard.runtime.runtime import Runtime
from callboard.server.metrics import Metrics
from callboard.server.requester import Visitor
from callboard.server.stream_limit import Followers

WAITING_NOTICE = "This needs a person's approval before I can go on."
"""Said in the team's place where a protocol has no other way to tell that a turn waits."""


@dataclass(frozen=True)
class Site:
    runtime: Runtime
    suggestions: Sequence[str]
    followers: Followers
    metrics: Metrics = field(default_factory=Metrics)
    draining: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when the server begins to stop. It ends the streams that would otherwise go on for good."""


def site_of(request: Request) -> Site:
    site: Site = request.app.state.site
    return site


def visitor_of(request: Request) -> Visitor:
    visitor: Visitor = request.scope["visitor"]
    return visitor
