"""The agent actor: one replica of one agent, serving many conversations at once."""

import asyncio
import logging
from contextlib import nullcontext, suppress
from typing import assert_never

from callboard.actors import loop
from callboard.actors.channel import Channel
from callboard.actors.drivers.driver import Driver
from callboard.actors.drivers.rate_limit_client import RateLimitClient
from callboard.actors.job import JobContext
from callboard.actors.replica import ReplicaContext
from callboard.actors.session.changes import CHANGES
from callboard.actors.session.session import Session
from callboard.actors.tools.result_check import check_result
from callboard.messages.agent_frames import (
    Ack,
    Arrived,
    CheckResult,
    Forget,
    Job,
    Missing,
    Mute,
    Ping,
    Stop,
    ToAgent,
)
from callboard.messages.caller_frames import CallerResponse
from callboard.messages.errors import Problem, TurnFailed, described
from callboard.messages.peers import Uplink
from callboard.messages.slot_frames import GrantSlot, HasQuota, Throttled
from callboard.messages.steps import Fail, Progress, Step

Key = tuple[str, str]
log = logging.getLogger("callboard")


class AgentActor:
    def __init__(self, replica: ReplicaContext, driver: Driver, rate_limits: RateLimitClient) -> None:
        self._replica = replica
        self._driver = driver
        self._rate_limits = rate_limits
        self._is_closed = False
        self.jobs_taken = 0
        self._stored_setups: set[str] = set()
        self._checks: set[asyncio.Task[None]] = set()
        self._jobs: dict[Key, tuple[JobContext, asyncio.Task[None]]] = {}
        # A session is here only between jobs, so one whose job is stopped halfway is never seen again.
        self._resting: dict[Key, tuple[Session, Uplink]] = {}
        # By session. It has one job at a time, so the next one stands in for a `Stop` that was lost.
        self._at_work: dict[Key, JobContext] = {}

    @property
    def sessions(self) -> int:
        return len(self._resting) + sum(not job.channel.finished for job, _ in self._jobs.values())

    def connected(self, uplink: Uplink) -> None:
        """The shard may have restarted, and would then never tell us to forget what rests here."""
        for key in [key for key, (_, way) in self._resting.items() if way is uplink]:
            self._forget(key)
        for job, _ in self._jobs.values():
            if job.channel.uplink is uplink:
                job.channel.repeat()
        self._rate_limits.repeat(uplink)
        self._replica.requests.repeat(uplink)

    def drop_jobs(self, uplink: Uplink) -> None:
        """The store has lost commits, so any job from this shard may be ahead of it. They are sent anew."""
        self._stored_setups.clear()
        for key, (job, _) in list(self._jobs.items()):
            if job.channel.uplink is uplink:
                self._end(key)

    def _end(self, key: Key) -> None:
        job, task = self._jobs.pop(key)
        job.channel.cut_off()
        task.cancel()

    def receive(self, uplink: Uplink, frame: ToAgent | CallerResponse) -> None:
        match frame:
            case Job():
                try:
                    self._start(frame, uplink)
                except Exception as bug:
                    _give_up(Channel(frame, uplink, self._stored_setups), frame.length, bug)
            case Arrived() | Ack() | Stop() | Mute():
                self._on_job_frame(frame)
            case Forget():
                self._forget((frame.conversation, frame.session))
            case GrantSlot() | Throttled():
                self._rate_limits.receive(frame)
            case HasQuota():
                for job, _ in self._jobs.values():
                    job.has_quota |= job.frame.tenant == frame.tenant
            case Ping():
                asyncio.get_running_loop().call_soon(uplink.send, frame)  # After the new jobs' first steps.
            case CheckResult():
                self._checks.add(task := asyncio.create_task(self._check(frame, uplink)))
                task.add_done_callback(self._checks.discard)
            case CallerResponse():
                self._replica.requests.receive(frame)
            case _:
                assert_never(frame)

    async def _check(self, frame: CheckResult, uplink: Uplink) -> None:
        uplink.send(await check_result(self._replica.role.agent, frame))

    def _forget(self, key: Key) -> None:
        if rest := self._resting.pop(key, None):
            rest[0].close()

    def _on_job_frame(self, frame: Arrived | Ack | Stop | Mute) -> None:
        key = (frame.conversation, frame.job)
        if key not in self._jobs or self._jobs[key][0].frame.epoch != frame.epoch:
            return
        if isinstance(frame, Arrived):
            self._jobs[key][0].receive([frame.envelope])
        elif isinstance(frame, Mute):
            self._jobs[key][0].channel.mute(frame.muted)
        elif isinstance(frame, Stop) or self._jobs[key][0].channel.acknowledge(frame):
            self._end(key)

    def _start(self, frame: Job, uplink: Uplink) -> None:
        if self._is_closed:  # Its links outlast it by a moment. The job goes on elsewhere.
            return
        key = (frame.conversation, frame.job)
        if earlier := self._jobs.get(key):
            if earlier[0].frame.epoch == frame.epoch:
                earlier[0].receive(frame.inbox)
            if earlier[0].frame.epoch >= frame.epoch:
                return
            self._end(key)
        other = self._at_work.get((frame.conversation, frame.session))
        if other and not (other.channel.finished or other.channel.is_cut_off):
            self._end((frame.conversation, other.id))
        self.jobs_taken += 1
        channel = Channel(frame, uplink, self._stored_setups)
        if session := self._session(frame):
            job = JobContext(frame, session, channel, self._replica)
            self._at_work[frame.conversation, frame.session] = job
            task = asyncio.create_task(self._run(job))
            task.add_done_callback(lambda _: self._release(job))  # Also if it is cancelled before it runs.
            self._jobs[key] = (job, task)
        else:
            uplink.send(Missing(**channel.about))

    def _session(self, frame: Job) -> Session | None:
        key = (frame.conversation, frame.session)
        if frame.log is None and key in self._resting and self._resting[key][0].length == frame.length:
            return self._resting.pop(key)[0]
        self._forget(key)
        return None if frame.log is None else Session(frame.conversation, frame.length)

    def _release(self, job: JobContext) -> None:
        if self._at_work.get(key := (job.conversation, job.frame.session)) is job:
            del self._at_work[key]

    async def _run(self, job: JobContext) -> None:
        key, is_kept = (job.conversation, job.frame.session), False
        try:
            async with self._replica.quarantine if job.frame.suspect else nullcontext():
                if job.frame.suspect:
                    await job.save()  # From here on, a crash counts against this job.
                ending = await loop.run_job(job, self._driver)
            if is_kept := await job.finish(ending) and not job.channel.is_cut_off:
                self._resting[key] = (job.session, job.channel.uplink)
        except Exception as bug:
            if job.channel.finished:
                log.exception("Conversation %r met a bug in Callboard", job.conversation)
            else:
                _give_up(job.channel, job.session.length, bug)
        finally:
            if not is_kept:
                job.session.close()

    async def stop(self, grace: float) -> None:
        """Give running tools `grace` seconds to finish and be saved. The jobs go on elsewhere, or later."""
        self._replica.stopping = True
        with suppress(TimeoutError):
            async with asyncio.timeout(grace):
                while any(job.has_effects_at_stake for job, _ in self._jobs.values()):
                    for job, _ in self._jobs.values():
                        if job.channel.finished:  # A last step is acknowledged at leisure, a repeat at once.
                            job.channel.repeat()
                    await asyncio.sleep(0.02)
        self._is_closed = True
        tasks = [*(task for _, task in self._jobs.values()), *self._checks]
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks, timeout=2)
        for key in list(self._resting):
            self._forget(key)
        await self._replica.close()
        await self._driver.close()


def _give_up(channel: Channel, index: int, bug: Exception) -> None:
    """End the job with a step that has nothing of its own, or its turn would wait for it."""
    log.error("Conversation %r met a bug in Callboard", channel.about["conversation"], exc_info=bug)
    failure = Fail(problem=Problem.of(TurnFailed(f"The turn was ended by {described(bug)}")))
    channel.finish(Step(**channel.about, index=index, progress=Progress(log=CHANGES.pack([])), then=failure))
