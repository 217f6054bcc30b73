"""The agent actor: one replica of one agent, serving many conversations at once."""

import asyncio
from contextlib import nullcontext, suppress
from typing import assert_never

from callboard.actors import loop
from callboard.actors.channel import Channel
from callboard.actors.drivers.rate_limit_client import Slots
from callboard.actors.job import Desk
from callboard.actors.replica import Equipment
from callboard.actors.session.changes import CHANGES
from callboard.actors.session.session import Session
from callboard.messages.peers import Uplink
from callboard.messages.steps import Ack, Forget, Grant, Job, Missing, Stop, ToAgent

Key = tuple[str, str]


class AgentActor:
    def __init__(self, equipment: Equipment, slots: Slots) -> None:
        self._equipment = equipment
        self._slots = slots
        self._jobs: dict[Key, tuple[Desk, asyncio.Task[None]]] = {}
        # A session is here only between jobs, so one whose job is stopped halfway is never seen again.
        self._resting: dict[Key, tuple[Session, Uplink]] = {}

    @property
    def sessions(self) -> int:
        return len(self._resting) + sum(not desk.channel.finished for desk, _ in self._jobs.values())

    def connected(self, uplink: Uplink) -> None:
        """The shard may have restarted, and would then never tell us to forget what rests here."""
        self._resting = {key: rest for key, rest in self._resting.items() if rest[1] is not uplink}
        for desk, _ in self._jobs.values():
            if desk.channel.uplink is uplink:
                desk.channel.repeat()
        self._slots.repeat(uplink)

    def receive(self, uplink: Uplink, frame: ToAgent) -> None:
        match frame:
            case Job():
                self._start(frame, uplink)
            case Ack() | Stop():
                self._hear(frame)
            case Forget():
                self._resting.pop((frame.conversation, frame.session), None)
            case Grant():
                self._slots.receive(frame)
            case _:
                assert_never(frame)

    def _hear(self, frame: Ack | Stop) -> None:
        key = (frame.conversation, frame.job)
        if key not in self._jobs or self._jobs[key][0].job.epoch != frame.epoch:
            return
        if isinstance(frame, Stop) or self._jobs[key][0].channel.acknowledge(frame):
            self._jobs.pop(key)[1].cancel()

    def _start(self, job: Job, uplink: Uplink) -> None:
        key = (job.conversation, job.job)
        if earlier := self._jobs.get(key):
            if earlier[0].job.epoch >= job.epoch:
                return
            self._jobs.pop(key)[1].cancel()
        channel = Channel(job, uplink)
        if session := self._session(job):
            desk = Desk(job, session, channel, self._equipment)
            self._jobs[key] = (desk, asyncio.create_task(self._run(desk)))
        else:
            uplink.send(Missing(**channel.about))

    def _session(self, job: Job) -> Session | None:
        session, _ = self._resting.pop((job.conversation, job.session), (None, None))
        if job.log is not None:
            session = Session(
                job.conversation, job.entries, job.assignment.transcript if job.assignment else ()
            )
            for step in job.log:
                for change in CHANGES.unpack(step):
                    session.apply(change)
            session.length = job.length
        elif session and session.length == job.length:
            session.entries |= {entry.id: entry for entry in job.entries}
        else:
            return None
        return session

    async def _run(self, desk: Desk) -> None:
        async with self._equipment.quarantine if desk.job.suspect else nullcontext():
            if desk.job.suspect:
                await desk.save()  # From here on, a crash counts against this job.
            ending = await loop.work(desk)
        if desk.finish(ending):
            self._resting[desk.job.conversation, desk.job.session] = (desk.session, desk.channel.uplink)

    async def stop(self, grace: float) -> None:
        """Give running tools `grace` seconds to finish and be saved. The jobs go on elsewhere, or later."""
        self._equipment.stopping = True
        with suppress(TimeoutError):
            async with asyncio.timeout(grace):
                while any(desk.has_effects_at_stake for desk, _ in self._jobs.values()):
                    for desk, _ in self._jobs.values():
                        if desk.channel.finished:  # A last step is acknowledged at leisure, a repeat at once.
                            desk.channel.repeat()
                    await asyncio.sleep(0.02)
        tasks = [task for _, task in self._jobs.values()]
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks, timeout=2)
        await self._equipment.close()
