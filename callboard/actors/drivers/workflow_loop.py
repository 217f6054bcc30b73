"""The event loop of one workflow. It has no I/O and no clock, so the same results give the same steps."""

import asyncio
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import Context
from typing import Any, NoReturn

from callboard.messages.errors import TeamError, TurnFailed

_MOST_CALLBACKS = 1_000_000


class _Task(asyncio.Task[Any]):
    """Hashed by its number, so that a set of tasks has the same order in every process."""

    def __init__(self, number: int, *args: Any, **options: Any) -> None:
        self._number = number
        super().__init__(*args, **options)
        self._log_destroy_pending = False  # A dropped workflow may leave tasks that will not end.

    def __hash__(self) -> int:
        return self._number


def _set_of_tasks(items: Iterable[Any] = ()) -> set[Any]:
    """Takes the place of `set` in `asyncio.tasks` while a workflow runs, and keeps the order given.

    `as_completed` puts its coroutines into a set before the loop sees any, and then starts them in the order
    of their addresses. No public hook can recover the order, and a replay in another would swap results.
    """
    if isinstance(asyncio._get_running_loop(), WorkflowLoop):
        items = [
            asyncio.ensure_future(one) if asyncio.iscoroutine(one) else one for one in dict.fromkeys(items)
        ]
    return set(items)


class WorkflowLoop(asyncio.BaseEventLoop):
    _lock = threading.Lock()

    def __init__(self, start_timer: Callable[[float], "asyncio.Future[Any]"]) -> None:
        """asyncio's own sleeps and timeouts become the workflow's recorded timers."""
        super().__init__()
        self.tasks: dict[asyncio.Task[Any], None] = {}
        self._start_timer = start_timer
        self._callbacks: deque[asyncio.Handle] = deque()
        self._timers: dict[int, asyncio.Future[Any]] = {}
        self._numbers = itertools.count()
        self._time = 0.0
        self.set_debug(False)

    def run_until_blocked(self) -> None:
        """Call from a plain callback of the actor's loop, where no task is current."""
        outer = asyncio._get_running_loop()
        with self._lock:
            asyncio._set_running_loop(self)
            vars(asyncio.tasks)["set"] = _set_of_tasks
            try:
                for _ in range(_MOST_CALLBACKS):
                    if not self._callbacks:
                        return
                    self._run_one(self._callbacks.popleft())
            finally:
                del vars(asyncio.tasks)["set"]
                asyncio._set_running_loop(outer)
        raise TurnFailed("A workflow keeps running without waiting for anything. Let it wait with ctx.sleep.")

    @staticmethod
    def _run_one(handle: asyncio.Handle) -> None:
        if not handle.cancelled():
            with suppress(SystemExit, KeyboardInterrupt):  # The task has it as its outcome.
                handle._run()

    def call_soon(  # type: ignore[override]
        self, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.Handle:
        self._callbacks.append(handle := asyncio.Handle(callback, args, self, context))
        return handle

    def time(self) -> float:
        """Only timers move it, so that a replay reads the same."""
        return self._time

    def advance_to(self, time: float) -> None:
        self._time = max(self._time, time)

    def call_at(  # type: ignore[override]
        self, when: float, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.TimerHandle:
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        timer = self._timers[id(handle)] = self._start_timer(round(when - self._time, 4))

        def ring(_: object) -> None:
            del self._timers[id(handle)]
            if not timer.cancelled():
                self.advance_to(when)
            self._run_one(handle)

        timer.add_done_callback(ring)
        return handle

    def _timer_handle_cancelled(self, handle: asyncio.TimerHandle) -> None:
        if timer := self._timers.get(id(handle)):
            timer.cancel()

    def create_task(self, coro: Any, **options: Any) -> "asyncio.Task[Any]":
        task = _Task(next(self._numbers), coro, loop=self, **options)
        self.tasks[task] = None
        task.add_done_callback(self.tasks.pop)
        return task

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TeamError(
            "A workflow cannot use threads, processes or the network. Do that in a tool, with ctx.call."
        )

    run_in_executor = call_soon_threadsafe = create_connection = sock_connect = _refuse
    subprocess_exec = subprocess_shell = add_reader = add_writer = _refuse

    def __del__(self) -> None:
        """It holds nothing that must be closed."""
