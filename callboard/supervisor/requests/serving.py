"""Answering the frames of a running shard's callers."""

from functools import partial
from typing import Any

from callboard.messages import requests as q
from callboard.messages.errors import CallboardError
from callboard.messages.peers import Peer
from callboard.supervisor.requests.table import Call, OpenStore
from callboard.supervisor.subscribers import Subscriber
from callboard.supervisor.supervisor import Supervisor


class RequestServer:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._cache = supervisor.cache
        self._store = OpenStore(supervisor.cache, supervisor.blobs, supervisor)

    def caller_left(self, peer: Peer) -> None:
        self._supervisor.subscribers.leave_all(peer)

    def from_caller(self, peer: Peer, frame: q.FromCaller) -> None:
        if isinstance(frame, q.Withdraw):
            # Through the cache, so that it cannot overtake the request that it withdraws.
            leave = partial(self._supervisor.subscribers.leave, frame.conversation, peer, frame.id)
            self._cache.open(frame.conversation, lambda _: leave(), lambda _: None)
            return
        try:
            request = frame.unpacked()
        except CallboardError as error:
            self._cache.send(peer, q.CallerResponse.refusing(frame.id, error))
            return

        def respond(outcome: Any) -> None:
            self._cache.send(peer, q.CallerResponse.to(frame.id, request, outcome), about=frame.conversation)

        if self._supervisor.fenced:
            respond(self._supervisor.fenced)
        else:
            subscriber = Subscriber(peer, frame.id, None, frame.after) if frame.wait else None
            Call(self._store, frame.conversation, frame.owner, respond, subscriber).answer(request)
