"""The same runtime for programs that are not async. Its event loop runs on a thread of its own."""

import copy
import functools
import os
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterable, Iterator
from contextlib import closing
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from callboard.cluster.background import Background
from callboard.cluster.on_ray.forks import INHERITED
from callboard.messages.errors import CallboardError, ClusterError
from callboard.messages.files.files import Files
from callboard.runtime.batches.batch import IfEdited, check_items
from callboard.runtime.batches.items import Item, Outcome
from callboard.runtime.conversation import Conversation
from callboard.runtime.inputs import ANYONE
from callboard.runtime.runtime import Options, Runtime
from callboard.team.chart import Chart
from callboard.team.team import Team

P = ParamSpec("P")
T = TypeVar("T")


class _Blocking:
    _inner: Any
    _background: Background

    def _check_open(self) -> None:
        if not hasattr(self, "_background"):
            raise CallboardError(
                "This runtime is not open. Use it as `with BlockingRuntime(team) as runtime:`."
            )
        if self._background.is_inherited:
            raise ClusterError(INHERITED)
        if self._background.is_closed:
            raise ClusterError("This runtime has been closed.")

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            self._check_open()
        except CallboardError:
            work.close()
            raise
        return self._background.wait(work)


def _wait_alone(work: Coroutine[Any, Any, T]) -> T:
    """Unlike `asyncio.run`, this also works where a loop already runs, as in a notebook."""
    with closing(Background("callboard-caller")) as background:
        return background.wait(work)


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    def call(self: _Blocking, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._wait(method(self._inner, *args, **kwargs))

    functools.update_wrapper(call, method)
    return call


def _iterating(
    method: Callable[Concatenate[Any, P], AsyncGenerator[T]],
) -> Callable[Concatenate[Any, P], Iterator[T]]:
    def call(self: _Blocking, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        events = method(self._inner, *args, **kwargs)

        async def next_event() -> T | None:
            return await anext(events, None)

        # If the loop is left early, the event loop closes the abandoned generator.
        while event := self._wait(next_event()):
            yield event

    functools.update_wrapper(call, method)
    return call


class BlockingFiles(_Blocking):
    """`Files`, with methods that block."""

    def __init__(self, files: Files, background: Background) -> None:
        self._inner, self._background = files, background

    get, put, delete = _blocking(Files.get), _blocking(Files.put), _blocking(Files.delete)
    info, list, details = _blocking(Files.info), _blocking(Files.list), _blocking(Files.details)
    put_folder, save = _blocking(Files.put_folder), _blocking(Files.save)


class BlockingConversation(_Blocking):
    """`Conversation`, with methods that block."""

    def __init__(self, conversation: Conversation, background: Background) -> None:
        self.id = conversation.id
        self._inner: Conversation = conversation
        self._background = background

    send = _blocking(Conversation.send)
    stream = _iterating(Conversation.stream)
    follow = _iterating(Conversation.follow)
    ask = _blocking(Conversation.ask)
    post = _blocking(Conversation.post)
    note = _blocking(Conversation.note)
    timers = _blocking(Conversation.timers)
    wait = _blocking(Conversation.wait)
    decide = _blocking(Conversation.decide)
    resolve = _blocking(Conversation.resolve)
    retry = _blocking(Conversation.retry)
    cancel = _blocking(Conversation.cancel)
    tell = _blocking(Conversation.tell)
    take_over = _blocking(Conversation.take_over)
    close = _blocking(Conversation.close)
    events = _iterating(Conversation.events)
    transcript = _blocking(Conversation.transcript)
    summary = _blocking(Conversation.summary)
    assignments = _blocking(Conversation.assignments)
    model_calls = _blocking(Conversation.model_calls)
    result = _blocking(Conversation.result)
    data = _blocking(Conversation.data)
    delivery = _blocking(Conversation.delivery)
    export = _blocking(Conversation.export)
    set_data = _blocking(Conversation.set_data)
    load = _blocking(Conversation.load)
    delete = _blocking(Conversation.delete)

    @property
    def files(self) -> BlockingFiles:
        return self.workspace()

    def workspace(self, name: str | None = None, *, holder: str | None = None) -> BlockingFiles:
        return BlockingFiles(self._inner.workspace(name, holder=holder), self._background)

    def fork(self, id: str | None = None, *, after: str | None = None) -> "BlockingConversation":
        return BlockingConversation(self._wait(self._inner.fork(id, after=after)), self._background)


class BlockingRuntime(_Blocking):
    """`Runtime`, used inside a plain `with`. Any number of threads may share one."""

    def __init__(self, team: Team, **options: Unpack[Options]) -> None:
        self._inner: Runtime = Runtime(team, **options)

    @classmethod
    def attach(cls, name: str, *, address: str | None = None) -> Self:
        """`Runtime.attach`, used inside a plain `with`."""
        attached = cls.__new__(cls)
        attached._inner = Runtime.attach(name, address=address)
        return attached

    @classmethod
    def open_store(
        cls,
        team: Team | None = None,
        store: str | os.PathLike[str] | None = None,
        *,
        write: bool = False,
        take_over: bool = False,
    ) -> Self:
        """`Runtime.open_store`, used inside a plain `with`."""
        stored = cls.__new__(cls)
        stored._inner = Runtime.open_store(team, store, write=write, take_over=take_over)
        return stored

    def deploy(self, *, release: str | None = None, traffic: float | None = None) -> str:
        """`Runtime.deploy`: in place of `with`, leave the team running on the cluster."""
        return _wait_alone(self._inner.deploy(release=release, traffic=traffic))

    @staticmethod
    def down(name: str, *, address: str | None = None) -> None:
        """`Runtime.down`: drain a deployed team and remove its actors."""
        _wait_alone(Runtime.down(name, address=address))

    @property
    def team(self) -> Team | None:
        return self._inner.team

    @property
    def chart(self) -> Chart:
        return self._inner.chart

    def __enter__(self) -> Self:
        self._background = Background("callboard-caller")
        try:
            self._wait(self._inner.__aenter__())
        except BaseException:
            self._background.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._background.is_inherited:  # It is the parent's to close.
            return
        try:
            self._wait(self._inner.__aexit__())
        finally:
            self._background.close()

    def for_tenant(self, tenant: str) -> Self:
        """`Runtime.for_tenant`."""
        self._check_open()
        confined = copy.copy(self)
        confined._inner = self._inner.for_tenant(tenant)
        return confined

    def conversation(
        self, id: str | None = None, *, owner: str = ANYONE, tenant: str = ANYONE
    ) -> BlockingConversation:
        self._check_open()
        return BlockingConversation(
            self._inner.conversation(id, owner=owner, tenant=tenant), self._background
        )

    def map(
        self,
        items: Iterable[str | Item],
        *,
        name: str,
        concurrency: int = 50,
        max_cost: float | None = None,
        if_edited: IfEdited = "refuse",
        tenant: str = ANYONE,
    ) -> Generator[Outcome]:
        """`Runtime.map`. The items are read on the calling thread, as a database's cursor may need."""
        check_items(items, Iterable)
        source = iter(items)
        batch = self._wait(self._inner._for(tenant)._batch(name, concurrency, max_cost, if_edited))
        try:
            while True:
                for item in source if batch.has_room else ():
                    self._wait(batch.add(item))
                    if not batch.has_room:
                        break
                if batch.is_idle:
                    break
                if outcome := self._wait(batch.take()):
                    yield outcome
            if batch.stop:
                raise batch.stop
        finally:
            if not self._background.is_closed:
                self._wait(batch.close())

    conversations = _blocking(Runtime.conversations)
    purge = _blocking(Runtime.purge)
    approvals = _blocking(Runtime.approvals)
    pending = _blocking(Runtime.pending)
    inbox = _blocking(Runtime.inbox)
    waiting = _blocking(Runtime.waiting)
    resolve = _blocking(Runtime.resolve)
    events = _iterating(Runtime.events)
    watch_inbox = _iterating(Runtime.watch_inbox)
    usage = _blocking(Runtime.usage)
    set_quota = _blocking(Runtime.set_quota)
    quotas = _blocking(Runtime.quotas)
    retry_failed = _blocking(Runtime.retry_failed)
    ask = _blocking(Runtime.ask)
    ready = _blocking(Runtime.ready)
    scale = _blocking(Runtime.scale)
    status = _blocking(Runtime.status)
    timings = _blocking(Runtime.timings)
    queues = _blocking(Runtime.queues)

    def promote(self) -> str:
        """`Runtime.promote`."""
        return self._wait(self._inner.promote())

    def rollback(self) -> str:
        """`Runtime.rollback`."""
        return self._wait(self._inner.rollback())
