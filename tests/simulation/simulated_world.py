"""Simulated time, processes and network, around the real manager, supervisors, agents and SQLite journal."""

import asyncio
import contextvars
import selectors
from collections import deque
from concurrent.futures import Executor, Future

from callboard.cluster.hosts import Unreachable
from callboard.cluster.inline import InlineHost
from callboard.cluster.lifecycle.processes import AgentProcess, SupervisorProcess

EPOCH = 1_800_000_000
PROCESS = contextvars.ContextVar("process", default=None)


class Process:
    """A dead process runs nothing more, not even a `finally`. A frozen one runs it all when it thaws."""

    def __init__(self, name):
        self.name = name
        self.dead = False
        self.held_back = None
        self.calls = set()
        self.context = contextvars.copy_context()
        self.context.run(PROCESS.set, self)

    def start(self, work):
        return asyncio.get_running_loop().create_task(work, context=self.context.copy())

    def kill(self):
        self.dead = True
        for answer in self.calls:
            settle(answer, Unreachable())

    def freeze(self):
        self.held_back = self.held_back or []

    def thaw(self):
        held, self.held_back = self.held_back or [], None
        for callback, args, context in held:
            asyncio.get_running_loop().call_soon(callback, *args, context=context)


def settle(future, outcome):
    if not future.done():
        (future.set_exception if isinstance(outcome, Exception) else future.set_result)(outcome)


class Loop(asyncio.SelectorEventLoop):
    """Jumps ahead to the next timer instead of waiting for it."""

    def __init__(self):
        self.now = 0.0
        self.tasks = []  # Kept, so that no dead process's task is woken by the garbage collector.
        self.ending = False
        loop = self

        class Selector(selectors.SelectSelector):
            def select(self, timeout=None):
                assert timeout is not None, "nothing is left to run"
                loop.now += timeout
                return []

        super().__init__(Selector())

    def time(self):
        return self.now

    def create_task(self, *args, **kwargs):
        self.tasks.append(super().create_task(*args, **kwargs))
        return self.tasks[-1]

    def call_soon(self, callback, *args, context=None):
        context = contextvars.copy_context() if context is None else context
        return super().call_soon(self._run_if_alive, callback, args, context, context=context)

    def call_at(self, when, callback, *args, context=None):
        context = contextvars.copy_context() if context is None else context
        return super().call_at(when, self._run_if_alive, callback, args, context, context=context)

    def call_soon_threadsafe(self, callback, *args, context=None):
        return self.call_soon(callback, *args, context=context)

    def _run_if_alive(self, callback, args, context):
        process = context.get(PROCESS)
        if process is None or not (process.dead or process.held_back is not None):
            callback(*args)
        elif not process.dead:
            process.held_back.append((callback, args, context))

    def dispose(self):
        self.set_exception_handler(lambda *_: None)
        for task in self.tasks:
            try:
                task.get_coro().close()
            except RuntimeError:
                task.get_coro().close()  # It awaited in a `finally`.
        self.close()


class Disk(Executor):
    """Does the journal's work in order, with time before and after each piece in which to crash."""

    def __init__(self, world):
        self.world = world
        self.queue = deque()

    def submit(self, function, /, *args):
        self.queue.append((Future(), function, args))
        if len(self.queue) == 1:
            self.working = asyncio.create_task(self.work())
        return self.queue[-1][0]

    async def work(self):
        while self.queue:
            future, function, args = self.queue[0]
            commits = function.__name__ == "write"
            await self.world.moment(boundary=commits)
            try:
                outcome = function(*args)
            except Exception as error:
                outcome = error
            if commits:
                self.world.on_commit()
            await self.world.moment(boundary=commits)
            self.queue.popleft()
            settle(future, outcome)


class Host(InlineHost):
    def __init__(self, world):
        self.world = world
        self.handles = []

    def spawn(self, name, kind, placement, **_):
        world = self.world

        class Agent(AgentProcess):
            def models(self, limiter):
                return world.model

        class Supervisor(SupervisorProcess):
            def thread(self):
                return Disk(world)

            def clock(self):
                return EPOCH + asyncio.get_running_loop().time()

        self.handles.append(Handle(world, name, Agent if issubclass(kind, AgentProcess) else Supervisor))
        return self.handles[-1]


class Handle:
    def __init__(self, world, name, kind):
        self.world, self.name, self.kind = world, name, kind
        self.process, self.actor, self.watched = Process(name), kind(), None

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
        process.calls.add(answer)
        try:
            return await answer
        finally:
            process.calls.discard(answer)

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
        self.process, self.actor = Process(self.name), self.kind()

    def kill(self):
        self.process.kill()
