"""A supervisor shard's end of all its links. A call that finds its connection broken answers None."""

import asyncio
from collections.abc import Callable
from typing import Literal

from callboard.cluster.links.batches import DOWN, POLL_SECONDS, UP, Outbox, Party, Position, Welcome
from callboard.journal.positions import Positions
from callboard.messages.caller_frames import CallerRequest
from callboard.messages.peers import Frame
from callboard.supervisor.requests.serving import RequestServer
from callboard.supervisor.supervisor import Supervisor

_SILENT_SECONDS = 30
_BACKLOG_BYTES = 32_000_000


class LinkConnection:
    def __init__(
        self,
        id: str,
        attempt: int,
        party: Party,
        positions: Positions,
        on_drop: Callable[["LinkConnection"], None],
    ) -> None:
        self.id = id
        self.attempt = attempt
        self.party = party
        self.outbox = Outbox(DOWN[party])
        self.pushes = self.pulls = self.silence = 0
        self.is_open = True
        self._on_drop = on_drop
        self._positions = positions
        self._told: int | None = None

    def send(self, frame: Frame, *, urgent: bool = True) -> None:
        if self.is_open:
            if (position := self._positions.acknowledged) is not None and position != self._told:
                self.outbox.put(Position(at=position), urgent=False)
                self._told = position
            self.outbox.put(frame, urgent=urgent)

    def drop(self) -> None:
        if self.is_open:
            self.is_open = False
            self.outbox.ready.set()
            self.outbox = Outbox(DOWN[self.party])
            self._on_drop(self)


class LinkServer:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._requests = RequestServer(supervisor)
        self._connections: dict[str, LinkConnection] = {}
        supervisor.drop_links = self._drop_all

    def connect(self, id: str, attempt: int, party: Party, seen: int | None = None) -> Welcome | None:
        """`seen` is the newest position that the peer was told of."""
        positions = self._supervisor.cache.journal.positions
        if positions.has_lost:  # Every link is about to be dropped.
            return None
        lost = positions.lost_up_to(seen)
        welcome: Welcome = (lost.start, lost.stop) if lost else True
        if earlier := self._connections.get(id):
            if earlier.attempt >= attempt:
                return welcome if earlier.attempt == attempt else None
            earlier.drop()
        connection = self._connections[id] = LinkConnection(id, attempt, party, positions, self._forget)
        if party == "agent":
            self._supervisor.agent_joined(connection, is_emptied=bool(lost))
        return welcome

    def _drop_all(self) -> None:
        for connection in list(self._connections.values()):
            connection.drop()

    def _forget(self, connection: LinkConnection) -> None:
        del self._connections[connection.id]
        if connection.party == "agent":
            self._supervisor.agent_left(connection)
        else:
            self._requests.caller_left(connection)

    def _find(self, id: str, attempt: int) -> LinkConnection | None:
        connection = self._connections.get(id)
        return connection if connection and connection.attempt == attempt else None

    def push(self, id: str, attempt: int, number: int, batch: bytes) -> Literal[True] | None:
        connection = self._find(id, attempt)
        if not connection or number > connection.pushes:
            return None
        if number == connection.pushes:
            connection.pushes += 1
            for frame in UP[connection.party].unpack_all(batch):
                if connection.party == "caller" or type(frame) is CallerRequest:
                    self._requests.from_caller(connection, frame)
                else:
                    self._supervisor.from_agent(connection, frame)
        return True

    async def pull(self, id: str, attempt: int, number: int) -> bytes | None:
        connection = self._find(id, attempt)
        if not connection or number != connection.pulls:
            return None
        connection.pulls, connection.silence = number + 1, 0
        outbox = connection.outbox
        await outbox.ready.wait()
        return outbox.take()[0] if connection.is_open else None

    async def watch_peers(self) -> None:
        """Answers a pull that has waited long enough, and drops a reader that has vanished or fallen behind.

        Such a reader catches up from the journal.
        """
        try:
            while True:
                await asyncio.sleep(1)
                for connection in list(self._connections.values()):
                    self._look_at(connection)
        finally:  # The shard stops, and its peers must not go on waiting for it.
            for connection in self._connections.values():
                connection.outbox.ready.set()

    @staticmethod
    def _look_at(connection: LinkConnection) -> None:
        connection.silence += 1
        behind = connection.silence > POLL_SECONDS and connection.outbox.size > _BACKLOG_BYTES
        if behind or connection.silence > _SILENT_SECONDS:
            connection.drop()
        elif connection.silence >= POLL_SECONDS:
            connection.outbox.ready.set()
