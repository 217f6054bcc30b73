"""One supervisor shard: it receives frames, has the router decide, and acts on the result."""

import asyncio
import logging
from collections.abc import Callable, Collection
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial

from callboard.journal.base import Damaged, Fenced, Journal, LostCommits, Unavailable
from callboard.journal.records import Ended, InternalEnded, Lost, Withdrawn
from callboard.messages.agent_frames import (
    Ack,
    Calling,
    FromAgent,
    Live,
    Missing,
    Ping,
    ResultChecked,
    Stop,
    Text,
)
from callboard.messages.bounds import UNCUT_TOKENS
from callboard.messages.caller_frames import CallerResponse
from callboard.messages.envelopes import MessageBody
from callboard.messages.errors import CallboardError, Problem, StoreError, TurnFailed, described
from callboard.messages.ownership import UNCONFINED, Ownership
from callboard.messages.peers import Peer, shard_of
from callboard.messages.slot_frames import AboutSlots
from callboard.messages.steps import About, Queueing, RequestPermit, Step
from callboard.messages.usage import Usage
from callboard.supervisor.alarms import Alarms
from callboard.supervisor.dispatch import Dispatcher
from callboard.supervisor.ledger import Ledger
from callboard.supervisor.load_report import LoadReport
from callboard.supervisor.membership import Load, Membership
from callboard.supervisor.monitor import Monitor
from callboard.supervisor.quotas import Quotas
from callboard.supervisor.rate_limiter import RateLimiter
from callboard.supervisor.requests.result_checks import ResultChecks
from callboard.supervisor.routing.router import Abandon, Command, Reclaim, Streaming, Tick, decide
from callboard.supervisor.routing.state import State
from callboard.supervisor.scheduler import SLIGHT, Scheduler
from callboard.supervisor.spans import write_spans
from callboard.supervisor.storage.blob_store import BlobStore
from callboard.supervisor.storage.cache import ConversationCache, HeldFrame
from callboard.supervisor.storage.cached_conversation import CachedConversation
from callboard.supervisor.storage.eviction import Eviction
from callboard.supervisor.storage.search_updates import SearchUpdater
from callboard.supervisor.subscribers import Subscriber, Subscribers
from callboard.telemetry.switch import open_tracer

log = logging.getLogger("callboard")

_UNSTORED = Text | Live
_SET_ASIDE_SECONDS = 30
"""A conversation that is set aside twice within so long is then refused for as long."""


class Supervisor:
    def __init__(
        self,
        journal: Journal,
        thread: Executor,
        new_thread: Callable[[], Executor],
        membership: Membership,
        *,
        shard: int,
        shards: int,
        earlier_replicas: Collection[str],
        clock: Callable[[], float],
        on_demand: Callable[[], None],
    ) -> None:
        self.cache = ConversationCache(
            journal,
            thread,
            new_thread,
            on_load=self._recover,
            on_flush=self._after_flush,
            on_failure=self._reset,
            on_bug=self._end_after,
            on_set_aside=self._set_aside,
        )
        self.subscribers = Subscribers(self.cache.send, self.cache.send_text)
        self.blobs = BlobStore(self.cache)
        self.quotas = Quotas(self.cache, clock)
        self.dispatcher = Dispatcher(membership, self.cache.send, self.quotas.applies_to)
        self.scheduler = Scheduler(self.cache, self.dispatcher)
        self.search = SearchUpdater(self.cache, partial(self.scheduler.turn, "upkeep"))
        self.shard, self._shards = shard, shards
        self.running: dict[str, CachedConversation] = {}
        self.fenced: Fenced | None = None
        self.drop_links: Callable[[], None] = lambda: None
        """Set by whoever keeps the links."""
        self._on_demand = on_demand
        self.result_checks = ResultChecks(self.dispatcher, on_demand)
        self._demanded: set[str] = set()
        self.rate_limiter = RateLimiter(
            self.dispatcher.peers, self.quotas, earlier=earlier_replicas, is_alive=self.dispatcher.is_alive
        )
        self._ledger = Ledger(self.cache)
        self._load_report = LoadReport(
            self.cache, self.dispatcher, self.scheduler, self.rate_limiter, self.result_checks
        )
        self.monitor = Monitor(self.cache, clock)
        self.owns: Callable[[str], bool] = lambda conversation: shard_of(conversation, shards) == shard
        self.clock = clock
        self._eviction = Eviction(self.cache, clock)
        self.alarms = Alarms(
            self.cache, self.dispatcher, self.scheduler, clock, partial(self.execute, command=Tick())
        )
        self._set_asides: dict[str, tuple[float, Problem | None]] = {}
        """Until when each is remembered, and the failure that its open work has yet to be ended with."""
        self._recovered = False
        self._tracer = open_tracer()

    async def start(self) -> None:
        self.cache.spawn(self.cache.commit_forever())
        with suppress(LostCommits):  # The sweep tries again.
            await self.quotas.load()
            await self._open_unfinished()
        self.cache.spawn(self._sweep_forever())
        self.cache.spawn(self.scheduler.run_forever())

    async def stop(self) -> None:
        self.alarms.disarm_all()
        if self.monitor.store():
            with suppress(TimeoutError):
                await asyncio.wait_for(self.cache.settled(), 1)
        await self.cache.close()
        if self._tracer:
            await asyncio.to_thread(self._tracer.close)

    def execute(self, cached: CachedConversation, command: Command, whose: Ownership = UNCONFINED) -> None:
        """Decide one command and all that follows from it. Raises if it is refused."""
        self._decide(cached, command, whose)
        self.cache.guard(cached, self._follow_up)

    def _decide(self, cached: CachedConversation, command: Command, whose: Ownership = UNCONFINED) -> None:
        """All of it or nothing."""
        kept = len(cached.unwritten)
        try:
            self._record(cached, command, whose)
        except CallboardError:
            raise
        except Exception:
            self.cache.take_back(cached, kept)
            raise

    def _record(self, cached: CachedConversation, command: Command, whose: Ownership = UNCONFINED) -> None:
        releases = self.dispatcher.releases(cached.state, command)
        for record in decide(cached.state, command, releases, self.clock(), whose):
            if type(record) is Ended:
                self._note_ending(cached.state, record)
            for job, spent in self.dispatcher.calls_cut_short(cached.state, record).items():
                self._ledger.cut_short(cached, job, spent, releases.chart(), is_lost=isinstance(record, Lost))
            if self._tracer:
                write_spans(self._tracer, cached.state, record, releases.chart().name)
            self.dispatcher.observe(cached.state, record)
            self.cache.record(cached, record)
            if type(record) is InternalEnded and record.warning:
                log.warning("In conversation %r: %s", cached.state.id, record.warning)

    def _note_ending(self, state: State, ending: Ended) -> None:
        turn, problem = state.current, ending.problem
        if ending.status != "cancelled":
            error = (problem.code or "error") if problem else ""
            self.monitor.add(turn.release, state.control or "", [("turn", "", turn.elapsed, error, 0)])
        if problem and not self.subscribers.follows(state.id):
            log.warning("A turn of conversation %r failed. %s", state.id, problem.message)

    def _follow_up(self, cached: CachedConversation) -> None:
        state = cached.state
        for command in self.dispatcher.commands(state):
            self._decide(cached, command)
        self.subscribers.publish(state, self.dispatcher.deliver(state))
        if state.is_active:
            self.running[state.id] = cached
            if state.turn and state.rank(state.turn) == "live":
                self.scheduler.note_live_work()
            if wanted := [agent for agent, _ in self.dispatcher.wanted(state) if agent not in self._demanded]:
                self._demanded.update(wanted)
                self._on_demand()  # So that the manager starts these agents before the others.
        else:
            self.running.pop(state.id, None)
        self.alarms.arm(cached)

    def let_go(self, conversation: str) -> None:
        """Of one that is about to be erased."""
        for subscriber in self.subscribers.dismiss(conversation):
            self.cache.send(subscriber.peer, CallerResponse(id=subscriber.request))
        self.dispatcher.forget(conversation)

    # Agents

    def agent_joined(self, peer: Peer, *, is_emptied: bool = False) -> None:
        self.dispatcher.joined(peer, is_emptied=is_emptied)
        self.rate_limiter.join(peer)
        self._review()

    def agent_left(self, peer: Peer) -> None:
        if self.dispatcher.peers.get(peer.id) is peer:
            del self.dispatcher.peers[peer.id]
        self.rate_limiter.leave(peer)

    def from_agent(self, peer: Peer, frame: FromAgent | Text) -> None:
        if isinstance(frame, _UNSTORED) and (cached := self.running.get(frame.conversation)):
            self.cache.guard(cached, partial(self._on_job_frame, peer, frame))
        elif isinstance(frame, AboutSlots):
            self.rate_limiter.receive(peer, frame)
        elif isinstance(frame, Ping):
            self.scheduler.answered(frame)
        elif isinstance(frame, ResultChecked):
            self.result_checks.receive(frame)
        elif isinstance(frame, Calling):  # Nothing is stored, so the journal need not be woken.
            cached = self.running.get(frame.conversation)
            if (
                cached
                and (job := cached.state.job(frame.job))
                and (job.holder, job.epoch) == (peer.id, frame.epoch)
            ):
                self.cache.guard(cached, partial(self._on_calling, frame))
        elif not self.fenced:
            take, refuse = partial(self._on_job_frame, peer, frame), partial(self._refuse_frame, peer, frame)
            self.cache.open(frame.conversation, take, refuse)

    def _refuse_frame(self, peer: Peer, frame: About | Text, error: StoreError) -> None:
        """While the store is out of reach, the replica must keep its step and repeat it."""
        if isinstance(error, Damaged):
            self.cache.send(peer, Stop(conversation=frame.conversation, job=frame.job, epoch=frame.epoch))
        else:
            peer.drop()

    def _on_calling(self, frame: Calling, cached: CachedConversation) -> None:
        calling = self.dispatcher.calling(cached.state)
        calling[frame.job] = frame.spent or {}
        if sum(usage.output_tokens for usage in calling[frame.job].values()) >= UNCUT_TOKENS:
            under_way = {job: sum(spent.values(), Usage()) for job, spent in calling.items()}
            self.execute(cached, Streaming(frame.job, under_way))

    def _on_job_frame(
        self, peer: Peer, frame: Step | Text | Live | Queueing | Missing, cached: CachedConversation
    ) -> None:
        state = cached.state
        job = state.job(frame.job)
        if not job or (job.holder, job.epoch) != (peer.id, frame.epoch):
            self.cache.send(peer, Stop(conversation=state.id, job=frame.job, epoch=frame.epoch))
        elif isinstance(frame, Text):
            self.subscribers.relay(state, job, frame, peer)
        elif isinstance(frame, Live):
            self.subscribers.relay_live(state, job, frame, peer)
        elif isinstance(frame, Queueing):
            self.execute(cached, frame)
        elif isinstance(frame, Missing):
            self.dispatcher.resend(state, job, peer)
            self._follow_up(cached)
        elif frame.index > len(state.session(job.session).log):  # The store has lost the steps before it.
            self.execute(cached, Reclaim(job.id, crashed=False))
        else:
            if frame.index == len(state.session(job.session).log):
                self.subscribers.settle_draft(state.id, job.id)
                self.dispatcher.calling(state).pop(job.id, None)
                self._ledger.before_step(cached, frame, self.clock())
                self.monitor.add(state.tree_of(job).release, job.agent, frame.timings or ())
                self._decide(cached, frame)
            self._acknowledge(peer, frame, cached)
            self._follow_up(cached)

    def _acknowledge(self, peer: Peer, step: Step, cached: CachedConversation) -> None:
        state, messages = cached.state, []
        last = not (step.then is None or isinstance(step.then, RequestPermit))
        if last:
            self.dispatcher.given_back(state, step.job)
        elif not (job := state.job(step.job)):
            return  # A limit ended the job, and its holder is about to be stopped.
        elif isinstance(step.then, RequestPermit) and step.then.between_steps:
            messages = [one for one in state.session(job.session).inbox if isinstance(one.body, MessageBody)]
        ack = Ack(
            conversation=step.conversation,
            job=step.job,
            epoch=step.epoch,
            index=step.index,
            data=None if last else state.data,
            has_quota=self.quotas.applies_to(state.tenant) or None,
            messages=tuple(messages) or None,
            entries=tuple(state.entries[id] for one in messages for id in one.transcript) or None,
        )
        # Near its limit, a quota waits to hear that the step's cost is stored.
        self.cache.send(peer, ack, urgent=not last or bool(ack.has_quota))

    def set_membership(self, membership: Membership) -> None:
        if membership.version > self.dispatcher.membership.version:
            edited = self.dispatcher.set_membership(membership)
            self._demanded.clear()  # An agent may have lost its last replica.
            for id, peer in list(self.dispatcher.peers.items()):
                if id in membership.crashed:
                    peer.drop()
            for cached in list(self.running.values()) if edited else ():
                self.cache.guard(cached, partial(self._decide, command=Tick()))
            self._review()

    def _review(self) -> None:
        """A flood may have piled up while its agent had no replica, and must not reach one all at once."""
        for cached in list(self.running.values()):
            state, review = cached.state, partial(self.cache.guard, cached, self._review_one)
            rank = state.rank(state.turn) if state.turn else "live"
            if rank == "live" or any(job.holder for tree in state.trees for job in tree.jobs.values()):
                review()
            else:
                self.scheduler.submit(rank, (cached, "review"), review, group=state.tenant)

    def _review_one(self, cached: CachedConversation) -> None:
        self.dispatcher.review(cached.state)
        self._follow_up(cached)

    def load(self) -> Load:
        return self._load_report.make(self.running.values(), self.clock(), is_recovered=self._recovered)

    # Upkeep

    async def _sweep_forever(self) -> None:
        while not self.fenced:
            await asyncio.sleep(1)
            self.rate_limiter.forget_dead_replicas()
            if self.dispatcher.tick():
                self._review()
            for id in self._eviction.due():
                self.scheduler.submit("upkeep", id, partial(self._leave, id), SLIGHT)
            self._take_up_again()
            self.monitor.store_if_due()
            if self.cache.failure:
                self.cache.try_writing()
            if self.cache.journal.is_beat_due():
                await self.cache.blocking(self.cache.journal.beat)
            try:
                if not self._recovered:
                    await self._open_unfinished()
                else:
                    self.dispatcher.emptied.clear()
                await self.alarms.load_due(self.owns, len(self.running))
                await self._ledger.refresh(self.running.values())
                await self.quotas.refresh(is_shared=self._shards > 1)
            except StoreError as error:
                _report(error)

    async def _open_unfinished(self) -> None:
        resets = self.cache.resets
        failures: list[StoreError] = []
        for id in filter(self.owns, await self.cache.read(Journal.running, is_quick=True)):
            self.cache.open(id, lambda _: None, failures.append)
        await self.cache.loaded()
        for error in failures:
            _report(error)
        met_outage = any(isinstance(error, Unavailable) for error in failures)
        self._recovered = self.cache.resets == resets and not met_outage

    def _recover(self, cached: CachedConversation) -> None:
        self.blobs.loaded(cached)
        until, problem = self._set_asides.get(cached.state.id, (0, None))
        if problem:
            self._set_asides[cached.state.id] = (until, None)
            self._end_all(cached, problem)
        elif cached.state.is_active:
            self.dispatcher.review(cached.state)
            self.execute(cached, Tick(counted=False))
        else:
            self.alarms.arm(cached)

    def _after_flush(self, cached: CachedConversation) -> None:
        if self._eviction.used(cached.state):
            self.dispatcher.forget(cached.state.id)
        elif not cached.state.exists:
            self._evict(cached.state.id)

    def _leave(self, conversation: str) -> None:
        if cached := self._eviction.may_leave(conversation):
            if cached.is_unindexed:
                self.search.on_leaving(cached.state)
            self._evict(conversation)

    def _evict(self, conversation: str) -> None:
        self.cache.conversations.pop(conversation, None)
        self.running.pop(conversation, None)
        self.alarms.disarm(conversation)
        self.dispatcher.forget(conversation)

    # Faults

    def _end_after(self, cached: CachedConversation, bug: Exception) -> None:
        """A bug ends the conversation's open work. A restart would only meet it again."""
        self._end_all(cached, Problem.of(TurnFailed(f"The turn was ended by {described(bug)}")))

    def _end_all(self, cached: CachedConversation, problem: Problem) -> None:
        self.dispatcher.review(cached.state)
        for queued in list(cached.state.queue):  # The fault may lie in beginning one of these.
            self.cache.record(cached, Withdrawn(turn=queued.turn, problem=problem))
        for tree in cached.state.trees:
            if tree.jobs:
                self._decide(cached, Abandon(tree.root.id, problem))
        self._follow_up(cached)

    def _set_aside(self, conversation: str, error: StoreError, unsent: list[HeldFrame]) -> None:
        """Its memory is gone. It is loaded again and its open work is ended, unless that has just failed."""
        _tell(error, unsent, self.subscribers.dismiss(conversation))
        self.subscribers.forget(conversation)
        self.dispatcher.stop_all(conversation)
        for held in unsent:  # The dispatcher has already forgotten these jobs.
            if isinstance(held.frame, Stop):
                self.cache.send(held.peer, held.frame)
        self.blobs.forget(conversation)
        self._eviction.forget(conversation)
        self._evict(conversation)
        if conversation in self._set_asides:
            self.cache.refused[conversation] = Damaged(*error.args)
        problem = Problem.of(TurnFailed(f"The turn was ended. {error}"))
        self._set_asides[conversation] = (self.clock() + _SET_ASIDE_SECONDS, problem)
        self.cache.open(conversation, lambda _: None, lambda _: None)

    def _take_up_again(self) -> None:
        for id, (until, problem) in list(self._set_asides.items()):
            if until <= self.clock():
                del self._set_asides[id]
                if self.cache.refused.pop(id, None):
                    self._set_asides[id] = (self.clock() + _SET_ASIDE_SECONDS, problem)
                    self.cache.open(id, lambda _: None, _report)

    def _reset(self, error: StoreError, unsent: list[HeldFrame]) -> None:
        """A commit failed. Callers are told; agents keep their steps, and repeat them until one succeeds."""
        self.fenced = error if isinstance(error, Fenced) else None
        if isinstance(error, LostCommits):
            self.drop_links()  # Each peer then hears of the loss, and repeats what was not answered.
        _tell(error, unsent, self.subscribers.dismiss_all())
        self.alarms.disarm_all()
        self.running, self._recovered = {}, False
        self._eviction.reset()
        self._ledger.reset()
        self.quotas.reset()
        self.dispatcher.reset()
        self.blobs.forget()
        for peer in list(self.dispatcher.peers.values()):
            peer.drop()


def _tell(error: StoreError, unsent: list[HeldFrame], subscribers: list[Subscriber]) -> None:
    """The callers whose answer is lost."""
    waiting = []
    for held in unsent:
        if held.instead:
            held.instead()
        elif isinstance(held.frame, CallerResponse):
            waiting.append((held.peer, held.frame.id))
    for peer, request in (*waiting, *((one.peer, one.request) for one in subscribers)):
        peer.send(CallerResponse.refusing(request, error))


def _report(error: StoreError) -> None:
    log.error("%s", error)
