"""The table of handlers, and what stands around it once: the check of ownership, and the fault boundary.

A running shard and a store on disk answer through the same table.
"""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeVar

from callboard.journal.base import Unavailable
from callboard.messages.errors import CallboardError, Forbidden, StoreError, described
from callboard.messages.ownership import UNCONFINED, Ownership
from callboard.messages.requests import Change, Delete, ForTenant, Request
from callboard.supervisor.routing.state import State
from callboard.supervisor.storage.blob_store import BlobStore
from callboard.supervisor.storage.cache import ConversationCache
from callboard.supervisor.storage.cached_conversation import CachedConversation
from callboard.supervisor.storage.eraser import Eraser
from callboard.supervisor.storage.forks import RunningForks
from callboard.supervisor.subscribers import Subscriber
from callboard.supervisor.supervisor import Supervisor

R = TypeVar("R")
Need = Literal["reading", "writing", "team"]
"""What a handler needs: a store that it can read, one that it can write, or a team that runs."""

log = logging.getLogger("callboard")


@dataclass(frozen=True, slots=True)
class Handler:
    function: Callable[["Call", Any], Any]
    needs: Need
    is_about_conversation: bool
    is_for_any_tenant: bool


HANDLERS: dict[type[Request[Any]], Handler] = {}


def handles(
    kind: type[Request[R]],
    needs: Need = "reading",
    *,
    whole_store: bool = False,
    for_any_tenant: bool = False,
) -> Callable[[Callable[["Call", Any], R | Awaitable[R]]], Callable[["Call", Any], Any]]:
    """Unless it is about the `whole_store`, the handler is called with its conversation loaded.

    Requests for one conversation are handled in order. A handler that awaits has given up its place, and
    must come back to the conversation with `call.inside`.

    About the whole store, a tenant may ask what is `ForTenant`, and what is `for_any_tenant` because it shows
    nothing of the others.
    """

    def register(function: Callable[["Call", Any], Any]) -> Callable[["Call", Any], Any]:
        HANDLERS[kind] = Handler(function, needs, not whole_store, for_any_tenant)
        return function

    return register


class OpenStore:
    """What handlers work on. `supervisor` is None for a store that no team runs on."""

    def __init__(self, cache: ConversationCache, blobs: BlobStore, supervisor: Supervisor | None) -> None:
        self.cache, self.blobs, self.supervisor = cache, blobs, supervisor
        self.eraser = Eraser(cache)
        self.forks = RunningForks()


class Call:
    """One request on its way to an answer. `respond` is given its result, or a `CallboardError`."""

    cached: CachedConversation

    def __init__(
        self,
        store: OpenStore,
        conversation: str,
        whose: Ownership,
        respond: Callable[[Any], None],
        subscriber: Subscriber | None = None,
    ) -> None:
        self.store, self.cache = store, store.cache
        self.conversation, self.whose = conversation, whose
        self.subscriber = subscriber
        """Set if the caller waits for the end of the turn that the request concerns."""
        self._respond = respond
        self._is_subscribed = False

    @property
    def state(self) -> State:
        return self.cached.state

    @property
    def supervisor(self) -> Supervisor:
        assert self.store.supervisor, "the handler does not say that it needs a team"
        return self.store.supervisor

    def answer(self, request: Request[Any]) -> None:
        handler = HANDLERS[type(request)]
        if not handler.is_about_conversation:
            self._run(lambda: handler.function(self, self._confined(request)), self._finish)
            return
        work = partial(handler.function, self, request)

        def refuse(error: StoreError) -> None:
            # What cannot be read can still be erased, though not for an owner whom nothing vouches for.
            may_erase = isinstance(request, Delete) and (request.in_purge or not any(self.whose))
            if may_erase and not isinstance(error, Unavailable):
                self.cache.guard(
                    self.cache.blank(self.conversation), partial(self._enter, work, self._finish)
                )
            else:
                self._respond(error)

        self.cache.open(self.conversation, partial(self._enter, work, self._finish), refuse)

    def _confined(self, request: Request[Any]) -> Request[Any]:
        tenant = self.whose.tenant
        if tenant is None or HANDLERS[type(request)].is_for_any_tenant:
            return request
        if isinstance(request, ForTenant) and request.tenant in (None, tenant):
            return request.model_copy(update={"tenant": tenant})
        raise Forbidden(f"That reaches beyond the tenant {tenant!r}.")

    async def inside(self, work: Callable[[], R]) -> R:
        """Do `work` with the conversation as it is now. It may have changed, or left memory."""
        done: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

        def settle(outcome: Any) -> None:
            if not done.done():
                (done.set_exception if isinstance(outcome, Exception) else done.set_result)(outcome)

        self.cache.open(self.conversation, partial(self._enter, work, settle), settle)
        result: R = await done
        return result

    def unconfined(self, conversation: str) -> "Call":
        """For cleaning up, whoever has that id by then."""
        return Call(self.store, conversation, UNCONFINED, lambda _: None)

    async def after(self, first: Awaitable[None], work: Callable[[], Any]) -> Any:
        """Go on `inside` the conversation once `first` is done. `work` may give another awaitable."""
        await first
        return await self.inside(work)

    def execute(self, change: Change) -> None:
        """Raises if the router refuses it, or a bug in it has cost the conversation its place in memory."""
        is_new = not self.state.exists
        self.supervisor.execute(self.cached, change, self.whose)
        self._check_is_kept()
        if is_new and self.state.exists:
            self.store.blobs.begun(self.cached)

    def follow(self, turn: str | None) -> None:
        """The answer is that turn's ending, if the caller waits for it."""
        if self.subscriber:
            self.subscriber.turn, self._is_subscribed = turn, True
            self.supervisor.subscribers.join(self.state, self.subscriber)

    def _check_is_kept(self) -> None:
        if self.cache.conversations.get(self.conversation) is not self.cached:
            raise StoreError(
                f"Conversation {self.conversation!r} met a bug in Callboard. The log has its traceback."
            )

    def _enter(
        self, work: Callable[[], Any], then: Callable[[Any], None], cached: CachedConversation
    ) -> None:
        def checked() -> Any:
            cached.state.check_owner(self.whose)
            if self.store.supervisor:
                self.store.supervisor.alarms.catch_up(cached)
                self._check_is_kept()
            outcome = work()
            self._check_is_kept()
            return outcome

        self.cached = cached
        self._run(checked, then)

    def _run(self, work: Callable[[], Any], then: Callable[[Any], None]) -> None:
        try:
            outcome = work()
        except Exception as error:
            outcome = self._explained(error)
        then(outcome)

    def _finish(self, outcome: Any) -> None:
        if inspect.isawaitable(outcome):
            self.cache.spawn(self._finish_later(outcome))
        elif isinstance(outcome, Exception) or not self._is_subscribed:
            try:
                self._respond(outcome)
            except Exception as error:  # The result cannot be packed.
                self._respond(self._explained(error))

    async def _finish_later(self, work: Awaitable[Any]) -> None:
        try:
            outcome = await work
        except Exception as error:
            outcome = self._explained(error)
        self._finish(outcome)

    def _explained(self, error: Exception) -> CallboardError:
        if isinstance(error, CallboardError):
            return error
        log.error("A request about %r met a bug in Callboard", self.conversation, exc_info=error)
        return CallboardError(f"The request met {described(error)}")
