"""A simulated disk and network, around the real manager, supervisors, agents and SQLite journal."""

import asyncio
from collections import deque
from concurrent.futures import Executor

from simulated_loop import Process, settle

from callboard.cluster.hosts import Unreachable
from callboard.cluster.inline import InlineHost
from callboard.cluster.lifecycle.processes import AgentProcess, SupervisorProcess

EPOCH = 1_800_000_000


class Disk(Executor):
    """Does the journal's work in order, with time before and after each piece in which to crash."""

    def __init__(self, world):
        self.world = world
        self.queue = deque()

    def run(self, function, *args):
        self.queue.append((asyncio.get_running_loop().create_future(), function, args))
        if len(self.queue) == 1:
            self.working = asyncio.create_task(self.work())
        return self.queue[-1][0]

    async def work(self):
        while self.queue:
            future, function, args = self.queue[0]
            commits = function.__name__ == "_write_all"
            await self.world.moment(boundary=commits)
            try:
                outcome = function(*args)
            except Exception as error:
                outcome = error
            if commits:
                self.world.on_commit(*args)
            await self.world.moment(boundary=commits)
            self.queue.popleft()
            settle(future, outcome)


class Agent(AgentProcess):
    def __init__(self, world):
        super().__init__()
        self.world = world

    def models(self, limiter):
        return self.world.model


class Supervisor(SupervisorProcess):
    def __init__(self, world):
        super().__init__()
        self.world = world

    def thread(self):
        return Disk(self.world)

    def clock(self):
        return self.world.now()


class Host(InlineHost):
    def __init__(self, world):
        self.world = world
        self.handles = []

    def spawn(self, name, kind, placement, **_):
        self.handles.append(Handle(self.world, name, Agent if issubclass(kind, AgentProcess) else Supervisor))
        return self.handles[-1]


class Handle:
    def __init__(self, world, name, kind):
        self.world, self.name, self.kind = world, name, kind
        self.process, self.actor, self.watched = Process(name), kind(world), None
        self.is_gone = False

    @property
    def serves(self):
        return self.actor is self.watched

    async def call(self, method, *args):
        chance, process, actor = self.world.random.random(), self.process, self.actor
        noise = self.world.noise if method in ("connect", "push", "pull", "set_membership") else 0
        if method == "heartbeat" and args[0]:
            self.watched = actor
        answer = asyncio.get_running_loop().create_future()

        async def deliver(reply_to):
            await self.world.moment(slow=noise)
            result = await getattr(actor, method)(*args)
            await self.world.moment(slow=noise)
            if reply_to:
                settle(reply_to, Unreachable() if chance < 2 * noise else result)

        if process.dead or chance < noise / 2:
            await asyncio.sleep(0.01)
            raise Unreachable
        if chance >= noise:  # Otherwise it is dropped without a word.
            process.start(deliver(answer))
        if chance > 1 - 2 * noise:
            process.start(deliver(None))
        process.calls[answer] = None
        try:
            return await answer
        finally:
            del process.calls[answer]

    async def socket_address(self):
        return None

    def crash(self):
        if not self.process.dead:
            self.process.kill()
            self.world.later(0.5, self._come_back)

    def restart(self):
        # The old process lingers and thaws, as one that is cut off from Ray does, and sends late messages.
        old = self.process
        self._come_back()
        self.world.later(self.world.random.uniform(0, 1), old.thaw)
        self.world.later(3, old.kill)

    def _come_back(self):
        if not self.is_gone:
            self.process, self.actor = Process(self.name), self.kind(self.world)

    def kill(self):
        self.is_gone = True
        self.process.kill()
