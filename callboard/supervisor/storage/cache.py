"""The conversations in memory, and the journal behind them.

Records are applied at once and committed in groups. Nothing leaves the supervisor except through
`send`, which holds it back until every record before it is durable.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import fields
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from callboard.journal.base import (
    Journal,
    LostCommits,
    Rejected,
    Replaced,
    Unavailable,
)
from callboard.journal.records import Record
from callboard.journal.writes import BlobRow, Erasure, Write
from callboard.messages import blobs
from callboard.messages.bounds import UNLISTED
from callboard.messages.caller_frames import Accepted, CallerResponse
from callboard.messages.errors import StoreError, described
from callboard.messages.events import Waiting
from callboard.messages.peers import Frame, Peer
from callboard.supervisor.routing.apply import apply, replay
from callboard.supervisor.routing.state import State
from callboard.supervisor.storage import snapshots
from callboard.supervisor.storage.cached_conversation import CachedConversation
from callboard.supervisor.storage.inbox_changes import InboxChanges
from callboard.supervisor.storage.loading import Loader, Outcome, because_of
from callboard.supervisor.storage.next_commit import NextCommit
from callboard.supervisor.storage.readers import Reader

T = TypeVar("T")
log = logging.getLogger("callboard")

SNAPSHOT_ROWS = 32
"""A snapshot is worth writing once it saves reading so many rows."""
_PAUSE_AFTER_FAILURE = 0.5
_PROBE = f"{UNLISTED}probe"


class HeldFrame(NamedTuple):
    peer: Peer
    frame: Frame
    urgent: bool
    conversation: str | None
    instead: Callable[[], None] | None = None
    """Gives another answer, if the commit that this one rests on fails."""


LoadWaiter = tuple[Callable[[CachedConversation], None], Callable[[StoreError], None]]


class ConversationCache:
    def __init__(
        self,
        journal: Journal,
        thread: Executor,
        new_thread: Callable[[], Executor] | None = None,
        *,
        on_load: Callable[[CachedConversation], None] = lambda _: None,
        on_flush: Callable[[CachedConversation], None] = lambda _: None,
        on_failure: Callable[[StoreError, list[HeldFrame]], None] = lambda *_: None,
        on_bug: Callable[[CachedConversation, Exception], None] | None = None,
        on_set_aside: Callable[[str, StoreError, list[HeldFrame]], None] = lambda *_: None,
        is_read_only: bool = False,
    ) -> None:
        self.conversations: dict[str, CachedConversation] = {}
        self.journal = journal
        self.bug: BaseException | None = None
        """An error outside the work for any one conversation. The shard must restart after one."""
        self.refused: dict[str, StoreError] = {}
        """The conversations that are not to be loaded for now."""
        self.resets = 0
        """How often all of memory was dropped. What was read before a reset must not be used after it."""
        self.failure: StoreError | None = None
        """Why the last commit failed, until one succeeds."""
        self.feed_mark = journal.feed_number
        self.fed = asyncio.Event()
        """Set, and replaced, when a commit has added to the feed."""
        self.inbox_changes = InboxChanges()
        self._thread = thread
        self._readers = [Reader(journal, new_thread(), self.blocking) for _ in "12"] if new_thread else []
        """A turn may wait for the first, so whatever can take long goes to the last."""
        self._committing: list[Write] = []
        self._is_holding = False
        """Whether frames wait for the commit that is under way."""
        self._is_read_only = is_read_only
        self._on_load, self._on_flush, self._on_failure = on_load, on_flush, on_failure
        self._on_bug, self._on_set_aside = on_bug, on_set_aside
        self._current: str | None = None
        """The conversation whose work is being done."""
        self._loader: Loader[LoadWaiter] = Loader(self._fetch, self.read, self.spawn, self._take_in)
        self._touched: dict[CachedConversation, None] = {}
        self._next = NextCommit()
        self._outbox: list[HeldFrame] = []
        self._waiters: dict[asyncio.Future[None], str | None] = {}
        self._work = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    def for_reading(self) -> "ConversationCache":
        """One that shows only what is committed, through the same connections."""
        other = ConversationCache(self.journal, self._thread, is_read_only=True)
        other._readers, other._tasks = self._readers, self._tasks
        return other

    def blocking(self, function: Callable[..., T], *args: Any) -> "asyncio.Future[T]":
        done = asyncio.get_running_loop().run_in_executor(self._thread, function, *args)
        if self.journal.positions.stored is not None:
            done.add_done_callback(self._notice_loss)
        return done

    async def read(self, function: Callable[..., T], *args: Any, is_quick: bool = False) -> T:
        """Calls `function` with a journal and the arguments, where it holds up no commit."""
        if not self._readers:
            return await self.blocking(function, self.journal, *args)
        return await self._readers[0 if is_quick else -1](function, *args)

    def _notice_loss(self, _: object) -> None:
        if self.journal.positions.has_lost:
            self._work.set()

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)

    def _reap(self, task: "asyncio.Task[None]") -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            self.bug = self.bug or task.exception()

    def guard(
        self,
        cached: CachedConversation,
        work: Callable[[CachedConversation], object],
        *,
        can_go_on: bool = True,
    ) -> None:
        """The boundary around all work for one conversation. A bug in it goes no further.

        It ends the conversation's open work. If that fails too, or it cannot go on, it is set aside.
        """
        id = cached.state.id
        if self.conversations.get(id) is not cached:  # It has been set aside.
            return
        outer, self._current = self._current, id
        try:
            work(cached)
        except Exception as bug:
            log.exception("Conversation %r met a bug in Callboard", id)
            try:
                if not (self._on_bug and can_go_on):
                    raise
                self._on_bug(cached, bug)
            except Exception:
                self.set_aside(id, because_of(id, bug))
        finally:
            self._current = outer

    def set_aside(self, conversation: str, error: StoreError, in_commit: Iterable[HeldFrame] = ()) -> None:
        """Drop a conversation from memory, with all that is not yet durable of it."""
        log.error("%s", error)
        if cached := self.conversations.pop(conversation, None):
            self._touched.pop(cached, None)
        self._next.drop(conversation)
        unsent = [held for held in (*in_commit, *self._outbox) if held.conversation == conversation]
        self._outbox = [held for held in self._outbox if held.conversation != conversation]
        for waiter in [waiter for waiter, about in self._waiters.items() if about == conversation]:
            del self._waiters[waiter]
            _settle(waiter, error)
        self._on_set_aside(conversation, error, unsent)

    def open(
        self,
        conversation: str,
        use: Callable[[CachedConversation], None],
        refuse: Callable[[StoreError], None],
    ) -> None:
        """Call `use` with the conversation: now, or once it is loaded and earlier callers have had it."""
        if cached := self.conversations.get(conversation):
            self._touch(cached)
            self.guard(cached, use)
        elif conversation in self.refused:
            refuse(self.refused[conversation])
        else:
            self._loader.load(conversation, (use, refuse))

    def _fetch(self, function: Callable[[Journal, list[str]], Any], ids: list[str]) -> Awaitable[Any]:
        if self._committing and not {write.conversation for write in self._committing}.isdisjoint(ids):
            return self.blocking(function, self.journal, ids)  # Behind that commit.
        return self.read(function, ids, is_quick=True)

    def _take_in(self, conversation: str, loaded: Outcome, waiters: list[LoadWaiter]) -> None:
        if isinstance(loaded, StoreError):
            for _, refuse in waiters:
                refuse(loaded)
            return
        references = {text: reference for reference, text in loaded.texts.items()}
        cached = CachedConversation(loaded.state, loaded.rows, loaded.covered, references)
        cached.fed, cached.waiting = len(loaded.state.events), loaded.waiting
        cached.had_blobs = loaded.has_blobs
        self.conversations[conversation] = cached
        self.snapshot(cached)
        self._touch(cached)
        self.guard(cached, self._on_load)
        for use, refuse in waiters:
            self.open(conversation, use, refuse)

    async def loaded(self) -> None:
        """Wait for the conversations that are being loaded now."""
        await self._loader.finished()

    def blank(self, conversation: str) -> CachedConversation:
        """Stands in for a conversation that cannot be loaded, in order to erase it."""
        return self.conversations.setdefault(conversation, CachedConversation(State(conversation), 0))

    def record(self, cached: CachedConversation, record: Record) -> None:
        apply(cached.state, record)
        cached.unwritten.append(record)
        self._touch(cached)

    def fill(self, cached: CachedConversation, records: Iterable[Record]) -> None:
        """A fork, whose copied events are no news to the feed."""
        try:
            for record in records:
                self.record(cached, record)
        except Exception:
            self.take_back(cached, 0)
            raise
        cached.fed = len(cached.state.events)

    def take_back(self, cached: CachedConversation, kept: int) -> None:
        """Undo all but the first `kept` unwritten records. It waits for the journal, so is for bugs alone."""
        rows: list[list[Record]] = []
        with suppress(StoreError):
            rows = self._thread.submit(self.journal.read, cached.state.id).result() if cached.rows else []
        if len(rows) != cached.rows:
            raise RuntimeError("The store has failed as well, so only a restart can restore the state.")
        del cached.unwritten[kept:]
        restored = replay(cached.state.id, chain(*rows, cached.unwritten))
        for part in fields(State):  # In place, as others hold on to the state.
            setattr(cached.state, part.name, getattr(restored, part.name))

    def erase(self, cached: CachedConversation) -> None:
        id = cached.state.id
        self.refused.pop(id, None)
        self.inbox_changes.before_erasure(id, cached.state.tenant)
        cached.state, cached.rows, cached.covered, cached.listed_as = State(id), 0, 0, None
        cached.references, cached.unwritten, cached.fed, cached.waiting = {}, [], 0, Waiting()
        self._next.drop(id)
        self._next.add(Erasure(id))
        self._touch(cached)

    def remove_unused_blobs(self, cached: CachedConversation) -> None:
        self._next.remove_unused_blobs(cached)
        self._work.set()

    def write(self, write: Write) -> None:
        """Add to the next commit."""
        self._next.add(write)
        self._work.set()

    def snapshot(self, cached: CachedConversation) -> bool:
        """Says whether that was worth it. All its records must have been flushed."""
        if cached.rows - cached.covered < SNAPSHOT_ROWS or self._is_read_only or self.failure:
            return False
        # Where no record had a long string, the snapshot need not be searched for any.
        refer = partial(self._next.refer, cached) if cached.references else None
        try:
            self.write(snapshots.take(cached.state, cached.rows, refer))
        except Exception:  # The records can stand in for it.
            log.exception("No snapshot could be made of conversation %r", cached.state.id)
        cached.covered = cached.rows
        return True

    def _flush(self, cached: CachedConversation) -> None:
        if cached.unwritten:
            self._next.add_records(cached)
        self._on_flush(cached)

    def send(
        self,
        peer: Peer,
        frame: Frame,
        *,
        urgent: bool = True,
        about: str | None = None,
        instead: Callable[[], None] | None = None,
    ) -> None:
        self._outbox.append(HeldFrame(peer, frame, urgent, about or self._current, instead))
        self._work.set()

    def send_text(self, peer: Peer, frame: Frame) -> None:
        """It rests on no record, so it waits only if it would overtake a frame that does."""
        if self._outbox or self._is_holding:
            self.send(peer, frame)
        else:
            peer.send(frame)

    def _touch(self, cached: CachedConversation) -> None:
        if not self._is_read_only:
            self._touched[cached] = None
            self._work.set()

    def is_clean(self, cached: CachedConversation) -> bool:
        return cached not in self._touched

    def committed(self) -> "asyncio.Future[None]":
        """Done once everything recorded so far is durable, and failed if it cannot be made so."""
        waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiters[waiter] = self._current
        self._work.set()
        return waiter

    async def settled(self) -> None:
        """Wait for the next commit, whatever comes of it."""
        with suppress(StoreError):
            await self.committed()

    def try_writing(self) -> None:
        """After a failure, find out whether the store has room again."""
        self.write(BlobRow(_PROBE, "", 0, "." * blobs.PART))

    async def commit_forever(self) -> None:
        while await self._work.wait() and not self.bug:
            self._work.clear()
            touched, self._touched = self._touched, {}
            for cached in touched:
                self.guard(cached, self._flush, can_go_on=False)
            writes = self._next.take()
            outbox, waiters, self._outbox, self._waiters = self._outbox, self._waiters, [], {}
            self._is_holding = bool(outbox)
            try:
                if writes:
                    self._committing = writes
                    for id, error in (await self._commit(writes)).items():
                        self.set_aside(id, error, outbox)
                        outbox = [held for held in outbox if held.conversation != id]
                        for waiter in [waiter for waiter, about in waiters.items() if about == id]:
                            del waiters[waiter]
                            _settle(waiter, error)
                    self._after_commit(writes)
                elif self._must_confirm(outbox):
                    await self.blocking(self.journal.confirm)
            except Replaced:
                raise
            except StoreError as error:
                # Memory is now ahead of the journal, so all of it goes, as in a crash.
                if str(error) != str(self.failure):
                    log.error("%s", error)
                self.failure, self._committing = error, []
                unsent, self._outbox, self._touched = outbox + self._outbox, [], {}
                self._next = NextCommit()
                self.conversations.clear()
                self.resets += 1
                for waiter in waiters | self._waiters:
                    _settle(waiter, error)
                self._waiters = {}
                self._on_failure(error, unsent)
                if isinstance(error, LostCommits):
                    self._loader.abandon()
                    await self.blocking(self.journal.resume)
                else:
                    await asyncio.sleep(_PAUSE_AFTER_FAILURE)
            else:
                self._is_holding = False
                for held in outbox:
                    held.peer.send(held.frame, urgent=held.urgent)
                for waiter in waiters:
                    _settle(waiter)

    def _after_commit(self, writes: list[Write]) -> None:
        self._committing = []
        # A small commit may fit where the next does not, so only the probe shows that there is room.
        if self.failure and (
            isinstance(self.failure, Unavailable) or any(w.conversation == _PROBE for w in writes)
        ):
            self.failure = None
            self.write(Erasure(_PROBE))
        self.inbox_changes.after_commit(writes)
        if self.feed_mark != self.journal.feed_number:
            self.feed_mark = self.journal.feed_number
            self.fed.set()
            self.fed = asyncio.Event()

    async def _commit(self, writes: list[Write]) -> dict[str, StoreError]:
        """Gives the conversations whose rows the store rejects. All others are committed."""
        with suppress(Rejected):
            await self.blocking(self._write_all, writes)
            return {}
        groups: dict[str | int, list[Write]] = {}
        for number, write in sorted(enumerate(writes), key=lambda pair: pair[1].conversation is not None):
            groups.setdefault(write.conversation or number, []).append(write)
        rejected: dict[str, StoreError] = {}
        for owner, group in groups.items():
            try:
                await self.blocking(self._write_all, group)
            except Rejected as error:
                if isinstance(owner, str):
                    rejected[owner] = StoreError(
                        f"The newest step of conversation {owner!r} is lost. {error}"
                    )
                else:
                    log.error("%s", error)
        return rejected

    def _write_all(self, writes: list[Write]) -> None:
        try:
            self.journal.write(writes)
        except StoreError:
            raise
        except Exception as bug:
            log.exception("A commit met a bug in Callboard")
            raise Rejected(f"Its commit met {described(bug)}") from None

    def _must_confirm(self, outbox: list[HeldFrame]) -> bool:
        """An answer from memory, as to a message that is sent again, holds only if the store agrees."""
        positions = self.journal.positions
        return positions.stored is not None and (
            positions.has_lost
            or any(
                isinstance(frame, Accepted) or (isinstance(frame, CallerResponse) and not frame.problem)
                for _, frame, *_ in outbox
            )
        )

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for reader in self._readers:
            await reader.close()
        await self.blocking(self.journal.close)
        self._thread.shutdown(wait=False)


def _settle(waiter: "asyncio.Future[None]", error: StoreError | None = None) -> None:
    if not waiter.done():  # Whoever waited may have been cancelled.
        waiter.set_exception(error) if error else waiter.set_result(None)
