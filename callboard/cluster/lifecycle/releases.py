"""Replacing a team's code while it runs. A release starts beside the others, takes over, and retires.

All that has been decided is in the pool's `Rollout`, so a manager that restarts goes on from there.
"""

import asyncio
import time
from typing import Any

from callboard.cluster.hosts import Host
from callboard.cluster.lifecycle.managed_actor import ManagedActor
from callboard.cluster.lifecycle.plan import Plan, Rollout
from callboard.cluster.lifecycle.pool import ActorPool
from callboard.cluster.lifecycle.scaling import Scaler
from callboard.cluster.lifecycle.status import ReleaseStatus
from callboard.messages.errors import Busy, CallboardError, ClusterError, Conflict, Problem
from callboard.messages.releases import member_in, name_of_release
from callboard.team.agent import needs

EARLIER_RELEASES = 5
_PAUSE = 0.1
_PAUSE_WHILE_RETIRING = 0.5


class ReleaseManager:
    def __init__(self, pool: ActorPool, scaler: Scaler) -> None:
        self.notices: list[str] = []
        """For whoever deploys the release that starts."""
        self._pool, self._scaler = pool, scaler
        self._changed_at = 0
        """The membership that has the newest rollout."""
        self._task: asyncio.Task[None] | None = None
        self._ending: set[str] = set()

    @property
    def rollout(self) -> Rollout:
        return self._pool.rollout

    def add(
        self, plan: Plan, host: Host, traffic: float | None = None, *, rollback: str | None = None
    ) -> None:
        """Start it. Once it serves it takes all new turns, or with `traffic`, that share.

        `rollback` is the id of the request, if it is the release before.
        """
        superseded = self._dropping(Conflict("A later deploy has taken its place."))
        plan = plan.after(self._pool.plan.as_scaled(self._scaler.least))
        self._pool.plans[plan.release], self._pool.hosts[plan.release], self.notices = plan, host, []
        self._scaler.add(plan.release)
        starting = {"starting": plan.release, "starting_traffic": traffic, "is_rollback": bool(rollback)}
        self._change(**superseded | starting, request=rollback)

    def has_outcome(self, release: str) -> bool:
        """Whether it has taken over on every shard. Raises if it could not."""
        if (failure := self.rollout.failure) and failure[0] == release:
            raise failure[1].error()
        return release != self.rollout.starting and self._pool.is_known_everywhere(self._changed_at)

    def promote(self, request: str) -> None:
        rollout = self.rollout
        if rollout.starting:
            raise Busy(f"Release {name_of_release(rollout.starting)!r} is still starting. Try again later.")
        if not rollout.trial:
            raise Conflict("No release is on trial. `deploy --traffic PERCENT` begins one.")
        self.notices = []
        self._make_current(rollout.trial, request=request)

    def withdraw(self, request: str) -> bool:
        """End the release that starts, or else the one on trial. Says whether there was any."""
        rollout, self.notices = self.rollout, []
        if rollout.starting:
            self._drop_starting(Conflict("It was rolled back before it served."), request=request)
        elif rollout.trial:
            self._change(trial=None, retiring=(*rollout.retiring, rollout.trial), request=request)
        return bool(rollout.starting or rollout.trial)

    def resume(self) -> None:
        self._change()

    def _change(self, **changes: Any) -> None:
        pool = self._pool
        pool.rollout = pool.rollout.model_copy(update=changes)
        for shard in pool.shards:
            shard.supervise_by(pool.plan.supervision)
        pool.ending &= {*pool.rollout.retiring, *([pool.rollout.current] if pool.rollout.is_awaited else [])}
        pool.publish()
        self._changed_at = pool.membership.version
        if not self._task or self._task.done():
            self._task = pool.spawn(self._carry_out())

    def _make_current(self, release: str, **changes: Any) -> None:
        rollout = self.rollout
        is_rollback = rollout.is_rollback and release == rollout.starting
        replaced = [one for one in (rollout.current, rollout.trial) if one is not None and one != release]
        self._change(
            current=release,
            earlier=rollout.earlier[1:]
            if is_rollback
            else (rollout.current, *rollout.earlier)[:EARLIER_RELEASES],
            trial=None,
            starting=None,
            is_awaited=False,
            retiring=(*rollout.retiring, *replaced),
            **changes,
        )

    def _dropping(self, why: CallboardError) -> dict[str, Any]:
        """The changes that give up the release that starts."""
        if not (release := self.rollout.starting):
            return {}
        fate = "serves again" if self.rollout.is_awaited else "goes on serving"
        problem = Problem.of(why).model_copy(update={"message": f"{why} The earlier release {fate}."})
        dropped, failure = (*self.rollout.dropped, release), (release, problem)
        return {"starting": None, "is_awaited": False, "dropped": dropped, "failure": failure}

    def _drop_starting(self, why: CallboardError, **changes: Any) -> None:
        self._change(**self._dropping(why), **changes)

    async def _carry_out(self) -> None:
        while not self._scaler.is_halted:
            self._make_room()
            if self.rollout.starting:
                self._start(self.rollout.starting)
            else:
                self._refill()
            self._end_those_without_work()
            rollout, is_known = self.rollout, self._pool.is_known_everywhere(self._changed_at)
            if is_known and not (rollout.starting or rollout.retiring or rollout.dropped or self._ending):
                self._refill()
                return
            await asyncio.sleep(_PAUSE if rollout.starting or not is_known else _PAUSE_WHILE_RETIRING)
            if not is_known:
                await self._pool.hear_from_shards()

    # Starting

    def _replicas(self, release: str | None) -> list[ManagedActor]:
        return [actor for actor in self._pool.replicas if actor.release == release and not actor.draining]

    def _start(self, release: str) -> None:
        rollout = self.rollout
        plan = self._pool.plans[release]
        for name, agent in plan.agents.items():
            # It takes over the load that the current release has grown to meet.
            present = len(self._scaler.staying(member_in(rollout.current, name)))
            # Even from zero, the first agent shows that the release can start, unless that needs a node.
            proof = name == plan.chart.first and not needs(agent.placement)
            member = member_in(release, name)
            least = max(self._scaler.demands[member].least, proof)
            self._scaler.fill(member, max(least, min(present, agent.replicas[1])))
        replicas = self._replicas(release)
        short = [actor for actor in replicas if actor.lacks_room]
        for actor in replicas:
            if actor.problem and not (actor in short and self._holders(actor)):
                self._drop_starting(actor.problem.error())
                return
        served = {actor.name for actor in replicas if actor.state == "serving"}
        if not all(
            actor.state == "serving" or (actor in short and actor.name in served) for actor in replicas
        ):
            return
        if rollout.starting_traffic is None:
            self._make_current(release)
            return
        self._pool.spawn(self._scaler.drain(short))
        self._change(
            trial=release,
            traffic=rollout.starting_traffic,
            trial_began=time.time(),
            starting=None,
            retiring=(*rollout.retiring, *filter(None, [rollout.trial])),
        )

    def _holders(self, short: ManagedActor) -> list[ManagedActor]:
        """The replicas of other releases that reserve what it needs."""

        def reserved(actor: ManagedActor) -> set[str]:
            return set(needs(self._pool.plans[actor.release].agents[actor.name].placement))

        rollout = self.rollout
        releases = set(rollout.running) - {short.release} if rollout.starting else rollout.retiring
        others = (actor for actor in self._pool.replicas if actor.release in releases)
        return [actor for actor in others if not actor.lacks_room and reserved(actor) & reserved(short)]

    def _make_room(self) -> None:
        """One replica at a time, and an agent's last one only by ending its release."""
        rollout = self.rollout
        replicas = self._replicas(rollout.starting or rollout.current)
        served = {actor.name for actor in replicas if actor.state == "serving"}
        if rollout.starting:  # One replica of each agent is enough to take over.
            replicas = [actor for actor in replicas if actor.name not in served]
        if any(actor.state == "starting" and actor.incarnation for actor in replicas):
            return
        for short in (actor for actor in replicas if actor.lacks_room):
            holders = self._holders(short)
            if not holders or rollout.is_awaited or any(actor.draining for actor in holders):
                continue
            if spare := [actor for actor in holders if len(self._scaler.staying(actor.member)) > 1]:
                leaving = min(
                    spare, key=lambda actor: (actor.release not in rollout.retiring, actor.name != short.name)
                )
                self._say(
                    f"No node has room for both releases of agent {short.name!r}, "
                    "so replicas are replaced one at a time."
                )
                self._scaler.demands[leaving.member].gives_way = leaving.draining = True
                short.lacks_room = False  # Until Ray has had its chance again.
                self._pool.spawn(self._scaler.drain([leaving]))
            elif not rollout.starting or any(
                one.release in (*rollout.retiring, *rollout.dropped) for one in holders
            ):
                continue
            elif rollout.starting_traffic is None:
                self._say(
                    f"No node has room for both releases of agent {short.name!r}, and it has only one "
                    "replica. New turns wait until the open ones have ended and the new release serves."
                )
                retiring = (*rollout.retiring, *filter(None, [rollout.trial]))
                self._change(is_awaited=True, trial=None, retiring=retiring)
            else:
                self._drop_starting(
                    ClusterError(
                        f"A trial needs room for a replica of agent {short.name!r} in each release, "
                        "and no node has that."
                    )
                )
            return

    def _say(self, notice: str) -> None:
        if notice not in self.notices:
            self.notices.append(notice)

    def _refill(self) -> None:
        """The current release gets back what it gave up for one that has not replaced it."""
        if self.rollout.trial or self.rollout.dropped or self.rollout.current in self._ending:
            return
        for member in self._scaler.members_of(self.rollout.current):
            if (demand := self._scaler.demands[member]).gives_way:
                demand.gives_way = False
                self._scaler.fill(member, demand.least)

    # Retiring

    def _end_those_without_work(self) -> None:
        pool, rollout = self._pool, self.rollout
        ended = list(rollout.dropped)
        if pool.is_known_everywhere(self._changed_at):
            at_work = {release for load in pool.loads() for release in load.open_work}
            idle = pool.membership.retiring - at_work
            ended += idle & pool.ending
            if not idle <= pool.ending:  # Parked work may be waking, so the shards have the last word.
                pool.ending |= idle
                self._change()
        for release in ended:
            if release not in self._ending and (release != rollout.current or self._replicas(release)):
                self._ending.add(release)
                pool.spawn(self._end(release))

    async def _end(self, release: str) -> None:
        for member in self._scaler.members_of(release):
            self._scaler.demands[member].gives_way = True
        if release != self.rollout.current:
            self._scaler.remove(release)
        await self._scaler.drain([actor for actor in self._pool.replicas if actor.release == release])
        self._ending.remove(release)
        rollout = self.rollout
        if release != rollout.current:
            self._scaler.remove(release)
            self._change(
                retiring=tuple(one for one in rollout.retiring if one != release),
                dropped=tuple(one for one in rollout.dropped if one != release),
            )
            del self._pool.plans[release], self._pool.hosts[release]

    def status(self) -> tuple[ReleaseStatus, ...]:
        rollout, found = self.rollout, []
        since = rollout.trial_began // 60 * 60 if rollout.trial else None  # Timings are kept by the minute.
        share = rollout.traffic if rollout.trial else 0
        states: list[tuple[str | None, dict[str, Any]]] = [
            (rollout.current, {"state": "current", "traffic": 100 - share, "since": since}),
            (rollout.trial, {"state": "trial", "traffic": share, "since": since}),
            (rollout.starting, {"state": "starting"}),
            *((release, {"state": "retiring"}) for release in rollout.retiring),
        ]
        for release, details in states:
            if release:
                work = [load.open_work[release] for load in self._pool.loads() if release in load.open_work]
                kept_by = tuple(id for _, ids in work for id in ids)
                open_work = sum(count for count, _ in work)
                found.append(
                    ReleaseStatus(
                        name=name_of_release(release), open_work=open_work, kept_by=kept_by, **details
                    )
                )
        return tuple(found)
