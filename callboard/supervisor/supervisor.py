"""One supervisor shard: it receives frames, has the router decide, and acts on the result."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial

from callboard.messages.errors import CallboardError, Problem, StoreError, TurnFailed
from callboard.messages.peers import Peer, shard_of
from callboard.messages.requests import Change, Response
from callboard.messages.steps import Ack, Acquire, FromAgent, Missing, Release, Step, Stop, Text, Think
from callboard.supervisor.cache import Ledger, Live, Parcel
from callboard.supervisor.dispatch import Dispatcher
from callboard.supervisor.journal.base import Fenced, Journal
from callboard.supervisor.journal.records import Ended, Withdrawn
from callboard.supervisor.membership import Load, Roster
from callboard.supervisor.rate_limiter import Endpoints
from callboard.supervisor.routing import approvals, budgets
from callboard.supervisor.routing.router import Abandon, Command, Tick, decide
from callboard.supervisor.spans import write_spans
from callboard.supervisor.subscribers import Audience
from callboard.telemetry.switch import open_tracer

log = logging.getLogger("callboard")

IDLE_CONVERSATIONS = 1_000
IDLE_SECONDS = 120


class Supervisor:
    def __init__(
        self,
        journal: Journal,
        thread: Executor,
        roster: Roster,
        *,
        shard: int,
        shards: int,
        restarted: bool,
        clock: Callable[[], float],
        on_want: Callable[[], None],
    ) -> None:
        self.ledger = Ledger(
            journal, thread, on_load=self._recover, on_flush=self._shelve, on_failure=self._reset
        )
        self.audience = Audience(self.ledger.send)
        self.dispatcher = Dispatcher(roster, self.ledger.send)
        self.running: dict[str, Live] = {}
        self.fenced: Fenced | None = None
        self._on_want = on_want
        self._wanted: set[str] = set()
        self._endpoints = Endpoints(restarted=restarted)
        self._owns: Callable[[str], bool] = lambda conversation: shard_of(conversation, shards) == shard
        self.clock = clock
        self._idle: dict[str, float] = {}
        self._timers: dict[str, tuple[float, asyncio.TimerHandle]] = {}
        self._recovered = False
        self._tracer = open_tracer()

    async def start(self) -> None:
        self.ledger.spawn(self.ledger.commit_forever())
        await self._open_unfinished()
        self.ledger.spawn(self._sweep_forever())

    async def stop(self) -> None:
        for _, timer in self._timers.values():
            timer.cancel()
        await self.ledger.close()
        if self._tracer:
            await asyncio.to_thread(self._tracer.close)

    def execute(self, live: Live, command: Command) -> None:
        """Decide one command and all that follows from it. Raises if it is refused."""
        self._decide(live, command)
        self._follow_up(live)

    def _decide(self, live: Live, command: Command) -> None:
        """A bug that one conversation meets ends its turn. A restart would only meet it again."""
        kept = len(live.unwritten)
        try:
            self._record(live, command)
        except CallboardError:
            raise
        except Exception as bug:
            log.exception("Conversation %r met a bug in Callboard", live.state.id)
            self.ledger.take_back(live, kept)
            cause = f"a bug in Callboard ({bug!r:.200}). The log has its traceback."
            if isinstance(command, Change):
                raise CallboardError(f"Nothing was changed, because of {cause}") from None
            problem = Problem.of(TurnFailed(f"The turn was ended by {cause}"))
            for queued in list(live.state.queue):  # The bug may lie in beginning one of these.
                self.ledger.record(live, Withdrawn(turn=queued.turn, problem=problem))
            self._record(live, Abandon(next(iter(live.state.current.jobs)), problem))

    def _record(self, live: Live, command: Command) -> None:
        chart = self.dispatcher.roster.chart
        for record in decide(live.state, command, chart, self.clock()):
            if self._tracer:
                write_spans(self._tracer, live.state, record, chart.name)
            self.ledger.record(live, record)
            if isinstance(record, Ended) and record.problem and not self.audience.follows(live.state.id):
                log.warning("A turn of conversation %r failed. %s", live.state.id, record.problem.message)

    def _follow_up(self, live: Live) -> None:
        state = live.state
        for command in self.dispatcher.commands(state):
            self._decide(live, command)
        self.dispatcher.deliver(state)
        self.audience.publish(state)
        if state.status == "running":
            self.running[state.id] = live
            if not self._wanted.issuperset(waiting := self.dispatcher.waiting(state)):
                self._wanted.update(waiting)
                self._on_want()  # So that the keeper starts these agents before the others.
        else:
            self.running.pop(state.id, None)
        self._set_timer(live)

    # Agents

    def agent_joined(self, peer: Peer) -> None:
        self.dispatcher.joined(peer)
        self._review()

    def agent_left(self, peer: Peer) -> None:
        if self.dispatcher.peers.get(peer.id) is peer:
            del self.dispatcher.peers[peer.id]
        self._endpoints.leave(peer)

    def from_agent(self, peer: Peer, frame: FromAgent) -> None:
        if isinstance(frame, Acquire | Release):
            self._endpoints.receive(peer, frame)
        elif not self.fenced:
            self.ledger.open(frame.conversation, partial(self._hear, peer, frame), lambda _: peer.drop())

    def _hear(self, peer: Peer, frame: Step | Text | Missing, live: Live) -> None:
        state = live.state
        job = state.job(frame.job)
        if not job or (job.holder, job.epoch) != (peer.id, frame.epoch):
            self.ledger.send(peer, Stop(conversation=state.id, job=frame.job, epoch=frame.epoch))
        elif isinstance(frame, Text):
            self.audience.relay(state, job, frame)
        elif isinstance(frame, Missing):
            self.dispatcher.resend(state, job, peer)
            self._follow_up(live)
        else:
            if frame.index == len(state.session(job.session).log):
                self.audience.settle_draft(state.id, job.id)
                self._decide(live, frame)
            self._acknowledge(peer, frame, live)
            self._follow_up(live)

    def _acknowledge(self, peer: Peer, step: Step, live: Live) -> None:
        last = not (step.then is None or isinstance(step.then, Think))
        if last:
            self.dispatcher.given_back(live.state, step.job)
        elif not live.state.job(step.job):
            return  # A limit ended the job, and its holder is about to be stopped.
        data = None if last else live.state.data
        ack = Ack(conversation=step.conversation, job=step.job, epoch=step.epoch, index=step.index, data=data)
        self.ledger.send(peer, ack, urgent=not last)

    def set_roster(self, roster: Roster) -> None:
        if roster.version > self.dispatcher.roster.version:
            edited = roster.chart != self.dispatcher.roster.chart
            self.dispatcher.roster = roster
            for id, peer in list(self.dispatcher.peers.items()):
                if id in roster.crashed:
                    peer.drop()
            for live in list(self.running.values()) if edited else ():
                self._decide(live, Tick())
            self._review()

    def _review(self) -> None:
        for live in list(self.running.values()):
            self._follow_up(live)

    def load(self) -> Load:
        states = [live.state for live in self.running.values()]
        jobs = [job for state in states for job in state.current.jobs.values()]
        return Load(
            # Until the unfinished turns are known, no replica may be taken for drained.
            roster=self.dispatcher.roster.version if self._recovered else -1,
            held=Counter(job.holder for job in jobs if job.holder),
            waiting=Counter(agent for state in states for agent in self.dispatcher.waiting(state)),
            conversations=len(self.ledger.live),
            running=len(states),
            queued=sum(len(state.queue) for state in states) + self._endpoints.queued,
        )

    # Time

    def _due(self, live: Live) -> float | None:
        times = (
            budgets.deadline(live.state, self.dispatcher.roster.chart.limits),
            approvals.next_expiry(live.state),
        )
        return min((time for time in times if time is not None), default=None)

    def _set_timer(self, live: Live) -> None:
        id = live.state.id
        due, (armed, timer) = self._due(live), self._timers.get(id, (None, None))
        if due is not None and armed is not None and armed <= due + 0.01 and id in self.running:
            return
        if timer:
            timer.cancel()
            del self._timers[id]
        if due is not None and id in self.running:
            delay = max(due - self.clock(), 0) + 0.001
            self._timers[id] = (due, asyncio.get_running_loop().call_later(delay, self._ring, live))

    def _ring(self, live: Live) -> None:
        del self._timers[live.state.id]
        self.catch_up(live)
        self._set_timer(live)

    def catch_up(self, live: Live) -> None:
        """Let deadlines that have passed take effect."""
        if (due := self._due(live)) is not None and due <= self.clock():
            self.execute(live, Tick())

    async def _sweep_forever(self) -> None:
        while not self.fenced:
            await asyncio.sleep(1)
            if self.dispatcher.tick():
                self._review()
            self._evict_idle()
            try:
                if not self._recovered:
                    await self._open_unfinished()
                for id in filter(
                    self._owns, await self.ledger.blocking(self.ledger.journal.due, self.clock())
                ):
                    self.ledger.open(id, self.catch_up, _report)
            except StoreError as error:
                _report(error)

    # Memory

    async def _open_unfinished(self) -> None:
        for id in filter(self._owns, await self.ledger.blocking(self.ledger.journal.running)):
            self.ledger.open(id, lambda _: None, _report)
        await self.ledger.loaded()
        self._recovered = True

    def _recover(self, live: Live) -> None:
        if live.state.status == "running":
            self.execute(live, Tick(counted=False))

    def _shelve(self, live: Live) -> None:
        id = live.state.id
        self._idle.pop(id, None)
        if live.state.status == "idle" and live.state.exists:
            self._idle[id] = self.clock()
        elif live.state.status != "running":
            self._evict(id)

    def _evict_idle(self) -> None:
        for id, since in list(self._idle.items()):
            if len(self._idle) <= IDLE_CONVERSATIONS and since > self.clock() - IDLE_SECONDS:
                return
            if self.ledger.is_clean(self.ledger.live[id]):
                del self._idle[id]
                self._evict(id)

    def _evict(self, conversation: str) -> None:
        del self.ledger.live[conversation]
        self.dispatcher.forget(conversation)

    def _reset(self, error: StoreError, unsent: list[Parcel]) -> None:
        """A commit failed. Callers are told; agents keep their steps, and repeat them until one succeeds."""
        self.fenced = error if isinstance(error, Fenced) else None
        waiting = [(peer, frame.id) for peer, frame, _ in unsent if isinstance(frame, Response)]
        waiting += [(follower.peer, follower.request) for follower in self.audience.dismiss_all()]
        for peer, request in waiting:
            peer.send(Response(id=request, problem=Problem.of(error)))
        for _, timer in self._timers.values():
            timer.cancel()
        self._timers, self._idle, self.running, self._recovered = {}, {}, {}, False
        self.dispatcher.reset()
        for peer in list(self.dispatcher.peers.values()):
            peer.drop()


def _report(error: StoreError) -> None:
    log.error("%s", error)
