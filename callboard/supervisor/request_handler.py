"""Answers callers' requests on behalf of one supervisor shard."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from itertools import chain
from typing import Any, assert_never

from callboard.messages import bounds
from callboard.messages import requests as q
from callboard.messages.blobs import references_in
from callboard.messages.errors import Busy, CallboardError, Conflict, NotFound, Problem, StoreError
from callboard.messages.peers import Peer
from callboard.messages.waits import Pending
from callboard.supervisor import store_queries
from callboard.supervisor.cache import CachedConversation
from callboard.supervisor.eraser import Eraser
from callboard.supervisor.journal import records as r
from callboard.supervisor.journal.writes import BlobRow, BookmarkRow
from callboard.supervisor.reads import answer_read
from callboard.supervisor.routing import background, compensation, queries, waits
from callboard.supervisor.routing.deliveries import delivery
from callboard.supervisor.routing.state import State
from callboard.supervisor.search_updates import update_search
from callboard.supervisor.subscribers import Subscriber
from callboard.supervisor.supervisor import Supervisor

_Lookup = q.Browse | q.FindPending | q.ReadFeed | q.GetBlob | q.GetBookmark | q.StoreQuery
"""These need no conversation in memory."""
Answer = Callable[[CachedConversation], None]
_PAUSE = 0.05
_CLEAN_UP_PAUSES = 100


class RequestHandler:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._cache = supervisor.cache
        self._blobs = supervisor.blobs
        self._subscribers = supervisor.subscribers
        self._eraser = Eraser(supervisor)

    def caller_left(self, peer: Peer) -> None:
        self._subscribers.leave_all(peer)

    def from_caller(self, peer: Peer, frame: q.FromCaller) -> None:
        if isinstance(frame, q.Withdraw):
            # Through the cache, so that it cannot overtake the request that it withdraws.
            self._cache.open(
                frame.conversation,
                lambda _: self._subscribers.leave(frame.conversation, peer, frame.id),
                lambda _: None,
            )
        elif self._supervisor.fenced:
            self._refuse(peer, frame.id, self._supervisor.fenced)
        elif isinstance(frame.ask, _Lookup):
            self._later(peer, frame, self._look_up(peer, frame, frame.ask))
        elif isinstance(frame.ask, q.EndPurge):
            self._later(peer, frame, self._answer_after(peer, frame, self._eraser.end_purge(frame.ask.owner)))
        elif isinstance(frame.ask, q.UpdateSearch):
            updating = update_search(self._cache, self._supervisor.owns, self._supervisor.clock())
            self._later(peer, frame, self._answer_after(peer, frame, updating))
        elif isinstance(frame.ask, q.ListDeferring):
            calls = (waits.deferring(cached.state) for cached in self._supervisor.running.values())
            self._cache.send(peer, q.CallerResponse(id=frame.id, calls=tuple(chain.from_iterable(calls))))
        elif isinstance(frame.ask, q.SetBookmark):
            self._cache.write(BookmarkRow(frame.ask.digest, frame.ask.place))
            self._cache.send(peer, q.CallerResponse(id=frame.id))
        else:
            self._cache.open(
                frame.conversation, partial(self._serve, peer, frame), partial(self._unloadable, peer, frame)
            )

    def _unloadable(self, peer: Peer, request: q.CallerRequest, error: StoreError) -> None:
        # What cannot be read can still be erased, though not for an owner whom nothing vouches for.
        if isinstance(request.ask, q.Delete) and (request.ask.in_purge or not request.owner):
            self._serve(peer, request, self._cache.blank(request.conversation))
        else:
            self._refuse(peer, request.id, error)

    def _refuse(self, peer: Peer, request: int, error: CallboardError) -> None:
        self._cache.send(peer, q.CallerResponse(id=request, problem=Problem.of(error)))

    def _later(self, peer: Peer, request: q.CallerRequest, work: Coroutine[Any, Any, None]) -> None:
        async def guarded() -> None:
            try:
                await work
            except CallboardError as error:
                self._refuse(peer, request.id, error)

        self._cache.spawn(guarded())

    def _then(self, peer: Peer, request: q.CallerRequest, first: Awaitable[None], answer: Answer) -> None:
        """Go on with a request once `first` is done. Its conversation may have changed, or left memory."""

        async def go_on() -> None:
            await first
            serve = partial(self._serve, peer, request, answer=answer)
            self._cache.open(request.conversation, serve, partial(self._refuse, peer, request.id))

        self._later(peer, request, go_on())

    def _serve(
        self, peer: Peer, request: q.CallerRequest, cached: CachedConversation, answer: Answer | None = None
    ) -> None:
        try:
            cached.state.check_owner(request.owner)
            self._supervisor.catch_up(cached)
            (answer or partial(self._answer, peer, request))(cached)
        except CallboardError as error:
            self._refuse(peer, request.id, error)

    def _answer(self, peer: Peer, request: q.CallerRequest, cached: CachedConversation) -> None:
        ask, state = request.ask, cached.state
        match ask:
            case q.Send() | q.Import() if lacks := self._lacking(state, ask):
                self._cache.send(peer, q.CallerResponse(id=request.id, lacks=lacks))
            case q.PutBlob():
                if ask.job is None or state.job(ask.job):
                    self._blobs.put(BlobRow(state.id, ask.reference, ask.part, ask.text))
                self._cache.send(peer, q.CallerResponse(id=request.id))
            case q.Send() | q.Retry():
                if len(self._supervisor.running) >= bounds.RUNNING_TURNS and ask.turn not in state.turns:
                    raise Busy(f"{bounds.RUNNING_TURNS:,} turns are already running. Try again later.")
                self._supervisor.execute(cached, ask, request.owner)
                if request.wait:
                    self._cache.send(peer, q.Accepted(id=request.id))
                self._follow(peer, request, state, ask.turn)
            case q.Decide():
                self._supervisor.execute(cached, ask, request.owner)
                self._follow(peer, request, state, state.settled[ask.approval].turn)
            case q.Resolve():
                self._resolve(peer, request, ask, waits.deferring(state), cached)
            case q.Cancel():
                draft = self._subscribers.draft_of_turn(state)
                self._supervisor.execute(cached, ask.model_copy(update={"draft": draft}))
                self._answer_when_clean(peer, request, _CLEAN_UP_PAUSES, cached)
            case q.Close():
                self._supervisor.execute(cached, ask, request.owner)
                self._answer_when_clean(peer, request, _CLEAN_UP_PAUSES, cached)
            case q.Note() | q.Skip() | q.Import() | q.SetData():
                self._supervisor.execute(cached, ask, request.owner)
                self._cache.send(peer, q.CallerResponse(id=request.id))
            case q.Wait():
                turn = next(reversed(state.turns), None) if ask.turn is None else ask.turn
                if turn is None or not state.knows(turn):
                    raise NotFound(
                        f"Conversation {state.id!r} has no turn{'' if turn is None else f' {turn!r}'}."
                    )
                self._follow(peer, request, state, turn)
            case q.Watch():
                self._subscribers.join(
                    state, Subscriber(peer, request.id, None, request.after or 0, ask.forever, request.owner)
                )
            case q.Read():
                self._cache.send(peer, answer_read(state, request.id, ask))
            case q.Inspect():
                self._later(peer, request, self._inspect(peer, request, ask))
            case q.Fork():
                self._later(peer, request, self._fork(peer, request, ask, is_taken=state.exists))
            case q.Delete():
                self._delete(peer, request, ask, cached)
            case (
                q.Browse()
                | q.FindPending()
                | q.ListDeferring()
                | q.ReadFeed()
                | q.GetBlob()
                | q.GetBookmark()
                | q.SetBookmark()
            ):
                raise AssertionError("these need no conversation in memory")
            case q.EndPurge() | q.UpdateSearch() | q.GetSpending() | q.GetRecords() | q.GetSetups():
                raise AssertionError("the journal answers these")
            case _:
                assert_never(ask)

    def _resolve(
        self,
        peer: Peer,
        request: q.CallerRequest,
        ask: q.Resolve,
        running: set[str],
        cached: CachedConversation,
    ) -> None:
        """`running` are the deferred calls that had given no reference when the request came."""
        state = cached.state
        if running & waits.deferring(state) and not waits.is_known(state, ask.pending):
            return self._then(
                peer, request, asyncio.sleep(_PAUSE), partial(self._resolve, peer, request, ask, running)
            )
        ask = ask.model_copy(update={"pending": waits.pending_id(state, ask.pending)})

        def store(cached: CachedConversation) -> None:
            waits.pending_id(cached.state, ask.pending)  # It may have been deleted meanwhile.
            self._supervisor.execute(cached, ask)
            self._follow(peer, request, cached.state, cached.state.settled[ask.pending].turn)

        pending = waits.open_waits(state).get(ask.pending)
        if isinstance(pending, Pending) and pending.result_schema and ask.error is None:
            return self._then(peer, request, self._supervisor.result_checks.check(pending, ask), store)
        return store(cached)

    def _answer_when_clean(
        self, peer: Peer, request: q.CallerRequest, pauses: int, cached: CachedConversation
    ) -> None:
        """A program may end right after a cancel, and a clean-up would then wait for its next start."""
        if pauses and any(work.is_active for work in compensation.running(cached.state)):
            again = partial(self._answer_when_clean, peer, request, pauses - 1)
            return self._then(peer, request, asyncio.sleep(_PAUSE), again)
        return self._cache.send(peer, q.CallerResponse(id=request.id))

    def _delete(
        self, peer: Peer, request: q.CallerRequest, ask: q.Delete, cached: CachedConversation
    ) -> None:
        state = cached.state
        if ask.idle_before is not None and (state.trees or state.timers or state.now >= ask.idle_before):
            raise Conflict(f"Conversation {state.id!r} is in use.")
        self._supervisor.execute(cached, q.Close())
        ask = ask.model_copy(update={"idle_before": None})
        if compensation.agents(state):  # It needs what is about to be erased.
            return self._then(peer, request, asyncio.sleep(_PAUSE), partial(self._delete, peer, request, ask))
        self._eraser.erase(cached, ask)
        if ask.in_purge:
            return self._cache.send(peer, q.CallerResponse(id=request.id))
        return self._later(peer, request, self._scrub(peer, request, self._cache.committed()))

    def _lacking(self, state: State, ask: q.Send | q.Import) -> tuple[str, ...]:
        entries = (
            ask.entries if isinstance(ask, q.Import) else () if ask.turn in state.turns else (ask.entry,)
        )
        return self._blobs.lacking(state, chain.from_iterable(map(references_in, entries)))

    def _follow(self, peer: Peer, request: q.CallerRequest, state: State, turn: str) -> None:
        if request.wait:
            self._subscribers.join(state, Subscriber(peer, request.id, turn, request.after))
        else:
            self._cache.send(peer, q.CallerResponse(id=request.id))

    async def _look_up(self, peer: Peer, request: q.CallerRequest, ask: _Lookup) -> None:
        journal, blocking = self._cache.journal, self._cache.blocking
        if isinstance(ask, q.Browse):
            response = q.CallerResponse(id=request.id, summaries=tuple(await blocking(journal.browse, ask)))
        elif isinstance(ask, q.FindPending):
            response = q.CallerResponse(
                id=request.id, found=tuple(await blocking(journal.find_pending, ask.name))
            )
        elif isinstance(ask, q.ReadFeed):
            response = q.CallerResponse(id=request.id, feed=tuple(await blocking(journal.feed, ask.after)))
        elif isinstance(ask, q.StoreQuery):
            response = await blocking(store_queries.answer, journal, request, ask)
        elif isinstance(ask, q.GetBookmark):
            response = q.CallerResponse(id=request.id, place=await blocking(journal.bookmark, ask.digest))
        else:
            text = await self._blobs.get(request.conversation, ask.reference, ask.part)
            response = q.CallerResponse(id=request.id, text=text)
        self._cache.send(peer, response)

    async def _inspect(self, peer: Peer, request: q.CallerRequest, wanted: q.Inspect) -> None:
        rows = await self._cache.blocking(self._cache.journal.read, request.conversation)
        found = delivery(request.conversation, chain.from_iterable(rows), wanted.envelope)
        self._cache.send(peer, q.CallerResponse(id=request.id, delivery=found))

    async def _answer_after(self, peer: Peer, request: q.CallerRequest, work: Awaitable[None]) -> None:
        await work
        self._cache.send(peer, q.CallerResponse(id=request.id))

    async def _scrub(self, peer: Peer, request: q.CallerRequest, erased: Awaitable[None]) -> None:
        await erased
        await self._answer_after(peer, request, self._eraser.scrub())

    async def _fork(self, peer: Peer, request: q.CallerRequest, fork: q.Fork, *, is_taken: bool) -> None:
        rows = await self._cache.blocking(self._cache.journal.read, fork.source)
        copied = queries.up_to_end_of_turn(fork.source, chain.from_iterable(rows), fork.turn, request.owner)
        references = queries.blobs_of(copied)
        await self._blobs.copy(fork.source, request.conversation, () if is_taken else references)

        def fill(cached: CachedConversation) -> None:
            state = cached.state
            if fork.id not in state.handled:
                if state.exists or self._blobs.lacking(state, references):
                    fate = "already exists" if state.exists else "was deleted meanwhile"
                    error = Conflict(f"Conversation {state.id!r} {fate}. Give the fork another id.")
                    return self._refuse(peer, request.id, error)
                now = r.Clock(at=self._supervisor.clock())
                own = (r.Forked(source=fork.source, resets_usage=True), r.Handled(request=fork.id))
                for record in chain(copied, [now], background.leave_to_original(state), own):
                    self._cache.record(cached, record)
                cached.fed = len(state.events)
            return self._cache.send(peer, q.CallerResponse(id=request.id))

        self._cache.open(request.conversation, fill, partial(self._refuse, peer, request.id))
