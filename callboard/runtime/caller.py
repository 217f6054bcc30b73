"""The caller's end of the links: it repeats each request, through any restart, until it is answered."""

import asyncio
import logging
import os
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

from callboard.cluster.hosts import Handle
from callboard.cluster.links.link import Link
from callboard.cluster.on_ray.forks import INHERITED
from callboard.messages.blobs import PREFIX, BlobClient, Held
from callboard.messages.caller_frames import (
    Accepted,
    CallerRequest,
    CallerResponse,
    Delta,
    Notice,
    ToCaller,
    Withdraw,
)
from callboard.messages.errors import CallboardError, ClusterError, Problem, StoreError
from callboard.messages.events import Event
from callboard.messages.ownership import UNCONFINED, Ownership
from callboard.messages.peers import shard_of
from callboard.messages.requests import R, Request, Retry, Send, Wait
from callboard.messages.values import new_id
from callboard.runtime.entry_swap import with_entries
from callboard.runtime.reading.drafts import Drafts

log = logging.getLogger("callboard")

_BUFFERED_EVENTS = 2_000
_OUTAGE_SECONDS = 300
_UPLOADS = 5
_LARGE_BYTES = 600_000
_LOST = StoreError(
    "The store has lost its newest commits, as happens in a failover, and with them this message or events "
    "that were already given. Read the conversation again, and send again what it lacks."
)


@dataclass(slots=True, eq=False)
class _Pending:
    link: Link
    conversation: str
    ask: Request[Any]
    after: int | None = None
    wait: bool = True
    whose: Ownership = UNCONFINED
    id: int = -1
    arrived: asyncio.Event = field(default_factory=asyncio.Event)
    events: deque[Event | None] = field(default_factory=deque)
    """None marks a new connection, after which unfinished text comes again from its start."""
    response: CallerResponse | None = None
    blobs: Held = field(default_factory=dict)
    lacks: tuple[str, ...] = ()
    """The blobs to upload before the request is made again."""
    uploads: int = 0
    rests_on: int | None = None
    """The shard's position when it last said that the message or an event was stored."""


class Caller:
    def __init__(self, shards: Sequence[Handle], check_shard: Callable[[int], Awaitable[None]]) -> None:
        self._links = self._connect(shards)
        self._pending: dict[int, _Pending] = {}
        self._ids = count()
        self._blobs = BlobClient(self.ask)
        self._closed = False
        self._pid = os.getpid()
        self._check_shard = check_shard
        self._watchdog = asyncio.create_task(self._give_up_on_lost_shards())

    def _connect(self, shards: Sequence[Handle]) -> list[Link]:
        id = new_id("caller")
        return [
            Link(shard, id, "caller", on_connect=self._repeat, on_frame=self._receive) for shard in shards
        ]

    async def relink(self, shards: Sequence[Handle]) -> None:
        """Turn to the shards of a new deployment, which may be more or fewer."""
        old, self._links = self._links, self._connect(shards)
        for pending in self._pending.values():
            pending.link, pending.rests_on = self._link(pending.conversation), None
        await asyncio.gather(*(link.close() for link in old))

    async def ask(
        self, conversation: str, request: Request[R], *, wait: bool = True, whose: Ownership = UNCONFINED
    ) -> R:
        pending = await self._prepare(conversation, request, None, wait, whose)
        try:
            while not pending.response:
                await self._wait_for_news(pending)
        finally:
            self._withdraw(pending)
        is_large = len(pending.response.result or b"") > _LARGE_BYTES
        unpack = partial(pending.response.result_of, request)
        result = await asyncio.to_thread(unpack) if is_large else unpack()
        if PREFIX.encode() not in (pending.response.result or b""):
            return result
        return await with_entries(result, partial(self._blobs.whole, conversation, held=pending.blobs))

    def _one_id_of_each_shard(self) -> list[str]:
        """A request goes to the shard of its conversation."""
        shards = len(self._links)
        return [next(id for id in map(str, count()) if shard_of(id, shards) == n) for n in range(shards)]

    async def ask_every_shard(self, request: Request[R], whose: Ownership = UNCONFINED) -> list[R]:
        return await asyncio.gather(
            *(self.ask(id, request, whose=whose) for id in self._one_id_of_each_shard())
        )

    async def ask_any_shard(self, request: Request[R], whose: Ownership = UNCONFINED) -> R:
        asking = [
            asyncio.create_task(self.ask(id, request, whose=whose)) for id in self._one_id_of_each_shard()
        ]
        try:
            return await next(iter(asyncio.as_completed(asking)))
        finally:
            for task in asking:
                task.cancel()

    async def follow(
        self,
        conversation: str,
        request: Request[Any],
        after: int,
        drafts: Drafts,
        whose: Ownership = UNCONFINED,
    ) -> AsyncGenerator[Event]:
        """The events past `after`, and last the turn's ending, if the request concerns one turn."""
        pending = await self._prepare(conversation, request, after, True, whose)
        try:
            while pending.events or not pending.response:
                if not pending.events:
                    await self._wait_for_news(pending)
                    continue
                for event in drafts.take(pending.events.popleft()):
                    if event.entry and event.entry.attachments:
                        event = await with_entries(event, partial(self._blobs.whole, conversation, held={}))
                    yield event
        finally:
            self._withdraw(pending)
        for event in drafts.finish(pending.response.result_of(request)):
            yield event

    async def _prepare(
        self, conversation: str, ask: Request[Any], after: int | None, wait: bool, whose: Ownership
    ) -> _Pending:
        pending = _Pending(self._link(conversation), conversation, ask, after, wait, whose)
        pending.ask = await with_entries(ask, partial(self._blobs.by_reference, held=pending.blobs))
        return pending

    async def _wait_for_news(self, pending: _Pending) -> None:
        if pending.lacks:
            if (uploads := pending.uploads + 1) > _UPLOADS:
                raise ClusterError(
                    f"The supervisor lost the message's attachments {_UPLOADS} times. Send it again."
                )
            uploader = BlobClient(partial(self.ask, whose=pending.whose))  # So that a purge knows whose.
            for reference in pending.lacks:
                await uploader.upload(pending.conversation, pending.blobs[reference])
            pending.lacks, pending.uploads = (), uploads
        if pending.id not in self._pending:  # It is new, has lacked a blob, or its slow reader has caught up.
            self._open(pending)
        pending.arrived.clear()
        if not pending.response:
            await pending.arrived.wait()

    def _link(self, conversation: str) -> Link:
        return self._links[shard_of(conversation, len(self._links))]

    def _open(self, pending: _Pending) -> None:
        if self._closed:
            raise ClusterError("This runtime has been closed.")
        if self._pid != os.getpid():
            raise ClusterError(INHERITED)
        if self._watchdog.get_loop() is not asyncio.get_running_loop():
            raise ClusterError(
                "This Runtime was opened on another event loop. Open it on the loop that uses it, "
                "or share a BlockingRuntime, which any thread may call."
            )
        pending.id, pending.link = next(self._ids), self._link(pending.conversation)
        if pending.after and pending.rests_on is None:
            pending.rests_on = pending.link.position
        self._pending[pending.id] = pending
        self._send(pending)

    def _send(self, pending: _Pending) -> None:
        if pending.link.has_lost(pending.rests_on):
            pending.events.clear()
            self._receive(pending.link, CallerResponse(id=pending.id, problem=Problem.of(_LOST)))
            return
        if pending.after is not None:
            pending.events.append(None)
        request = CallerRequest.of(
            pending.id,
            pending.conversation,
            pending.ask,
            after=pending.after,
            wait=pending.wait,
            **pending.whose._asdict(),
        )
        pending.link.send(request)

    def _withdraw(self, pending: _Pending) -> None:
        if self._pending.pop(pending.id, None):
            pending.link.send(Withdraw(id=pending.id, conversation=pending.conversation))

    def _repeat(self, link: Link) -> None:
        for pending in list(self._pending.values()):
            if pending.link is link:
                self._send(pending)

    def _receive(self, link: Link, frame: ToCaller | Delta) -> None:
        if not (pending := self._pending.get(frame.id)):
            return
        if isinstance(frame, Delta):
            _, turn, agent, assignment, delta = frame
            self._add(
                pending, (Event(type="text", turn=turn, agent=agent, assignment=assignment, delta=delta),)
            )
            return
        if isinstance(frame, Accepted) or (isinstance(frame, Notice) and frame.events[-1].seq):
            pending.rests_on = link.position
        if isinstance(frame, Accepted):
            if isinstance(pending.ask, Send | Retry):
                pending.ask = Wait(turn=pending.ask.turn)
            return
        if isinstance(frame, Notice):
            self._add(pending, frame.events)
        else:
            pending.arrived.set()
            pending.response, pending.lacks = None if frame.lacks else frame, frame.lacks or ()
            del self._pending[frame.id]

    def _add(self, pending: _Pending, events: tuple[Event, ...]) -> None:
        pending.arrived.set()
        pending.events += events
        pending.after = events[-1].seq or pending.after
        if len(pending.events) > _BUFFERED_EVENTS:
            self._withdraw(pending)  # The journal keeps the rest until the reader wants it.

    async def _give_up_on_lost_shards(self) -> None:
        outages: dict[Link, int] = {}
        while True:
            await asyncio.sleep(1)
            outages = {link: 0 if link.is_up else outages.get(link, 0) + 1 for link in self._links}
            for number, link in enumerate(outages):
                try:
                    if bug := link.bug:
                        log.error("The link to a supervisor met an unexpected error", exc_info=bug)
                        link.restart()
                        raise CallboardError(f"The answer was lost to a bug in Callboard ({bug!r:.200}).")
                    if outages[link] > _OUTAGE_SECONDS:
                        raise ClusterError(
                            f"The supervisor has been out of reach for {_OUTAGE_SECONDS} seconds."
                        )
                    if outages[link]:
                        await self._check_shard(number)
                except CallboardError as error:
                    self._fail(link, error)

    def _fail(self, link: Link, error: CallboardError) -> None:
        for pending in [pending for pending in self._pending.values() if pending.link is link]:
            self._receive(link, CallerResponse(id=pending.id, problem=Problem.of(error)))

    async def close(self) -> None:
        self._closed = True
        self._watchdog.cancel()
        for link in self._links:
            self._fail(
                link, ClusterError("The runtime was closed. Open turns go on when one next opens the store.")
            )
            await link.close()
