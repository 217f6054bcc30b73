"""An agent's requests for the parts of blobs. Each is repeated, through any restart, until it is answered."""

import asyncio
from collections.abc import Sequence
from itertools import count

from callboard.messages.peers import Uplink, shard_of
from callboard.messages.requests import Ask, CallerRequest, CallerResponse


class Requests:
    def __init__(self) -> None:
        self.uplinks: Sequence[Uplink] = ()
        self._pending: dict[int, tuple[Uplink, CallerRequest, asyncio.Future[CallerResponse]]] = {}
        self._ids = count()

    async def ask(self, conversation: str, ask: Ask) -> CallerResponse:
        uplink = self.uplinks[shard_of(conversation, len(self.uplinks))]
        request = CallerRequest(id=next(self._ids), conversation=conversation, ask=ask)
        answered: asyncio.Future[CallerResponse] = asyncio.get_running_loop().create_future()
        self._pending[request.id] = (uplink, request, answered)
        uplink.send(request)
        try:
            response = await answered
        finally:
            del self._pending[request.id]
        if response.problem:
            raise response.problem.error()
        return response

    def receive(self, response: CallerResponse) -> None:
        if (pending := self._pending.get(response.id)) and not pending[2].done():
            pending[2].set_result(response)

    def repeat(self, uplink: Uplink) -> None:
        for way, request, _ in self._pending.values():
            if way is uplink:
                uplink.send(request)
