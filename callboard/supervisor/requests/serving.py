"""Answering the frames of a running shard's callers."""

from functools import partial
from typing import Any

from callboard.messages import requests as q
from callboard.messages.caller_frames import CallerRequest, CallerResponse, FromCaller, Withdraw
from callboard.messages.errors import CallboardError
from callboard.messages.peers import Peer
from callboard.supervisor.requests.stored import UncachedStore
from callboard.supervisor.requests.table import HANDLERS, Call, OpenStore
from callboard.supervisor.subscribers import Subscriber
from callboard.supervisor.supervisor import Supervisor


class RequestServer:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._cache = supervisor.cache
        self._store = OpenStore(supervisor.cache, supervisor.blobs, supervisor)
        self._committed = UncachedStore(supervisor.cache.for_reading())

    def caller_left(self, peer: Peer) -> None:
        self._supervisor.subscribers.leave_all(peer)

    def from_caller(self, peer: Peer, frame: FromCaller) -> None:
        if isinstance(frame, Withdraw):
            self._supervisor.scheduler.queue.remove((peer.id, frame.id))
            # Through the cache, so that it cannot overtake the request that it withdraws.
            leave = partial(self._supervisor.subscribers.leave, frame.conversation, peer, frame.id)
            self._cache.open(frame.conversation, lambda _: leave(), lambda _: None)
            return
        try:
            request = frame.unpacked()
        except CallboardError as error:
            self._cache.send(peer, CallerResponse.refusing(frame.id, error))
            return
        is_batch = isinstance(request, q.Send | q.Retry) and request.batch
        if is_batch or (isinstance(request, q.Retry) and request.gives_way):
            self._supervisor.scheduler.submit(
                "batch", (peer.id, frame.id), partial(self._answer, peer, frame, request), group=frame.tenant
            )
        else:
            self._answer(peer, frame, request)

    def _answer(self, peer: Peer, frame: CallerRequest, request: q.Request[Any]) -> None:
        handler = HANDLERS[type(request)]
        is_read = handler.needs == "reading"

        def respond_at_once(outcome: Any) -> None:
            peer.send(CallerResponse.to(frame.id, request, outcome))

        def read_the_store() -> None:
            self._committed.answer(frame.conversation, request, frame.ownership, respond_at_once)

        def respond(outcome: Any) -> None:
            response = CallerResponse.to(frame.id, request, outcome)
            self._cache.send(
                peer, response, about=frame.conversation, instead=read_the_store if is_read else None
            )

        if self._supervisor.fenced:
            respond_at_once(self._supervisor.fenced)
        elif is_read and not handler.is_about_conversation:  # It rests on no commit that is under way.
            Call(self._store, frame.conversation, frame.ownership, respond_at_once).answer(request)
        elif is_read and self._cache.failure:
            read_the_store()
        else:
            subscriber = Subscriber(peer, frame.id, None, frame.after) if frame.wait else None
            Call(self._store, frame.conversation, frame.ownership, respond, subscriber).answer(request)
