"""What every route is given."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field

from starlette.requests import Request

from callboard.runtime.runtime import Runtime
from callboard.server.metrics import Metrics
from callboard.server.requester import Requester
from callboard.server.stream_limit import StreamLimit

WAITING_NOTICE = "This needs a person's approval before I can go on."
"""Said in the team's place where a protocol has no other way to tell that a turn waits."""


@dataclass(frozen=True)
class ServerContext:
    runtime: Runtime
    suggestions: Sequence[str]
    stream_limit: StreamLimit
    metrics: Metrics = field(default_factory=Metrics)
    draining: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when the server begins to stop. It ends the streams that would otherwise go on for good."""


def context_of(request: Request) -> ServerContext:
    context: ServerContext = request.app.state.context
    return context


def requester_of(request: Request) -> Requester:
    requester: Requester = request.scope["requester"]
    return requester
