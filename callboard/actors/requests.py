"""An agent's requests for the parts of blobs. Each is repeated, through any restart, until it is answered."""

import asyncio
from collections.abc import Sequence
from itertools import count

from callboard.messages.peers import Uplink, shard_of
from callboard.messages.requests import CallerRequest, CallerResponse, R, Request


class Requests:
    def __init__(self) -> None:
        self.uplinks: Sequence[Uplink] = ()
        self._pending: dict[int, tuple[Uplink, CallerRequest, asyncio.Future[CallerResponse]]] = {}
        self._ids = count()

    async def ask(self, conversation: str, request: Request[R]) -> R:
        uplink = self.uplinks[shard_of(conversation, len(self.uplinks))]
        frame = CallerRequest.of(next(self._ids), conversation, request)
        answered: asyncio.Future[CallerResponse] = asyncio.get_running_loop().create_future()
        self._pending[frame.id] = (uplink, frame, answered)
        uplink.send(frame)
        try:
            return (await answered).result_of(request)
        finally:
            del self._pending[frame.id]

    def receive(self, response: CallerResponse) -> None:
        if (pending := self._pending.get(response.id)) and not pending[2].done():
            pending[2].set_result(response)

    def repeat(self, uplink: Uplink) -> None:
        for way, request, _ in self._pending.values():
            if way is uplink:
                uplink.send(request)
