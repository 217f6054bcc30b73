"""The conversations in memory, and the journal behind them.

Records are applied at once and committed in groups. Nothing leaves the supervisor except through
`send`, which holds it back until every record before it is durable.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, field, fields
from itertools import chain
from typing import Any, TypeVar

from callboard.messages.errors import StoreError
from callboard.messages.peers import Peer
from callboard.messages.values import Value
from callboard.supervisor.journal.base import Journal, Replaced, Write
from callboard.supervisor.journal.records import RECORDS, Record
from callboard.supervisor.routing.apply import apply, replay
from callboard.supervisor.routing.approvals import next_expiry
from callboard.supervisor.routing.state import State

T = TypeVar("T")
log = logging.getLogger("callboard")

_PAUSE_AFTER_FAILURE = 0.5


@dataclass(slots=True, eq=False)
class Live:
    """A conversation in memory."""

    state: State
    rows: int
    unwritten: list[Record] = field(default_factory=list)
    erased: bool = False
    listed_as: object = None
    """Changes whenever the conversation's summary is worth writing again."""


Parcel = tuple[Peer, Value, bool]
Task = tuple[Callable[[Live], None], Callable[[StoreError], None]]


class Ledger:
    def __init__(
        self,
        journal: Journal,
        thread: Executor,
        *,
        on_load: Callable[[Live], None],
        on_flush: Callable[[Live], None],
        on_failure: Callable[[StoreError, list[Parcel]], None],
    ) -> None:
        self.live: dict[str, Live] = {}
        self.journal = journal
        self.bug: BaseException | None = None
        """An error that nothing here expects. Memory is in doubt after one, so the shard must restart."""
        # One thread, so that a read always sees the writes that were started before it.
        self._thread = thread
        self._on_load, self._on_flush, self._on_failure = on_load, on_flush, on_failure
        self._loading: dict[str, list[Task]] = {}
        self._touched: dict[Live, None] = {}
        self._outbox: list[Parcel] = []
        self._waiters: list[asyncio.Future[None]] = []
        self._work = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    def blocking(self, function: Callable[..., T], *args: Any) -> "asyncio.Future[T]":
        return asyncio.get_running_loop().run_in_executor(self._thread, function, *args)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)

    def _reap(self, task: "asyncio.Task[None]") -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            self.bug = self.bug or task.exception()

    def open(
        self, conversation: str, use: Callable[[Live], None], refuse: Callable[[StoreError], None]
    ) -> None:
        """Call `use` with the conversation: now, or once it is loaded and earlier callers have had it."""
        if live := self.live.get(conversation):
            self._touch(live)
            use(live)
        elif conversation in self._loading:
            self._loading[conversation].append((use, refuse))
        else:
            self._loading[conversation] = [(use, refuse)]
            self.spawn(self._load(conversation))

    async def _load(self, conversation: str) -> None:
        try:
            rows = await self.blocking(self.journal.read, conversation)
        except StoreError as error:
            for _, refuse in self._loading.pop(conversation):
                refuse(error)
            return
        live = Live(replay(conversation, chain(*rows)), len(rows))
        self.live[conversation] = live
        self._touch(live)
        self._on_load(live)
        for use, _ in self._loading.pop(conversation):
            use(live)

    async def loaded(self) -> None:
        """Wait for the conversations that are being loaded now."""
        loading = list(self._loading)
        while any(conversation in self._loading for conversation in loading):
            await asyncio.sleep(0.005)

    def blank(self, conversation: str) -> Live:
        """Stands in for a conversation that cannot be loaded, in order to erase it."""
        return self.live.setdefault(conversation, Live(State(conversation), 0))

    def record(self, live: Live, record: Record) -> None:
        apply(live.state, record)
        live.unwritten.append(record)
        self._touch(live)

    def take_back(self, live: Live, kept: int) -> None:
        """Undo all but the first `kept` unwritten records. It waits for the journal, so is for bugs alone."""
        rows: list[list[Record]] = []
        with suppress(StoreError):
            rows = self._thread.submit(self.journal.read, live.state.id).result() if live.rows else []
        if len(rows) != live.rows:
            raise RuntimeError("The store has failed as well, so only a restart can restore the state.")
        del live.unwritten[kept:]
        restored = replay(live.state.id, chain(*rows, live.unwritten))
        for part in fields(State):  # In place, as others hold on to the state.
            setattr(live.state, part.name, getattr(restored, part.name))

    def erase(self, live: Live) -> None:
        live.state, live.rows, live.unwritten = State(live.state.id), 0, []
        live.erased, live.listed_as = True, None
        self._touch(live)

    def send(self, peer: Peer, frame: Value, *, urgent: bool = True) -> None:
        self._outbox.append((peer, frame, urgent))
        self._work.set()

    def _touch(self, live: Live) -> None:
        self._touched[live] = None
        self._work.set()

    def is_clean(self, live: Live) -> bool:
        return live not in self._touched

    def committed(self) -> "asyncio.Future[None]":
        """Done once everything recorded so far is durable, and failed if it cannot be made so."""
        self._waiters.append(asyncio.get_running_loop().create_future())
        self._work.set()
        return self._waiters[-1]

    async def commit_forever(self) -> None:
        while await self._work.wait() and not self.bug:
            self._work.clear()
            touched, self._touched = self._touched, {}
            writes = [_flush(live) for live in touched if live.unwritten or live.erased]
            for live in touched:
                self._on_flush(live)
            outbox, waiters, self._outbox, self._waiters = self._outbox, self._waiters, [], []
            try:
                if writes:
                    await self.blocking(self.journal.write, writes)
            except Replaced:
                raise
            except StoreError as error:
                # Memory is now ahead of the journal, so all of it goes, as in a crash.
                log.error("%s", error)
                unsent, self._outbox, self._touched = outbox + self._outbox, [], {}
                self.live.clear()
                for waiter in waiters + self._waiters:
                    waiter.set_exception(error)
                self._waiters = []
                self._on_failure(error, unsent)
                await asyncio.sleep(_PAUSE_AFTER_FAILURE)
            else:
                for peer, frame, urgent in outbox:
                    peer.send(frame, urgent=urgent)
                for waiter in waiters:
                    waiter.set_result(None)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.blocking(self.journal.close)
        self._thread.shutdown(wait=False)


def _flush(live: Live) -> Write:
    state, records, erased = live.state, live.unwritten, live.erased
    live.unwritten, live.erased = [], False
    if not records:
        return Write(state.id, 0, None, erase=True)
    listed_as = (
        state.status,
        state.control,
        len(state.turns),
        len(state.endings),
        state.turn and [*state.turn.approvals],
    )
    summary = None if listed_as == live.listed_as else state.summary()
    live.listed_as = listed_as
    live.rows += 1
    return Write(state.id, live.rows - 1, RECORDS.pack(records), summary, next_expiry(state), erased)
