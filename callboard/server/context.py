"""What every route is given."""

import asyncio
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from weakref import WeakValueDictionary

from starlette.requests import Request

from callboard.messages.events import Reply
from callboard.runtime.runtime import Runtime
from callboard.server.errors import HttpRefusal
from callboard.server.metrics import Metrics
from callboard.server.requester import Requester

_FOR_EACH_TOKEN = 10_000

WAITING_NOTICE = "This needs a person's approval before I can go on."
PERSON_NOTICE = "A person will answer you here."
RESULT_NOTICE = "I am waiting for an answer before I can go on."
NOTICES = (WAITING_NOTICE, PERSON_NOTICE, RESULT_NOTICE)


class StreamLimit:
    def __init__(self, for_each_address: int) -> None:
        self._for_each_address = for_each_address
        self._open = Counter[Hashable]()

    @contextmanager
    def admitting(self, requester: Requester, address: str) -> Iterator[None]:
        limits = {(requester, address): self._for_each_address, requester: _FOR_EACH_TOKEN}
        for caller, limit in limits.items():
            if self._open[caller] >= limit:
                message = f"Too many streams with follow=true are open: the limit is {limit:,}. Close one."
                raise HttpRefusal(429, "RateLimitExceeded", message)
        self._open.update(limits.keys())
        try:
            yield
        finally:
            for caller in limits:
                self._open[caller] -= 1
                if not self._open[caller]:
                    del self._open[caller]


def notice_for(reply: Reply) -> str:
    """Said in the team's place where a protocol has no other way to tell that a turn waits."""
    if any(one.tool is None and one.agent == reply.agent for one in reply.pending):
        return PERSON_NOTICE
    return WAITING_NOTICE if any(not one.background for one in reply.approvals) else RESULT_NOTICE


@dataclass(frozen=True)
class ServerContext:
    runtime: Runtime
    suggestions: Sequence[str]
    stream_limit: StreamLimit
    max_body: int
    metrics: Metrics = field(default_factory=Metrics)
    attempt_locks: WeakValueDictionary[str, asyncio.Lock] = field(default_factory=WeakValueDictionary)
    draining: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when the server begins to stop. It ends the streams that would otherwise go on for good."""


def context_of(request: Request) -> ServerContext:
    """Its runtime reaches no further than the requester's tenant."""
    context: ServerContext = request.app.state.context
    requester: Requester | None = request.scope.get("requester")
    if requester and requester.tenant:
        return replace(context, runtime=context.runtime.for_tenant(requester.tenant))
    return context


def requester_of(request: Request) -> Requester:
    requester: Requester = request.scope["requester"]
    return requester
