"""`team.run`. A store has one runtime at a time, so calls from several threads share theirs."""

import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakValueDictionary

from callboard.cluster.inline import IN_INLINE_ACTOR
from callboard.journal.store import Store
from callboard.journal.team_stores import find_store
from callboard.messages.errors import CallboardError, TurnFailed
from callboard.messages.events import Reply
from callboard.runtime.blocking import BlockingRuntime
from callboard.runtime.inputs import Attachable
from callboard.team.import_guard import refuse_to_run_on_import
from callboard.team.team import Team


class _SharedRuntime:
    """Open for as long as any call uses it. A call for another team waits until it has closed."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._changed = threading.Condition()
        self._users = 0
        self._runs: tuple[Team, str | None] | None = None
        self._runtime: BlockingRuntime

    @contextmanager
    def use(self, team: Team, address: str | None) -> Iterator[BlockingRuntime]:
        with self._changed:
            while self._users and self._runs != (team, address):
                if IN_INLINE_ACTOR.get():  # A tool would be waiting for its own turn to end.
                    raise CallboardError(
                        f"Team {team.name!r} is already running. Give this one its own store."
                    )
                self._changed.wait()
            if not self._users:
                self._runtime = BlockingRuntime(
                    team, address=address, store=self._store.location, take_over=False
                ).__enter__()
                self._runs = (team, address)
            self._users += 1
        try:
            yield self._runtime
        finally:
            with self._changed:
                self._users -= 1
                if not self._users:
                    self._changed.notify_all()
                    self._runtime.__exit__()


_lock = threading.Lock()
_shared: WeakValueDictionary[tuple[int, str, str], _SharedRuntime] = WeakValueDictionary()


def _shared_runtime(store: Store) -> _SharedRuntime:
    # By process, since a fork cannot use its parent's. Teams share a database, but not a file.
    key = (os.getpid(), store.location, "" if store.is_file else store.team)
    with _lock:
        return _shared.setdefault(key, _SharedRuntime(store))


def run_once(
    team: Team,
    message: str,
    *,
    attachments: Iterable[Attachable],
    data: Mapping[str, Any] | None,
    address: str | None,
    store: str | os.PathLike[str] | None,
) -> Reply:
    refuse_to_run_on_import()
    with _shared_runtime(find_store(team, store, claim=True)).use(team, address) as runtime:
        chat = runtime.conversation()
        try:
            reply = chat.send(message, attachments=attachments, data=data)
        except KeyboardInterrupt:
            # Nobody holds this conversation's id, so the next runtime would finish the turn unseen.
            with suppress(CallboardError):
                chat.cancel()
            raise
    if reply.status == "waiting" and not reply.approvals:
        raise TurnFailed(
            f"The turn waits for {reply.pending[0].tool or reply.pending[0].agent!r}, and team.run cannot "
            f"bring that answer. Conversation {chat.id!r} waits in the store: "
            "use a Runtime and `resolve`, or `callboard pending`."
        )
    if reply.status == "waiting":
        raise TurnFailed(
            f"The tool {reply.approvals[0].tool!r} needs an approval, which team.run cannot ask for. "
            f"Conversation {chat.id!r} waits in the store: "
            "use a Runtime and `decide`, or `callboard approvals`."
        )
    return reply
