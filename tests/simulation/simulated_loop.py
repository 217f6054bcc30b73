"""An event loop on a virtual clock, whose work belongs to processes that can die or freeze."""

import asyncio
import contextvars
import logging
import sys
from collections import deque
from heapq import heappop, heappush
from itertools import count

from callboard.cluster.hosts import Unreachable

PROCESS = contextvars.ContextVar("process", default=None)


class Process:
    """A dead process runs nothing more, not even a `finally`. A frozen one runs it all when it thaws."""

    def __init__(self, name):
        self.name = name
        self.dead = False
        self.held_back = None
        self.calls = {}  # A set would order them by address, which differs from run to run.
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
        asyncio.get_running_loop().ready.extend(held)


def settle(future, outcome):
    if not future.done():
        (future.set_exception if isinstance(outcome, Exception) else future.set_result)(outcome)


class Callback:
    __slots__ = ("args", "context", "function")

    def __init__(self, function, args, context):
        self.function, self.args = function, args
        self.context = contextvars.copy_context() if context is None else context

    def cancel(self):
        self.function = self.args = None


class Loop(asyncio.AbstractEventLoop):
    """Jumps ahead to the next timer instead of waiting for it.

    A subclass of asyncio's own loop would spend a third of a run on sockets, threads and debugging aids.
    """

    def __init__(self, on_error):
        self.call_exception_handler = on_error
        self.now = 0.0
        self.ready, self.timers, self.order = deque(), [], count()
        self.tasks = []  # Kept, so that no dead process's task is woken by the garbage collector.
        self.workflows = []  # Each has tasks on a loop of its own.

    def time(self):
        return self.now

    def get_debug(self):
        return False

    def is_closed(self):
        return False

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, work, **options):
        self.tasks.append(task := asyncio.Task(work, loop=self, **options))
        return task

    def call_soon(self, function, *args, context=None):
        self.ready.append(callback := Callback(function, args, context))
        return callback

    call_soon_threadsafe = call_soon

    def call_at(self, when, function, *args, context=None):
        heappush(self.timers, (when, next(self.order), callback := Callback(function, args, context)))
        return callback

    def call_later(self, delay, function, *args, context=None):
        callback = Callback(function, args, context)
        heappush(self.timers, (self.now + delay, next(self.order), callback))
        return callback

    def run_in_executor(self, executor, function, *args):
        if executor:
            return executor.run(function, *args)
        (done := self.create_future()).set_result(function(*args))
        return done

    def run_until_complete(self, work):
        hooks = sys.get_asyncgen_hooks()
        sys.set_asyncgen_hooks(finalizer=lambda generator: self.create_task(generator.aclose()))
        asyncio._set_running_loop(self)
        try:
            main = self.create_task(work)
            self._run(main)
            return main.result()
        finally:
            asyncio._set_running_loop(None)
            sys.set_asyncgen_hooks(*hooks)

    def _run(self, main):
        ready, timers = self.ready, self.timers
        while not main.done():
            if not ready:
                assert timers, "nothing is left to run"
                self.now = max(self.now, timers[0][0])
            while timers and timers[0][0] <= self.now:
                ready.append(heappop(timers)[2])
            for _ in range(len(ready)):
                callback = ready.popleft()
                if callback.function is None:
                    continue
                process = callback.context.get(PROCESS)
                if process is None or not (process.dead or process.held_back is not None):
                    callback.context.run(callback.function, *callback.args)
                elif not process.dead:
                    process.held_back.append(callback)

    def close(self):
        failed = [task for task in self.tasks if task._log_traceback]
        on_error, self.call_exception_handler = self.call_exception_handler, lambda _: None
        # A real process is simply gone. Closed in the middle of an async generator, a coroutine meets errors.
        logging.disable()
        try:
            for task in self.tasks:
                try:
                    task.get_coro().close()
                except RuntimeError:
                    task.get_coro().close()  # It awaited in a `finally`.
            self.ready.clear()
            for run in self.workflows:
                run.close()
            for unwind in self.ready:
                unwind.function()
        finally:
            logging.disable(logging.NOTSET)
        for task in failed:  # asyncio tells of these only when it collects them.
            # A process may die just before it would see that its call has failed. Its `finally` has now.
            if task._log_traceback or not isinstance(task.exception(), Unreachable):
                on_error({"message": "Nobody awaited it", "exception": task.exception()})
        self.tasks.clear()
