"""Answers callers' requests on behalf of one supervisor shard."""

from collections.abc import Awaitable, Coroutine
from functools import partial
from itertools import chain
from typing import Any, assert_never

from callboard.messages import bounds
from callboard.messages import requests as q
from callboard.messages.errors import Busy, CallboardError, Conflict, NotFound, Problem, StoreError
from callboard.messages.peers import Peer
from callboard.supervisor.cache import Live
from callboard.supervisor.journal import records as r
from callboard.supervisor.routing import queries
from callboard.supervisor.routing.state import State
from callboard.supervisor.subscribers import Follower
from callboard.supervisor.supervisor import Supervisor


class Reception:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._ledger = supervisor.ledger
        self._audience = supervisor.audience

    def caller_left(self, peer: Peer) -> None:
        self._audience.leave_all(peer)

    def from_caller(self, peer: Peer, frame: q.FromCaller) -> None:
        if isinstance(frame, q.Withdraw):
            # Through the ledger, so that it cannot overtake the request that it withdraws.
            self._ledger.open(
                frame.conversation,
                lambda _: self._audience.leave(frame.conversation, peer, frame.id),
                lambda _: None,
            )
        elif self._supervisor.fenced:
            self._refuse(peer, frame.id, self._supervisor.fenced)
        elif isinstance(frame.ask, q.Browse):
            self._later(peer, frame, self._browse(peer, frame, frame.ask))
        else:
            self._ledger.open(
                frame.conversation, partial(self._serve, peer, frame), partial(self._unloadable, peer, frame)
            )

    def _unloadable(self, peer: Peer, request: q.Request, error: StoreError) -> None:
        if isinstance(request.ask, q.Delete):  # What cannot be read can still be erased.
            self._serve(peer, request, self._ledger.blank(request.conversation))
        else:
            self._refuse(peer, request.id, error)

    def _refuse(self, peer: Peer, request: int, error: CallboardError) -> None:
        self._ledger.send(peer, q.Response(id=request, problem=Problem.of(error)))

    def _later(self, peer: Peer, request: q.Request, work: Coroutine[Any, Any, None]) -> None:
        async def guarded() -> None:
            try:
                await work
            except CallboardError as error:
                self._refuse(peer, request.id, error)

        self._ledger.spawn(guarded())

    def _serve(self, peer: Peer, request: q.Request, live: Live) -> None:
        try:
            self._supervisor.catch_up(live)
            self._answer(peer, request, live)
        except CallboardError as error:
            self._refuse(peer, request.id, error)

    def _answer(self, peer: Peer, request: q.Request, live: Live) -> None:
        ask, state = request.ask, live.state
        match ask:
            case q.Send():
                if len(self._supervisor.running) >= bounds.RUNNING_TURNS and ask.turn not in state.turns:
                    raise Busy(f"{bounds.RUNNING_TURNS:,} turns are already running. Try again later.")
                self._supervisor.execute(live, ask)
                if request.wait:
                    self._ledger.send(peer, q.Stored(id=request.id))
                self._follow(peer, request, state, ask.turn)
            case q.Decide():
                self._supervisor.execute(live, ask)
                self._follow(peer, request, state, state.decided[ask.approval].turn)
            case q.Cancel() | q.Close() | q.Import() | q.SetData():
                self._supervisor.execute(live, ask)
                self._ledger.send(peer, q.Response(id=request.id))
            case q.Wait():
                turn = next(reversed(state.turns), None) if ask.turn is None else ask.turn
                if turn is None or turn not in state.turns:
                    raise NotFound(
                        f"Conversation {state.id!r} has no turn{'' if turn is None else f' {turn!r}'}."
                    )
                self._follow(peer, request, state, turn)
            case q.Watch():
                self._audience.join(state, Follower(peer, request.id, None, request.after or 0, ask.forever))
            case q.Read():
                self._ledger.send(peer, _read(state, request.id, ask))
            case q.Inspect():
                self._later(peer, request, self._inspect(peer, request, ask))
            case q.Fork():
                self._later(peer, request, self._fork(peer, request, ask))
            case q.Delete():
                self._erase(live)
                self._later(peer, request, self._scrub(peer, request, self._ledger.committed()))
            case q.Browse():
                raise AssertionError("a listing concerns no one conversation")
            case _:
                assert_never(ask)

    def _follow(self, peer: Peer, request: q.Request, state: State, turn: str) -> None:
        if request.wait:
            self._audience.join(state, Follower(peer, request.id, turn, request.after))
        else:
            self._ledger.send(peer, q.Response(id=request.id))

    async def _browse(self, peer: Peer, request: q.Request, wanted: q.Browse) -> None:
        summaries = await self._ledger.blocking(self._ledger.journal.browse, wanted)
        self._ledger.send(peer, q.Response(id=request.id, summaries=tuple(summaries)))

    async def _inspect(self, peer: Peer, request: q.Request, wanted: q.Inspect) -> None:
        rows = await self._ledger.blocking(self._ledger.journal.read, request.conversation)
        delivery = queries.delivery(request.conversation, chain.from_iterable(rows), wanted.envelope)
        self._ledger.send(peer, q.Response(id=request.id, delivery=delivery))

    def _erase(self, live: Live) -> None:
        self._supervisor.execute(live, q.Close())
        for follower in self._audience.dismiss(live.state.id):
            self._ledger.send(follower.peer, q.Response(id=follower.request))
        self._supervisor.dispatcher.forget(live.state.id)
        self._ledger.erase(live)

    async def _scrub(self, peer: Peer, request: q.Request, erased: Awaitable[None]) -> None:
        await erased
        await self._ledger.blocking(self._ledger.journal.scrub)
        self._ledger.send(peer, q.Response(id=request.id))

    async def _fork(self, peer: Peer, request: q.Request, fork: q.Fork) -> None:
        rows = await self._ledger.blocking(self._ledger.journal.read, fork.source)
        copied = queries.up_to_end_of_turn(fork.source, chain.from_iterable(rows), fork.turn)

        def fill(live: Live) -> None:
            if fork.id not in live.state.handled:
                if live.state.exists:
                    error = Conflict(
                        f"Conversation {live.state.id!r} already exists. Give the fork another id."
                    )
                    return self._refuse(peer, request.id, error)
                now = r.Clock(at=self._supervisor.clock())
                for record in (*copied, now, r.Forked(source=fork.source), r.Handled(request=fork.id)):
                    self._ledger.record(live, record)
            return self._ledger.send(peer, q.Response(id=request.id))

        self._ledger.open(request.conversation, fill, partial(self._refuse, peer, request.id))


def _read(state: State, request: int, read: q.Read) -> q.Response:
    match read.part:
        case "transcript":
            return q.Response(id=request, entries=tuple(state.transcript))
        case "data":
            return q.Response(id=request, data=state.data)
        case "summary" | "all" if not state.exists:
            raise NotFound(f"There is no conversation {state.id!r}.")
        case "summary":
            return q.Response(id=request, summaries=(state.summary(),))
        case _:
            entries, events = tuple(state.transcript), tuple(state.events)
            return q.Response(
                id=request, summaries=(state.summary(),), entries=entries, events=events, data=state.data
            )
