"""Gives jobs to replicas and takes them back. Keeps nothing that a restart cannot rebuild."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from callboard.journal import records as r
from callboard.messages.agent_frames import Arrived, Forget, Job, Stop
from callboard.messages.envelopes import Answer, CorrectionBody, Envelope, ReturnBody
from callboard.messages.errors import Problem, TurnFailed
from callboard.messages.files.values import Access
from callboard.messages.peers import Peer
from callboard.messages.releases import member_in
from callboard.messages.requests import Retry, Send
from callboard.messages.usage import Usage
from callboard.supervisor.membership import Membership
from callboard.supervisor.routing import answers, budgets, compensation, queueing
from callboard.supervisor.routing.job_tree import Ids, JobState, JobTree
from callboard.supervisor.routing.releases import Releases
from callboard.supervisor.routing.router import Abandon, Command, Dispatch, Reclaim
from callboard.supervisor.routing.state import State
from callboard.team.chart import Chart
from callboard.team.limits import Limits

ABSENT_SECONDS = 30
"""A replica that is alive but has no link to this shard for so long loses its jobs."""
STRANDED_SECONDS = 300
"""A job that no replica takes for so long fails."""
_FIRST_FILES = Access()
_INTERNAL = r.CompensationBegan | r.FilteringBegan | r.InternalEnded
_MOVES = r.Dispatched | r.Lost | r.Parked | r.Continued | r.Opened | r.Admitted | r.AttemptEnded | _INTERNAL
_ENDINGS = r.Posted | r.AttemptEnded | r.Ended | r.Lost


@dataclass(slots=True)
class JobLocations:
    """Where one conversation's jobs and sessions are."""

    sent: dict[str, tuple[Peer, int, str]] = field(default_factory=dict)
    """For each job: the connection that it was sent over, its epoch and its session."""
    warm: dict[str, Peer] = field(default_factory=dict)
    """For each session: the connection whose replica has it in memory."""
    stranded: dict[str, int] = field(default_factory=dict)
    """For each job without a replica: the second since which it has waited."""
    moved: Ids = field(default_factory=dict)
    """The jobs that may have begun, ended or changed hands since the last delivery. No other is looked at."""
    check_holders: bool = False
    arrivals: list[tuple[str, Envelope]] = field(default_factory=list)
    """The answers and corrections since the last delivery, each with the job that it is for."""
    finished: list[str] = field(default_factory=list)
    """The workers' sessions that have ended since the last delivery."""
    calling: dict[str, dict[str, Usage]] = field(default_factory=dict)
    """The jobs that have begun a model call since their last step, with its usage so far by model."""


class Dispatcher:
    def __init__(
        self, membership: Membership, send: Callable[..., None], has_quota: Callable[[str | None], bool]
    ) -> None:
        self._has_quota = has_quota
        self.membership = membership
        self._charts = {**membership.others, membership.release: membership.chart}
        """Without the releases that have ended on this shard."""
        self._without_trial = Releases(self._charts, membership.release)
        self.peers: dict[str, Peer] = {}
        self.held: Counter[str] = Counter()
        self.emptied: set[str] = set()
        """The replicas that have just dropped their jobs, as they knew of commits that the store has lost."""
        self.given_jobs: dict[Peer, None] = {}
        """The replicas that were sent a job since the scheduler last looked."""
        self._send = send
        self._locations_by_id: dict[str, JobLocations] = {}
        self._absent: Counter[str] = Counter()
        self._seconds = 0
        self._rotation = 0

    def set_membership(self, membership: Membership) -> bool:
        """Says whether the releases have changed."""
        ended = (self.membership.retiring - self._charts.keys()) & membership.retiring
        charts = {**membership.others, membership.release: membership.chart}
        before, self._charts = self._charts, {id: chart for id, chart in charts.items() if id not in ended}
        self.membership = membership
        self._without_trial = Releases(self._charts, membership.release)
        return before != self._charts

    def end(self, release: str) -> None:
        """Once it has no work here. Parked work that wakes from now on goes to the newest."""
        self._charts.pop(release, None)

    def releases(self, state: State, command: Command | None = None) -> Releases:
        """A batch takes no part in a trial, since it must know which team gave its answers."""
        if not self.membership.trial or state.batch or (isinstance(command, Send | Retry) and command.batch):
            return self._without_trial
        return Releases(self._charts, self.membership.release_for(state.id))

    def wanted(self, state: State) -> Iterator[tuple[str, int]]:
        """The agents for which jobs wait, each with their number."""
        for tree in state.trees:
            for ids in tree.ready.values():
                yield self.member(state, tree.jobs[next(iter(ids))]), len(ids)

    def member(self, state: State, job: JobState) -> str:
        return member_in(self.releases(state).standing_for(state.tree_of(job).release), job.agent)

    def chart(self, state: State, tree: JobTree | None) -> Chart:
        return (tree and self._charts.get(tree.release)) or self.releases(state).chart()

    def observe(self, state: State, record: r.Record) -> None:
        """Call before the record is applied."""
        if isinstance(record, _MOVES):
            self._locations(state).moved[record.job] = None
            if isinstance(record, r.InternalEnded):
                self._locations(state).finished.append(state.open_job(record.job).session)
        elif isinstance(record, r.Posted):
            self._observe_envelope(state, record.envelope, record.job)
        elif isinstance(record, r.Ended):
            self._locations(state).moved |= dict.fromkeys(state.current.jobs)

    def _observe_envelope(self, state: State, envelope: Envelope, job: str | None) -> None:
        locations, body = self._locations(state), envelope.body
        if job:
            locations.moved |= {job: None, envelope.id: None}
        if isinstance(body, ReturnBody):
            worker = state.open_job(job)
            locations.arrivals.append((worker.parent or "", envelope))
            if worker.task and (
                worker.task.session is None or worker.handle
            ):  # A follow-up may be days away.
                locations.finished.append(worker.session)
        elif isinstance(body, CorrectionBody):
            locations.arrivals.append((job or "", envelope))
        elif isinstance(body, Answer):
            locations.arrivals.append((answers.addressee(state, envelope, job).id, envelope))

    def calling(self, state: State) -> dict[str, dict[str, Usage]]:
        return self._locations(state).calling

    def calls_cut_short(self, state: State, record: r.Record) -> dict[str, dict[str, Usage]]:
        """The model calls that the record would end, by job and model."""
        if not isinstance(record, _ENDINGS) or not (calling := self.calling(state)):
            return {}
        if isinstance(record, r.Posted) and isinstance(record.envelope.body, CorrectionBody):
            return {}
        ids = state.current.jobs if isinstance(record, r.Ended) else [record.job or ""]
        return {id: calling.pop(id) for id in ids if id in calling}

    def review(self, state: State) -> None:
        """Have every job looked at again, as the replicas or their links may have changed."""
        locations = self._locations(state)
        locations.moved |= dict.fromkeys([*locations.sent, *(id for tree in state.trees for id in tree.jobs)])
        locations.check_holders = True

    def commands(self, state: State) -> Iterator[Command]:
        """What must be decided until every job that can run is with a living replica."""
        locations = self._locations(state)
        if locations.check_holders:
            locations.check_holders = False
            for id in list(locations.moved):
                if not (job := state.job(id)) or not job.holder:
                    continue
                if not self.is_alive(job.holder) or (job.holder in self.emptied and id not in locations.sent):
                    yield Reclaim(id, crashed=job.holder in self.membership.crashed)
        while firsts := [tree.jobs[next(iter(ids))] for tree in state.trees for ids in tree.ready.values()]:
            if not (command := next(filter(None, (self._place(state, job) for job in firsts)), None)):
                return
            yield command

    def is_alive(self, replica: str) -> bool:
        return replica in self.membership.replicas and self._absent[replica] < ABSENT_SECONDS

    def _place(self, state: State, job: JobState) -> Command | None:
        locations = self._locations(state)
        if state.background and compensation.holds_up(state, job):
            return None
        member = self.member(state, job)
        if peer := self.choose(member, locations.warm.get(job.session)):
            self.held[peer.id] += 1
            self._stop_if_sent(state, job.id)
            locations.sent[job.id] = (peer, -1, job.session)
            return Dispatch(job.id, peer.id)
        if problem := self.membership.down.get(member):
            return Abandon(job.id, problem)
        if self._seconds - locations.stranded.setdefault(job.id, self._seconds) >= STRANDED_SECONDS:
            error = TurnFailed(
                f"No replica of agent {job.agent!r} came up within {STRANDED_SECONDS} seconds."
            )
            return Abandon(job.id, Problem.of(error))
        return None

    def _locations(self, state: State) -> JobLocations:
        return self._locations_by_id.get(state.id) or self._locations_by_id.setdefault(
            state.id, JobLocations()
        )

    def _serves(self, replica: str, agent: str) -> bool:
        return self.membership.replicas.get(replica) == agent and replica not in self.membership.draining

    def choose(self, agent: str, warm: Peer | None) -> Peer | None:
        if warm and self.peers.get(warm.id) is warm and self._serves(warm.id, agent):
            return warm
        able = [peer for id, peer in self.peers.items() if self._serves(id, agent)]
        if not able:
            return None
        self._rotation = first = (self._rotation + 1) % 720_720  # Divisible by any count up to 16.
        return min(able[first % len(able) :] + able[: first % len(able)], key=lambda peer: self.held[peer.id])

    def deliver(self, state: State) -> Ids:
        """Stop what is over, and send what is new. Gives the jobs that it looked at."""
        locations = self._locations(state)
        moved, locations.moved = locations.moved, {}
        held: list[JobState] = []
        for id in moved:
            job = state.job(id)
            if job and job.holder:
                held.append(job)
            else:
                self._stop_if_sent(state, id)
            if job and id in state.tree_of(job).ready.get(job.agent, ()):
                locations.stranded.setdefault(id, self._seconds)
            else:
                locations.stranded.pop(id, None)
        while locations.finished:
            if peer := locations.warm.pop(session := locations.finished.pop(), None):
                self._send(peer, Forget(conversation=state.id, session=session), urgent=False)
        for id, envelope in locations.arrivals:
            # A job that is yet to be sent takes its whole inbox along.
            if (job := state.job(id)) and (sent := locations.sent.get(id)) and sent[1] == job.epoch:
                self._send(
                    sent[0], Arrived(conversation=state.id, job=id, epoch=job.epoch, envelope=envelope)
                )
        locations.arrivals.clear()
        for job in held:  # After the stops, since the next job of a session may go to the same replica.
            self._send_job(state, job, locations)
        return moved

    def _send_job(self, state: State, job: JobState, locations: JobLocations) -> None:
        if not (peer := self.peers.get(job.holder or "")):
            return
        if job.id not in locations.sent:
            self.held[peer.id] += 1
        elif locations.sent[job.id][:2] == (peer, job.epoch):
            return
        elsewhere = locations.warm.get(job.session)
        limits, has_quota = self.chart(state, state.tree_of(job)).limits, self._has_quota(state.tenant)
        self._send(peer, _describe(state, job, limits, has_quota=has_quota, warm=elsewhere is peer))
        self.given_jobs[peer] = None
        if elsewhere and elsewhere.id != peer.id:
            self._send(elsewhere, Forget(conversation=state.id, session=job.session), urgent=False)
        locations.sent[job.id], locations.warm[job.session] = (peer, job.epoch, job.session), peer

    def _stop_if_sent(self, state: State, job: str) -> None:
        if sent := self.given_back(state, job):
            peer, epoch, session = sent
            self._locations(state).warm.pop(session, None)
            peer = self.peers.get(peer.id, peer)
            self._send(peer, Stop(conversation=state.id, job=job, epoch=epoch))
            self._send(peer, Forget(conversation=state.id, session=session))  # It may just have finished.

    def given_back(self, state: State, job: str) -> tuple[Peer, int, str] | None:
        locations = self._locations(state)
        locations.calling.pop(job, None)
        sent = locations.sent.pop(job, None)
        if sent:
            self.held[sent[0].id] -= 1
        return sent

    def resend(self, state: State, job: JobState, peer: Peer) -> None:
        locations = self._locations(state)
        locations.warm.pop(job.session, None)
        locations.sent[job.id], locations.moved[job.id] = (peer, -1, job.session), None

    def forget(self, conversation: str) -> None:
        for session, peer in self._locations_by_id.pop(conversation, JobLocations()).warm.items():
            self._send(peer, Forget(conversation=conversation, session=session), urgent=False)

    def stop_all(self, conversation: str) -> None:
        """Without a look at its state, which is in doubt."""
        locations = self._locations_by_id.get(conversation, JobLocations())
        for job, (peer, epoch, _) in locations.sent.items():
            self.held[peer.id] -= 1
            self._send(self.peers.get(peer.id, peer), Stop(conversation=conversation, job=job, epoch=epoch))
        locations.sent.clear()

    def reset(self) -> None:
        self._locations_by_id.clear()
        self.held.clear()

    def tick(self) -> bool:
        """A second has passed. Says whether a job may have waited too long."""
        self._seconds += 1
        self._absent = Counter(
            {id: self._absent[id] + 1 for id in self.membership.replicas if id not in self.peers}
        )
        self.held = +self.held
        return ABSENT_SECONDS in self._absent.values() or self._seconds % 10 == 0

    def joined(self, peer: Peer, *, is_emptied: bool = False) -> None:
        if is_emptied:
            self.emptied.add(peer.id)
        self.peers[peer.id] = peer
        self._absent.pop(peer.id, None)


def _describe(state: State, job: JobState, limits: Limits, *, has_quota: bool, warm: bool) -> Job:
    session, tree = state.session(job.session), state.tree_of(job)
    arriving = {
        id: None for envelope in session.inbox for id in envelope.transcript if id not in session.held
    }
    if warm:
        entries, splices = tuple(state.entries[id] for id in arriving), None
    else:
        entries, splices = state.entries.as_stored([*session.held, *session.results, *arriving])
    return Job(
        conversation=state.id,
        job=job.id,
        epoch=job.epoch,
        turn=tree.id,
        origin=tree.origin,
        session=job.session,
        opening=() if warm else session.opening,
        attempt=job.attempt,
        assignment=job.assignment,
        inbox=tuple(session.inbox),
        length=len(session.log),
        log=None if warm else tuple(session.log),
        entries=entries,
        splices=splices or None,
        position=state.position,
        data=state.data,
        permit=job.permit and not queueing.steering_for(state, job),  # Asking for it brings those.
        interrupted=session.interrupted,
        suspect=job.suspect,
        owner=state.owner,
        tenant=state.tenant,
        has_quota=has_quota or None,
        needs_price=budgets.has_cost_limit(state, job, limits) or None,
        client_tools=None if job.background else state.client_tools,
        timers=state.open_notes or None,
        unprompted=state.unprompted or None,
        unknown_calls=tuple(state.unknown_calls) or None,
        rank=None if (rank := state.rank(tree)) == "live" else rank,
        began=job.began,
        files=None if session.files == _FIRST_FILES else session.files,
        takeover=tree.takeover,
        has_open_run=job.has_open_run or job.session in state.cut_runs or None,
        is_handed_back=tree.is_handed_back or None,
    )
