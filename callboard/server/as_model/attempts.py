"""Finding the first attempt of a request that has no `Idempotency-Key`, or one that could be guessed.

Equal requests may be one caller's retries or several callers' own. So each attempt is recorded in the
store before its message is sent, with whether its answer was taken. A retry joins an attempt only if no other
can be its own. If that cannot be told, and tools may have run, it is refused.
"""

import asyncio
import os
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal, Self

from pydantic import BaseModel
from starlette.requests import Request

from callboard.messages.errors import CallboardError
from callboard.requests import Place, TurnOutline
from callboard.runtime.runtime import Runtime
from callboard.server import bookmarks
from callboard.server.context import context_of, requester_of
from callboard.server.errors import HttpRefusal
from callboard.server.middleware import address_of
from callboard.server.requester import Requester
from callboard.server.stored_events import outlines

State = Literal["connected", "unanswered", "over"]

_REMEMBERED_SECONDS = 3_600
_LONGEST_BACKOFF_SECONDS = 120
_MOST_SEARCHED = 50
_POLLS = 20
_POLL_SECONDS = 0.1
_START = secrets.token_hex(8)


class _Record(BaseModel):
    state: State
    at: float
    sender: str
    server: str


@dataclass(frozen=True)
class _Attempt:
    place: Place
    record: _Record
    turn: TurnOutline | None
    """None if its message has not been stored."""

    @property
    def may_have_effects(self) -> bool:
        if not self.turn:
            return self.record.state == "connected"
        return not self.turn.ending or self.turn.called_tools


@dataclass(frozen=True)
class Attempts:
    """Those of all requests with this token, this key and this body."""

    runtime: Runtime
    requester: Requester
    name: str
    sender: str
    """A hash of the address and the program that this one comes from."""
    retries: int | None
    """How many attempts came before this one, if the client says so, as OpenAI's do."""
    is_streamed: bool
    lock: asyncio.Lock
    """Held from looking for an attempt to recording one."""

    @classmethod
    async def read(cls, request: Request, *, is_streamed: bool) -> Self:
        context, requester, headers = context_of(request), requester_of(request), request.headers
        body, key = (await request.body()).decode(), headers.get("idempotency-key")
        name = requester.digest("attempts", requester.name, request.url.path.rpartition("/")[2], key, body)
        sender = requester.digest(name, address_of(request.scope), headers.get("user-agent"))
        count = headers.get("x-stainless-retry-count", "")[:9]
        lock = context.attempt_locks.setdefault(name, asyncio.Lock())
        # A key counts here only if it is too short to be a secret. It still says that a repeat is a retry.
        retries = 1 if key else int(count) if count.isdecimal() else None
        return cls(context.runtime, requester, name, sender, retries, is_streamed, lock)

    async def add(self, place: Place) -> None:
        """The conversation must exist, or the store would drop its bookmarks."""
        before = await bookmarks.find(self.runtime, self.name)
        writes = [self._write(place, "connected")]
        if before and before != place:
            writes.append(bookmarks.mark(self.runtime, self._key("before", place), before))
        await asyncio.gather(*writes, bookmarks.mark(self.runtime, self.name, place))

    async def end(self, place: Place, state: State) -> None:
        with suppress(CallboardError):  # Without this record, a retry is refused at worst.
            await self._write(place, state)

    async def find(self, *, is_kept_apart: bool) -> Place | None:
        """The attempt that this request repeats, or None if it may run as a new one."""
        if self.retries == 0:
            return None
        found = await self._suspects()
        for _ in range(_POLLS):  # A retry can be quicker than the news that its client hung up.
            if all(one.record.state != "connected" for one in found):
                break
            await asyncio.sleep(_POLL_SECONDS)
            found = await self._suspects()
        match [one for one in found if one.record.state != "over"]:
            case [one] if len(found) < _MOST_SEARCHED and self._may_join(one, is_kept_apart):
                await self._write(one.place, "connected")
                return one.place
        if any(one.may_have_effects for one in found):
            raise HttpRefusal(
                409,
                "AmbiguousRetry",
                "This looks like a retry of a request that may have run tools, but it could also be another "
                "caller's, so nothing was run. To make a request safe to repeat, send a new UUID "
                "as its Idempotency-Key.",
            )
        return None

    def _may_join(self, one: _Attempt, is_kept_apart: bool) -> bool:
        if one.record.sender != self.sender:
            return False
        if is_kept_apart:
            return True
        # Others hold this token too. They must not get a conversation whose id someone may have been told,
        # as the head of a stream and an error tell it.
        has_failed = one.turn is not None and one.turn.ending in ("failed", "cancelled")
        return (
            one.record.state == "unanswered" and bool(self.retries) and not (self.is_streamed or has_failed)
        )

    async def _suspects(self) -> list[_Attempt]:
        """The attempts that this request could be a retry of."""
        found = []
        async for place, record in self._recent():
            # A client that does not mark its retries is taken to retry only when it has just lost an answer.
            has_just_lost = record.state == "unanswered" and _age(record) < _LONGEST_BACKOFF_SECONDS
            if self.retries or (has_just_lost and record.sender == self.sender):
                turns = await outlines(self.requester.conversation(self.runtime, place.conversation))
                found.append(_Attempt(place, record, turns.get(place.turn)))
        return found if self.retries else [one for one in found if one.may_have_effects]

    async def _recent(self) -> AsyncIterator[tuple[Place, _Record]]:
        """Newest first."""
        key, seen = self.name, set[Place]()
        while len(seen) < _MOST_SEARCHED and (place := await bookmarks.find(self.runtime, key)):
            stored = await bookmarks.find(self.runtime, self._key("record", place))
            if place in seen or not (stored and stored.question):
                return
            if _age(record := _Record.model_validate_json(stored.question)) > _REMEMBERED_SECONDS:
                return
            if record.state == "unanswered" and _age(record) > _LONGEST_BACKOFF_SECONDS:
                record = record.model_copy(update={"state": "over"})  # Its client has given up.
            # A runtime that is not attached has its store to itself, so any other server has ended.
            if record.state == "connected" and record.server != _server() and self.runtime.team:
                record = record.model_copy(update={"state": "unanswered"})
            yield place, record
            seen.add(place)
            key = self._key("before", place)

    async def _write(self, place: Place, state: State) -> None:
        record = _Record(state=state, at=time.time(), sender=self.sender, server=_server())
        stored = replace(place, question=record.model_dump_json())
        await bookmarks.mark(self.runtime, self._key("record", place), stored)

    def _key(self, kind: str, place: Place) -> str:
        return self.requester.digest(kind, self.name, place.conversation, place.turn)


def _age(record: _Record) -> float:
    return time.time() - record.at


def _server() -> str:
    """Workers that were forked from one process share what it imported."""
    return f"{_START} {os.getpid()}"
